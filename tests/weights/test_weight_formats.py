"""Quantised checkpoints, and `quantization=`."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from format_support import FORMATS, INPUTS, OUTPUTS, PROBE, SETTINGS, save_quantised
from random_models import (
    DEEPSEEK,
    GEMMA_LARGE,
    GEMMA_SMALL,
    HYBRID,
    HYBRID_MOE,
    MUSE,
    PHI_MINI,
    QWEN_MOE,
    SCORED,
    complete,
    copy_model,
    eager_llm,
    edit_tensors,
    load_oracle,
    logprob_error,
    random_prompt,
    save_random_model,
    write_config,
)
from support import DATA, TARGET, assert_same, engine_of, make_llm, reference, tokens_per_round
from treedraft import SamplingParams, TreedraftError
from treedraft.kernels.tables import Weight
from treedraft.models.files import ModelFiles
from treedraft.options import Options
from treedraft.runner.memory import check_weights_fit
from treedraft.weights.checkpoint import Shard, StoredCheckpoint
from treedraft.weights.damage import check_tensor
from treedraft.weights.formats.registry import declared_format
from treedraft.weights.matrix import tensors_in
from treedraft.weights.repo import ModelRepo
from treedraft.weights.rounding import rounded
from treedraft.weights.stored import StoredTensor
from treedraft.weights.tensor_files import stored_tensors

CPU = torch.device("cpu")
DECLARED = reference("formats", "settings.json")
PROMPTS = [case["prompt_ids"] for case in reference("qwen3")["cases"][:3]]
PARAMS = [SamplingParams(temperature=index % 2, seed=index, max_tokens=20, logprobs=2) for index in range(len(PROMPTS))]
WHOLE_GROUPS = {"q_lora_rank": 64, "n_shared_experts": 2}


def packaged(case, **changes):
    """The tensors that a format's own package wrote."""
    repo = ModelRepo(FORMATS)
    tensors = {name: each for name, each in stored_tensors(repo).items() if name.startswith(f"{case}.")}
    for last, change in changes.items():
        tensor = change(tensors.pop(f"{case}.{last}").read(()).clone())
        tensors |= (
            {}
            if tensor is None
            else {f"{case}.{last}": StoredTensor(tuple(tensor.shape), tensor.__getitem__, tensor.dtype)}
        )
    declared = declared_format({"quantization_config": DECLARED[case]}, repo)
    return StoredCheckpoint("model", tensors, CPU, torch.float32, declared=declared)


@pytest.mark.parametrize("case", DECLARED)
def test_a_reader_agrees_with_its_formats_package(case):
    checkpoint = packaged(case)
    matrix, expected = (
        checkpoint.matrix(case, OUTPUTS, INPUTS),
        load_file(FORMATS / "model.safetensors")[f"probed.{case}"],
    )
    checkpoint.finish()
    assert not matrix.is_plain
    tolerance = 5e-3 if case == "ct-nvfp4" else 1e-3 if "gptq" in case else 1e-5  # those are read back in 16 bits
    torch.testing.assert_close(matrix.widened() @ PROBE, expected, atol=tolerance, rtol=0)
    share = checkpoint.matrix(case, Shard(OUTPUTS, 12, 21), Shard(INPUTS, 32, 64))
    assert torch.equal(share.widened(), matrix.widened()[12:21, 32:])
    assert share.is_plain == (case == "gptq-act-order")


def test_a_bias_or_zero_point_that_has_no_use_must_be_zero():
    values = torch.zeros(1)
    for last in "bias", "weight_zero_point":
        tensors = {f"m.{last}": StoredTensor((1,), lambda part: values, torch.float32)}
        declared = declared_format({"quantization_config": DECLARED["ct-fp8-by-output"]}, ModelRepo(FORMATS))
        checkpoint = StoredCheckpoint("model", tensors, CPU, torch.float32, declared=declared)
        values.zero_()
        checkpoint.finish()
        values.fill_(1)
        with pytest.raises(TreedraftError, match=f"does not account for: m.{last}"):
            checkpoint.finish()


def test_a_last_group_may_be_short():
    whole = packaged("awq").matrix("awq", OUTPUTS, INPUTS).widened()
    for inputs in 48, 40:
        matrix = packaged("awq", qweight=lambda words, inputs=inputs: words[:inputs]).matrix("awq", OUTPUTS, inputs)
        assert torch.equal(matrix.widened(), whole[:, :inputs])


@pytest.mark.parametrize(
    ("case", "changes", "cause"),
    [
        ("awq", {"scales": lambda _: None}, "lacks its scales"),
        ("awq", {"scales": lambda each: each / 0}, "NaN or infinity"),
        ("awq", {"qzeros": lambda each: each[:1]}, r"qzeros of model has the shape \[1, 4\]"),
        ("gptq-4", {"qweight": lambda each: each[:6]}, "neither 4 nor 8 bits"),
        ("gptq-act-order", {"g_idx": lambda each: each + 1}, "groups that it has no scales for"),
        ("ct-int4", {"weight_scale": lambda each: each.repeat(1, 20)}, "40 groups of scales"),
        ("ct-int4", {"weight_packed": lambda each: each.float()}, "is torch.float32"),
        ("ct-int4-zeros", {"weight_zero_point": lambda _: None}, "lacks its weight_zero_point"),
        ("ct-fp8-blocks", {"weight_scale": lambda each: each[:1]}, "fits no blocks"),
        ("ct-nvfp4", {"weight_global_scale": lambda each: each * 0}, "NaN or infinity"),
        ("mxfp4", {"weight_scales": lambda each: each.fill_(255)}, "scale of NaN"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(case, changes, cause):
    with pytest.raises(TreedraftError, match=cause):
        packaged(case, **changes).matrix(case, OUTPUTS, INPUTS)


def test_codes_that_break_off_are_refused():
    words = torch.arange(1, 1 + 8 * 64, dtype=torch.int32)
    check_tensor(words.view(8, 64), words, "up_proj.qweight", "model")
    words[150:] = 0
    with pytest.raises(TreedraftError, match="breaks off into zeros"):
        check_tensor(words.view(8, 64), words, "up_proj.qweight", "model")


def group(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "awq", "version": "gemv"}, "version must be .*gemv"),
        ({"quant_method": "gptq", "bits": 3}, "bits must be 4 or 8, not 3"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*": {"bits": 2}}}, "not 2"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_method": "modelopt", "quant_algo": "FP8", "ignore": "lm_head"}, "a list of modules"),
        (group(num_bits=2), "num_bits"),
        (group(num_bits=4, strategy="block", block_structure=[8, 8]), "block_structure"),
        (group() | {"format": "marlin-24"}, "marlin-24"),
        (group() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (group() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (group() | {"config_groups": ["W4A16"]}, "config_groups must be a JSON object"),
        (group() | {"ignore": ["re:("]}, "ignore must be"),
    ],
)
def test_a_variant_is_refused_from_its_config(tmp_path, settings, cause):
    with pytest.raises(TreedraftError, match=cause):
        make_llm(write_config(tmp_path, quantization_config=settings))


def test_an_unknown_tensor_of_a_quantised_file_is_refused_before_loading(tmp_path):
    folder = copy_model(tmp_path, quantization_config=DECLARED["modelopt-nvfp4"])
    edit_tensors(folder, lambda all: all.update({"model.layers.1.mlp.up_proj.pre_quant_scale": torch.ones(64)}))
    with pytest.raises(TreedraftError, match=r"does not account for: model\.layers\.1.*pre_quant_scale"):
        _ = ModelFiles.of(folder, Options()).config


def test_quantization_must_agree_with_the_file(tmp_path):
    folder = write_config(tmp_path, quantization_config={"quant_method": "awq"})
    assert ModelFiles.of(folder, Options(quantization="awq_marlin")).quantization is None
    for model, name, cause in [
        (folder, "gptq", "quantised already. Leave the option out, say 'awq'"),
        (folder, "int4", "quantised already"),
        (TARGET, "awq", "is not quantised"),
        (TARGET, "int3", "one of int4, int8, fp8"),
    ]:
        with pytest.raises(TreedraftError, match=cause):
            make_llm(model, quantization=name)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("compressed-tensors", HYBRID_MOE | {"tie_word_embeddings": True}),
        ("compressed-tensors", DEEPSEEK | WHOLE_GROUPS),
        ("awq", {"family": "Qwen2"}),
        ("gptq", HYBRID),
        ("modelopt", QWEN_MOE),
        ("compressed-tensors", GEMMA_SMALL | {"hidden_size_per_layer_input": 32}),
        ("modelopt", GEMMA_LARGE),
        ("awq", PHI_MINI),
        ("gptq", MUSE),
    ],
)
def test_a_model_matches_its_dequantised_weights(tmp_path, monkeypatch, method, settings):
    """On a CPU by the reference's product, since its own rounds its inputs."""
    monkeypatch.setattr("treedraft.kernels.cpu.codes.is_packing", lambda device, dtype: False)
    folder, prompt = save_random_model(tmp_path / "model", **settings), random_prompt(12)
    oracle = load_oracle(save_quantised(folder, method))
    [completion] = complete(folder, [prompt])
    assert logprob_error(oracle, prompt, completion) < 1e-3


def test_fused_experts_in_mxfp4(tmp_path):
    blocks, scales = (load_file(FORMATS / "model.safetensors")[f"mxfp4.weight_{last}"] for last in ("blocks", "scales"))
    fused = {"blocks": blocks, "scales": scales}
    save_file(
        {f"mlp.experts.gate_up_proj_{last}": each.unflatten(0, (2, -1)) for last, each in fused.items()},
        tmp_path / "model.safetensors",
    )
    folder = write_config(tmp_path, quantization_config=DECLARED["mxfp4"])
    checkpoint = ModelFiles.of(folder, Options()).checkpoint(CPU, torch.float32, torch.float32)
    whole = packaged("mxfp4").matrix("mxfp4", OUTPUTS, INPUTS).widened()
    assert torch.equal(checkpoint.matrix("mlp.experts.1.up_proj", 8, INPUTS).widened(), whole[24:])


@pytest.mark.parametrize(
    ("name", "method", "draft"),
    [
        ("qwen3", "awq", "eagle3"),
        ("qwen3", "modelopt", "dspark-deepspec"),
        ("qwen3", "gptq", "llama-small"),
        ("qwen3", "int4", "dflash-zlab"),
        ("qwen3.5", "compressed-tensors", "mtp"),
        ("deepseek-v3", "fp8", "mtp"),
    ],
)
def test_speculation_batches_chunks_and_the_cache_change_no_bit(tmp_path, name, method, draft):
    """A drafter has the format of its target's files."""
    model, options = DATA / name, {} if method in SETTINGS else {"quantization": method}
    draft = draft if draft == "mtp" else copy_model(tmp_path / "draft", DATA / draft)
    if method in SETTINGS:
        for folder in {model := copy_model(tmp_path / "model", model), draft} - {"mtp"}:
            save_quantised(folder, method)
    prompts = [*PROMPTS[:2], (PROMPTS[2] * 70)[:70]]
    with make_llm(model, draft="none", prefix_cache=False, **options) as llm:
        plain = [llm.generate([prompt], params)[0] for prompt, params in zip(prompts, PARAMS, strict=True)]
    with make_llm(model, draft=draft, tree="dynamic:3,2,6", max_batch_tokens=32, **options) as llm:
        first, [again] = llm.generate(prompts, PARAMS), llm.generate(prompts[2:], PARAMS[2])
    assert_same([*first, again], [*plain, plain[2]])
    assert again.cached_tokens == 64
    assert tokens_per_round(first) > 1.7


@pytest.mark.parametrize(("method", "error"), [("int4", 0.085), ("int8", 0.007), ("fp8", 0.028)])
def test_roundings_error(monkeypatch, method, error):
    """Of normal weights. The best 16 evenly spaced levels for all of them would leave 0.107."""
    values = torch.randn(300, 320, generator=torch.Generator().manual_seed(0)).bfloat16()
    values[7], values[8], values[9] = 0, values[8].abs(), -values[9].abs()
    whole = rounded("mlp.up_proj", values, method).widened()
    assert error / 2 < (whole - values).norm() / values.float().norm() < error
    assert not whole[7].any()
    monkeypatch.setattr("treedraft.weights.rounding._AT_ONCE", {"cpu": 1})
    assert torch.equal(rounded("mlp.up_proj", values, method).widened(), whole)


WHOLE_PANELS = QWEN_MOE | {"moe_intermediate_size": 64}  # with AVX-512, fewer rows of codes are padded to that


def held_bytes(root):
    """Of every matrix that an object of this package can reach."""
    found, waiting = {}, [root]
    while waiting:
        each = waiting.pop()
        if isinstance(each, Weight):
            found |= {tensor.data_ptr(): tensor.nbytes for tensor in tensors_in(each)}
        elif isinstance(each, list | tuple):
            waiting += each
        elif type(each).__module__.startswith(("treedraft.layers", "treedraft.models.decoder")):
            waiting += vars(each).values()
    table = root.embed.table
    return sum((found | ({} if isinstance(table, Weight) else {table.data_ptr(): table.nbytes})).values())


@pytest.mark.parametrize(
    ("settings", "quantization"),
    [
        ({"tie_word_embeddings": True}, "int4"),
        (HYBRID, "fp8"),
        (GEMMA_SMALL | {"hidden_size_per_layer_input": 32, "attention_k_eq_v": True}, "int4"),
        ({"quantization_config": {"quant_method": "random_q4_k"}}, None),
        (WHOLE_PANELS | {"quantization_config": DECLARED["modelopt-nvfp4"]}, None),
        (WHOLE_PANELS | {"quantization_config": DECLARED["mxfp4"]}, None),
        *(
            ({"quantization_config": DECLARED[case]}, None)
            for case in ("awq", "gptq-8-by-output", "ct-int4", "ct-mxfp4")
        ),
    ],
)
def test_random_weights_run_in_the_memory_that_was_estimated(tmp_path, settings, quantization):
    folder = write_config(tmp_path, **settings, hidden_size=256, torch_dtype="bfloat16")
    options = {"load_format": "dummy", "quantization": quantization}
    with eager_llm(folder, dtype="bfloat16", **options) as llm:
        [completion], target = llm.generate([[1, 2]], SCORED), engine_of(llm).runner.target
        estimate = check_weights_fit(
            ModelFiles.of(folder, Options(**options)), target.stack.cache.device, torch.bfloat16, 1, 1
        )
        assert estimate == pytest.approx(held_bytes(target), rel=0.02)
    assert min(min(entry.values()) for entry in completion.logprobs) > -8


def test_a_mixed_file_is_weighed_by_its_tensors(tmp_path):
    folder = save_random_model(tmp_path / "model", stored=torch.bfloat16, **WHOLE_PANELS)
    save_quantised(folder, "modelopt")
    with eager_llm(folder, device="cpu") as llm:
        held = held_bytes(engine_of(llm).runner.target)
    declared, stored = (
        check_weights_fit(each, CPU, torch.float32, 1, 1) for each in ModelFiles.of(folder, Options()).stand_ins()
    )
    assert declared != pytest.approx(held, rel=0.05)
    assert stored == pytest.approx(held, rel=0.02)
