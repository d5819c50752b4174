import torch
from torch import Tensor

from treedraft.kernels.cpu.library import address, library
from treedraft.kernels.dispatch import prepared_when_used
from treedraft.kernels.plain import rope as plain
from treedraft.kernels.tables import HeadNorms, Rope, Rows


def prepare_rope(rows: Rows, rope: Rope) -> plain.RotateAndStore:
    defined = prepared_when_used(plain.prepare_rope, rows, rope)
    turns, addresses = torch.cat(plain.turns(rows, rope), 1), rows.addresses.int().contiguous()
    count, size = turns.shape

    def rotate_and_store(projected: Tensor, cache: Tensor, norms: HeadNorms | None) -> Tensor:
        if cache.dtype != torch.float32:
            return defined(projected, cache, norms)
        kv_heads, num_addresses, _ = cache.shape
        query_heads = projected.shape[1] // size - 2 * kv_heads
        queries, (query_gains, key_gains, eps) = projected.new_empty(count, query_heads, size), norms or (None, None, 0)
        tensors = projected, turns, query_gains, key_gains, addresses, cache, queries
        library().rotate_and_store(*map(address, tensors), count, query_heads, kv_heads, size, num_addresses, eps)
        return queries

    return rotate_and_store
