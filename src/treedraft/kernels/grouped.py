"""The one form that every matrix of 4 to 8-bit codes takes, without loss, between its file and a back end's layout.

    w[o, k] = scales[o, g] * (level(codes[o, k]) - zeros[o, g]) - mins[o, g]

A *group* g is a run of inputs: a multiple of 16 that divides the row. A code's level is itself, or its table's entry.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

Table = Literal["e2m1", "iq4_nl", "e4m3"]
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
LEVELS: dict[Table, tuple[float, ...]] = {
    "e2m1": (*_E2M1, *(-level for level in _E2M1)),
    "iq4_nl": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    "e4m3": tuple(torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).tolist()),
}


class Scales(NamedTuple):
    """A number for each group, in the types that the file gave, so that a back end can keep them as small."""

    values: Tensor  # [out, groups]: a float type, or with factors int8 or E4M3
    factors: Tensor | None = None  # [out, spans] for each equal run of groups: float16 for 256 inputs, float32 for all

    def widened(self) -> Tensor:
        if self.factors is None:
            return self.values.float()
        return (self.values.float().unflatten(1, (self.factors.shape[1], -1)) * self.factors[..., None]).flatten(1)

    def rows(self, rows: slice | Tensor) -> "Scales":
        return Scales(self.values[rows], None if self.factors is None else self.factors[rows])


class Grouped(NamedTuple):
    """A byte for each code, so only one matrix at a time should be held in this form."""

    codes: Tensor  # [out, in] uint8
    bits: int  # of a code: 4, 5, 6 or 8
    scales: Scales
    zeros: Tensor | int = 0  # [out, groups] uint8, or the same for all; 0 with a table or with mins
    mins: Scales | None = None  # like the scales in shape and type
    table: Table | None = None  # e4m3 has 8 bits, and comes only from `pack_fp8`; the others have 4

    @property
    def group_size(self) -> int:
        return self.codes.shape[1] // self.scales.values.shape[1]

    def widened(self) -> Tensor:
        """[out, in] in float32."""
        levels = self.codes.float()
        if self.table:
            levels = levels.new_tensor(LEVELS[self.table])[self.codes.int()]
        levels = levels.unflatten(1, (-1, self.group_size))
        levels -= self.zeros if isinstance(self.zeros, int) else self.zeros[..., None]
        levels *= self.scales.widened()[..., None]
        if self.mins is not None:
            levels -= self.mins.widened()[..., None]
        return levels.flatten(1)

    def rows(self, rows: slice | Tensor) -> "Grouped":
        zeros = self.zeros if isinstance(self.zeros, int) else self.zeros[rows]
        mins = None if self.mins is None else self.mins.rows(rows)
        return self._replace(codes=self.codes[rows], scales=self.scales.rows(rows), zeros=zeros, mins=mins)
