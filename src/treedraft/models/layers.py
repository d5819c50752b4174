"""Transformer layers, and the paged cache that a stack of them shares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.packing import make_weight
from treedraft.kernels.tables import AttentionSpec, HeadNorms, Rope, Rows, Weight
from treedraft.limits import PAGE_SIZE, SCRATCH_PAGE
from treedraft.models.checkpoint import Checkpoint
from treedraft.models.config import ModelConfig


@dataclass
class Layer:
    input_norm: Tensor | None  # None where the caller prepares attention's input
    qkv: Weight
    kv: Weight | None  # the last rows of qkv, for drafters that store keys without attending
    head_norms: HeadNorms | None
    output: Weight
    mlp_norm: Tensor
    gate_up: Weight
    down: Weight

    @staticmethod
    def load(
        checkpoint: Checkpoint,
        prefix: str,
        config: ModelConfig,
        *,
        input_size: int | None = None,
        input_norm: bool = True,
        separate_kv: bool = False,
    ) -> "Layer":
        hidden, inner, head = config.hidden_size, config.intermediate_size, config.head_size
        queries, keys = config.num_heads * head, config.num_kv_heads * head
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        sizes = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
        matrix, bias = checkpoint.stacked(sizes, input_size or hidden, config.qkv_bias)
        kv = head_norms = None
        if separate_kv:
            kv = make_weight(matrix[queries:], None if bias is None else bias[queries:], checkpoint.dtype)
        if config.head_norms:
            query_norm, key_norm = (checkpoint.norm(f"{attention}.{name}", head) for name in ("q_norm", "k_norm"))
            head_norms = HeadNorms(query_norm, key_norm, config.eps)
        return Layer(
            input_norm=checkpoint.norm(f"{prefix}.input_layernorm", hidden) if input_norm else None,
            qkv=make_weight(matrix, bias, checkpoint.dtype),
            kv=kv,
            head_norms=head_norms,
            output=checkpoint.linear({f"{attention}.o_proj": hidden}, queries, config.output_bias),
            mlp_norm=checkpoint.norm(f"{prefix}.post_attention_layernorm", hidden),
            gate_up=checkpoint.linear({f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, hidden, config.mlp_bias),
            down=checkpoint.linear({f"{mlp}.down_proj": hidden}, inner, config.mlp_bias),
        )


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
        self._specs: list[AttentionSpec] = [config.attention_spec(index, first_key) for index in range(len(layers))]
        self._rope = Rope(config.rope.frequencies.to(page_table.device), config.rope.gain)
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

    def forward(
        self, rows: Rows, hidden: Tensor, first_input: Tensor | None = None, keep: Sequence[int] = ()
    ) -> dict[int, Tensor]:
        """Runs the residual stream `hidden` [N, size] through the layers.

        Returns the stream by the number of layers that it has passed: for all of them, and for each count in `keep`.
        `first_input` is what attention reads in a layer without an input norm.
        """
        rotate_and_store = kernels.prepare_rope(rows, self._rope)
        kinds = list(zip(self._specs, self._views, strict=True))
        attend = {
            (spec, view): kernels.prepare_attention(view(rows), self._page_table, spec) for spec, view in set(kinds)
        }
        streams = {}
        for index, (layer, kind, cache) in enumerate(zip(self._layers, kinds, self.cache, strict=True)):
            if index in keep:
                streams[index] = hidden
            x = first_input if layer.input_norm is None else kernels.rms_norm(hidden, layer.input_norm, self._eps)
            assert x is not None
            queries = rotate_and_store(kernels.linear(x, layer.qkv), cache, layer.head_norms)
            hidden = kernels.linear(attend[kind](queries, cache), layer.output, residual=hidden)
            x = kernels.linear(kernels.rms_norm(hidden, layer.mlp_norm, self._eps), layer.gate_up, gated=True)
            hidden = kernels.linear(x, layer.down, residual=hidden)
        return streams | {len(self._layers): hidden}

    def run(self, rows: Rows, hidden: Tensor, first_input: Tensor | None = None) -> Tensor:
        return self.forward(rows, hidden, first_input)[len(self._layers)]

    def store(self, rows: Rows, x: Tensor) -> None:
        """Gives every layer keys and values projected straight from x [N, size]."""
        rotate_and_store = kernels.prepare_rope(rows, self._rope)
        for layer, cache in zip(self._layers, self.cache, strict=True):
            assert layer.kv is not None
            rotate_and_store(kernels.linear(x, layer.kv), cache, layer.head_norms)


class Embedding:
    def __init__(self, table: Tensor, dtype: torch.dtype) -> None:
        # A 16-bit table stays so: rows are widened as they are looked up.
        self.table = table.to(dtype if dtype.itemsize <= table.itemsize else table.dtype, copy=table.is_cpu)
        self._dtype = dtype

    def __call__(self, tokens: Tensor) -> Tensor:
        return self.table.index_select(0, tokens).to(self._dtype)
