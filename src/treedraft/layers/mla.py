"""MLA in absorbed form: queries go into the latent space and results come out, so the cache is never expanded.

A token's cell holds its latent vector, which is the value and most of the key, and then the key's rotated part.
"""

from dataclasses import dataclass

from torch import Tensor

from treedraft import kernels
from treedraft.kernels.reference.rope import RotateAndStoreLatent
from treedraft.kernels.tables import AttentionSpec, LatentNorm
from treedraft.layers.attention import Attention, HeadsSpec
from treedraft.layers.base import ForwardBatch
from treedraft.weights.checkpoint import Checkpoint
from treedraft.weights.matrix import Matrix, stack

_LATENT_EPS = 1e-6  # whatever the config says of the other norms


@dataclass(frozen=True, kw_only=True)
class MLASpec(HeadsSpec):
    query_rank: int | None  # None if queries are projected directly
    rank: int
    nope_dim: int  # the part of a head's key that is not rotated
    rope_dim: int
    value_size: int
    interleaved: bool  # whether rotated pairs are neighbours
    scale: float

    def load(self, checkpoint: Checkpoint, module: str, hidden: int, eps: float) -> "MLA":
        return MLA(checkpoint, module, self, hidden)

    def matrices(self, hidden: int) -> dict[str, tuple[int, int]]:
        queries, rank = self.num_heads * (self.nope_dim + self.rope_dim), self.query_rank
        return {
            **({"q_a_proj": (rank, hidden), "q_b_proj": (queries, rank)} if rank else {"q_proj": (queries, hidden)}),
            "kv_a_proj_with_mqa": (self.rank + self.rope_dim, hidden),
            "kv_b_proj": (self.num_heads * (self.nope_dim + self.value_size), self.rank),
            "o_proj": (hidden, self.num_heads * self.value_size),
        }

    def sharded_sizes(self, num_ranks: int) -> dict[str, int]:
        return {"num_attention_heads": self.num_heads}


class MLA(Attention):
    def __init__(self, checkpoint: Checkpoint, module: str, spec: MLASpec, hidden: int) -> None:
        self._spec, heads, width = spec, spec.num_heads // checkpoint.ranks.count, spec.rank + spec.rope_dim
        kernel_spec = AttentionSpec(1, heads, width, spec.rank, 0, spec.scale, spec.window, spec.first_key)
        super().__init__(checkpoint, spec.rope, kernel_spec)
        first = {f"{module}.q_a_proj": spec.query_rank} if spec.query_rank else {}
        matrices, bias = checkpoint.stacked(first | {f"{module}.kv_a_proj_with_mqa": width}, hidden, spec.qkv_bias)
        if spec.separate_kv:
            self._kv = checkpoint.weight(matrices[-1:], None if bias is None else bias[-width:])
        self._compress = checkpoint.weight(matrices, bias)
        self._query_norm = checkpoint.norm(f"{module}.q_a_layernorm", spec.query_rank) if spec.query_rank else None
        queries = checkpoint.shard(spec.num_heads, spec.nope_dim + spec.rope_dim)
        name = "q_b_proj" if spec.query_rank else "q_proj"
        self._queries = checkpoint.linear({f"{module}.{name}": queries}, spec.query_rank or hidden)
        self._norm = LatentNorm(checkpoint.norm(f"{module}.kv_a_layernorm", spec.rank), _LATENT_EPS)
        outputs = checkpoint.shard(spec.num_heads, spec.nope_dim + spec.value_size)
        self._absorb, self._expand = (
            part.weight(checkpoint.dtype, heads=heads)
            for part in _keys_and_values(checkpoint.matrix(f"{module}.kv_b_proj", outputs, spec.rank), spec)
        )
        values = checkpoint.shard(spec.num_heads, spec.value_size)
        self._output = checkpoint.linear({f"{module}.o_proj": hidden}, values, spec.output_bias)

    def rotation(self, batch: ForwardBatch) -> RotateAndStoreLatent:
        rope, interleaved = self._spec.rope, self._spec.interleaved
        return batch.once((rope, interleaved), lambda: kernels.prepare_latent_rope(batch.rows, self._rope, interleaved))

    def __call__(self, x: Tensor, batch: ForwardBatch, cache: Tensor, residual: Tensor | None) -> Tensor:
        rank, nope_dim, width = self._spec.rank, self._spec.nope_dim, cache.shape[2]
        rotate, attend = self.rotation(batch), batch.attention(self.kernel_spec)
        compressed = kernels.linear(x, self._compress)
        if self._query_norm is not None:
            x = kernels.rms_norm(compressed[:, :-width], self._query_norm, _LATENT_EPS)
        heads = kernels.linear(x, self._queries).unflatten(1, (-1, nope_dim + self._spec.rope_dim))
        queries = heads.new_empty(*heads.shape[:2], width)
        rotate(compressed[:, -width:], cache, self._norm, heads[..., nope_dim:], queries[..., rank:])
        heads, queries = batch.onward(heads), batch.onward(queries)
        kernels.linear_by_head(heads[..., :nope_dim], self._absorb, queries[..., :rank])
        values = heads.new_empty(*heads.shape[:2], self._spec.value_size)
        kernels.linear_by_head(attend(queries, cache).unflatten(1, (-1, rank)), self._expand, values)
        return kernels.linear(values.flatten(1), self._output, residual=residual)

    def store(self, x: Tensor, batch: ForwardBatch, cache: Tensor) -> None:
        self.rotation(batch)(kernels.linear(x, self._kv), cache, self._norm, None, None)


def _keys_and_values(matrix: Matrix, spec: MLASpec) -> tuple[Matrix, Matrix]:
    """From the matrix that expands a latent vector: [heads * rank, nope_dim] and [heads * value size, rank]."""
    step = spec.nope_dim + spec.value_size
    starts = range(0, matrix.shape[0], step)
    keys = stack([matrix.rows(slice(start, start + spec.nope_dim)).transposed() for start in starts])
    return keys, stack([matrix.rows(slice(start + spec.nope_dim, start + step)) for start in starts])
