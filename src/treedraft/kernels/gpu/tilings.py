"""Tiles, warps and stages of matrix products, found on an H100 and an H200; the tables by benchmarks/tune_linear.py."""

import bisect
import functools
import math
import sys
from collections.abc import Iterable
from dataclasses import astuple, replace
from itertools import compress
from typing import TypeVar

from treedraft.kernels.gpu.product import Tiling
from treedraft.kernels.tables import Weight

WIDTHS = (2560, 4096, 8192)  # most outputs of a slim, a narrow and a middling weight; the rest are wide
ANY = sys.maxsize
_FLAGS = "sepw"
_PRODUCTS_A_CYCLE = 114  # of 16 inputs each: 128 by design, less what the power limit takes from the clock

T = TypeVar("T")


def parse(text: str) -> list[Tiling]:
    """Each word is rows/columns/depth/warps/stages, then s, e, p or w for swapped, early, persistent or spread."""
    words = ((word, map(int, word.rstrip(_FLAGS).split("/"))) for word in text.split())
    return [Tiling(*sizes, *(flag in word for flag in _FLAGS)) for word, sizes in words]  # type: ignore[arg-type]


def parse_some(text: str) -> list[Tiling | None]:
    return [None if word == "-" else parse(word)[0] for word in text.split()]


def spell(tiling: Tiling | None) -> str:
    """The word that `parse_some` takes for it."""
    if tiling is None:
        return "-"
    sizes, flags = astuple(tiling)[: -len(_FLAGS)], astuple(tiling)[-len(_FLAGS) :]
    return "/".join(map(str, sizes)) + "".join(compress(_FLAGS, flags))


# For up to so many rows, a tiling for each width. Narrow weights need small tiles to occupy the GPU.
DENSE_16_BITS = {
    16: parse("16/64/128/4/8s 16/64/128/4/8s 16/64/128/4/6se 16/64/128/4/8se"),
    32: parse("32/64/128/4/5se 16/64/256/4/4se 32/64/128/4/5se 32/64/128/4/8s"),
    64: parse("64/32/128/4/8e 64/32/128/4/8e 64/64/128/4/6e 64/128/128/4/4e"),
    128: parse("64/32/128/4/8 64/64/128/4/6 64/128/128/4/4 128/128/64/8/5"),
    192: parse("64/64/128/4/6 64/128/128/4/4p 64/128/128/4/4p 64/256/64/4/4p"),
    256: parse("64/64/128/4/6 128/64/128/4/4p 128/128/64/8/5p 128/256/64/8/4p"),
    512: parse("128/64/128/4/4p 128/128/64/8/5p 128/64/128/4/4p 128/256/64/8/4p"),
    ANY: parse("128/256/64/8/4p") * 4,
}
# On Hopper these come first, for `streaming.py`. A dash leaves the product to the table above.
DENSE_STREAMED = {
    8: parse_some("- - - 8/64/256/4/5s"),
    16: parse_some("- 16/64/256/4/5s 16/64/128/4/10s 16/64/256/4/5s"),
    32: parse_some("- - - 32/64/128/4/8s"),
    64: parse_some("- 64/32/128/4/8 64/64/128/4/6s 64/128/128/4/4"),
}
# With more rows, what counts is how evenly the tiles fill the processors. Of equal costs, the first is the quickest.
MANY_STREAMED = parse(
    "128/256/64/8/4 128/128/64/8/6 160/256/64/8/4s 192/128/64/8/4s 160/128/64/8/5s 192/64/64/4/6s 160/64/64/4/7s "
    "96/128/64/8/6s 96/64/128/4/5s 128/64/128/4/4s 80/64/128/4/5s 64/128/128/4/4 64/64/128/4/6 64/32/128/4/8"
)
# Rows are rounded up to one of these, which lie far enough apart for the dry run to meet each.
MANY_ROWS = 96, 128, 160, 192, 256, 320, 384, 448, 512, 640, 768, 1024, 1280, 1536, 2048, 8192
# A depth is for 4 bits, and is halved for 8.
DENSE_CODES = {
    8: parse("8/16/512/1/4sw 8/32/512/2/4sw 8/64/256/4/4sew 8/32/256/1/4se"),
    16: parse("16/32/256/2/4sw 16/64/256/4/4sew 16/64/256/4/4sew 16/64/256/2/4s"),
    32: parse("32/64/256/4/4sew 32/64/256/4/4sew 32/64/256/4/3sew 32/128/256/8/3se"),
    64: parse("64/64/256/4/3sew 64/128/256/8/4sew 64/64/256/4/2sew 64/256/256/16/3se"),
    128: parse("64/128/256/8/4sw 64/256/256/16/3sw 64/128/256/8/2sw 128/256/256/8/2s"),
    ANY: parse("64/128/256/8/3s 64/128/256/8/3s 128/128/256/8/2s 128/256/256/8/2s"),
}
DENSE_8_BITS = DENSE_CODES | {
    64: parse("64/64/256/4/3sew 64/128/256/8/4sew 64/64/256/4/2sew 64/128/256/8/3se"),
    128: parse("64/128/256/8/4sw 128/128/256/8/3sw 128/256/256/16/3sw 128/256/256/16/3s"),
    256: parse("64/128/256/8/3s 128/256/256/16/3sw 128/128/256/8/3sw 128/256/256/16/3s"),
}
DENSE_FP8 = DENSE_8_BITS | {8: parse("8/16/512/1/4sw 8/32/512/2/4sw 8/64/512/4/4sew 8/32/512/2/3se")}
# For up to so many rows for each expert or head, on average: a tiling without gates, and one with them.
GROUPED_16_BITS = {
    1: parse("16/64/128/4/4s") * 2,
    8: parse("16/128/128/4/3s 16/64/128/4/4s"),
    48: parse("64/128/64/4/4") * 2,
    ANY: parse("128/256/64/8/3") * 2,
}
GROUPED_CODES = {
    8: parse("16/64/256/4/4s 16/64/512/4/3s"),
    48: parse("64/64/256/4/3s") * 2,
    ANY: parse("128/128/256/8/3s") * 2,
}
# The same two for `few_experts.py`, for up to so many inputs. They should fit shared memory together.
FEW_16_BITS = {ANY: parse("16/128/64/4/5s 16/32/128/2/4s")}
FEW_CODES = {
    2048: parse("8/64/256/4/4s 8/32/256/2/4s"),
    4096: parse("8/32/128/2/8s 8/32/256/2/4s"),
    ANY: parse("8/64/256/4/4s 8/64/512/4/3s"),
}


def dense(num_rows: int, num_columns: int, weight: Weight) -> Tiling:
    table = DENSE_CODES if weight.form else DENSE_16_BITS
    if weight.form and weight.form.bits == 8:
        table = DENSE_FP8 if weight.form.table == "e4m3" else DENSE_8_BITS
    return _look_up(table, num_rows, bisect.bisect_left(WIDTHS, num_columns))


def streamed(num_rows: int, num_columns: int, depth: int, processors: int) -> Tiling | None:
    choices: Iterable[Tiling | None]
    if num_rows <= max(DENSE_STREAMED):
        choices = [_look_up(DENSE_STREAMED, num_rows, bisect.bisect_left(WIDTHS, num_columns))]
    else:
        choices = _by_cost(MANY_ROWS[bisect.bisect_left(MANY_ROWS[:-1], num_rows)], num_columns, processors)
    # TMA takes longer over a row that is not there than over one that is.
    fitting = (each for each in choices if each and each.pieces[0] - num_rows <= 8)
    return next((each for each in fitting if depth >= each.stages * each.depth), None)


@functools.cache
def _by_cost(num_rows: int, num_columns: int, processors: int) -> list[Tiling]:
    def cycles(tiling: Tiling) -> float:
        """For each 16 inputs. Shared memory bounds most tiles: it moves 128 bytes a cycle, and a row has 32."""
        left, right = (tiling.columns, tiling.rows) if tiling.swapped else (tiling.rows, tiling.columns)
        read = left // 64 * (64 * (len(tiling.pieces) if tiling.swapped else 1) + right)
        waves = math.ceil(math.ceil(num_rows / tiling.rows) * math.ceil(num_columns / tiling.columns) / processors)
        return waves * max((left + right + read) / 4, left * right / _PRODUCTS_A_CYCLE)

    return sorted(MANY_STREAMED, key=cycles)


def grouped(rows_each: float, gated: bool, weight: Weight) -> Tiling:
    table = GROUPED_CODES if weight.form else GROUPED_16_BITS
    return _look_up(table, rows_each, gated)


def few(num_rows: int, inputs: int, gated: bool, weight: Weight) -> Tiling:
    """It holds all the rows, of which there are at most 16."""
    tiling = _look_up(FEW_CODES if weight.form else FEW_16_BITS, inputs, gated)
    return tiling if num_rows <= tiling.rows else replace(tiling, rows=16)


def _look_up(table: dict[int, list[T]], num_rows: float, index: int) -> T:
    return table[min(size for size in table if num_rows <= size)][index]
