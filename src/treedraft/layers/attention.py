"""GQA, and what MLA has in common with it. Each rank has some of the heads, and returns its part of the output.

The kernels rotate whole heads, value i with value i + size / 2. A score does not depend on the order of a head's
values, so for any other RoPE, queries and keys are reordered as they load: the rotated pairs come to stand that far
apart, and the other pairs get the frequency 0.
"""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.reference.rope import RotateAndStore
from treedraft.kernels.tables import AttentionSpec, QKNorm, Rope
from treedraft.layers.base import ForwardBatch
from treedraft.layers.cache import KVSpec, SharedKV
from treedraft.layers.rope import RopeSpec
from treedraft.weights.checkpoint import Checkpoint, Shard
from treedraft.weights.matrix import Matrix


@dataclass(frozen=True, kw_only=True)
class HeadsSpec:
    num_heads: int
    rope: RopeSpec
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    # For drafters:
    first_key: int = 0  # positions before this hold nothing
    separate_kv: bool = False  # whether `store` may be called, which fills the cache without attending


@dataclass(frozen=True, kw_only=True)
class GQASpec(HeadsSpec):
    num_kv_heads: int
    head_size: int
    scale: float | None = None  # of scores, if it is not the usual one
    interleaved: bool = False  # whether the two values of a rotated pair are neighbours
    fused: bool = False  # whether `qkv_proj` holds all three projections
    growth: tuple[float, int] | None = None  # (b, n): queries at position p gain 1 + b log(1 + p // n)
    qk_norm: bool = False
    qk_gains: bool = True  # whether those norms have weights
    norm_offset: float = 0  # added to those weights
    value_norm: bool = False  # beside `qk_norm`, and with no weights
    keys_as_values: bool = False  # whether values start from `k_proj` too
    shared_with: int | None = None  # the layer whose keys and values it reads, having none of its own
    sinks: bool = False
    output_gate: bool = False
    input_size: int | None = None  # if it is not the residual stream's

    def load(self, checkpoint: Checkpoint, module: str, hidden: int, eps: float) -> "GQA":
        return GQA(checkpoint, module, self, hidden, eps)

    def matrices(self, hidden: int) -> dict[str, tuple[int, int]]:
        queries, keys = self.num_heads * self.head_size, self.num_kv_heads * self.head_size
        outputs = {"q_proj": queries} | dict.fromkeys(self.kv_names, keys)
        outputs = {"qkv_proj": queries + 2 * keys} if self.fused else outputs
        outputs |= {"gate_proj": queries} if self.output_gate else {}
        return {name: (count, hidden) for name, count in outputs.items()} | {"o_proj": (hidden, queries)}

    @property
    def kv_names(self) -> tuple[str, ...]:
        """Of the projections of keys and of values."""
        return () if self.shared_with is not None else ("k_proj", "k_proj" if self.keys_as_values else "v_proj")

    def sharded_sizes(self, num_ranks: int) -> dict[str, int]:
        """Few KV heads are replicated."""
        kv_heads = {"num_key_value_heads": self.num_kv_heads} if num_ranks % self.num_kv_heads else {}
        return {"num_attention_heads": self.num_heads} | kv_heads


class Attention:
    def __init__(self, checkpoint: Checkpoint, rope: RopeSpec, kernel_spec: AttentionSpec) -> None:
        self.kernel_spec = kernel_spec
        self.cache_spec: KVSpec | SharedKV = KVSpec(kernel_spec.kv_heads, kernel_spec.width)
        self._rope = Rope(rope.frequencies.to(checkpoint.device), rope.gain)


class GQA(Attention):
    def __init__(self, checkpoint: Checkpoint, module: str, spec: GQASpec, hidden: int, eps: float) -> None:
        self._spec, size = spec, spec.head_size
        queries, keys = checkpoint.shard(spec.num_heads, size), checkpoint.shard(spec.num_kv_heads, size)
        heads = keys.length // size, queries.length // keys.length
        kernel_spec = AttentionSpec(*heads, size, size, size, spec.scale or size**-0.5, spec.window, spec.first_key)
        super().__init__(checkpoint, spec.rope, kernel_spec)
        self._order, self._query_gains = _head_order(spec, checkpoint.device), None
        if still := size // 2 - len(spec.rope.frequencies):
            self._rope = Rope(torch.nn.functional.pad(self._rope.frequencies, (0, still)), 1.0)
            if spec.rope.gain != 1:  # which only rotated values get; queries take the keys' share too
                self._query_gains = torch.where(self._rope.frequencies.repeat(2) > 0, spec.rope.gain**2, 1.0)
        if spec.growth:  # as a table, since a logarithm's bits may depend on the batch
            spans = torch.arange(spec.rope.max_positions // spec.growth[1] + 1)
            self._growth = (1 + spec.growth[0] * spans.float().log1p()).to(checkpoint.device)
        if spec.shared_with is not None:
            self.cache_spec = SharedKV(spec.shared_with)
        self._gate = checkpoint.linear({f"{module}.gate_proj": queries}, hidden) if spec.output_gate else None
        matrices, bias = self._projection(checkpoint, module, queries, keys, spec.input_size or hidden)
        if self._order is not None:
            matrices, bias = _reordered(matrices, bias, self._order)
        if spec.separate_kv:
            self._kv = checkpoint.weight(matrices[1:], None if bias is None else bias[queries.length :])
        self.qkv = checkpoint.weight(matrices, bias)
        self.qk_norm = None
        if spec.qk_norm:
            query_norm = self._head_norm(checkpoint, f"{module}.q_norm")
            key_norm = self._head_norm(checkpoint, f"{module}.k_norm") if spec.kv_names else query_norm
            self.qk_norm = QKNorm(query_norm, key_norm, eps, spec.value_norm)
        self._sinks = None
        if spec.sinks:
            self._sinks = checkpoint.take(f"{module}.sinks", checkpoint.shard(spec.num_heads)).float().clone()
        self.output = checkpoint.linear({f"{module}.o_proj": hidden}, queries, spec.output_bias)

    def rotation(self, batch: ForwardBatch) -> RotateAndStore:
        return batch.once(self._spec.rope, lambda: kernels.prepare_rope(batch.rows, self._rope))

    def __call__(self, x: Tensor, batch: ForwardBatch, cache: Tensor, residual: Tensor | None) -> Tensor:
        return kernels.linear(self._attend(x, batch, cache), self.output, residual=residual)

    def store(self, x: Tensor, batch: ForwardBatch, cache: Tensor) -> None:
        self.rotation(batch)(kernels.linear(x, self._kv), cache, self.qk_norm)

    def _projection(
        self, checkpoint: Checkpoint, module: str, queries: Shard, keys: Shard, inputs: int
    ) -> tuple[list[Matrix], Tensor | None]:
        sides = [queries, keys, keys]
        outputs = [
            (f"{module}.{name}", side) for name, side in zip(("q_proj", *self._spec.kv_names), sides, strict=False)
        ]
        if self._spec.fused:
            *firsts, total = accumulate((side.size for side in sides), initial=0)
            outputs = [
                (f"{module}.qkv_proj", side.within(total, first)) for side, first in zip(sides, firsts, strict=True)
            ]
        return checkpoint.stacked(outputs, inputs, self._spec.qkv_bias)

    def _head_norm(self, checkpoint: Checkpoint, module: str) -> Tensor:
        if not self._spec.qk_gains:
            return torch.ones(self._spec.head_size, dtype=checkpoint.dtype, device=checkpoint.device)
        gains = checkpoint.norm(module, self._spec.head_size, self._spec.norm_offset)
        return gains if self._order is None else gains[self._order]

    def _attend(self, x: Tensor, batch: ForwardBatch, cache: Tensor) -> Tensor:
        written = cache if self._spec.shared_with is None else cache[:0]
        queries = self.rotation(batch)(kernels.linear(x, self.qkv), written, self.qk_norm)
        if self._query_gains is not None:
            queries.mul_(self._query_gains)
        if growth := self._spec.growth:
            queries.mul_(batch.once(growth, lambda: self._grown(batch.rows.positions // growth[1])))
        attended = batch.attention(self.kernel_spec)(batch.onward(queries), cache, self._sinks)
        return attended if self._gate is None else kernels.gate(attended, kernels.linear(batch.onward(x), self._gate))

    def _grown(self, spans: Tensor) -> Tensor:
        """Each row's factor, [N, 1, 1]."""
        return self._growth[spans.clamp(0, len(self._growth) - 1).long()][:, None, None]


def of_each_head(count: int, size: int, places: Tensor) -> Tensor:
    """These places in each run of `size`, among so many rows."""
    return (torch.arange(0, count, size, device=places.device)[:, None] + places).flatten()


def _head_order(spec: GQASpec, device: torch.device) -> Tensor | None:
    """The stored value that each of a head's is, unless that is itself."""
    pairs, half = len(spec.rope.frequencies), spec.head_size // 2
    if pairs == half and not spec.interleaved:
        return None
    turning, *still = torch.arange(spec.head_size, device=device).split([2 * pairs, half - pairs, half - pairs])
    low, high = turning.view(-1, 2).T if spec.interleaved else turning.view(2, -1)
    return torch.cat([low, still[0], high, still[1]])


def _reordered(matrices: list[Matrix], bias: Tensor | None, order: Tensor) -> tuple[list[Matrix], Tensor | None]:
    """The projections of queries and keys, which come before any of values."""
    turned = [each.rows(of_each_head(each.shape[0], len(order), order)) for each in matrices[:2]]
    if bias is not None:
        count = sum(each.shape[0] for each in turned)
        bias = torch.cat([bias[of_each_head(count, len(order), order)], bias[count:]])
    return turned + matrices[2:], bias
