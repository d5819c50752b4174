"""NVIDIA's ModelOpt: FP8, NVFP4, or a mixture of the two."""

from fnmatch import fnmatchcase

import torch

from treedraft.common import checks
from treedraft.weights.formats import codes, random
from treedraft.weights.formats.base import Format, Linear, Settings, mapping_of
from treedraft.weights.formats.fp8 import read_fp8
from treedraft.weights.matrix import Matrix

_ALGORITHMS = "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4"


class ModelOpt(Format):
    tensors = "weight_scale", "weight_scale_2"

    def __init__(self, settings: Settings) -> None:
        named = [settings.get("quant_algo")]
        if is_mixed := named == ["MIXED_PRECISION"]:
            layers = mapping_of(settings, "quantized_layers")
            named = [mapping_of(layers, name).get("quant_algo") for name in layers]
        self._algorithms = {checks.choice("ModelOpt's quant_algo", name, _ALGORITHMS) for name in named if name}
        self._has_fp4 = any("FP4" in name for name in self._algorithms)
        self.names = "modelopt", f"modelopt_{'mixed' if is_mixed else 'fp4' if self._has_fp4 else 'fp8'}"
        self._excluded = settings.get("exclude_modules") or settings.get("ignore") or []
        if not isinstance(self._excluded, list) or not all(isinstance(each, str) for each in self._excluded):
            checks.refuse("ModelOpt's exclude_modules or ignore", self._excluded, "a list of modules or wildcards")

    def read(self, linear: Linear) -> Matrix | None:
        if (weight := linear.find("weight")) and weight.dtype == torch.uint8:
            return codes.nvfp4(linear, "weight", linear.scalar("weight_scale_2"))
        return read_fp8(linear)

    def random(self, module: str, draw: random.Draw) -> Matrix | None:
        if not (self._algorithms and random.is_usual(module)):  # with none, only its KV cache was quantised
            return None
        if any(fnmatchcase(name, pattern) for pattern in self._excluded for name in random.spellings(module)):
            return None
        return draw.nvfp4() if self._has_fp4 else draw.fp8(None)
