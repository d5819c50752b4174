import ctypes

import torch
from torch import Tensor

from treedraft.kernels.cpu.library import address, library
from treedraft.kernels.dispatch import prepared_when_used
from treedraft.kernels.plain import attention as plain
from treedraft.kernels.tables import AttentionSpec, Rows


class _Pass(ctypes.Structure):
    """As `Pass` in attention.c."""

    _fields_ = (("tables", ctypes.c_void_p * 6), ("sizes", ctypes.c_int64 * 8), ("scale", ctypes.c_double))

    def __init__(self, rows: Rows, page_table: Tensor, spec: AttentionSpec) -> None:
        fields = rows.slots, rows.prefixes, rows.depths, plain.lowest_places(rows, spec), rows.paths, page_table
        self._alive = [None if field is None else field.int().contiguous() for field in fields]
        geometry = spec.kv_heads, spec.group, spec.key_size, spec.value_size, spec.value_offset, spec.width
        sizes = page_table.shape[1], int(rows.starts[-1]), *geometry
        super().__init__(tuple(map(address, self._alive)), sizes, spec.scale)
        self._defined = prepared_when_used(plain.prepare_attention, rows, page_table, spec)
        self._shape = len(rows.tokens), spec.kv_heads * spec.group * spec.value_size

    def __call__(self, queries: Tensor, cache: Tensor) -> Tensor:
        if cache.dtype != torch.float32:
            return self._defined(queries, cache)
        y = queries.new_empty(self._shape)
        library().attend(ctypes.byref(self), address(queries), address(cache), address(y), len(y), cache.shape[1])
        return y


prepare_attention = _Pass
