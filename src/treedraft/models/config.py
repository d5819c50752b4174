"""From config.json to the numbers that define a decoder."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from treedraft import checks
from treedraft.errors import TreedraftError
from treedraft.kernels.tables import AttentionSpec, Rope
from treedraft.models.rope import ROPE_KEYS, check_rope_overrides, make_rope, rope_settings

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
ARCHITECTURES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
}
# What transformers assumes for keys that a config leaves out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128},
}
_OPTIONAL_KEYS = {
    *("attention_bias", "dtype", "eos_token_id", "head_dim", "layer_types", "max_position_embeddings"),
    *("max_window_layers", "mlp_bias", "num_key_value_heads", "rms_norm_eps", "sliding_window"),
    *("architectures", "model_type", "tie_word_embeddings", "torch_dtype", "use_sliding_window", *ROPE_KEYS),
}


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    windows: tuple[int | None, ...]  # one for each layer
    rope: Rope
    max_positions: int
    eps: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norms: bool
    tied_head: bool
    stored_dtype: torch.dtype

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    def with_window(self, window: int | None) -> "ModelConfig":
        """With this window in every layer, if one is given."""
        return self if window is None else replace(self, windows=(window,) * self.num_layers)

    def attention_spec(self, layer: int, first_key: int = 0) -> AttentionSpec:
        size, group = self.head_size, self.num_heads // self.num_kv_heads
        return AttentionSpec(self.num_kv_heads, group, size, size, size, size**-0.5, self.windows[layer], first_key)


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


def architecture_of(raw: Mapping[str, Any]) -> str | None:
    names = raw.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else None


def parse_decoder(raw: Mapping[str, Any], name: str) -> ModelConfig:
    """The config of a whole language model."""
    architecture = architecture_of(raw)
    family = ARCHITECTURES.get(architecture) if architecture else raw.get("model_type")
    if family not in ARCHITECTURES.values():
        found = architecture or raw.get("model_type")
        raise TreedraftError(
            f"{name} has the architecture {found}, which is not supported. Use {', '.join(ARCHITECTURES)}."
        )
    try:
        return parse_layers(raw, str(family))
    except TreedraftError as error:
        raise TreedraftError(f"The config of {name} cannot be used: {error}") from None


def parse_layers(raw: Mapping[str, Any], family: str) -> ModelConfig:
    """The config of a stack of layers of one of the known families."""
    raw = _DEFAULTS[family] | dict(raw)
    if quantization := raw.get("quantization_config"):
        method = (
            quantization.get("quant_method", "an unnamed method") if isinstance(quantization, dict) else quantization
        )
        raise TreedraftError(f"it is quantised with {method}. Use a bfloat16, float16 or float32 checkpoint.")
    checks.choice("hidden_act", raw.get("hidden_act", "silu"), ("silu", "swish"))

    def size(key: str, default: int | None = None) -> int:
        return checks.integer(key, default if raw.get(key) is None else raw[key], 1)

    hidden_size, num_heads = size("hidden_size"), size("num_attention_heads")
    num_kv_heads, head_size = size("num_key_value_heads", num_heads), size("head_dim", hidden_size // num_heads)
    if num_heads % num_kv_heads:
        checks.refuse("num_key_value_heads", num_kv_heads, f"a divisor of num_attention_heads ({num_heads})")
    if head_size % 2 or head_size > 128:
        checks.refuse("head_dim", head_size, "even and at most 128")
    rope, max_positions = make_rope(rope_settings(raw), head_size, size("max_position_embeddings"))
    attention_bias = family in ("llama", "qwen3") and is_on(raw, "attention_bias")
    return ModelConfig(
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
        head_norms=family == "qwen3",
        tied_head=is_on(raw, "tie_word_embeddings"),
        stored_dtype=DTYPES.get(str(raw.get("dtype") or raw.get("torch_dtype")), torch.float32),
    )


def is_on(raw: Mapping[str, Any], key: str) -> bool:
    return raw.get(key) is not None and checks.flag(key, raw[key])


def _windows(raw: Mapping[str, Any], family: str, num_layers: int) -> tuple[int | None, ...]:
    enabled = family == "mistral" or (family != "llama" and is_on(raw, "use_sliding_window"))
    if not enabled or raw["sliding_window"] is None:
        return (None,) * num_layers
    window = checks.integer("sliding_window", raw["sliding_window"], 1)
    if kinds := raw.get("layer_types"):
        if not isinstance(kinds, list) or len(kinds) != num_layers:
            checks.refuse("layer_types", kinds, f"a list of {num_layers} entries")
        known = ("full_attention", "sliding_attention")
        return tuple(window if checks.choice("A layer type", kind, known) == known[1] else None for kind in kinds)
    first = 0 if family == "mistral" else checks.integer("max_window_layers", raw.get("max_window_layers", 28), 0)
    return tuple(window if layer >= first else None for layer in range(num_layers))
