"""compressed-tensors: integers, packed or not, FP8, NVFP4 and MXFP4. Each config group may have another of them."""

import math
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treedraft.common import checks
from treedraft.errors import TreedraftError
from treedraft.weights.formats import codes, random
from treedraft.weights.formats.base import WORDS, Format, Linear, Settings, mapping_of
from treedraft.weights.formats.fp8 import block_of, read_fp8
from treedraft.weights.matrix import Matrix

_LAYOUTS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)


class _Scheme(NamedTuple):
    targets: list[re.Pattern[str]]
    is_float: bool
    bits: int
    group_size: int  # -1 for a whole row
    is_symmetric: bool
    block: tuple[int, int] | None


class CompressedTensors(Format):
    names = "compressed-tensors", "w8a8_int8", "w8a8_fp8"
    tensors = "weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_global_scale"

    def __init__(self, settings: Settings) -> None:
        checks.choice("compressed-tensors' format", settings.get("format") or "dense", _LAYOUTS)
        checks.choice(
            "sparsity_config's format", mapping_of(settings, "sparsity_config").get("format", "dense"), ("dense",)
        )
        if mapping_of(settings, "transform_config"):
            raise TreedraftError("its transform_config, as of SpinQuant or QuIP, is not supported. Use another copy.")
        groups = mapping_of(settings, "config_groups")
        self._schemes = [_scheme(group) for name in groups if mapping_of(group := mapping_of(groups, name), "weights")]
        self._ignored = _patterns(settings, "ignore")

    def read(self, linear: Linear) -> Matrix | None:
        packed, plain = linear.find("weight_packed"), linear.find("weight")
        if packed and packed.dtype == torch.uint8:
            if linear.find("weight_global_scale"):
                return codes.nvfp4(linear, "weight_packed", 1 / linear.scalar("weight_global_scale").float())
            return codes.mxfp4(
                linear, linear.take_rows("weight_packed", linear.inputs // 2, (torch.uint8,)), "weight_scale"
            )
        if packed or (plain and plain.dtype == torch.int8):
            return self._integers(linear, is_packed=packed is not None)
        return read_fp8(linear, [scheme.block for scheme in self._schemes if scheme.block])

    def _integers(self, linear: Linear, *, is_packed: bool) -> Matrix:
        """Its signed values are packed with an offset of half their range."""
        if is_packed:
            bits = codes.bits_of(linear, "weight_packed", 1, linear.inputs)
            values = codes.along_inputs(
                linear.take_rows("weight_packed", codes.num_words(linear.inputs, bits), WORDS), bits
            )
        else:
            bits, values = 8, _unsigned(linear.take_rows("weight", linear.inputs, (torch.int8,)), 8)
        if is_by_tensor := math.prod(linear.shape_of("weight_scale")) == 1:
            scales = linear.scalar("weight_scale").expand(len(values), 1)
        else:
            scales = linear.take_rows("weight_scale", linear.shape_of("weight_scale", 2)[1])
        zeros: Tensor | int = 2 ** (bits - 1)
        count, stored = scales.shape[1], linear.find("weight_zero_point")
        if not stored and not any(scheme.is_symmetric for scheme in self._schemes):
            raise linear.error("lacks its weight_zero_point")
        if stored and is_by_tensor:
            zeros += int(linear.scalar("weight_zero_point", (torch.int8,)))
        elif stored and stored.dtype == torch.int8:
            zeros = _unsigned(linear.take_rows("weight_zero_point", count, (torch.int8,)), bits)
        elif stored:
            shape, part = (codes.num_words(linear.outputs, bits), count), (codes.words_of(linear.rows, bits),)
            zeros = codes.along_outputs(linear.take("weight_zero_point", shape, part, WORDS), bits, linear.rows)
        groups = codes.even_groups(linear, count, [scheme.group_size for scheme in self._schemes])
        if linear.find("weight_g_idx"):
            order = linear.take("weight_g_idx", (linear.inputs,), dtypes=(torch.int32, torch.int64))
            groups = groups if bool((order == -1).all()) else order  # which marks it as unused
        return codes.integers(linear, values, bits, scales, zeros, groups)

    def random(self, module: str, draw: random.Draw) -> Matrix | None:
        def names(patterns: list[re.Pattern[str]]) -> bool:
            return any(pattern.match(name) for pattern in patterns for name in random.spellings(module))

        schemes = [scheme for scheme in self._schemes if names(scheme.targets)]
        if random.is_usual(module):  # a target may also be a class
            schemes += sorted(self._schemes, key=lambda scheme: scheme.bits)
        if names(self._ignored) or not schemes:
            return None
        _, is_float, bits, size, is_symmetric, block = schemes[0]
        if not is_float:
            return draw.integers(bits, size, torch.bfloat16, has_zeros=not is_symmetric)
        return draw.fp8(block) if bits == 8 else draw.mxfp4() if size == codes.MX_GROUP else draw.nvfp4()


def _scheme(group: Settings) -> _Scheme:
    weights = group["weights"]
    checks.choice("A config group's format", group.get("format") or "dense", _LAYOUTS)
    is_float = checks.choice("The weights' type", weights.get("type", "int"), ("int", "float")) == "float"
    if (bits := weights.get("num_bits", 8)) not in codes.BITS:
        checks.refuse("The weights' num_bits", bits, "4 or 8")
    if not (is_symmetric := bool(weights.get("symmetric", True))) and is_float:
        checks.refuse("symmetric", False, "true for FP8 and FP4")
    if (block := block_of(weights, "block_structure")) and not (is_float and bits == 8):
        checks.refuse("block_structure", list(block), "left out, except for FP8")
    size = checks.integer("group_size", weights.get("group_size") or -1, -1)
    if is_float and bits == 8 and size > 0:
        block = 1, size
    return _Scheme(_patterns(group, "targets"), is_float, bits, size, is_symmetric, block)


def _patterns(settings: Settings, key: str) -> list[re.Pattern[str]]:
    names: Any = settings.get(key) or []
    try:
        return [re.compile(name[3:] if name.startswith("re:") else f"{re.escape(name)}$") for name in names]
    except (re.error, AttributeError, TypeError):
        checks.refuse(key, names, "a list of modules, or of patterns after re:")


def _unsigned(values: Tensor, bits: int) -> Tensor:
    return values.view(torch.uint8) + 2 ** (bits - 1)
