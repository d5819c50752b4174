"""What DFlash 2 adds to a block drafter: convolutions along the block, and a selector among each row's best tokens."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from treedraft import kernels
from treedraft.common.constants import MAX_CHILDREN
from treedraft.kernels.tables import Rows
from treedraft.layers.base import ForwardBatch
from treedraft.layers.linear import Embedding
from treedraft.layers.llama import LayerSpec, LlamaLayer
from treedraft.weights.checkpoint import Checkpoint
from treedraft.weights.matrix import Matrix


@dataclass(frozen=True)
class ConvConfig:
    taps: int  # the first is for the row itself
    group_size: int  # channels whose taps a row shifts alike


@dataclass(frozen=True)
class SelectorConfig:
    rank: int
    top_k: int


class Convolutions:
    """A causal filter before a sublayer and one after it. Each row shifts their taps, as its input says."""

    def __init__(self, checkpoint: Checkpoint, module: str, config: ConvConfig, size: int, block_size: int) -> None:
        base = checkpoint.take(f"{module}.base_kernel", 2, config.taps, size).to(checkpoint.dtype, copy=True)
        self._base = base.unflatten(2, (-1, config.group_size))
        self._shifts = checkpoint.linear({f"{module}.kernel_projection": base.numel() // config.group_size}, size)
        self._block_size = block_size

    def __call__(self, sublayer: Callable[[Tensor], Tensor], x: Tensor, residual: Tensor) -> Tensor:
        """x and the residual are whole blocks, [B * block size, size]."""
        shifts = kernels.linear(x, self._shifts).view(-1, self._block_size, *self._base.shape[:3], 1)
        before, after = (self._base + shifts).flatten(4).unbind(2)
        return _filtered(sublayer(_filtered(x, before)), after, residual)


def _filtered(x: Tensor, taps: Tensor, residual: Tensor | None = None) -> Tensor:
    """In one launch for each of the taps [B, block size, count, size]. Nothing comes before a block."""
    own, *earlier = taps.unbind(2)
    blocks = x.view(own.shape)
    y = blocks * own if residual is None else residual.view(own.shape).addcmul(blocks, own)
    for back, tap in enumerate(earlier, 1):
        y[:, back:].addcmul_(blocks[:, :-back], tap[:, back:])
    return y.view(x.shape)


class ConvLayer(LlamaLayer):
    """Only the block is filtered. The keys that it stores for committed text are DFlash's."""

    def __init__(self, checkpoint: Checkpoint, prefix: str, spec: LayerSpec, config: ConvConfig, size: int) -> None:
        super().__init__(checkpoint, prefix, spec)
        self._attention_conv, self._mlp_conv = (
            Convolutions(checkpoint, f"{prefix}.{name}_conv", config, spec.hidden_size, size)
            for name in ("attention", "mlp")
        )

    def __call__(self, hidden: Tensor, batch: ForwardBatch, cache: Any, x: Tensor | None = None) -> Tensor:
        assert self.input_norm is not None
        total, attention = self.ranks.all_reduce, self.attention
        x = kernels.rms_norm(hidden, self.input_norm, self.spec.eps)
        hidden = self._attention_conv(lambda x: total(attention(x, batch, cache, None)), x, hidden)
        x = kernels.rms_norm(hidden, self.mlp_norm, self.spec.eps)
        return self._mlp_conv(lambda x: total(self.mlp(x, batch, None)), x, hidden)


class Selector:
    """Keeps each position's best tokens, and scores them again for the token before them."""

    def __init__(self, checkpoint: Checkpoint, config: SelectorConfig, size: int, vocab_size: int) -> None:
        def codebook(name: str) -> Embedding:
            name += ".weight" if checkpoint.has(f"{name}.weight", usually=False) else ""
            return Embedding(Matrix(checkpoint.take(name, vocab_size, config.rank)), checkpoint.dtype)

        self._top_k = config.top_k
        self._predecessors = codebook("candidate_selector.predecessor_codebook")
        self._successors = codebook("candidate_selector.successor_codebook")
        self._projection = checkpoint.linear({"candidate_selector.hidden_projection": config.rank}, size)

    def __call__(
        self, logits: Tensor, hidden: Tensor, target_ids: Tensor | None
    ) -> tuple[Callable[[Rows, int], Tensor], Tensor]:
        """From a block's logits and outputs [B, depth, ...], `grow`'s logits for each level and its map of them."""
        is_short = self._top_k < MAX_CHILDREN  # a tree may ask for more children, which are then impossible
        best, columns = logits.topk(max(self._top_k, MAX_CHILDREN), sorted=is_short)
        if is_short:
            best[..., self._top_k :].fill_(-math.inf)
        tokens = columns.int() if target_ids is None else target_ids[columns]
        projected = kernels.linear(hidden.flatten(0, 1), self._projection, float32=True)
        keys = self._successors(tokens.flatten()).view(*tokens.shape, -1) * projected.view(*tokens.shape[:2], 1, -1)

        def logits_of(rows: Rows, depth: int) -> Tensor:
            parents = self._predecessors(rows.tokens).view(len(keys), -1, 1, keys.shape[-1])
            return ((parents * keys[:, depth, None]).sum(3) + best[:, depth, None]).flatten(0, 1)

        return logits_of, tokens
