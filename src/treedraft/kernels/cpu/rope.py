import torch
from torch import Tensor

from treedraft.kernels.cpu.library import address, library
from treedraft.kernels.dispatch import prepared_when_used
from treedraft.kernels.plain import rope as plain
from treedraft.kernels.tables import HeadNorms, Rope, Rows


class Rotation:
    def __init__(self, rows: Rows, rope: Rope) -> None:
        self._defined = prepared_when_used(plain.prepare_rope, rows, rope)
        self.turns, self.addresses = torch.cat(plain.turns(rows, rope), 1), rows.addresses.int().contiguous()

    def __call__(self, projected: Tensor, cache: Tensor, norms: HeadNorms | None) -> Tensor:
        if cache.dtype != torch.float32:
            return self._defined(projected, cache, norms)
        (count, size), (kv_heads, num_addresses, _) = self.turns.shape, cache.shape
        query_heads = projected.shape[1] // size - 2 * kv_heads
        queries, (query_gains, key_gains, eps) = projected.new_empty(count, query_heads, size), norms or (None, None, 0)
        tensors = projected, self.turns, query_gains, key_gains, self.addresses, cache, queries
        library().rotate_and_store(*map(address, tensors), count, query_heads, kv_heads, size, num_addresses, eps)
        return queries


prepare_rope = Rotation
