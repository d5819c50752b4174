"""The newer families in the forms that they are published in: real sizes, wrappers, MXFP4, adapters and overrides."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from format_support import save_mxfp4, save_quantised
from random_models import (
    FAMILIES,
    GEMMA3,
    GEMMA_MOE,
    GEMMA_SMALL,
    GPT_OSS,
    PHI_MINI,
    complete,
    eager_llm,
    edit_json,
    edit_tensors,
    load_oracle,
    logprob_error,
    oracle_logprobs,
    random_prompt,
    save_random_model,
    write_config,
)
from support import assert_same
from treedraft import TreedraftError
from treedraft.bench.peer import load_model
from treedraft.distributed.group import TPGroup
from treedraft.engine.startup import choose_dtype
from treedraft.kernels.grouped import Grouped
from treedraft.models.files import ModelFiles
from treedraft.options import Options

CPU, PROMPT = torch.device("cpu"), random_prompt(50)
ROPES = {"rope_parameters": transformers.Gemma4TextConfig().rope_parameters}
_KEYS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"),
    *("num_global_key_value_heads", "sliding_window", "num_kv_shared_layers", "hidden_size_per_layer_input"),
)
GEMMAS = {  # with the period of the full layers
    "31B": (6, (60, 5376, 21504, 32, 16, 4, 1024, 0, 0), {}),
    "26B-A4B": (6, (30, 2816, 2112, 16, 8, 2, 1024, 0, 0), {"num_experts": 128, "top_k_experts": 8}),
    "12B": (6, (48, 3840, 15360, 16, 8, 1, 1024, 0, 0), {"family": "Gemma4Unified"}),
    "E4B": (6, (42, 2560, 10240, 8, 2, None, 512, 18, 256), {}),
    "E2B": (5, (35, 1536, 6144, 8, 1, None, 512, 20, 256), {"use_double_wide_mlp": True}),
}


def files_of(folder, **options):
    return ModelFiles.of(folder, Options(**options))


def error_of(folder, oracle, prompt=PROMPT, **options):
    return logprob_error(oracle, prompt, complete(folder, [prompt], **options)[0])


@pytest.fixture
def exact_codes(monkeypatch):
    """A CPU's own product rounds its inputs."""
    monkeypatch.setattr("treedraft.kernels.cpu.codes.is_packing", lambda device, dtype: False)


@pytest.mark.parametrize("size", GEMMAS)
def test_each_gemma_4_has_transformers_matrices_in_both_spellings(tmp_path, size):
    period, values, more = GEMMAS[size]
    keys = dict(zip(_KEYS, values, strict=True)) | {"vocab_size": 262144, "head_dim": 256, "global_head_dim": 512}
    keys |= {"layer_types": (["sliding_attention"] * (period - 1) + ["full_attention"]) * (values[0] // period)}
    keys |= {"attention_k_eq_v": bool(keys["num_global_key_value_heads"]), "family": "Gemma4"} | more
    keys |= {"enable_moe_block": True, "moe_intermediate_size": 704} if "num_experts" in more else {}
    config = transformers.AutoConfig.from_pretrained(write_config(tmp_path / "published", wrapped=True, **keys))
    config.save_pretrained(tmp_path / "saved")
    assert "per_layer_config" in (tmp_path / "saved" / "config.json").read_text()
    with torch.device("meta"):
        layers = transformers.AutoModel.from_config(config.text_config).layers
    for spelling in ("published", "saved"):
        specs = files_of(tmp_path / spelling, load_format="dummy").config.specs
        for spec, layer in zip(specs, layers, strict=True):
            theirs = {name: tuple(each.shape) for name, each in layer.named_parameters() if each.ndim == 2}
            assert {f"{name}.weight": each for name, each in spec.matrices().items() if "experts" not in name} == theirs
            assert spec.attention.window == layer.self_attn.sliding_window


def test_keys_of_layers_that_share_are_spare(tmp_path):
    folder = save_random_model(tmp_path, wrapped=True, **GEMMA_SMALL)
    expected, own = complete(folder, [PROMPT]), r"layers\.[12](?=\.self_attn\.[kv]_)"

    def add(tensors):
        for name in [name for name in tensors if "language" in name and re.search(own, name)]:
            tensors[re.sub(own, lambda match: f"layers.{int(match[0][-1]) + 2}", name)] = tensors[name].clone()

    edit_tensors(folder, add)
    assert "model.language_model.layers.4.self_attn.k_norm.weight" in load_file(folder / "model.safetensors")
    assert_same(complete(folder, [PROMPT]), expected)


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    folder = save_random_model(tmp_path_factory.mktemp("gpt-oss") / "model", **GPT_OSS)
    return folder, save_mxfp4(folder)


def test_gpt_oss_in_mxfp4(gpt_oss, exact_codes):
    assert error_of(gpt_oss[0], oracle := load_oracle(gpt_oss[1]), max_model_len=128) < 1e-3
    peer = load_model(files_of(gpt_oss[0]), CPU, torch.float32)
    assert peer.model.layers[1].mlp.experts.gate_up_proj.equal(oracle.model.layers[1].mlp.experts.gate_up_proj)


@pytest.mark.parametrize(("count", "in_runs"), [(2, False), (4, False), (8, False), (1, True), (8, True)])
def test_ranks_share_gpt_osss_experts_without_widening_them(tmp_path, monkeypatch, exact_codes, count, in_runs):
    """`in_runs` stacks them as for a GPU."""
    sizes = {"hidden_size": 32, "intermediate_size": 2880, "num_local_experts": 3, "num_hidden_layers": 1}
    folder = save_random_model(tmp_path / "model", **GPT_OSS | sizes)
    x, batch = torch.arange(160.0).square().sin().view(5, 32), SimpleNamespace(view=SimpleNamespace(starts=[0, 5]))
    expected = load_oracle(save_mxfp4(folder)).model.layers[0].mlp(x[None])[0][0]
    files, total = files_of(folder), 0
    monkeypatch.setattr("treedraft.layers.moe.dispatch", SimpleNamespace(uses_triton=lambda tensor: in_runs))
    for index in range(count):
        checkpoint = files.checkpoint(CPU, torch.float32, torch.float32, TPGroup(index, count))
        moe = files.config.specs[0].mlp.load(checkpoint, "model.layers.0.mlp", 32)
        assert [down.matrix.group_size for down in moe._experts.down] == [32] * (1 if in_runs else 3)
        total += moe(x, batch, None)
    torch.testing.assert_close(total, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "saved"), [("gpt-oss", None), *((name, "float16") for name in ("gemma3", "gemma4", "granite", "glm4"))]
)
def test_a_gpu_gets_bfloat16(tmp_path, family, saved):
    """gpt-oss's configs name no type, and AWQ copies of the others name one that they overflow."""
    write_config(tmp_path, **FAMILIES[family] | ({"torch_dtype": saved} if saved else {}))
    assert choose_dtype(Options(), files_of(tmp_path, load_format="dummy"), torch.device("cuda")) == torch.bfloat16
    if saved:
        with pytest.raises(TreedraftError, match=r'can overflow float16\. Use dtype="bfloat16"'):
            eager_llm(tmp_path, load_format="dummy", dtype="float16")


def test_rounding_and_ignore_lists_spare_what_they_should(tmp_path):
    files = files_of(write_config(tmp_path, **GEMMA_MOE), load_format="dummy", quantization="int4")
    checkpoint = files.checkpoint(CPU, torch.float32, torch.float32)
    for router in ("router.proj", "mlp.router"):
        assert checkpoint.matrix(f"model.layers.0.{router}", 12, 128).is_plain
    assert checkpoint.matrix("model.embed_tokens_per_layer", 16, 128).values.bits == 8

    settings = {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 4}}}}
    settings["ignore"] = ["model.language_model.layers.0.mlp.up_proj"]
    files = files_of(write_config(tmp_path, "Gemma4", quantization_config=settings), load_format="dummy")
    checkpoint = files.checkpoint(CPU, torch.float32, torch.float32)
    modules = "mlp.up_proj", "router.proj", "mlp.gate_proj", "experts.0.up_proj"
    matrices = [checkpoint.matrix(f"model.layers.0.{module}", 32, 128) for module in modules]
    assert [isinstance(each.values, Grouped) for each in matrices] == [False, False, True, True]


@pytest.mark.parametrize("key", ["exclude_modules", "ignore"])
def test_random_weights_follow_modelopts_wildcards(tmp_path, key):
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4", key: ["model.language_model.layers.1.self_attn*"]}
    files = files_of(write_config(tmp_path, "Gemma4", quantization_config=settings), load_format="dummy")
    checkpoint = files.checkpoint(CPU, torch.float32, torch.float32)
    modules = "1.self_attn.q_proj", "10.self_attn.q_proj", "1.mlp.up_proj"
    assert [checkpoint.matrix(f"model.layers.{each}", 32, 128).is_plain for each in modules] == [True, False, False]


def test_gemmas_experts_quantised_one_by_one(tmp_path, exact_codes):
    """Tools that quantise them take their stacks apart."""
    folder = save_random_model(tmp_path / "model", wrapped=True, **GEMMA_MOE | {"num_experts": 4})
    oracle = load_oracle(folder)

    def take_apart(tensors):
        for owner in [name.removesuffix(".down_proj") for name in tensors if name.endswith("experts.down_proj")]:
            stacks = *tensors.pop(f"{owner}.gate_up_proj").chunk(2, 1), tensors.pop(f"{owner}.down_proj")
            for kind, stack in zip(("gate", "up", "down"), stacks, strict=True):
                tensors |= {f"{owner}.{index}.{kind}_proj.weight": each.clone() for index, each in enumerate(stack)}

    edit_tensors(folder, take_apart)
    values = load_file(save_quantised(folder, "compressed-tensors") / "model.safetensors")
    for name, parameter in oracle.named_parameters():
        owner, _, last = name.rpartition(".")
        if owner.endswith(".experts"):
            kinds = last.split("_")[:-1]
            rows = [values[f"{owner}.{index}.{kind}_proj.weight"] for index in range(4) for kind in kinds]
            parameter.data = torch.cat(rows).view_as(parameter)
        elif "language_model" in name:
            parameter.data = values[name]
    assert error_of(folder, oracle) < 1e-3


@pytest.mark.parametrize("family", ["gemma3", "phi3", "gpt-oss"])
def test_an_adapter_equals_its_merged_weights(tmp_path, gpt_oss, exact_codes, family):
    """In a wrapper, on fused matrices, and beside experts in MXFP4."""
    if family == "gpt-oss":
        base, plain = gpt_oss
    else:
        base = plain = save_random_model(tmp_path / "base", wrapped=family == "gemma3", **FAMILIES[family])
    oracle, factors, generator = load_oracle(plain), {}, torch.Generator().manual_seed(0)
    for name, module in oracle.named_modules():
        if re.search(r"\.(k|qkv|gate_up)_proj$", name):
            a, b = (torch.randn(2, side, generator=generator) / 8 for side in module.weight.shape[::-1])
            module.weight.data += 4 * b.T @ a
            factors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b.T.contiguous()}
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": 8}))
    save_file({f"base_model.model.{key}": each for key, each in factors.items()}, adapter / "adapter_model.safetensors")
    assert factors
    assert error_of(base, oracle, lora=adapter, max_model_len=128) < 1e-3


@pytest.mark.parametrize(
    ("settings", "overrides"),
    [
        (GEMMA3, {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        (GEMMA_SMALL | ROPES, {"text_config": {"rope_parameters": {"full_attention": {"rope_theta": 9.0}}}}),
        (FAMILIES["muse-glimmer"], {"output_multiplier": 0.3}),
        (FAMILIES["ministral3"], {"rope_theta": 9.0}),
    ],
    ids=["gemma3", "gemma4", "muse-glimmer", "ministral3"],
)
def test_the_peer_runs_the_same_wrapped_model_with_the_same_overrides(tmp_path, settings, overrides):
    folder = save_random_model(tmp_path, wrapped=True, **settings)
    peer = load_model(files_of(folder, config_overrides=overrides), CPU, torch.float32)
    assert error_of(folder, peer, config_overrides=overrides) < 1e-3
    assert (oracle_logprobs(peer, PROMPT) - oracle_logprobs(load_oracle(folder), PROMPT)).abs().max() > 0.03


def test_max_model_len_chooses_longropes_factors(tmp_path):
    folder, prompt = save_random_model(tmp_path, **PHI_MINI), random_prompt(260)
    assert files_of(folder).config.max_positions == 256
    assert error_of(folder, load_oracle(folder), prompt, max_model_len=300) < 1e-3


def test_a_wrappers_end_tokens_count_beside_its_texts(tmp_path):
    edit_json(write_config(tmp_path, wrapped=True, **GEMMA_MOE, eos_token_id=1) / "config.json", eos_token_id=[1, 106])
    assert files_of(tmp_path, load_format="dummy").eos_token_ids == {1, 106}
    assert files_of(tmp_path, load_format="dummy", config_overrides={"eos_token_id": 7}).eos_token_ids == {7}


def test_suppressed_tokens_are_a_default_bias(tmp_path):
    (write_config(tmp_path) / "generation_config.json").write_text('{"suppress_tokens": [7, 9]}')
    assert files_of(tmp_path).sampling_defaults == {"logit_bias": {7: -100, 9: -100}}


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4", {"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters"),
        ("granite4", {"layer_types": ["mamba", "attention"]}, "mamba"),
        ("granite4", {"num_local_experts": 4}, "num_local_experts"),
        ("granite4", {"position_embedding_type": "nope"}, "position_embedding_type"),
        ("smollm3", {"use_sliding_window": True}, "use_sliding_window"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("ministral3", {"model_type": "mistral4"}, "mistral4"),
        ("phi3", {"rope_scaling": {"type": "longrope", "long_factor": [1.0]}}, "long_factor"),
        ("llama", {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "full_attention layers"),
    ],
)
def test_what_would_not_be_followed_is_refused_by_name(tmp_path, family, changes, cause):
    with pytest.raises(TreedraftError, match=cause):
        _ = files_of(write_config(tmp_path, **FAMILIES[family] | changes), load_format="dummy").config
