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


def prepare_attention(rows: Rows, page_table: Tensor, spec: AttentionSpec) -> plain.Attend:
    defined, live = prepared_when_used(plain.prepare_attention, rows, page_table, spec), int(rows.starts[-1])
    fields = rows.slots, rows.prefixes, rows.depths, plain.lowest_places(rows, spec), rows.paths, page_table
    tables = [None if field is None else field.int().contiguous() for field in fields]
    geometry = spec.kv_heads, spec.group, spec.key_size, spec.value_size, spec.value_offset, spec.width
    pass_ = _Pass(tuple(map(address, tables)), (page_table.shape[1], live, *geometry), spec.scale)
    pass_.alive = tables
    shape = len(rows.tokens), spec.kv_heads * spec.group * spec.value_size

    def attend(queries: Tensor, cache: Tensor) -> Tensor:
        if cache.dtype != torch.float32:
            return defined(queries, cache)
        y = queries.new_empty(shape) if live == shape[0] else queries.new_zeros(shape)
        library().attend(ctypes.byref(pass_), address(queries), address(cache), address(y), cache.shape[1])
        return y

    return attend
