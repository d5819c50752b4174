"""AWQ's GEMM layout: words of eight outputs, in a shuffled order."""

import torch
from torch import Tensor

from treedraft.common import checks
from treedraft.weights.formats import codes, random
from treedraft.weights.formats.base import Format, Linear, Settings
from treedraft.weights.matrix import Matrix

_ORDER = 0, 2, 4, 6, 1, 3, 5, 7


class Awq(Format):
    names = "awq", "awq_marlin", "moe_wna16"
    tensors = "qweight", "qzeros", "scales"

    def __init__(self, settings: Settings) -> None:
        checks.choice(
            "AWQ's version", str(settings.get("version") or settings.get("format") or "gemm").lower(), ("gemm",)
        )
        if settings.get("backend") == "llm-awq":
            checks.refuse("AWQ's backend", "llm-awq", "one that has the GEMM layout")
        checks.integer("AWQ's bits", settings.get("bits", 4), 4, 4)
        self._group_size = checks.integer("group_size", settings.get("group_size", 128), -1)

    def read(self, linear: Linear) -> Matrix | None:
        if not linear.find("qweight"):
            return None

        def unpacked(name: str, count: int) -> Tensor:
            shape, part = (count, codes.num_words(linear.outputs, 4)), (slice(None), codes.words_of(linear.rows, 4))
            return codes.along_outputs(linear.take(name, shape, part, (torch.int32,)).T, 4, linear.rows, _ORDER)

        count = linear.shape_of("scales", 2)[0]
        scales = linear.take("scales", (count, linear.outputs), (slice(None), linear.rows)).T
        groups = codes.even_groups(linear, count, [self._group_size])
        return codes.integers(linear, unpacked("qweight", linear.inputs), 4, scales, unpacked("qzeros", count), groups)

    def random(self, module: str, draw: random.Draw) -> Matrix | None:
        return draw.integers(4, self._group_size, torch.float16, has_zeros=True) if random.is_usual(module) else None
