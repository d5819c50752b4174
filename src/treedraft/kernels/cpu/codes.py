import ctypes

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.cpu import huge_pages
from treedraft.kernels.cpu.library import address, constant, library
from treedraft.kernels.cpu.linear import TYPES, CMatrix
from treedraft.kernels.grouped import Grouped
from treedraft.kernels.packing import by_panel, is_packing
from treedraft.kernels.tables import Coded, CodeFormat, Weight

_TABLES = (None, "e2m1", "iq4_nl")  # as `Table` in codes.c
_BLOCK = 32


@kernels.pack_grouped.register("cpu", when=lambda matrix, dtype: is_packing(matrix.codes.device, dtype))
def pack_grouped(matrix: Grouped, dtype: torch.dtype) -> Weight:
    (outputs, inputs), size, streams = matrix.codes.shape, constant("coded_panel_size"), constant("num_streams")
    assert matrix.bits in (4, 5, 6, 8)
    assert matrix.group_size % (_BLOCK // 2) == 0
    scales, (values, factors) = _pack_scales(matrix, size), matrix.scales
    form = CodeFormat(
        bits=matrix.bits,
        table=_TABLES.index(matrix.table),
        zero=matrix.zeros if isinstance(matrix.zeros, int) else 0,
        span=0 if factors is None else values.shape[1] // factors.shape[1],
        scale_type=TYPES.index(values.dtype),
        factor_type=0 if factors is None else TYPES.index(factors.dtype),
        has_mins=matrix.mins is not None,
        has_zeros=not isinstance(matrix.zeros, int),
        panel_bytes=scales.shape[1],
    )
    panels = huge_pages.empty(
        streams, len(scales), -(-inputs // _BLOCK), matrix.bits, size // streams, dtype=torch.int32
    )
    weight, codes = Weight(Coded(panels, outputs, inputs, form), None, scales, (1, matrix.group_size)), matrix.codes
    library().pack_codes(ctypes.byref(CMatrix(weight)), address(codes := codes.contiguous()))
    return weight


def _pack_scales(matrix: Grouped, size: int) -> Tensor:
    """[panels, bytes], as codes.c walks through them."""

    def side_by_side(tables: list[Tensor]) -> Tensor:
        # As integers, which PyTorch can pad and copy whatever they stand for.
        types = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
        return torch.cat([by_panel(each.view(types[each.itemsize]), size).view(torch.uint8) for each in tables], 2)

    both = [each for each in (matrix.scales, matrix.mins) if each is not None]
    zeros = [] if isinstance(matrix.zeros, int) else [matrix.zeros]
    assert len(both) + len(zeros) <= 2
    groups = side_by_side([each.values for each in both] + zeros)
    if factors := [each.factors for each in both if each.factors is not None]:
        spans = side_by_side(factors)
        groups = torch.cat([spans, groups.view(*spans.shape[:2], -1)], 2)
    return huge_pages.empty(len(groups), groups[0].numel(), dtype=torch.uint8).copy_(groups.flatten(1))


@kernels.look_up.register("cpu", when=lambda tokens, weight, dtype: isinstance(weight.matrix, Coded))
def look_up(tokens: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor:
    matrix, rows = CMatrix(weight), tokens.long().contiguous()
    y = torch.empty(len(rows), matrix.inputs, dtype=torch.float32)
    if library().look_up(ctypes.byref(matrix), address(rows), address(y), len(rows)):
        raise IndexError(f"A token is outside the vocabulary of {matrix.outputs}.")
    return y.to(dtype)
