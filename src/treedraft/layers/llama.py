"""The pre-norm layer of Llama and its descendants."""

from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from treedraft import kernels
from treedraft.layers.attention import GQASpec
from treedraft.layers.base import ForwardBatch
from treedraft.layers.gated_delta import GatedDelta, GatedDeltaSpec
from treedraft.layers.mla import MLASpec
from treedraft.layers.mlp import MLPSpec
from treedraft.layers.moe import MoESpec
from treedraft.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class LayerSpec:
    hidden_size: int
    eps: float
    attention: GQASpec | MLASpec | GatedDeltaSpec
    mlp: MLPSpec | MoESpec
    norm_offset: float = 0  # added to its norms' stored weights
    mlp_name: str = "mlp"

    @property
    def is_recurrent(self) -> bool:
        return isinstance(self.attention, GatedDeltaSpec)

    @property
    def attention_name(self) -> str:
        return "linear_attn" if self.is_recurrent else "self_attn"

    def matrices(self) -> dict[str, tuple[int, int]]:
        """Each module's outputs and inputs."""
        parts = {
            self.attention_name: self.attention.matrices(self.hidden_size),
            self.mlp_name: self.mlp.matrices(self.hidden_size),
        }
        return {f"{owner}.{name}": sides for owner, part in parts.items() for name, sides in part.items()}

    def sharded_sizes(self, num_ranks: int) -> dict[str, int]:
        """Those that the ranks must share equally, by their keys in config.json."""
        return self.attention.sharded_sizes(num_ranks) | self.mlp.sharded_sizes()

    def with_attention(self, **changes: Any) -> Self:
        return replace(self, attention=replace(self.attention, **changes))


class LlamaLayer:
    def __init__(self, checkpoint: Checkpoint, prefix: str, spec: LayerSpec, *, input_norm: bool = True) -> None:
        self.spec, self.ranks, hidden = spec, checkpoint.ranks, spec.hidden_size
        self.attention = spec.attention.load(checkpoint, f"{prefix}.{spec.attention_name}", hidden, spec.eps)
        self.input_norm = checkpoint.norm(f"{prefix}.input_layernorm", hidden, spec.norm_offset) if input_norm else None
        self.mlp_norm = checkpoint.norm(f"{prefix}.post_attention_layernorm", hidden, spec.norm_offset)
        self.mlp = spec.mlp.load(checkpoint, f"{prefix}.{spec.mlp_name}", hidden)
        self.cache_spec = self.attention.cache_spec

    def __call__(self, hidden: Tensor, batch: ForwardBatch, cache: Any, x: Tensor | None = None) -> Tensor:
        """Without an `input_norm`, as in EAGLE, the caller gives attention's input `x`."""
        total, is_first = self.ranks.all_reduce, self.ranks.index == 0  # one rank adds the residual
        if x is None:
            assert self.input_norm is not None
            x = kernels.rms_norm(hidden, self.input_norm, self.spec.eps)
        hidden = total(self.attention(x, batch, cache, batch.onward(hidden) if is_first else None))
        x = kernels.rms_norm(hidden, self.mlp_norm, self.spec.eps)
        return total(self.mlp(x, batch, hidden if is_first else None))

    def store(self, x: Tensor, batch: ForwardBatch, cache: Tensor) -> None:
        """For a drafter: fills the cache from attention's input, without attending."""
        assert not isinstance(self.attention, GatedDelta)
        self.attention.store(x, batch, cache)
