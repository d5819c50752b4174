"""E4M3 weights, with a scale for the tensor, for each output or for each block."""

from collections.abc import Sequence

import torch

from treedraft.common import checks
from treedraft.weights.formats import codes, random
from treedraft.weights.formats.base import E4M3, FLOATS, Format, Linear, Settings
from treedraft.weights.matrix import Matrix, in_blocks


class Fp8Format(Format):
    names = ("fp8",)
    tensors = "weight_scale_inv", "weight_scale"  # despite its name, the first is a factor too

    def __init__(self, settings: Settings) -> None:
        checks.choice("The FP8 format", settings.get("fmt") or "e4m3", ("e4m3",))
        self._block = block_of(settings, "weight_block_size")

    def read(self, linear: Linear) -> Matrix | None:
        return read_fp8(linear, [self._block] if self._block else [])

    def random(self, module: str, draw: random.Draw) -> Matrix | None:
        return draw.fp8(self._block) if random.is_usual(module) else None


def block_of(settings: Settings, key: str) -> tuple[int, int] | None:
    if (block := settings.get(key)) is None:
        return None
    if not isinstance(block, list) or len(block) != 2:
        checks.refuse(key, block, "a list of rows and columns")
    return checks.integer(key, block[0], 1), checks.integer(key, block[1], 1)


def read_fp8(linear: Linear, blocks: Sequence[tuple[int, int]] = ()) -> Matrix | None:
    """The scales' shape picks one of the config's `blocks`, or else a row or the whole matrix."""
    if not (weight := linear.find("weight")) or weight.dtype != E4M3:
        return None
    name = next(filter(linear.find, Fp8Format.tensors), Fp8Format.tensors[not blocks])
    sides, shape = (linear.outputs, linear.inputs), linear.shape_of(name)
    values = linear.take("weight", sides, (linear.rows, linear.columns), (E4M3,))
    for block in (*blocks, (1, linear.inputs), sides):
        counts = -(-sides[0] // block[0]), -(-sides[1] // block[1])
        if (*shape, 1, 1)[: max(len(shape), 2)] == counts:
            scales = linear.take(name, shape, dtypes=(*FLOATS, torch.uint8)).view(counts)
            scales = codes.powers_of_two(linear, scales) if scales.dtype == torch.uint8 else scales
            return in_blocks(values, scales, block, (linear.rows.start, linear.columns.start))
    raise linear.error(f"has a {name} of the shape {list(shape)}, which fits no blocks that its config names")
