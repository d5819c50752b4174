"""From config.json to the numbers that define a decoder."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from treedraft import checks
from treedraft.errors import TreedraftError
from treedraft.kernels.tables import Routing
from treedraft.layers.rope import ROPE_KEYS, check_rope_overrides, latent_gain, make_rope, rope_settings
from treedraft.limits import SCALE_GRAIN
from treedraft.models.config import ExpertsConfig, LatentConfig, ModelConfig

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
ARCHITECTURES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
    "DeepseekV3ForCausalLM": "deepseek_v3",
}
RUNNABLE = "Use a 16-bit, float32 or block-scaled FP8 checkpoint."
# What transformers assumes for keys that a config leaves out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128},
    "qwen3_moe": {"max_position_embeddings": 32768, "num_key_value_heads": 4, "sliding_window": 4096},
    "deepseek_v3": {
        **{"max_position_embeddings": 4096, "q_lora_rank": 1536, "rope_interleave": True, "norm_topk_prob": True},
        **{"n_shared_experts": 1, "first_k_dense_replace": 3, "routed_scaling_factor": 2.5},
        **{"n_group": 8, "topk_group": 4},
    },
}
_OPTIONAL_KEYS = {
    *("attention_bias", "dtype", "eos_token_id", "head_dim", "layer_types", "max_position_embeddings"),
    *("max_window_layers", "mlp_bias", "num_key_value_heads", "rms_norm_eps", "sliding_window"),
    *("architectures", "model_type", "tie_word_embeddings", "torch_dtype", "use_sliding_window", *ROPE_KEYS),
    *("num_nextn_predict_layers", "quantization_config", "rope_interleave"),
}


def with_overrides(
    raw: Mapping[str, Any], overrides: Mapping[str, Any] | None, option: str, optional: Collection[str] = ()
) -> dict[str, Any]:
    """The config with overrides applied, whichever way each of the two spells RoPE."""
    overrides = overrides or {}
    for key in overrides.keys() - raw.keys() - _OPTIONAL_KEYS - set(optional):
        raise TreedraftError(f"{option} sets {key!r}, which this model does not use. Check the spelling.")
    merged = {key: value for key, value in {**raw, **overrides}.items() if key not in ROPE_KEYS}
    if "torch_dtype" in overrides:  # the older spelling, which a saved `dtype` would hide
        merged["dtype"] = overrides.get("dtype", overrides["torch_dtype"])
    rope = rope_settings(overrides, rope_settings(raw))
    check_rope_overrides(overrides, rope, option)
    return merged | {"rope_parameters": rope}


def check_switched_on(config: ModelConfig, overrides: Mapping[str, Any], name: str) -> None:
    """Refuses an override that asks for a feature which the model then lacks, as only some families have each."""
    features = {
        "attention_bias": config.qkv_bias,
        "mlp_bias": config.mlp_bias,
        "rope_interleave": config.latent,
        "sliding_window": any(config.windows),
        "use_sliding_window": any(config.windows),
    }
    for key, is_present in features.items():
        if overrides.get(key) and not is_present:
            remedy = " Only Mistral has windows, and Qwen with use_sliding_window." if "window" in key else ""
            raise TreedraftError(f"The override of {key!r} has no effect on {name}. Leave it out.{remedy}")


def architecture_of(raw: Mapping[str, Any]) -> str | None:
    names = raw.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else None


def check_not_next_n(raw: Mapping[str, Any], name: str) -> None:
    if (architecture_of(raw) or "").endswith("NextN"):
        raise TreedraftError(
            f"{name} is a stand-alone NextN folder, a copy of a model's MTP layer. "
            'Give the whole model, with draft="mtp", which reads that layer from the model\'s own files.'
        )


def parse_decoder(raw: Mapping[str, Any], name: str) -> ModelConfig:
    """The config of a whole language model."""
    architecture = architecture_of(raw)
    check_not_next_n(raw, name)
    family = ARCHITECTURES.get(architecture) if architecture else raw.get("model_type")
    if family not in ARCHITECTURES.values():
        found = architecture or raw.get("model_type")
        raise TreedraftError(
            f"{name} has the architecture {found}, which is not supported. Use {', '.join(ARCHITECTURES)}. "
            "If it is a drafter, give it as draft."
        )
    try:
        return parse_layers(raw, str(family))
    except TreedraftError as error:
        raise TreedraftError(f"The config of {name} cannot be used: {error}") from None


def parse_layers(raw: Mapping[str, Any], family: str) -> ModelConfig:
    """The config of a stack of layers of one of the known families."""
    raw = _DEFAULTS[family] | dict(raw)
    is_fp8, is_latent = fp8_block(raw) is not None, family == "deepseek_v3"
    if is_latent:
        raw |= {"num_key_value_heads": 1, "head_dim": _size(raw, "qk_rope_head_dim")}
    checks.choice("hidden_act", raw.get("hidden_act", "silu"), ("silu", "swish"))
    size = partial(_size, raw)
    hidden_size, num_heads = size("hidden_size"), size("num_attention_heads")
    num_kv_heads, head_size = size("num_key_value_heads", num_heads), size("head_dim", hidden_size // num_heads)
    if num_heads % num_kv_heads:
        checks.refuse("num_key_value_heads", num_kv_heads, f"a divisor of num_attention_heads ({num_heads})")
    if head_size % 2 or head_size > 128:
        checks.refuse("head_dim", head_size, "even and at most 128")
    rope, max_positions = make_rope(rope_settings(raw), head_size, size("max_position_embeddings"))
    attention_bias = family not in ("mistral", "qwen2") and is_on(raw, "attention_bias")
    config = ModelConfig(
        vocab_size=size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=size("intermediate_size"),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_size=head_size,
        windows=_windows(raw, family, size("num_hidden_layers")),
        rope=rope,
        max_positions=max_positions,
        eps=checks.number("rms_norm_eps", raw.get("rms_norm_eps", 1e-6), 0, 1),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and is_on(raw, "mlp_bias"),
        qk_norm=family in ("qwen3", "qwen3_moe"),
        tied_head=is_on(raw, "tie_word_embeddings"),
        stored_dtype=DTYPES.get(str(raw.get("dtype") or raw.get("torch_dtype")), torch.float32),
        is_fp8=is_fp8,
    )
    if is_latent:
        num_mtp_layers = raw.get("num_nextn_predict_layers", raw.get("num_mtp_layers", 1)) or 0
        num_mtp_layers = checks.integer("num_nextn_predict_layers", num_mtp_layers, 0)
        return replace(config, latent=_latent(raw), experts=_deepseek_experts(raw), num_mtp_layers=num_mtp_layers)
    return replace(config, experts=_qwen_experts(raw)) if family == "qwen3_moe" else config


def fp8_block(raw: Mapping[str, Any]) -> tuple[int, int] | None:
    """The rows and columns that share a scale, if the checkpoint is quantised."""
    # The second is MLX's key, and the third an older one of compressed-tensors.
    if not (settings := raw.get("quantization_config") or raw.get("quantization") or raw.get("compression_config")):
        return None
    method = settings.get("quant_method", "an unnamed method") if isinstance(settings, dict) else settings
    block = settings.get("weight_block_size") if isinstance(settings, dict) else None
    if method != "fp8" or block is None:
        detail = "fp8 without block scales" if method == "fp8" else method
        raise TreedraftError(f"it is quantised with {detail}. {RUNNABLE}")
    checks.choice("The FP8 format", settings.get("fmt", "e4m3"), ("e4m3",))
    if (
        not isinstance(block, list)
        or len(block) != 2
        or not all(size in range(0, 2**16, SCALE_GRAIN)[1:] for size in block)
    ):
        checks.refuse("weight_block_size", block, f"two multiples of {SCALE_GRAIN}")
    return int(block[0]), int(block[1])


def is_on(raw: Mapping[str, Any], key: str) -> bool:
    return raw.get(key) is not None and checks.flag(key, raw[key])


def _size(raw: Mapping[str, Any], key: str, default: int | None = None) -> int:
    return checks.integer(key, default if raw.get(key) is None else raw[key], 1)


def _latent(raw: Mapping[str, Any]) -> LatentConfig:
    rank, nope_dim = _size(raw, "kv_lora_rank"), _size(raw, "qk_nope_head_dim")
    if rank > 128 and rank % 128:
        checks.refuse("kv_lora_rank", rank, "at most 128, or a multiple of that")
    return LatentConfig(
        query_rank=None if raw["q_lora_rank"] is None else _size(raw, "q_lora_rank"),
        rank=rank,
        nope_dim=nope_dim,
        value_size=_size(raw, "v_head_dim"),
        interleaved=is_on(raw, "rope_interleave"),
        scale=(nope_dim + raw["head_dim"]) ** -0.5 * latent_gain(rope_settings(raw)) ** 2,
    )


def _deepseek_experts(raw: Mapping[str, Any]) -> ExpertsConfig:
    checks.choice("scoring_func", raw.get("scoring_func", "sigmoid"), ("sigmoid",))
    checks.choice("topk_method", raw.get("topk_method", "noaux_tc"), ("noaux_tc",))
    checks.integer("moe_layer_freq", raw.get("moe_layer_freq", 1), 1, 1)
    routed, groups = _size(raw, "n_routed_experts"), _size(raw, "n_group", 1)
    if routed % groups or routed < 2 * groups:
        checks.refuse("n_group", groups, f"a divisor of n_routed_experts ({routed}) that leaves two in a group")
    kept_groups = checks.integer("topk_group", raw["topk_group"] or groups, 1, groups)
    routing = Routing(
        routed,
        checks.integer("num_experts_per_tok", raw.get("num_experts_per_tok"), 1, routed // groups * kept_groups),
        is_on(raw, "norm_topk_prob"),
        softmax=False,
        shared=checks.integer("n_shared_experts", raw["n_shared_experts"] or 0, 0),
        groups=groups,
        kept_groups=kept_groups,
        scale=checks.number("routed_scaling_factor", raw["routed_scaling_factor"], 0, 1e30),
    )
    num_dense = checks.integer("first_k_dense_replace", raw["first_k_dense_replace"], 0, 2**16)
    return ExpertsConfig(routing, _size(raw, "moe_intermediate_size"), frozenset(range(num_dense)))


def _qwen_experts(raw: Mapping[str, Any]) -> ExpertsConfig:
    routed = _size(raw, "num_experts", raw.get("num_local_experts"))
    chosen = checks.integer("num_experts_per_tok", raw.get("num_experts_per_tok"), 1, routed)
    step, named = _size(raw, "decoder_sparse_step", 1), raw.get("mlp_only_layers") or []
    if not isinstance(named, list):
        checks.refuse("mlp_only_layers", named, "a list of layer ids")
    dense = frozenset(layer for layer in range(raw["num_hidden_layers"]) if layer in named or (layer + 1) % step)
    routing = Routing(routed, chosen, is_on(raw, "norm_topk_prob"))
    return ExpertsConfig(routing, _size(raw, "moe_intermediate_size"), dense)


def _windows(raw: Mapping[str, Any], family: str, num_layers: int) -> tuple[int | None, ...]:
    enabled = family == "mistral" or (family.startswith("qwen") and is_on(raw, "use_sliding_window"))
    if not enabled or raw["sliding_window"] is None:
        return (None,) * num_layers
    window = checks.integer("sliding_window", raw["sliding_window"], 1)
    if kinds := raw.get("layer_types"):
        if not isinstance(kinds, list) or len(kinds) != num_layers:
            checks.refuse("layer_types", kinds, f"a list of {num_layers} entries")
        known = ("full_attention", "sliding_attention")
        return tuple(window if checks.choice("A layer type", kind, known) == known[1] else None for kind in kinds)
    first = 0
    if family in ("qwen2", "qwen3"):
        first = checks.integer("max_window_layers", raw.get("max_window_layers", 28), 0)
    return tuple(window if layer >= first else None for layer in range(num_layers))
