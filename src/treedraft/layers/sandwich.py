"""Gemma's layer, with a norm before and after each of attention and the MLP, and what Gemma 4 adds to it."""

from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from treedraft import kernels
from treedraft.layers.base import ForwardBatch
from treedraft.layers.layer_inputs import LayerInputGate
from treedraft.layers.llama import LayerSpec
from treedraft.layers.mlp import MLPSpec
from treedraft.layers.moe import MoESpec
from treedraft.weights.checkpoint import Checkpoint

NORMS = "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"


@dataclass(frozen=True, kw_only=True)
class SandwichSpec(LayerSpec):
    post_eps: float  # of the norms after attention and the MLP
    norm_names: tuple[str, str, str, str] = NORMS
    dense: MLPSpec | None = None  # which runs beside the experts, if `mlp` has them
    input_size: int = 0  # of the layer's own input
    is_scaled: bool = False  # whether its result is multiplied by `layer_scalar`

    @classmethod
    def of(cls, spec: LayerSpec, **changes: Any) -> Self:
        return replace(cls(**vars(spec), post_eps=spec.eps), **changes)

    def matrices(self) -> dict[str, tuple[int, int]]:
        matrices = super().matrices() | LayerInputGate.matrices(self.hidden_size, self.input_size)
        if self.dense is None:
            return matrices
        dense = {f"mlp.{name}": sides for name, sides in self.dense.matrices(self.hidden_size).items()}
        return {name.removeprefix("mlp."): sides for name, sides in matrices.items()} | dense

    def sharded_sizes(self, num_ranks: int) -> dict[str, int]:
        return super().sharded_sizes(num_ranks) | (self.dense.sharded_sizes() if self.dense else {})


class SandwichLayer:
    def __init__(self, checkpoint: Checkpoint, prefix: str, spec: SandwichSpec) -> None:
        self.spec, self._ranks, hidden = spec, checkpoint.ranks, spec.hidden_size
        self._norms = [checkpoint.norm(f"{prefix}.{name}", hidden, spec.norm_offset) for name in spec.norm_names]
        self.attention = spec.attention.load(checkpoint, f"{prefix}.self_attn", hidden, spec.eps)
        self._mlp = (spec.dense or spec.mlp).load(checkpoint, f"{prefix}.mlp", hidden)
        self._experts = _ExpertsBeside(checkpoint, prefix, spec) if spec.dense else None
        self._gate = LayerInputGate(checkpoint, prefix, hidden, spec.input_size, spec.eps) if spec.input_size else None
        self._scalar = checkpoint.gains(f"{prefix}.layer_scalar", 1) if spec.is_scaled else None
        self.cache_spec = self.attention.cache_spec

    def __call__(self, hidden: Tensor, batch: ForwardBatch, cache: Any) -> Tensor:
        spec, total, norms = self.spec, self._ranks.all_reduce, self._norms
        y = total(self.attention(kernels.rms_norm(hidden, norms[0], spec.eps), batch, cache, None))
        hidden = kernels.rms_norm(y, norms[1], spec.post_eps, batch.onward(hidden))
        y = total(self._mlp(kernels.rms_norm(hidden, norms[2], spec.eps), batch, None))
        if self._experts:
            y = self._experts(hidden, batch, y)
        if self._gate is None:
            return kernels.rms_norm(y, norms[3], spec.post_eps, hidden, self._scalar)
        return self._gate(kernels.rms_norm(y, norms[3], spec.post_eps, hidden), batch.layer_input, self._scalar)


class _ExpertsBeside:
    """They and their router read the residual stream through norms of their own."""

    def __init__(self, checkpoint: Checkpoint, prefix: str, spec: SandwichSpec) -> None:
        assert isinstance(spec.mlp, MoESpec)
        self._eps, self._ranks, hidden = spec.eps, checkpoint.ranks, spec.hidden_size
        self._moe = spec.mlp.load(checkpoint, prefix, hidden)
        self._router_norm = checkpoint.gains(f"{prefix}.router.scale", hidden) * hidden**-0.5
        self._before, self._after_dense, self._after = (
            checkpoint.norm(f"{prefix}.{name}", hidden) for name in (f"{NORMS[2]}_2", f"{NORMS[3]}_1", f"{NORMS[3]}_2")
        )

    def __call__(self, hidden: Tensor, batch: ForwardBatch, dense: Tensor) -> Tensor:
        x, routed_by = (kernels.rms_norm(hidden, gains, self._eps) for gains in (self._before, self._router_norm))
        y = self._ranks.all_reduce(self._moe(x, batch, None, routed_by))
        return kernels.rms_norm(y, self._after, self._eps, kernels.rms_norm(dense, self._after_dense, self._eps))
