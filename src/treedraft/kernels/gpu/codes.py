"""Quantised matrices on a GPU: `w = level(code) * scale + offset`, rounded once to the type of the arithmetic.

The scales and offsets have that type too. Products then add as they do for 16-bit weights, so every tiling gives the
same bits, and so does widening a whole matrix first, which is quicker for many rows.

A row is cut into *blocks* of *planes*, each of `width` inputs. A 16-bit *cell* holds the codes at one place of several
planes, so that a shift and a mask give a plane as tensor cores take it. Fifth and sixth bits have a block's last cells.
Scales come in 32-bit *words*, each beside its offset or else beside the next plane's. Triton keeps all of this in
registers only while a plane is made of loads and constants: an `arange` or a scalar would send it through memory.
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from treedraft import kernels
from treedraft.errors import TreedraftError
from treedraft.kernels.gpu.common import Block, Pointer, Scalar
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import await_inputs, let_next_start, overlapping
from treedraft.kernels.grouped import LEVELS, Grouped
from treedraft.kernels.tables import CodeForm, Weight

_TOGETHER = tl.constexpr(16)  # rows whose words lie side by side
_ROWS_AT_ONCE = 8192
_IQ4_NL = tl.constexpr(tuple(torch.tensor(LEVELS["iq4_nl"], dtype=torch.int8).view(torch.int32).tolist()))
# For each plane of E2M1, where a cell has a code's bits, from the lowest. The first are those of a bfloat16.
_E2M1_PLACES = tl.constexpr(((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 14, 10, 11)))


@kernels.pack_grouped.register("gpu")
def pack_grouped(matrix: Grouped, dtype: torch.dtype) -> Weight:
    outputs, inputs = matrix.codes.shape
    planes = {4: 4, 5: 16, 6: 8, 8: 2}[matrix.bits]
    width = max(min((256 if inputs % 256 == 0 else 128) // planes, 64), 16)
    has_offsets = matrix.mins is not None or isinstance(matrix.zeros, Tensor) or matrix.zeros != _centre(matrix)
    group = math.gcd(matrix.group_size, planes * width // (1 if has_offsets else 2))  # whole words to a block
    form = CodeForm(inputs, matrix.bits, matrix.table or "", planes, width, group, has_offsets)
    if matrix.table == "e4m3" and inputs % form.block == 0:  # in place, since DeepSeek's experts cannot be held twice
        cells = matrix.codes.contiguous().view(torch.int16)
    else:
        padded = inputs + -inputs % form.block
        cells = matrix.codes.new_empty(outputs, padded * form.bits // 16, dtype=torch.int16)
    words = []
    for first in range(0, outputs, _ROWS_AT_ONCE):
        part = matrix.rows(rows := slice(first, first + _ROWS_AT_ONCE))
        cells[rows] = _cells(part.codes, form)
        words.append(_words(part, form, dtype))
    return Weight(cells, scales=torch.cat(words), form=form)


@kernels.look_up.register("gpu")
def look_up(tokens: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor:
    return widened(weight, dtype, tokens.contiguous())


def widened(weight: Weight, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
    """These rows of the matrix, or all of them."""
    cells, form = weight.matrix, weight.form
    assert isinstance(cells, Tensor)
    assert form
    out = cells.new_empty(len(cells if rows is None else rows), form.inputs, dtype=dtype)
    grid = triton.cdiv(form.inputs, form.block) * triton.cdiv(len(out), 32)
    _widen_rows[(grid,)](cells, weight.scales, cells.shape[1], rows, len(out), out, form, **overlapping(cells.device))
    return out


def _centre(matrix: Grouped) -> int:
    """The code whose level is 0. Levels about it keep the offsets, and so their rounding, small."""
    return 0 if matrix.table else 2 ** (matrix.bits - 1)


@triton.constexpr_function
def _shortfall(form: CodeForm, is_half: bool, is_bfloat16: bool) -> float:
    """By which E4M3's bits are too small in a wider float, and so its scales are made larger."""
    return 2.0 ** (120 if is_bfloat16 else 8) if form.table == "e4m3" and is_half else 1.0


def _cells(codes: Tensor, form: CodeForm) -> Tensor:
    def interleaved(fields: Tensor, bits: int) -> Tensor:
        planes = fields.unflatten(2, (-1, 16 // bits, form.width)).short().unbind(3)
        return functools.reduce(torch.add, (each << bits * index for index, each in enumerate(planes)))

    blocks = torch.nn.functional.pad(codes, (0, -form.inputs % form.block)).unflatten(1, (-1, form.block))
    if form.bits == 8:
        return interleaved(blocks if form.table else blocks ^ 128, 8).flatten(1)
    if form.table == "e2m1":
        bits, places = torch.arange(16)[:, None] >> torch.arange(4) & 1, torch.tensor(_E2M1_PLACES.value)[:, None]
        tables, planes = (bits << places).sum(2).to(codes.device, torch.int16), blocks.unflatten(2, (4, -1)).unbind(2)
        parts = (table.index_select(0, plane.int().flatten()) for table, plane in zip(tables, planes, strict=True))
        return functools.reduce(torch.add, parts).view(len(codes), -1)
    high = [interleaved(blocks >> 4, form.bits - 4)] if form.bits > 4 else []
    return torch.cat([interleaved(blocks & 15, 4), *high], 2).flatten(1)


def _words(matrix: Grouped, form: CodeForm, dtype: torch.dtype) -> Tensor:
    """[out / _TOGETHER, loads, _TOGETHER, groups of a plane]."""
    numbers = [scales := matrix.scales.widened() * _shortfall(form, dtype.itemsize == 2, dtype == torch.bfloat16)]
    if form.has_offsets:
        zeros = matrix.zeros.float() if isinstance(matrix.zeros, Tensor) else matrix.zeros
        numbers.append((_centre(matrix) - zeros) * scales - (0 if matrix.mins is None else matrix.mins.widened()))
    table = torch.stack(numbers, 2).to(dtype)
    if not table.isfinite().all():
        raise TreedraftError(f'The checkpoint has weights too large for {dtype}. Use dtype="float32".')
    table = table.repeat_interleave(matrix.group_size // form.group, 1)
    padding = 0, 0, 0, -form.inputs % form.block // form.group, 0, -len(table) % _TOGETHER.value
    table = torch.nn.functional.pad(table, padding).unflatten(1, (-1, form.plane_groups)).mT.flatten(1, 2)
    words = table.unflatten(1, (-1, 4 // dtype.itemsize)).mT.flatten().view(torch.int32)
    return (
        words.view(len(table) // _TOGETHER.value, _TOGETHER.value, -1, form.plane_groups).transpose(1, 2).contiguous()
    )


@Kernel
@triton.jit(do_not_specialize=["num_rows"], do_not_specialize_on_alignment=["indices"])
def _widen_rows(
    matrix: Pointer, scales: Pointer, stride: Scalar, indices: Pointer, num_rows: Scalar, out: Pointer, F: tl.constexpr
) -> None:
    await_inputs()  # first: an embedding opens a pass, whose later kernels read its rows before they wait
    let_next_start()
    BLOCKS: tl.constexpr = triton.cdiv(F.inputs, F.block)
    block, rows = tl.program_id(0) % BLOCKS, tl.program_id(0) // BLOCKS * 32 + tl.arange(0, 32)
    sources = tl.minimum(rows, num_rows - 1)
    if indices is not None:
        sources = tl.load(indices + sources)
    cells, words = rows_of(matrix, scales, sources, stride, BLOCKS, out.dtype.element_ty, F)
    planes = planes_of(cells, words, block, out.dtype.element_ty, F)
    for plane in tl.static_range(tl.constexpr(F.planes)):
        places = block * F.block + plane * F.width + tl.arange(0, F.width)[None, :]
        inside = (rows[:, None] < num_rows) & (places < F.inputs)
        tl.store(out + rows[:, None].to(tl.int64) * F.inputs + places, planes[plane], inside)


@triton.constexpr_function
def _loads_of_words(dtype: tl.dtype, form: CodeForm) -> int:
    """For a block."""
    return form.block // max(form.group, form.width) * (1 + form.has_offsets) * dtype.primitive_bitwidth // 32


@triton.jit
def rows_of(
    matrix: Pointer,
    scales: Pointer,
    rows: Block,
    stride: Scalar,
    num_blocks: Scalar,
    dtype: tl.constexpr,
    F: tl.constexpr,
) -> tuple[Block, Block]:
    """Pointers to these rows' first cells [rows, width] and first words [rows, groups of a plane]."""
    rows = rows.to(tl.int64)[:, None]
    places = rows // _TOGETHER * (num_blocks * _loads_of_words(dtype, F) * _TOGETHER) + rows % _TOGETHER
    words = scales + places * F.plane_groups + tl.arange(0, F.plane_groups)[None, :]
    return matrix + rows * stride + tl.arange(0, F.width)[None, :], words


@triton.jit
def planes_of(cells: Block, words: Block, block: Scalar, dtype: tl.constexpr, F: tl.constexpr) -> tl.tuple:
    """A block's weights, as planes [rows, width]."""
    WORDS: tl.constexpr = _loads_of_words(dtype, F)
    CELLS: tl.constexpr = F.planes * F.bits // 16
    numbers, loaded, planes = (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple
    for index in tl.static_range(WORDS):
        word = tl.load(words + (block * WORDS + index) * (_TOGETHER * F.plane_groups))
        if F.plane_groups > 1:
            word = word[:, :, None].broadcast_to(word.shape[0], F.plane_groups, F.group).reshape(cells.shape)
        if dtype == tl.float32:
            numbers += (word.to(dtype, bitcast=True),)
        else:
            numbers += (word.to(tl.int16).to(dtype, bitcast=True), (word >> 16).to(tl.int16).to(dtype, bitcast=True))
    for index in tl.static_range(CELLS):
        loaded += (tl.load(cells + (block * CELLS + index) * F.width),)
    for plane in tl.static_range(tl.constexpr(F.planes)):
        planes += (_plane(loaded, numbers, plane, F),)
    return planes


@triton.jit
def _plane(cells: tl.tuple, numbers: tl.tuple, PLANE: tl.constexpr, F: tl.constexpr) -> Block:
    AT: tl.constexpr = PLANE // (F.group * F.plane_groups // F.width) * (1 + F.has_offsets)
    low, high, scale = cells[PLANE // (2 if F.bits == 8 else 4)], cells[len(cells) - 1], numbers[AT]
    offset = numbers[AT + 1] if F.has_offsets else tl.full((1, 1), 0, scale.dtype)
    if cuda_capability_geq(8) and scale.dtype != tl.float32:
        TEXT: tl.constexpr = _instructions(F, PLANE, scale.dtype)
        weights = tl.inline_asm_elementwise(TEXT, "=r,r,r,r,r", (low, high, scale, offset), scale.dtype, True, 2)
    else:
        levels = _levels(low.to(tl.int32), high.to(tl.int32), PLANE, F)
        factor = scale.to(tl.float32) * (1 / _shortfall(F, scale.dtype != tl.float32, scale.dtype == tl.bfloat16))
        weights = tl.fma(levels, factor, offset.to(tl.float32)).to(scale.dtype)
    return weights


@triton.jit
def _levels(low: Block, high: Block, PLANE: tl.constexpr, F: tl.constexpr) -> Block:
    """In float32."""
    if F.bits == 8:
        codes = low << (24 - PLANE % 2 * 8) >> 24
    elif F.table == "e2m1":
        codes = tl.zeros_like(low)
        for bit in tl.static_range(4):
            codes |= (low >> _E2M1_PLACES[PLANE][bit] & 1) << bit
    else:
        codes = low >> PLANE % 4 * 4 & 15 | (high >> (F.bits - 4) * PLANE & (1 << F.bits - 4) - 1) << 4
    if F.table == "e4m3":  # the fields of a small float move into those of a float16, which has another bias
        levels = (codes << 7 & -0x4080).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**8
    elif F.table == "e2m1":
        levels = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 2**14
    elif F.table == "iq4_nl":
        four = tl.where(
            codes < 8, tl.where(codes < 4, _IQ4_NL[0], _IQ4_NL[1]), tl.where(codes < 12, _IQ4_NL[2], _IQ4_NL[3])
        )
        levels = (four << (24 - (codes & 3) * 8) >> 24).to(tl.float32)
    else:
        levels = (codes - (0 if F.bits == 8 else 1 << F.bits - 1)).to(tl.float32)
    return levels


@triton.constexpr_function
def _instructions(form: CodeForm, plane: int, dtype: tl.dtype) -> str:
    """PTX for `_levels` and the multiply-add, on two weights at once, from cells $1 and $2 to $0.

    A code put in the low bits of a power of two whose last place is 1 is added to it, so no conversion is needed.
    """
    kind, mantissa, bias = ("bf16x2", 7, 127) if dtype == tl.bfloat16 else ("f16x2", 10, 15)

    def both(bits: int) -> str:
        return hex(bits * 0x10001)

    def power(exponent: int) -> int:
        return exponent + bias << mantissa

    def moved(source: str, start: int, to: int) -> str:
        return f"shl.b32 t, {source}, {to - start}" if to >= start else f"shr.u32 t, {source}, {start - to}"

    size, magic = 8 if form.bits == 8 else 4, power(mantissa)
    start, factor = plane * size % 16, power(0)
    if form.table == "e4m3":  # the byte is spread over 16 bits with its sign extended
        steps = [f"prmt.b32 t, $1, 0, {(0xA280, 0xB391)[plane]}", moved("t", 0, mantissa - 3)]
        steps += [f"and.b32 a, t, {both(0x8000 | 127 << mantissa - 3)}", f"fma.rn.{kind} $0, a, $3, $4"]
        return f"{{ .reg .b32 a, t; {'; '.join(steps)}; }}"
    if form.table == "e2m1":
        steps = [moved("$1", _E2M1_PLACES[plane][0], 6)]
        if plane == 3:  # a product adds copies that lie 5 and 11 places higher; no two have a bit in common
            steps += [f"and.b32 t, t, {both(0xD8)}", f"mul.lo.u32 t, t, {1 + 2**5 + 2**11}"]
        steps += [f"and.b32 a, t, {both(0x81C0)}", f"mov.b32 b, {both(0x8000)}"]
        if dtype == tl.float16:
            steps += ["shl.b32 t, a, 3", f"lop3.b32 a, t, a, {both(0x8E00)}, 0xA8"]
        factor = power(bias - 1)
    elif size == 8 or form.table:  # a byte's low seven bits, less 128 if the eighth is set
        steps = [moved("$1", start, 0)]
        if form.table:  # a lookup in each half of the table, between which the code's fourth bit chooses
            halves = [
                f"{low & 0xFFFFFFFF}, {high & 0xFFFFFFFF}" for low, high in (_IQ4_NL.value[:2], _IQ4_NL.value[2:])
            ]
            steps += [f"and.b32 b, t, {both(7)}", "prmt.b32 b, b, 0, 0x20", f"prmt.b32 a, {halves[0]}, b"]
            steps += [f"prmt.b32 b, {halves[1]}, b", "shl.b32 t, t, 4", "prmt.b32 t, t, 0, 0xAA88"]
            steps.append("lop3.b32 t, t, b, a, 0xCA")
        steps.append(f"lop3.b32 a, t, {both(127)}, {both(magic)}, 0xEA")
        steps.append(f"lop3.b32 b, t, {both(128)}, {both(0x8000 | magic)}, 0xEA")
    else:
        steps = [moved("$1", start, 0), f"lop3.b32 a, t, {both(15)}, {both(magic)}, 0xEA"]
        if extra := form.bits - 4:
            steps += [moved("$2", plane * extra, 4), f"lop3.b32 a, t, {both(2**extra - 1 << 4)}, a, 0xEA"]
        steps.append(f"mov.b32 b, {both(0x8000 | magic | 2 ** (form.bits - 1))}")
    steps += [f"mov.b32 t, {both(factor)}", f"fma.rn.{kind} a, a, t, b", f"fma.rn.{kind} $0, a, $3, $4"]
    return f"{{ .reg .b32 a, b, t; {'; '.join(steps)}; }}"
