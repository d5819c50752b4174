"""GPTQ: words of neighbouring inputs. With act-order, `g_idx` scatters each group over the row."""

import torch

from treedraft.common import checks
from treedraft.weights.formats import codes, random
from treedraft.weights.formats.base import WORDS, Format, Linear, Settings, mapping_of
from treedraft.weights.matrix import Matrix

_ONES = {4: 0x11111111, 8: 0x01010101}


class Gptq(Format):
    names = "gptq", "gptq_marlin", "moe_wna16"
    tensors = "qweight", "qzeros", "scales", "g_idx"

    def __init__(self, settings: Settings) -> None:
        layout = (
            "marlin"
            if settings.get("is_marlin_format")
            else settings.get("checkpoint_format") or settings.get("format")
        )
        self._is_shifted = checks.choice("GPTQ's checkpoint_format", layout or "gptq", ("gptq", "gptq_v2")) == "gptq"
        checks.choice("GPTQ's pack_dtype", settings.get("pack_dtype", "int32"), ("int32",))
        overrides = [each for each in mapping_of(settings, "dynamic").values() if isinstance(each, dict)]  # by module
        self._bits = checks.integer("GPTQ's bits", settings.get("bits"), 1)
        for bits in (each.get("bits", self._bits) for each in (settings, *overrides)):
            if bits not in codes.BITS:
                checks.refuse("GPTQ's bits", bits, "4 or 8")
        self._group_size = checks.integer("group_size", settings.get("group_size", 128), -1)
        self._is_symmetric, self._has_head = bool(settings.get("sym", True)), bool(settings.get("lm_head"))

    def read(self, linear: Linear) -> Matrix | None:
        if not linear.find("qweight"):
            return None
        bits, count, all_of = (
            codes.bits_of(linear, "qweight", 0, linear.inputs),
            linear.shape_of("scales", 2)[0],
            slice(None),
        )
        words = linear.take(
            "qweight", (codes.num_words(linear.inputs, bits), linear.outputs), (all_of, linear.rows), WORDS
        )
        scales = linear.take("scales", (count, linear.outputs), (all_of, linear.rows)).T
        zeros = linear.take(
            "qzeros", (count, codes.num_words(linear.outputs, bits)), (all_of, codes.words_of(linear.rows, bits)), WORDS
        )
        if self._is_shifted:  # Each zero was stored less one. A zero of 0 borrowed from its neighbour in the word.
            zeros = zeros + _ONES[bits]
        if linear.find("g_idx"):
            groups = linear.take("g_idx", (linear.inputs,), dtypes=(torch.int32, torch.int64))
        else:
            groups = codes.even_groups(linear, count, [self._group_size])
        zeros = codes.along_outputs(zeros.T, bits, linear.rows)
        return codes.integers(linear, codes.along_inputs(words.T, bits), bits, scales, zeros, groups)

    def random(self, module: str, draw: random.Draw) -> Matrix | None:
        if not (random.is_usual(module) or (self._has_head and module == "lm_head")):
            return None
        return draw.integers(self._bits, self._group_size, torch.float16, has_zeros=not self._is_symmetric)
