"""What the readers of integers and of FP4 have in common. Words are little-endian, with the first code lowest."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from treedraft.common.constants import SCALE_GRAIN
from treedraft.kernels.grouped import Grouped, Scales
from treedraft.weights.damage import check_tensor, damaged
from treedraft.weights.formats.base import E4M3, Linear
from treedraft.weights.matrix import Matrix, ordered

BITS = 4, 8
NVFP4_GROUP, MX_GROUP = 16, 32


def along_inputs(words: Tensor, bits: int) -> Tensor:
    """A byte for each code, from words [out, n] that each hold neighbouring inputs."""
    cells = words.contiguous().view(torch.uint8)
    if bits == 8:
        return cells
    pairs = cells.short()
    return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)


def along_outputs(words: Tensor, bits: int, rows: slice, order: Sequence[int] | None = None) -> Tensor:
    """Likewise from the words [n, in] that `words_of` these rows names, whose codes are the outputs in `order`."""
    count, words = 32 // bits, words.contiguous()
    codes = words.new_empty(len(words), count, words.shape[1], dtype=torch.uint8)
    for place, output in enumerate(order or range(count)):
        codes[:, output] = words >> place * bits
    return codes.bitwise_and_(2**bits - 1).flatten(0, 1)[rows.start % count :][: rows.stop - rows.start]


def words_of(rows: slice, bits: int) -> slice:
    return slice(rows.start * bits // 32, num_words(rows.stop, bits))


def num_words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def bits_of(linear: Linear, name: str, axis: int, count: int) -> int:
    """Of each of so many codes along that axis of a tensor of words."""
    shape = linear.shape_of(name)
    for bits in BITS:
        if len(shape) == 2 and shape[axis] == num_words(count, bits):
            return bits
    raise linear.error(f"has a {name} of the shape {list(shape)}, which fits neither 4 nor 8 bits")


def even_groups(linear: Linear, count: int, sizes: Sequence[int]) -> Tensor:
    """Each input's group, of so many. Only the config's `sizes` can tell where the last is cut short."""
    for size in (*sizes, max(linear.inputs // max(count, 1), 1)):
        if size > 0 and -(-linear.inputs // size) == count:
            return torch.arange(linear.inputs) // size
    raise linear.error(f"has {count} groups of scales, which do not fit its {linear.inputs} inputs")


def integers(linear: Linear, codes: Tensor, bits: int, scales: Tensor, zeros: Tensor | int, groups: Tensor) -> Matrix:
    """From the wanted rows of the codes, scales and zeros, and each input's group, in any order."""
    if int(groups.min()) < 0 or int(groups.max()) >= scales.shape[1]:
        raise linear.error("names groups that it has no scales for")
    groups, order = groups.to(codes.device).long().sort(stable=True)
    size = math.gcd(linear.inputs, *((groups[1:] != groups[:-1]).nonzero()[:, 0] + 1).tolist())
    if isinstance(zeros, Tensor):
        zeros = int(zeros.max()) if zeros.min() == zeros.max() else zeros[:, groups[::size]]
    is_sorted = torch.equal(order, order.sort().values)
    codes = codes[:, : linear.inputs] if is_sorted else codes.gather(1, order.expand(len(codes), -1))
    matrix = ordered(Grouped(codes, bits, Scales(scales[:, groups[::size]]), zeros), order)
    return (Matrix(matrix.widened()) if size % SCALE_GRAIN else matrix).columns(linear.columns)


def nvfp4(linear: Linear, name: str, factor: Tensor) -> Matrix:
    """E2M1 pairs in the tensor `name`, an E4M3 scale for each 16, and a factor for all."""
    scales = linear.take_rows("weight_scale", linear.inputs // NVFP4_GROUP, (E4M3,))
    check_tensor(factor, factor, linear.module, linear.model)
    factors = factor.float().reshape(1, 1).repeat(len(scales), 1)
    return _fp4(linear, linear.take_rows(name, linear.inputs // 2, (torch.uint8,)), Scales(scales, factors))


def mxfp4(linear: Linear, pairs: Tensor, name: str) -> Matrix:
    """With a power of two for each 32, in the tensor `name`."""
    return _fp4(
        linear, pairs, Scales(powers_of_two(linear, linear.take_rows(name, linear.inputs // MX_GROUP, (torch.uint8,))))
    )


def _fp4(linear: Linear, pairs: Tensor, scales: Scales) -> Matrix:
    if linear.inputs % (SCALE_GRAIN * max(scales.values.shape[1], 1)):
        raise linear.error(f"has {linear.inputs} inputs, which are not whole groups")
    return Matrix(Grouped(along_inputs(pairs, 4), 4, scales, table="e2m1")).columns(linear.columns)


def powers_of_two(linear: Linear, exponents: Tensor) -> Tensor:
    """E8M0 scales in bfloat16, which has the same exponent."""
    if int(exponents.max()) == 0xFF:
        raise damaged(linear.module, linear.model, "has a scale of NaN")
    return (exponents.short() << 7).view(torch.bfloat16)
