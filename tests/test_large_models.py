"""MTP, mixtures of experts and FP8, on tiny models."""

import pytest
import torch
from safetensors.torch import load_file

from random_models import (
    DEEPSEEK,
    QWEN_MOE,
    SCORED,
    complete,
    copy_model,
    eager_llm,
    edit_tensors,
    load_oracle,
    logprob_error,
    quantise,
    random_prompt,
    save_random_model,
    write_config,
)
from support import DATA, TARGET, assert_same, make_llm, reference, tokens_per_round
from treedraft import SamplingParams, TreedraftError
from treedraft.kernels.plain.linear import widened
from treedraft.models.checkpoint import Share, StoredCheckpoint
from treedraft.models.files import ModelFiles
from treedraft.models.source import Source

TRAINED = DATA / "deepseek-v3"
PROMPTS = [case["prompt_ids"] for case in reference("deepseek-v3")["cases"]]
PARAMS = [SamplingParams(temperature=index % 2, seed=index, max_tokens=40, logprobs=2) for index in range(len(PROMPTS))]
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def test_mtp_changes_nothing_and_trees_beat_chains():
    with make_llm(TRAINED, draft="none", prefix_cache=False) as llm:
        plain = [llm.generate([prompt], params)[0] for prompt, params in zip(PROMPTS, PARAMS, strict=True)]
    gains = {}
    for tree in ("chain:3", "dynamic:3,4,16", "auto"):
        with make_llm(TRAINED, draft="mtp", tree=tree) as llm:
            completions = llm.generate(PROMPTS, PARAMS)
        assert_same(completions, plain)
        gains[tree] = tokens_per_round(completions)
    assert gains["dynamic:3,4,16"] > gains["chain:3"] > 2.5
    assert gains["auto"] > 2


def test_the_cache_holds_one_latent_vector_for_a_token():
    with eager_llm(TRAINED) as llm:
        assert llm._engine.target.stack.page_bytes == 3 * 64 * (64 + 16) * 4


def test_a_promised_mtp_layer_that_the_files_lack(tmp_path):
    edit_tensors(copy_model(tmp_path, TRAINED), lambda all: [all.pop(name) for name in list(all) if "layers.3" in name])
    with pytest.raises(TreedraftError, match=r"promises an MTP layer, but its files lack model\.layers\.3"):
        make_llm(tmp_path, draft="mtp")
    assert_same(complete(tmp_path, PROMPTS[:1]), complete(TRAINED, PROMPTS[:1]))


def test_an_mtp_layer_is_loaded_strictly(tmp_path):
    edit_tensors(copy_model(tmp_path, TRAINED), lambda all: all.update({"model.layers.3.extra": torch.ones(1)}))
    with pytest.raises(TreedraftError, match=r"does not account for: model\.layers\.3\.extra"):
        make_llm(tmp_path, draft="mtp")


def test_mtp_is_refused_by_name(tmp_path):
    next_n = copy_model(tmp_path, TRAINED, architectures=["DeepseekV3ForCausalLMNextN"])
    for model, options, message in [
        (TRAINED, {"draft": next_n}, r'stand-alone NextN folder.*draft="mtp"'),
        (next_n, {}, r'stand-alone NextN folder.*draft="mtp"'),
        (TARGET, {"draft": "mtp"}, "qwen3 has none"),
        (TRAINED, {"draft": "mtp", "draft_config_overrides": {"rope_theta": 5}}, "Use config_overrides"),
    ]:
        with pytest.raises(TreedraftError, match=message):
            make_llm(model, **options)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"topk_method": "greedy"}, "topk_method"),
        ({"n_group": 3}, "n_group"),
        ({"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ({"kv_lora_rank": 200}, "kv_lora_rank"),
        ({"quantization_config": {"quant_method": "fp8"}}, "fp8 without block scales"),
        ({"quantization_config": FP8 | {"fmt": "e5m2"}}, "FP8 format"),
        ({"quantization_config": FP8 | {"weight_block_size": [1, 128]}}, "weight_block_size"),
    ],
)
def test_a_variant_that_is_not_supported(overrides, message):
    with pytest.raises(TreedraftError, match=message):
        make_llm(TRAINED, config_overrides=overrides)


@pytest.mark.parametrize(
    ("settings", "block", "keeps"),
    [
        ({"family": "Qwen3"}, [128, 128], "nothing"),
        (QWEN_MOE, [32, 48], "experts.5."),
        (DEEPSEEK | {"n_shared_experts": 2}, [32, 32], "nothing"),
        (DEEPSEEK, [128, 128], "kv_a_proj"),
    ],
)
def test_fp8_matches_its_dequantised_weights(tmp_path, settings, block, keeps):
    folder = save_random_model(tmp_path / "fp8", stored=torch.bfloat16, **settings)
    oracle, prompts = load_oracle(quantise(folder, block, lambda name: keeps in name)), [random_prompt(70), [5]]
    for prompt, completion in zip(prompts, complete(folder, prompts), strict=True):
        assert logprob_error(oracle, prompt, completion) < 1e-3


def test_an_fp8_model_drafts_with_its_fp8_mtp_layer(tmp_path):
    folder = copy_model(tmp_path / "fp8", TRAINED)
    quantise(folder, [32, 32])
    with make_llm(folder, draft="none") as plain, make_llm(folder, draft="mtp", tree="chain:3") as llm:
        completions = llm.generate(PROMPTS, PARAMS)
        assert_same(completions, plain.generate(PROMPTS, PARAMS))
    assert tokens_per_round(completions) > 2.5


def test_fp8_stays_at_8_bits_for_the_kernels_however_it_is_cut(tmp_path, monkeypatch):
    monkeypatch.setattr("treedraft.kernels.dispatch.uses_triton", lambda tensor: True)
    folder, module = save_random_model(tmp_path / "fp8", "Qwen3"), "model.layers.0.mlp.gate_proj"
    whole = load_file(quantise(folder, [128, 64]) / "model.safetensors")[f"{module}.weight"]
    checkpoint = StoredCheckpoint(Source(folder), torch.device("cpu"), torch.bfloat16, fp8_block=(128, 64))
    for rows, columns, block in [((0, 256), (0, 128), (128, 64)), ((96, 192), (48, 128), (32, 16))]:
        weight = checkpoint.linear({module: Share(256, *rows)}, Share(128, *columns))
        assert (weight.matrix.itemsize, weight.block) == (1, block)
        assert torch.equal(widened(weight.matrix, weight.scales, block), whole[slice(*rows), slice(*columns)])


def test_fp8_tensors_need_a_config_that_says_so(tmp_path):
    folder = save_random_model(tmp_path / "fp8")
    quantise(folder, [128, 128])
    with pytest.raises(TreedraftError, match="declares block-scaled FP8"):
        complete(folder, [[1]], config_overrides={"quantization_config": None})


def test_random_fp8_weights_run(tmp_path):
    folder = write_config(tmp_path, **DEEPSEEK | {"num_nextn_predict_layers": 1}, quantization_config=FP8)
    drafted = complete(folder, [[1, 2]], load_format="dummy", draft="mtp", tree="chain:2")
    assert_same(drafted, complete(folder, [[1, 2]], load_format="dummy"))
    assert len(drafted[0].token_ids) == SCORED.max_tokens


def test_sizes_equal_those_of_the_stored_matrices():
    config, tensors = ModelFiles.open(Source(TRAINED), None, False).config, load_file(TRAINED / "model.safetensors")

    def stored(wanted):
        return sum(tensor.nbytes for name, tensor in tensors.items() if tensor.ndim == 2 and wanted(name))

    for layer in (0, 1):
        assert config.layer_bytes(layer, 2) == stored(lambda name, layer=layer: f"layers.{layer}." in name)
    unread = ("embed_tokens", "layers.3.", *(f"experts.{index}." for index in range(2, 8)))
    assert config.bytes_per_step(2) == pytest.approx(stored(lambda name: not any(part in name for part in unread)))
