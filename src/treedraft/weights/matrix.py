"""Matrices between the file and the kernels, while they are cut and stacked. What a cut cannot keep is widened."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from treedraft import kernels
from treedraft.common.constants import SCALE_GRAIN
from treedraft.kernels import dispatch
from treedraft.kernels.grouped import Grouped, Scales
from treedraft.kernels.packing import is_packing, make_weight, pack_fp8, widened
from treedraft.kernels.tables import Joined, Weight

FP8_BLOCK = 128  # the longest side of a block that the kernels take

T = TypeVar("T")


class Fp8(NamedTuple):
    """Each row has scales of its own, whatever the file's blocks were, so that rows can be picked freely."""

    values: Tensor  # [out, in] E4M3
    scales: Tensor  # [out, in / span rounded up] float32
    span: int  # the inputs that share a scale: a divisor of FP8_BLOCK

    def widened(self) -> Tensor:
        return widened(self.values, self.scales, (1, self.span))


class Matrix(NamedTuple):
    values: Tensor | Fp8 | Grouped  # [out, in]; every tensor in it has a row for each output
    order: Tensor | None = None  # [in] of codes: the input that each column multiplies, if not its own

    @property
    def shape(self) -> torch.Size:
        return next(tensors_in(self.values)).shape

    @property
    def is_plain(self) -> bool:
        return isinstance(self.values, Tensor)

    def widened(self) -> Tensor:
        """In float32, if it is quantised."""
        values = self.values if isinstance(self.values, Tensor) else self.values.widened()
        return values if self.order is None else values[:, self.order.argsort()]

    def to(self, device: torch.device) -> "Matrix":
        return _mapped(lambda tensor: tensor.to(device), self)

    def rows(self, rows: slice | Tensor) -> "Matrix":
        def picked(tensor: Tensor) -> Tensor:
            return tensor.view(torch.uint8)[rows].view(tensor.dtype) if tensor.itemsize == 1 else tensor[rows]

        return self._replace(values=_mapped(picked, self.values))

    def columns(self, columns: slice) -> "Matrix":
        """A run of inputs. Codes stay so if it cuts their groups at multiples of 16, which act-order does not."""
        if columns.stop - columns.start == self.shape[1]:
            return self
        if isinstance(fp8 := self.values, Fp8):
            span = math.gcd(fp8.span, columns.start)
            spans = torch.arange(columns.start, columns.stop, span, device=fp8.scales.device) // fp8.span
            return Matrix(Fp8(fp8.values[:, columns], fp8.scales[:, spans], span))
        if isinstance(self.values, Grouped):
            order = torch.arange(self.shape[1], device=self.values.codes.device) if self.order is None else self.order
            is_kept = (order >= columns.start) & (order < columns.stop)
            if part := _some_columns(self.values, is_kept):
                return ordered(part, order[is_kept] - columns.start)
        return Matrix(self.widened()[:, columns])

    def transposed(self) -> "Matrix":
        if isinstance(fp8 := self.values, Fp8) and _repeats(fp8.scales, SCALE_GRAIN) == SCALE_GRAIN:
            scales = fp8.scales[::SCALE_GRAIN].T.repeat_interleave(fp8.span, 0)[: self.shape[1]]
            return Matrix(Fp8(fp8.values.T, scales, SCALE_GRAIN))
        return Matrix(self.widened().T)

    def is_like(self, other: "Matrix") -> bool:
        """Whether the two can be stacked as they are."""
        if self.is_plain and other.is_plain:
            return True
        ours, theirs = (_mapped(lambda tensor: (tensor.dtype, tensor.shape[1:]), each) for each in (self, other))
        return ours.values == theirs.values and are_equal(self.order, other.order)

    def weight(self, dtype: torch.dtype, heads: int | None = None) -> Weight:
        """For arithmetic in `dtype`, whatever the order. It may keep or overwrite this matrix's memory."""
        if isinstance(self.values, Grouped) and heads is None:
            return kernels.pack_grouped(self.values, dtype)
        if isinstance(fp8 := self.values, Fp8) and (heads is None or dispatch.uses_triton(fp8.values)):
            spans = _repeats(fp8.scales.T, FP8_BLOCK // fp8.span)
            if spans * fp8.span >= 2 * SCALE_GRAIN and self.shape[1] % SCALE_GRAIN == 0:
                return pack_fp8(fp8.values, None, fp8.scales[:, ::spans], (1, spans * fp8.span), dtype)
        return make_weight(self.widened(), None, dtype, heads=heads)


def in_blocks(values: Tensor, scales: Tensor, block: tuple[int, int], first: tuple[int, int] = (0, 0)) -> Matrix:
    """From a part of an FP8 matrix, which starts at the `first` row and column, and the scales of all its blocks."""
    (rows, columns), device = values.shape, values.device
    span = math.gcd(FP8_BLOCK, *range(block[1] - first[1] % block[1], columns, block[1]))
    of_rows = torch.arange(first[0], first[0] + rows, device=device) // block[0]
    of_spans = torch.arange(first[1], first[1] + columns, span, device=device) // block[1]
    return Matrix(Fp8(values, scales.float()[:, of_spans][of_rows], span))


def ordered(codes: Grouped, order: Tensor) -> Matrix:
    is_own = torch.equal(order, torch.arange(len(order), device=order.device))
    return Matrix(codes, None if is_own else order.long())


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """One above the other, in memory of their own. They are widened unless all are alike."""
    if not all(map(matrices[0].is_like, matrices[1:])):
        return Matrix(torch.cat([matrix.widened() for matrix in matrices]))
    return matrices[0]._replace(values=_mapped(_cat, *(one.values for one in matrices)))


def join(matrices: Sequence[Matrix], dtype: torch.dtype, bias: Tensor | None = None) -> Weight:
    """The weight of matrices one above the other, in which neighbours that are alike share a product."""
    runs = [[matrices[0]]]
    for matrix in matrices[1:]:
        if matrix.is_like(runs[-1][0]):
            runs[-1].append(matrix)
        else:
            runs.append([matrix])
    parts, orders = tuple(stack(run).weight(dtype) for run in runs), tuple(run[0].order for run in runs)
    weight = parts[0] if len(parts) == 1 and orders[0] is None else Weight(Joined(parts, orders))
    if bias is None:
        return weight
    return weight._replace(bias=bias.to(dtype).float() if is_packing(bias.device, dtype) else bias.to(dtype))


class Pile:
    """Matrices that are alike, of up to `num_rows` in all, stacked as they come, so that none is held twice."""

    def __init__(self, first: Matrix, num_rows: int, dtype: torch.dtype) -> None:
        like = first.widened()[:0].to(dtype) if first.is_plain else first.values
        self._whole = Matrix(_mapped(lambda tensor: tensor.new_empty(num_rows, *tensor.shape[1:]), like))
        self._dtype, self._filled, self.count = dtype, 0, 0

    def takes(self, matrix: Matrix) -> bool:
        return self._whole.is_like(matrix)

    def add(self, matrix: Matrix) -> None:
        start, self._filled, self.count = self._filled, self._filled + matrix.shape[0], self.count + 1
        values = matrix.weight(self._dtype).matrix if matrix.is_plain else matrix.values
        _mapped(Tensor.copy_, self._whole.rows(slice(start, self._filled)).values, values)

    def stacked(self) -> Matrix:
        filled = self._whole.rows(slice(self._filled))
        return filled if self._filled > 0.95 * self._whole.shape[0] else stack([filled])  # which frees the rest


def empty_bytes(rows: int, columns: int, device: torch.device) -> Tensor:
    """For codes on their way to a kernel. NumPy asks Linux for huge pages, which spares loading most of its faults."""
    if device.type == "cpu":
        return torch.from_numpy(np.empty((rows, columns), np.uint8))
    return torch.empty(rows, columns, dtype=torch.uint8, device=device)


def tensors_in(nest: object) -> Iterator[Tensor]:
    """Of a matrix, a weight, or any other nest of tuples."""
    if isinstance(nest, Tensor):
        yield nest
    elif isinstance(nest, tuple):
        for each in nest:
            yield from tensors_in(each)


def are_equal(ours: object, theirs: object) -> bool:
    """Of two such nests."""
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        return ours.dtype == theirs.dtype and ours.equal(theirs)
    if isinstance(ours, tuple) and isinstance(theirs, tuple):
        return len(ours) == len(theirs) and all(map(are_equal, ours, theirs))
    return type(ours) is type(theirs) and ours == theirs


def _mapped(change: Callable[..., Any], nest: T, *others: T) -> T:
    """The named tuples again, with each tensor changed. `change` also gets its counterparts in the others."""
    changed: Any = nest
    if isinstance(nest, Tensor):
        changed = change(nest, *others)
    elif isinstance(nest, tuple):
        changed = type(changed)(*(_mapped(change, *each) for each in zip(*[changed, *others], strict=True)))
    return changed


def _cat(*parts: Tensor) -> Tensor:
    if parts[0].dtype != torch.uint8:
        return torch.cat(parts)
    return torch.cat(parts, out=empty_bytes(sum(map(len, parts)), parts[0].shape[1], parts[0].device))


def _some_columns(matrix: Grouped, is_kept: Tensor) -> Grouped | None:
    cuts = ((is_kept[1:] != is_kept[:-1]).nonzero()[:, 0] + 1).tolist()
    if (size := math.gcd(matrix.group_size, *cuts)) % SCALE_GRAIN:
        return None
    kept = is_kept.nonzero()[:, 0]
    groups = kept[::size] // matrix.group_size

    def some(scales: Scales) -> Scales:
        values = scales.values.view(torch.uint8) if scales.values.itemsize == 1 else scales.values
        values = values[:, groups].view(scales.values.dtype)
        if scales.factors is None or scales.factors.shape[1] == 1:
            return Scales(values, scales.factors)
        span = len(is_kept) // scales.factors.shape[1]
        if math.gcd(span, *cuts) == span:
            return Scales(values, scales.factors[:, kept[::span] // span])
        return Scales(scales.widened()[:, groups])  # which float32 holds exactly

    zeros = matrix.zeros if isinstance(matrix.zeros, int) else matrix.zeros[:, groups]
    mins = matrix.mins and some(matrix.mins)
    return matrix._replace(codes=matrix.codes[:, kept], scales=some(matrix.scales), zeros=zeros, mins=mins)


def _repeats(scales: Tensor, count: int) -> int:
    """Up to `count` neighbouring rows that are equal throughout, which restores the file's blocks where cuts allow."""
    changes = (scales[1:] != scales[:-1]).any(1).nonzero()[:, 0] + 1
    return math.gcd(count, *changes.tolist())
