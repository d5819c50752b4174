import torch
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.cpu.library import address, floats, int32s, library, words
from treedraft.kernels.reference.cells import to_cells
from treedraft.kernels.tables import QKNorm, Rope, Rows


@kernels.prepare_rope.register("cpu")
class Rotation:
    def __init__(self, rows: Rows, rope: Rope) -> None:
        self.addresses, positions = int32s(rows.addresses), int32s(rows.positions)
        (count,), (half,) = positions.shape, rope.frequencies.shape
        self.turns = torch.empty(count, 2 * half, dtype=torch.float32)
        library().find_turns(words(positions, rope.frequencies, self.turns, count, half), rope.gain)

    def __call__(self, projected: Tensor, cache: Tensor, norms: QKNorm | None) -> Tensor:
        if cache.dtype == torch.float32:
            return self._rotate(projected, cache, self.addresses, norms)
        # C writes float32, so the keys and values pass through a cache with a cell for each row.
        cells = torch.empty(len(cache), len(projected), cache.shape[2], dtype=torch.float32)
        queries = self._rotate(projected, cells, torch.arange(len(projected), dtype=torch.int32), norms)
        cache.index_copy_(1, self.addresses.long(), to_cells(cells, cache))
        return queries.to(projected.dtype)

    def _rotate(self, projected: Tensor, cache: Tensor, addresses: Tensor, norms: QKNorm | None) -> Tensor:
        (count, size), (kv_heads, num_addresses, _) = self.turns.shape, cache.shape
        query_heads = projected.shape[1] // size - 2 * kv_heads
        queries = cache.new_empty(count, query_heads, size)
        gains = (floats(norms.query), floats(norms.key)) if norms else (None, None)
        sizes = count, query_heads, kv_heads, size, num_addresses
        tensors = floats(projected), self.turns, *gains, addresses, cache, queries
        library().rotate_and_store(*map(address, tensors), *sizes, *norms[2:] if norms else (0, 0))
        return queries
