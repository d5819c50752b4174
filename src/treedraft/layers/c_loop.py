"""Dense Llama layers in one call of C, which spares a small model's step on a CPU most of its calls from Python.

`kernels/cpu/layers.c` repeats `LlamaLayer`'s formula, so it runs only what is named here. A subclass, a wrapper or a
new field of a spec takes the loop in Python.
"""

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from treedraft.kernels.cpu.layers import DenseLayers, DenseWeights
from treedraft.kernels.cpu.linear import is_packed
from treedraft.kernels.tables import Weight
from treedraft.layers.attention import GQA, GQASpec
from treedraft.layers.base import ForwardBatch, Layer
from treedraft.layers.cache import PagedKV
from treedraft.layers.llama import LayerSpec, LlamaLayer
from treedraft.layers.mlp import MLP, MLPSpec

Loop = Callable[[Tensor, Sequence[ForwardBatch], PagedKV, Sequence[int]], dict[int, Tensor]]

_FOLLOWED: dict[type, set[str]] = {  # any other field must have its default
    LayerSpec: {"hidden_size", "eps", "attention", "mlp", "mlp_name"},
    GQASpec: {"num_heads", "num_kv_heads", "head_size", "rope", "window", "qk_norm", "qkv_bias", "output_bias"}
    | {"separate_kv", "scale"},
    MLPSpec: {"inner_size", "bias", "names"},
}


def c_loop(layers: Sequence[Layer]) -> Loop | None:
    """What does `Stack.forward`'s work, if C knows all of these layers, and they differ only in their windows."""
    known = [(layer, weights) for layer in layers if type(layer) is LlamaLayer and (weights := _weights(layer))]
    shapes = {layer.spec.with_attention(window=None) for layer, _ in known}
    if len(known) < len(layers) or len(shapes) > 1:
        return None
    run = DenseLayers([weights for _, weights in known], shapes.pop().eps)
    attentions = [layer.attention for layer, _ in known if isinstance(layer.attention, GQA)]
    specs, rotation = [each.kernel_spec for each in attentions], attentions[0].rotation
    kinds = list(map(specs.index, specs))  # the first layer that attends alike; specs are slow to hash

    def loop(hidden: Tensor, batches: Sequence[ForwardBatch], cache: PagedKV, keep: Sequence[int]) -> dict[int, Tensor]:
        keys = list(zip(kinds, batches, strict=True))
        prepared = {(kind, batch): batch.attention(specs[kind]) for kind, batch in set(keys)}
        passes, onward = [prepared[key] for key in keys], len(batches[-1].view.tokens)
        return run(hidden, cache.by_layer, cache.breaks, lambda first: rotation(batches[first]), passes, keep, onward)

    return loop


def _weights(layer: LlamaLayer) -> DenseWeights | None:
    attention, mlp, spec = layer.attention, layer.mlp, layer.spec
    if not (type(attention) is GQA and type(mlp) is MLP and all(map(_is_followed, (spec, spec.attention, spec.mlp)))):
        return None
    matrices = attention.qkv, attention.output, mlp.gate_up, mlp.down
    if not all(type(each) is Weight and is_packed(each) for each in matrices):
        return None
    if layer.input_norm is None or layer.input_norm.dtype != torch.float32 or layer.ranks.count > 1:
        return None
    return DenseWeights(matrices, (layer.input_norm, layer.mlp_norm, *(attention.qk_norm or (None, None))[:2]))


def _is_followed(spec: Any) -> bool:
    names = _FOLLOWED.get(type(spec), set())
    return all(field.name in names or getattr(spec, field.name) == field.default for field in fields(spec))
