import ctypes

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.cpu.library import address, floats, int32s, library, narrowed
from treedraft.kernels.reference.cells import FP8_CELLS
from treedraft.kernels.tables import AttentionSpec, Rows

_CELL_TYPES = torch.float32, torch.float16, torch.bfloat16, FP8_CELLS  # as `CellType` in attention.c


@kernels.prepare_attention.register("cpu")
class _Pass(ctypes.Structure):
    """As `Pass` in attention.c."""

    _fields_ = (("tables", ctypes.c_void_p * 6), ("sizes", ctypes.c_int64 * 10), ("scale", ctypes.c_double))

    def __init__(self, rows: Rows, page_table: Tensor, spec: AttentionSpec) -> None:
        fields = rows.slots, rows.prefixes, rows.depths, rows.positions, rows.paths, page_table
        self._alive = [None if field is None else int32s(field) for field in fields]
        geometry = spec.kv_heads, spec.group, spec.key_size, spec.value_size, spec.value_offset, spec.width
        sizes = page_table.shape[1], rows.starts.tolist()[-1], *geometry, spec.first_key, spec.window or 0
        super().__init__(tuple(map(address, self._alive)), sizes, spec.scale)
        self._shape = rows.tokens.shape[0], spec.kv_heads * spec.group * spec.value_size

    def __call__(self, queries: Tensor, cache: Tensor, sinks: Tensor | None = None) -> Tensor:
        wide, y = floats(queries), torch.empty(self._shape, dtype=torch.float32)
        sizes = self._shape[0], cache.shape[1], _CELL_TYPES.index(cache.dtype)
        library().attend(ctypes.byref(self), *map(address, (wide, cache, sinks, y)), *sizes)
        return narrowed(y, queries)
