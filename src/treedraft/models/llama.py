"""Llama, and the dense families that differ from it by a few fields."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import torch

from treedraft.common import checks
from treedraft.layers.attention import GQASpec
from treedraft.layers.base import Layer
from treedraft.layers.llama import LayerSpec, LlamaLayer
from treedraft.layers.mla import MLASpec
from treedraft.layers.mlp import MLPSpec
from treedraft.layers.moe import MoESpec
from treedraft.layers.rope import LAYER_TYPES, RopeSpec, make_rope, rope_settings
from treedraft.layers.sandwich import SandwichLayer, SandwichSpec
from treedraft.models.config import ModelConfig
from treedraft.models.keys import MAX_LAYERS, Raw, is_on, size_of
from treedraft.weights.checkpoint import DTYPES, Checkpoint
from treedraft.weights.fused import Split, each_expert


class Llama:
    model_type = "llama"
    overflows_float16 = False
    reads_mlp_bias = True  # the key, which transformers passes over in most families
    defaults: ClassVar[Raw] = {"max_position_embeddings": 2048}  # what transformers assumes for keys that are left out

    def parse(self, raw: Raw) -> ModelConfig:
        raw = {**self.defaults, **raw}
        checks.choice("hidden_act", raw.get("hidden_act", "silu"), ("silu", "swish"))
        hidden, eps = size_of(raw, "hidden_size"), checks.number("rms_norm_eps", raw.get("rms_norm_eps", 1e-6), 0, 1)
        count = checks.integer("num_hidden_layers", raw.get("num_hidden_layers"), 1, MAX_LAYERS)
        specs = tuple(self.specs(raw, hidden, eps, count))
        stored = DTYPES.get(str(raw.get("dtype") or raw.get("torch_dtype")), torch.float32)
        stored = torch.bfloat16 if stored == torch.float16 and self.overflows_float16 else stored
        is_tied = is_on(raw, "tie_word_embeddings")
        return ModelConfig(self, size_of(raw, "vocab_size"), hidden, eps, specs, is_tied, stored, self.split(raw))

    def split(self, raw: Raw) -> Split:
        return each_expert

    def layer(self, checkpoint: Checkpoint, prefix: str, spec: LayerSpec) -> Layer:
        if isinstance(spec, SandwichSpec):
            return SandwichLayer(checkpoint, prefix, spec)
        return LlamaLayer(checkpoint, prefix, spec)

    def specs(self, raw: Raw, hidden: int, eps: float, count: int) -> Iterator[LayerSpec]:
        attention = self.attention(raw)
        for index, window in enumerate(self.windows(raw, count)):
            yield LayerSpec(hidden, eps, replace(attention, window=window), self.mlp(raw, index))

    def attention(self, raw: Raw) -> GQASpec | MLASpec:
        return gqa(raw)

    def mlp(self, raw: Raw, layer: int) -> MLPSpec | MoESpec:
        return MLPSpec(size_of(raw, "intermediate_size"), self.reads_mlp_bias and is_on(raw, "mlp_bias"))

    def windows(self, raw: Raw, num_layers: int) -> list[int | None]:
        return [None] * num_layers


class Mistral(Llama):
    model_type = "mistral"
    reads_mlp_bias = False
    defaults: ClassVar[Raw] = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}

    def attention(self, raw: Raw) -> GQASpec:
        return replace(gqa(raw), qkv_bias=False, output_bias=False)

    def windows(self, raw: Raw, num_layers: int) -> list[int | None]:
        return windows_of(raw, num_layers, 0)


class Qwen2(Llama):
    model_type = "qwen2"
    reads_mlp_bias = False
    defaults: ClassVar[Raw] = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}

    def attention(self, raw: Raw) -> GQASpec:
        return replace(gqa(raw), qkv_bias=True, output_bias=False)

    def windows(self, raw: Raw, num_layers: int) -> list[int | None]:
        if not is_on(raw, "use_sliding_window"):
            return [None] * num_layers
        return windows_of(raw, num_layers, raw.get("max_window_layers", 28))


class Qwen3(Qwen2):
    model_type = "qwen3"
    defaults: ClassVar[Raw] = {**Qwen2.defaults, "head_dim": 128}

    def attention(self, raw: Raw) -> GQASpec:
        return replace(gqa(raw), qk_norm=True)


def gqa(raw: Raw, share: float | None = None) -> GQASpec:
    (heads, kv_heads, size), bias = head_counts(raw), is_on(raw, "attention_bias")
    rope = rope_of(raw, size, share)
    return GQASpec(num_heads=heads, num_kv_heads=kv_heads, head_size=size, rope=rope, qkv_bias=bias, output_bias=bias)


def head_counts(raw: Raw) -> tuple[int, int, int]:
    """Heads, KV heads, and the size of each."""
    heads = size_of(raw, "num_attention_heads")
    kv_heads, size = size_of(raw, "num_key_value_heads", heads), size_of(raw, "head_dim", raw["hidden_size"] // heads)
    if heads % kv_heads:
        checks.refuse("num_key_value_heads", kv_heads, f"a divisor of num_attention_heads ({heads})")
    if size % 2 or (size > 128 and size not in (256, 512)):
        checks.refuse("head_dim", size, "256, 512, or even and at most 128")
    return heads, kv_heads, size


def rope_of(raw: Raw, size: int, share: float | None = None) -> RopeSpec:
    """A family in which a part of each head may rotate gives its usual `share`."""
    settings = rope_settings(raw)
    if share is not None:
        share = checks.number("partial_rotary_factor", settings.pop("partial_rotary_factor", share), 0, 1, above=True)
        if not int(size * share) or int(size * share) % 2:
            checks.refuse("partial_rotary_factor", share, f"such that an even number of a head's {size} values rotate")
    return make_rope(settings, int(size * (share or 1)), size_of(raw, "max_position_embeddings"))


def with_layer_types(raw: Raw, num_layers: int, period: int, shift: int = 0) -> Raw:
    """Unless it says otherwise, the last layer of each period sees everything, and the others have windows."""
    kinds = [LAYER_TYPES[(layer + 1 + shift) % period > 0] for layer in range(num_layers)]
    return {**raw, "layer_types": raw.get("layer_types") or kinds}


def windows_of(raw: Raw, num_layers: int, first: Any = 0) -> list[int | None]:
    """For the layers that `layer_types` names, or else for those from the `first` on."""
    if raw["sliding_window"] is None:
        return [None] * num_layers
    window = checks.integer("sliding_window", raw["sliding_window"], 1)
    if kinds := raw.get("layer_types"):
        if not isinstance(kinds, list) or len(kinds) != num_layers:
            checks.refuse("layer_types", kinds, f"a list of {num_layers} entries")
        return [
            None if checks.choice("A layer type", kind, LAYER_TYPES) == LAYER_TYPES[0] else window for kind in kinds
        ]
    return [window if layer >= checks.integer("max_window_layers", first, 0) else None for layer in range(num_layers)]
