"""Random weights of about 0.02 in each format, for `load_format="dummy"`."""

import math
import re
from typing import NamedTuple

import torch
from torch import Tensor

from treedraft.common.constants import SCALE_GRAIN
from treedraft.kernels.grouped import Grouped, Scales
from treedraft.weights.matrix import Matrix, in_blocks

_USUAL = re.compile(r"\.(\w+_attn|\w*mlp|experts)\.(?!(in_proj_[ab]|gate|router|shared_expert_gate)$)")
_FP8_SPREAD = 32.0  # of the values, which their scales bring down


def is_usual(module: str) -> bool:
    """Whether published checkpoints quantise it."""
    return bool(_USUAL.search(module))


def spellings(module: str) -> tuple[str, ...]:
    """Its own name, and those that it has in a vision wrapper."""
    return module, module.replace("model.", "model.language_model.", 1), f"language_model.{module}"


class Draw(NamedTuple):
    """One matrix. It is None where the inputs are not whole groups."""

    outputs: int
    inputs: int
    generator: torch.Generator

    def fp8(self, block: tuple[int, int] | None) -> Matrix:
        block = block or (1, self.inputs)
        values = torch.empty(self.outputs, self.inputs, dtype=torch.bfloat16, device=self.generator.device)
        scales = values.new_empty(-(-self.outputs // block[0]), -(-self.inputs // block[1]))
        values.normal_(0, _FP8_SPREAD, generator=self.generator)
        scales.uniform_(0.018 / _FP8_SPREAD, 0.022 / _FP8_SPREAD, generator=self.generator)
        return in_blocks(values.to(torch.float8_e4m3fn), scales, block)

    def integers(self, bits: int, size: int, dtype: torch.dtype, *, has_zeros: bool) -> Matrix | None:
        size, middle = math.gcd(self.inputs, max(size, 0)), 2 ** (bits - 1)
        if size % SCALE_GRAIN:
            return None
        zeros = self._whole(middle - 1, middle + 2, size) if has_zeros else middle
        return Matrix(
            Grouped(self._whole(1, 2 * middle), bits, Scales(self._about(0.035 / middle, size, dtype)), zeros)
        )

    def nvfp4(self) -> Matrix | None:
        if self.inputs % 16:
            return None
        scales = Scales(self._about(100, 16, torch.float8_e4m3fn), self._about(7e-5, self.inputs, torch.float32))
        return Matrix(Grouped(self._whole(0, 16), 4, scales, table="e2m1"))

    def mxfp4(self) -> Matrix | None:
        if self.inputs % 32:
            return None
        return Matrix(Grouped(self._whole(0, 16), 4, Scales(0.5 ** self._whole(6, 10, 32).bfloat16()), table="e2m1"))

    def q4_k(self) -> Matrix | None:
        if self.inputs % 256:
            return None
        values, factors = self._whole(16, 64, 32).view(torch.int8), self._about(1e-4, 256, torch.float16)
        scales, mins = Scales(values, factors), Scales(values, factors * 7.5)  # which centres the weights
        return Matrix(Grouped(self._whole(0, 16), 4, scales, mins=mins))

    def q6_k(self) -> Matrix | None:
        if self.inputs % 256:
            return None
        scales = Scales(self._whole(0, 256, 16).view(torch.int8), self._about(1.5e-5, 256, torch.float16))
        return Matrix(Grouped(self._whole(0, 64), 6, scales, 32))

    def _whole(self, low: int, high: int, size: int = 1) -> Tensor:
        """A byte for each so many inputs."""
        cells = torch.empty(self.outputs, self.inputs // size, dtype=torch.uint8, device=self.generator.device)
        return cells.random_(low, high, generator=self.generator)

    def _about(self, value: float, size: int, dtype: torch.dtype) -> Tensor:
        cells = torch.empty(self.outputs, self.inputs // size, device=self.generator.device)
        return cells.uniform_(0.5 * value, 1.5 * value, generator=self.generator).to(dtype)
