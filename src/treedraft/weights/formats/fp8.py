"""E4M3 weights, with a scale for the tensor, for each output or for each block."""

import math
import re

import torch
from torch import Tensor

from treedraft.common import checks
from treedraft.weights.formats.base import E4M3, Format, Linear, Settings
from treedraft.weights.matrix import FP8_BLOCK, Fp8, Matrix

_SCALES = "weight_scale_inv", "weight_scale"  # despite its name, the first is a factor too
_QUANTISED = re.compile(r"\.(self_attn|mlp|linear_attn)\.(?!in_proj_[ab]$)")  # as in published checkpoints
_SPREAD = 32.0  # of random values, which their scales bring down to about 0.02


class Fp8Format(Format):
    def __init__(self, settings: Settings) -> None:
        checks.choice("The FP8 format", settings.get("fmt") or "e4m3", ("e4m3",))
        self._block = block_of(settings, "weight_block_size")

    def read(self, linear: Linear) -> Matrix | None:
        return read_fp8(linear, self._block)

    def random(self, module: str, shape: tuple[int, int], generator: torch.Generator) -> Matrix | None:
        if not _QUANTISED.search(module):
            return None
        block = self._block or (1, shape[1])
        values = torch.empty(shape, dtype=torch.bfloat16, device=generator.device)
        scales = values.new_empty([-(-side // size) for side, size in zip(shape, block, strict=True)])
        values.normal_(0, _SPREAD, generator=generator)
        scales = scales.uniform_(0.018, 0.022, generator=generator) / _SPREAD
        return scaled(values.to(E4M3), scales, block, slice(0, shape[0]), slice(0, shape[1]))


def block_of(settings: Settings, key: str) -> tuple[int, int] | None:
    if (block := settings.get(key)) is None:
        return None
    if not isinstance(block, list) or len(block) != 2:
        checks.refuse(key, block, "a list of rows and columns")
    return checks.integer(key, block[0], 1), checks.integer(key, block[1], 1)


def read_fp8(linear: Linear, block: tuple[int, int] | None) -> Matrix | None:
    """`block` is the config's, which a scale for the tensor or for each output overrules."""
    if not (weight := linear.find("weight")) or weight.dtype != E4M3:
        return None
    name = next(filter(linear.find, _SCALES), _SCALES[block is None])
    sides, shape = (linear.outputs, linear.inputs), linear.shape_of(name)
    values = linear.take("weight", sides, (linear.rows, linear.columns), (E4M3,))
    blocks = block and tuple(-(-side // size) for side, size in zip(sides, block, strict=True))
    if block and shape == blocks:
        scales = linear.take(name, shape)
    elif shape in [(), (1,), (1, 1), sides[:1], (linear.outputs, 1)]:
        scales = linear.take(name, shape).reshape(-1, 1)
        block = linear.outputs // len(scales), linear.inputs
    else:
        raise linear.error(f"has scales of the shape {list(shape)}, and its config implies {list(blocks or (1,))}")
    return scaled(values, scales, block, linear.rows, linear.columns)


def scaled(values: Tensor, scales: Tensor, block: tuple[int, int], rows: slice, columns: slice) -> Matrix:
    """From these rows and columns of a matrix, and the scales of all its blocks."""
    span = math.gcd(FP8_BLOCK, *range(block[1] - columns.start % block[1], values.shape[1], block[1]))
    of_rows = torch.arange(rows.start, rows.stop, device=values.device) // block[0]
    of_spans = torch.arange(columns.start, columns.stop, span, device=values.device) // block[1]
    return Matrix(Fp8(values, scales.float()[:, of_spans][of_rows], span))
