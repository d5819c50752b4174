"""Transformer layers, and the paged cache that a stack of them shares."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.cpu.layers import DenseLayers, DenseWeights
from treedraft.kernels.tables import AttentionSpec, Packed, Rope, Rows
from treedraft.layers.attention import GQA, MLA
from treedraft.layers.mlp import MLP, MoE
from treedraft.limits import PAGE_SIZE, SCRATCH_PAGE
from treedraft.models.config import ModelConfig
from treedraft.weights.checkpoint import Checkpoint


class Layer:
    def __init__(
        self,
        checkpoint: Checkpoint,
        prefix: str,
        config: ModelConfig,
        index: int = 0,
        *,
        input_size: int | None = None,
        input_norm: bool = True,
        separate_kv: bool = False,
    ) -> None:
        """Without an `input_norm`, the caller prepares attention's input. `separate_kv` is for `Stack.store`."""
        hidden, attention, mlp = config.hidden_size, f"{prefix}.self_attn", f"{prefix}.mlp"
        self.ranks = checkpoint.ranks
        self.attention = (
            MLA(checkpoint, attention, config, config.latent, separate_kv)
            if config.latent
            else GQA(checkpoint, attention, config, input_size or hidden, separate_kv)
        )
        self.input_norm = checkpoint.norm(f"{prefix}.input_layernorm", hidden) if input_norm else None
        self.mlp_norm = checkpoint.norm(f"{prefix}.post_attention_layernorm", hidden)
        experts = config.experts_of(index)
        self.mlp = MoE(checkpoint, mlp, hidden, experts) if experts else MLP(checkpoint, mlp, config)

    def dense_weights(self) -> DenseWeights | None:
        """If the CPU's own kernels can do all of this layer."""
        attention, mlp = self.attention, self.mlp
        if not (isinstance(attention, GQA) and isinstance(mlp, MLP)):
            return None
        if not isinstance(mlp.down.matrix, Packed) or self.input_norm is None or self.ranks.count > 1:
            return None
        if self.mlp_norm.dtype != torch.float32:
            return None
        qk_norm = attention.norms[:2] if attention.norms else (None, None)
        matrices = attention.qkv, attention.output, mlp.gate_up, mlp.down
        return DenseWeights(matrices, (self.input_norm, self.mlp_norm, *qk_norm))


def _as_they_are(rows: Rows) -> Rows:
    return rows


class Stack:
    """Layers with their keys and values. All stacks of an engine use one page table, each over a cache of its own."""

    def __init__(
        self,
        layers: Sequence[Layer],
        config: ModelConfig,
        page_table: Tensor,
        first_key: int = 0,
        views: Sequence[Callable[[Rows], Rows]] = (),
    ) -> None:
        """`views` has a function for each layer, if they attend as though the rows were otherwise."""
        self._views = views or [_as_they_are] * len(layers)
        self._layers, self._eps, self._page_table = layers, config.eps, page_table
        self._ranks = layers[0].ranks
        self._specs: list[AttentionSpec] = [
            config.attention_spec(index, first_key, self._ranks.count) for index in range(len(layers))
        ]
        self._rope = Rope(config.rope.frequencies.to(page_table.device), config.rope.gain)
        self._skipped: set[int] = set()
        dense = [weights for layer in layers if (weights := layer.dense_weights())]
        self._in_c = DenseLayers(dense, config.eps) if len(dense) == len(layers) else None
        self.allocate(0)

    def allocate(self, num_pages: int) -> None:
        """Replaces the cache. It is left uninitialised, so on a CPU it takes memory only as it fills."""
        spec = self._specs[0]
        self.cache = self._layers[0].mlp_norm.new_empty(
            len(self._layers), spec.kv_heads, num_pages * PAGE_SIZE, spec.width
        )
        self.clear(SCRATCH_PAGE + 1)

    def clear(self, num_pages: int) -> None:
        """Zeroes the first pages."""
        self.cache[:, :, : num_pages * PAGE_SIZE].zero_()

    @property
    def page_bytes(self) -> int:
        layers, heads, _, width = self.cache.shape
        return layers * heads * PAGE_SIZE * width * self.cache.itemsize

    @contextmanager
    def abridged(self) -> Iterator[None]:
        """For a dry run: `forward` skips each layer that would launch the same kernels as an earlier one."""
        kinds = [
            (spec, type(layer.mlp), layer.input_norm is None)
            for spec, layer in zip(self._specs, self._layers, strict=True)
        ]
        self._skipped = {index for index, kind in enumerate(kinds) if kinds.index(kind) < index}
        try:
            yield
        finally:
            self._skipped = set()

    def forward(
        self, rows: Rows, hidden: Tensor, first_input: Tensor | None = None, keep: Sequence[int] = ()
    ) -> dict[int, Tensor]:
        """Runs the residual stream `hidden` [N, size] through the layers.

        Returns the stream by the number of layers that it has passed: for all of them, and for each count in `keep`.
        `first_input` is what attention reads in a layer without an input norm.
        """
        rotate = self._layers[0].attention.prepare(rows, self._rope)
        kinds = list(zip(self._specs, self._views, strict=True))
        attend = {
            (spec, view): kernels.prepare_attention(view(rows), self._page_table, spec) for spec, view in set(kinds)
        }
        if self._in_c:
            return self._in_c(hidden, self.cache, rotate, [attend[kind] for kind in kinds], keep)
        streams, total, is_first = {}, self._ranks.all_reduce, self._ranks.index == 0  # one rank adds the residual
        for index, (layer, kind, cache) in enumerate(zip(self._layers, kinds, self.cache, strict=True)):
            if index in keep:
                streams[index] = hidden
            if index in self._skipped:
                continue
            x = first_input if layer.input_norm is None else kernels.rms_norm(hidden, layer.input_norm, self._eps)
            assert x is not None
            hidden = total(layer.attention(x, cache, rotate, attend[kind], hidden if is_first else None))
            x = kernels.rms_norm(hidden, layer.mlp_norm, self._eps)
            hidden = total(layer.mlp(x, rows, hidden if is_first else None))
        return streams | {len(self._layers): hidden}

    def run(self, rows: Rows, hidden: Tensor, first_input: Tensor | None = None) -> Tensor:
        return self.forward(rows, hidden, first_input)[len(self._layers)]

    def store(self, rows: Rows, x: Tensor) -> None:
        """Gives every layer keys and values projected straight from x [N, size]."""
        rotate = self._layers[0].attention.prepare(rows, self._rope)
        for layer, cache in zip(self._layers, self.cache, strict=True):
            layer.attention.store(x, cache, rotate)
