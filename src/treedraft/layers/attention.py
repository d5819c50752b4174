"""A layer's attention, over this rank's heads. Each kind returns its part of the layer's output."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from treedraft import kernels
from treedraft.kernels.reference.attention import Attend
from treedraft.kernels.tables import LatentNorm, QKNorm, Rope, Rows
from treedraft.models.config import LatentConfig, ModelConfig
from treedraft.weights.checkpoint import Checkpoint
from treedraft.weights.matrix import Matrix, stack

Rotate = Callable[..., Any]  # what `prepare` makes once for all the layers of a pass

_LATENT_EPS = 1e-6  # whatever the config says of the other norms


class GQA:
    """With `separate_kv` it can also store keys without attending, as drafters do."""

    def __init__(
        self, checkpoint: Checkpoint, module: str, config: ModelConfig, inputs: int, separate_kv: bool
    ) -> None:
        head = config.head_size
        queries, keys = checkpoint.shard(config.num_heads, head), checkpoint.shard(config.num_kv_heads, head)
        outputs = {f"{module}.q_proj": queries, f"{module}.k_proj": keys, f"{module}.v_proj": keys}
        matrix, bias = checkpoint.stacked(outputs, inputs, config.qkv_bias)
        if separate_kv:
            first = queries.stop - queries.start
            self._kv = checkpoint.weight(*_last_rows(matrix, bias, first))
        self.qkv = checkpoint.weight(matrix, bias)
        self.norms = None
        if config.qk_norm:
            query_norm, key_norm = (checkpoint.norm(f"{module}.{name}", head) for name in ("q_norm", "k_norm"))
            self.norms = QKNorm(query_norm, key_norm, config.eps)
        self.output = checkpoint.linear({f"{module}.o_proj": config.hidden_size}, queries, config.output_bias)

    def prepare(self, rows: Rows, rope: Rope) -> Rotate:
        return kernels.prepare_rope(rows, rope)

    def __call__(self, x: Tensor, cache: Tensor, rotate: Rotate, attend: Attend, residual: Tensor | None) -> Tensor:
        queries = rotate(kernels.linear(x, self.qkv), cache, self.norms)
        return kernels.linear(attend(queries, cache), self.output, residual=residual)

    def store(self, x: Tensor, cache: Tensor, rotate: Rotate) -> None:
        rotate(kernels.linear(x, self._kv), cache, self.norms)


class MLA:
    """In absorbed form: queries go into the latent space and results come out, so the cache is never expanded.

    A token's cell holds its latent vector, which is the value and most of the key, and then the key's rotated part.
    """

    def __init__(
        self, checkpoint: Checkpoint, module: str, config: ModelConfig, latent: LatentConfig, separate_kv: bool
    ) -> None:
        self._latent, self._rotated_size, hidden, dtype = latent, config.head_size, config.hidden_size, checkpoint.dtype
        heads = checkpoint.shard(config.num_heads, latent.nope_dim + config.head_size)
        first = {f"{module}.q_a_proj": latent.query_rank} if latent.query_rank else {}
        matrix, bias = checkpoint.stacked(
            first | {f"{module}.kv_a_proj_with_mqa": latent.rank + config.head_size}, hidden, config.qkv_bias
        )
        if separate_kv:
            self._kv = checkpoint.weight(*_last_rows(matrix, bias, latent.query_rank or 0))
        self._compress = checkpoint.weight(matrix, bias)
        self._query_norm = checkpoint.norm(f"{module}.q_a_layernorm", latent.query_rank) if latent.query_rank else None
        self._queries = checkpoint.linear(
            {f"{module}.{'q_b_proj' if latent.query_rank else 'q_proj'}": heads}, latent.query_rank or hidden
        )
        self._norm = LatentNorm(checkpoint.norm(f"{module}.kv_a_layernorm", latent.rank), _LATENT_EPS)
        outputs = checkpoint.shard(config.num_heads, latent.nope_dim + latent.value_size)
        self._absorb, self._expand = (
            part.weight(dtype, heads=config.num_heads // checkpoint.ranks.count)
            for part in _keys_and_values(checkpoint.matrix(f"{module}.kv_b_proj", outputs, latent.rank), latent)
        )
        values = checkpoint.shard(config.num_heads, latent.value_size)
        self.output = checkpoint.linear({f"{module}.o_proj": hidden}, values, config.output_bias)

    def prepare(self, rows: Rows, rope: Rope) -> Rotate:
        return kernels.prepare_latent_rope(rows, rope, self._latent.interleaved)

    def __call__(self, x: Tensor, cache: Tensor, rotate: Rotate, attend: Attend, residual: Tensor | None) -> Tensor:
        rank, nope_dim, width = self._latent.rank, self._latent.nope_dim, cache.shape[2]
        compressed = kernels.linear(x, self._compress)
        if self._query_norm is not None:
            x = kernels.rms_norm(compressed[:, :-width], self._query_norm, _LATENT_EPS)
        heads = kernels.linear(x, self._queries).unflatten(1, (-1, nope_dim + self._rotated_size))
        queries = heads.new_empty(*heads.shape[:2], width)
        rotate(compressed[:, -width:], cache, self._norm, heads[..., nope_dim:], queries[..., rank:])
        kernels.linear_by_head(heads[..., :nope_dim], self._absorb, queries[..., :rank])
        values = heads.new_empty(*heads.shape[:2], self._latent.value_size)
        kernels.linear_by_head(attend(queries, cache).unflatten(1, (-1, rank)), self._expand, values)
        return kernels.linear(values.flatten(1), self.output, residual=residual)

    def store(self, x: Tensor, cache: Tensor, rotate: Rotate) -> None:
        rotate(kernels.linear(x, self._kv), cache, self._norm, None, None)


def _last_rows(matrix: Matrix, bias: Tensor | None, first: int) -> tuple[Matrix, Tensor | None]:
    return stack([matrix.rows(first)]), None if bias is None else bias[first:]


def _keys_and_values(matrix: Matrix, latent: LatentConfig) -> tuple[Matrix, Matrix]:
    """From the matrix that expands a latent vector: [heads * rank, plain size] and [heads * value size, rank]."""
    step = latent.nope_dim + latent.value_size
    starts = range(0, len(matrix.values), step)
    keys = stack([matrix.rows(start, start + latent.nope_dim).transposed() for start in starts])
    return keys, stack([matrix.rows(start + latent.nope_dim, start + step) for start in starts])
