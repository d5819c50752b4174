"""Gemma 4's text layers. Those with a window and those without differ in their heads and their RoPE."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import ClassVar

from treedraft.common import checks
from treedraft.kernels.tables import GEGLU, Routing
from treedraft.layers.attention import GQASpec
from treedraft.layers.mlp import MLPSpec
from treedraft.layers.moe import MoESpec
from treedraft.layers.rope import LAYER_TYPES, rope_settings
from treedraft.layers.sandwich import SandwichSpec
from treedraft.models.config import ModelConfig, layer_name
from treedraft.models.keys import Raw, is_on, positive, size_of
from treedraft.models.llama import Llama, gqa, windows_of, with_layer_types

_FULL, _SLIDING = LAYER_TYPES
_ROPES = {
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
}


class Gemma4(Llama):
    model_type = "gemma4_text"
    overflows_float16 = True
    defaults: ClassVar[Raw] = {
        **{"max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256},
        **{"head_dim": 256, "global_head_dim": 512, "num_key_value_heads": 4, "tie_word_embeddings": True},
    }

    def parse(self, raw: Raw) -> ModelConfig:
        config = super().parse(raw := {**self.defaults, **raw})
        checks.choice("hidden_activation", raw.get("hidden_activation", "gelu_pytorch_tanh"), ("gelu_pytorch_tanh",))
        if raw.get("use_bidirectional_attention") not in (None, "vision"):
            checks.refuse("use_bidirectional_attention", raw["use_bidirectional_attention"], 'null or "vision"')
        inputs = _input_size(raw)
        if inputs and size_of(raw, "vocab_size_per_layer_input", config.vocab_size) != config.vocab_size:
            checks.refuse("vocab_size_per_layer_input", raw["vocab_size_per_layer_input"], "equal to vocab_size")
        shared = [index for index, spec in enumerate(config.specs) if "self_attn.k_proj" not in spec.matrices()]
        return replace(
            config,
            embedding_scale=config.hidden_size**0.5,
            layer_input_size=inputs,
            logit_cap=raw.get("final_logit_softcapping") and positive(raw, "final_logit_softcapping"),
            spare=tuple(f"{layer_name(index)}.self_attn.{name}_" for index in shared for name in "kv"),
        )

    def specs(self, raw: Raw, hidden: int, eps: float, count: int) -> Iterator[SandwichSpec]:
        experts, inputs = _experts(raw), _input_size(raw)
        for attention in _attentions(raw, count):
            is_wide = attention.shared_with is not None and is_on(raw, "use_double_wide_mlp")
            mlp = MLPSpec(size_of(raw, "intermediate_size") * (2 if is_wide else 1), activation=GEGLU)
            spec = SandwichSpec(hidden, eps, attention, mlp, post_eps=eps, input_size=inputs, is_scaled=True)
            yield replace(spec, mlp=experts, dense=mlp) if experts else spec


class Gemma4Unified(Gemma4):
    model_type = "gemma4_unified_text"
    defaults: ClassVar[Raw] = {
        **Gemma4.defaults,
        **{"max_position_embeddings": 262144, "sliding_window": 1024, "hidden_size_per_layer_input": 0},
    }


def _input_size(raw: Raw) -> int:
    return checks.integer("hidden_size_per_layer_input", raw["hidden_size_per_layer_input"] or 0, 0)


def _attentions(raw: Raw, count: int) -> list[GQASpec]:
    """A layer that shares reads the last layer of its kind that does not."""
    size_of(raw, "sliding_window")  # with none, no layer would have the windows' heads
    windows = [*windows_of(with_layer_types(raw, count, 6), count)[:-1], None]  # transformers makes the last full
    full = [index for index, window in enumerate(windows) if window is None]
    by_window = {window: _attention(raw, window, full) for window in set(windows)}
    own = count - checks.integer("num_kv_shared_layers", raw.get("num_kv_shared_layers") or 0, 0, count)
    sources = {window: index for index, window in enumerate(windows[:own])}
    if sources.keys() != by_window.keys():
        checks.refuse("num_kv_shared_layers", count - own, "few enough to leave a layer of each type unshared")
    return [
        by_window[window] if index < own else replace(by_window[window], shared_with=sources[window])
        for index, window in enumerate(windows)
    ]


def _attention(raw: Raw, window: int | None, full_layers: list[int]) -> GQASpec:
    kind, ropes = _SLIDING if window else _FULL, rope_settings(raw) or _ROPES
    if ropes.keys() != _ROPES.keys():
        checks.refuse("rope_parameters", ropes, f"a mapping with settings for each of {_FULL} and {_SLIDING}")
    sizes, is_tied = {} if window else _full_sizes(raw, full_layers), not window and is_on(raw, "attention_k_eq_v")
    spec = gqa({**raw, **sizes, "rope_parameters": ropes[kind]})
    return replace(spec, window=window, scale=1.0, qk_norm=True, value_norm=True, keys_as_values=is_tied)


def _full_sizes(raw: Raw, layers: list[int]) -> Raw:
    """What the layers without a window have otherwise. transformers saves that for each of them."""
    if (given := raw.get("per_layer_config")) is None:
        heads = raw.get("num_global_key_value_heads") if is_on(raw, "attention_k_eq_v") else None
        return {"head_dim": raw["global_head_dim"]} | ({"num_key_value_heads": heads} if heads else {})
    entries = list(given.values()) if isinstance(given, Mapping) else [None]
    sizes = entries[0] if entries else {}
    is_known = isinstance(sizes, Mapping) and sizes.keys() <= {"head_dim", "num_key_value_heads"}
    named = is_known and {str(key).lstrip("0") for key in given} == {str(layer).lstrip("0") for layer in layers}
    if entries and not (named and entries.count(sizes) == len(entries)):
        checks.refuse("per_layer_config", given, f"one head_dim and num_key_value_heads for all {_FULL} layers")
    return sizes or {}


def _experts(raw: Raw) -> MoESpec | None:
    if not is_on(raw, "enable_moe_block"):
        return None
    routed = size_of(raw, "num_experts")
    routing = Routing(routed, checks.integer("top_k_experts", raw.get("top_k_experts"), 1, routed), True)
    names = {"router_name": "router.proj", "scales_name": "router.per_expert_scale"}
    return MoESpec(routing, size_of(raw, "moe_intermediate_size"), bias=False, activation=GEGLU, **names)
