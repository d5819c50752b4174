"""Reading and overriding the keys of config.json that architectures have in common."""

from collections.abc import Collection, Mapping
from typing import Any

from treedraft.common import checks
from treedraft.errors import TreedraftError
from treedraft.layers.rope import ROPE_KEYS, check_rope_overrides, rope_settings
from treedraft.models.config import ModelConfig

Raw = Mapping[str, Any]

MAX_LAYERS = 4096
_OPTIONAL_KEYS = {
    *("attention_bias", "dtype", "eos_token_id", "head_dim", "layer_types", "max_position_embeddings"),
    *("max_window_layers", "mlp_bias", "num_key_value_heads", "rms_norm_eps", "sliding_window"),
    *("architectures", "model_type", "tie_word_embeddings", "torch_dtype", "use_sliding_window", *ROPE_KEYS),
    *("num_nextn_predict_layers", "mtp_num_hidden_layers", "quantization_config", "rope_interleave"),
}


def with_overrides(raw: Raw, overrides: Raw | None, option: str, optional: Collection[str] = ()) -> dict[str, Any]:
    """The config with overrides applied, whichever way each of the two spells RoPE."""
    raw, overrides = _of_text(raw), _of_text(overrides or {})
    for key in overrides.keys() - raw.keys() - _OPTIONAL_KEYS - set(optional):
        raise TreedraftError(f"{option} sets {key!r}, which this model does not use. Check the spelling.")
    merged = {key: value for key, value in {**raw, **overrides}.items() if key not in ROPE_KEYS}
    if "torch_dtype" in overrides:  # the older spelling, which a saved `dtype` would hide
        merged["dtype"] = overrides.get("dtype", overrides["torch_dtype"])
    rope = rope_settings(overrides, rope_settings(raw))
    check_rope_overrides(overrides, rope, option)
    return merged | {"rope_parameters": rope}


def _of_text(raw: Raw) -> Raw:
    """A vision wrapper's config, with its language model's keys on top. Gemma's names a turn's end only outside."""
    if not isinstance(text := raw.get("text_config"), Mapping):
        return raw
    outer = {key: value for key, value in raw.items() if key not in ("text_config", "vision_config")}
    wrappers = {key: raw[key] for key in ("architectures", "tie_word_embeddings") if raw.get(key)}
    if len(ends := [each["eos_token_id"] for each in (raw, text) if each.get("eos_token_id") is not None]) > 1:
        wrappers["eos_token_id"] = [end for each in ends for end in (each if isinstance(each, list) else [each])]
    return outer | {key: value for key, value in text.items() if value is not None or key not in outer} | wrappers


def check_switched_on(config: ModelConfig, overrides: Raw, name: str) -> None:
    """Refuses an override that asks for a feature which the model then lacks, as only some families have each."""
    fields = {"attention_bias": "qkv_bias", "mlp_bias": "bias", "rope_interleave": "interleaved"}
    parts = [part for spec in config.specs for part in (spec.attention, spec.mlp)]
    for key, field in (fields | dict.fromkeys(("sliding_window", "use_sliding_window"), "window")).items():
        if overrides.get(key) and not any(getattr(part, field, None) for part in parts):
            remedy = " Llama has no windows, nor Qwen without use_sliding_window." if "window" in key else ""
            raise TreedraftError(f"The override of {key!r} has no effect on {name}. Leave it out.{remedy}")


def architecture_of(raw: Raw) -> str | None:
    names = raw.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else None


def check_not_next_n(raw: Raw, name: str) -> None:
    if (architecture_of(raw) or "").endswith("NextN"):
        raise TreedraftError(
            f"{name} is a stand-alone NextN folder, a copy of a model's MTP layer. "
            'Give the whole model, with draft="mtp", which reads that layer from the model\'s own files.'
        )


def is_on(raw: Raw, key: str) -> bool:
    return raw.get(key) is not None and checks.flag(key, raw[key])


def positive(raw: Raw, key: str) -> float:
    return checks.number(key, raw.get(key), 0, 1e30, above=True)


def size_of(raw: Raw, key: str, default: int | None = None) -> int:
    return checks.integer(key, default if raw.get(key) is None else raw[key], 1)


def check_off(raw: Raw, *keys: str) -> None:
    """For features that transformers has, and no layer here."""
    for key in filter(raw.get, keys):
        checks.refuse(key, raw[key], "left out or switched off, as it is not supported")
