"""MXFP4 as transformers saves experts in it: blocks of 32 E2M1 values, each with a power of two."""

import torch

from treedraft.weights.formats import codes, random
from treedraft.weights.formats.base import Format, Linear, Settings
from treedraft.weights.matrix import Matrix


class Mxfp4(Format):
    names = ("mxfp4",)
    tensors = "weight_blocks", "weight_scales"

    def __init__(self, settings: Settings) -> None:
        """It has none that matter."""

    def read(self, linear: Linear) -> Matrix | None:
        if not linear.find("weight_blocks"):
            return None
        count = linear.inputs // codes.MX_GROUP
        pairs = linear.take(
            "weight_blocks", (linear.outputs, count, codes.MX_GROUP // 2), (linear.rows,), (torch.uint8,)
        )
        return codes.mxfp4(linear, pairs.flatten(1), "weight_scales")

    def random(self, module: str, draw: random.Draw) -> Matrix | None:
        return draw.mxfp4() if ".experts." in module else None
