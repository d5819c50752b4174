"""From GGUF's blocks to `Grouped`, without loss. Each decoder takes [N, bytes of a block], and gives a row for each."""

from collections.abc import Callable

import gguf
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from treedraft.kernels.grouped import Grouped, Scales
from treedraft.weights.matrix import empty_bytes

FLOATS = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}
# Grids of codes, which `Grouped` cannot hold. The `gguf` package widens them.
WIDENED = (
    *(Kind.IQ1_S, Kind.IQ1_M, Kind.IQ2_XXS, Kind.IQ2_XS, Kind.IQ2_S, Kind.IQ3_XXS, Kind.IQ3_S),
    *(Kind.TQ1_0, Kind.TQ2_0, Kind.NVFP4),
)
_PIECE = 2**21  # weights that a CPU decodes at once, so that every step but the first reads from its cache


def decode(rows: Tensor, kind: Kind) -> Tensor | Grouped:
    """From the bytes of a matrix's rows, on their device."""
    if kind in FLOATS:
        return rows.view(FLOATS[kind])
    size, num_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks, count = rows.view(-1, num_bytes), _PIECE // size
    if kind in WIDENED:
        wide = [torch.from_numpy(gguf.dequantize(piece.numpy(), kind)).half() for piece in blocks.cpu().split(count)]
        return torch.cat(wide).view(len(rows), -1).to(rows.device)
    codes, pieces = empty_bytes(len(blocks), size, rows.device), []
    count *= 1 if rows.is_cpu else 32
    for piece, its_codes in zip(blocks.split(count), codes.split(count), strict=True):
        decoded = PACKED[kind](piece)
        pieces.append(decoded._replace(codes=its_codes.copy_(decoded.codes)))

    def joined(parts: list[Scales]) -> Scales:
        fields = ([each for each in field if each is not None] for field in zip(*parts, strict=True))
        return Scales(*(torch.cat(field).view(len(rows), -1) for field in fields if field))

    mins = [piece.mins for piece in pieces if piece.mins is not None]
    scales = joined([piece.scales for piece in pieces])
    return pieces[0]._replace(codes=codes.view(len(rows), -1), scales=scales, mins=joined(mins) if mins else None)


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """A byte for each field of so many bits. Each `run` of bytes gives all its lowest fields, then the next ones."""
    runs, mask = packed.contiguous().view(-1, run), 2**bits - 1
    fields = [runs & mask, *((runs >> shift) & mask for shift in range(bits, 8 - bits, bits)), runs >> (8 - bits)]
    return torch.cat(fields, 1).view(len(packed), -1)


def _half(field: Tensor) -> Tensor:
    return field.view(torch.float16)


def _signed(values: Tensor, zero: int = 0) -> Tensor:
    return values.view(torch.int8) - zero


def _fifth_bits(field: Tensor) -> Tensor:
    """Of 32 codes in order. Looking up eight at a time is far quicker than runs of one byte."""
    table = _fields(torch.arange(256, device=field.device).byte()[:, None], 1, 1) << 4
    return table.view(torch.int64)[:, 0].index_select(0, field.int().flatten()).view(torch.uint8).view(-1, 32)


def _k_scales(blocks: Tensor) -> tuple[Scales, Scales]:
    """Eight scales and eight mins of 6 bits each, which are handled four at a time."""
    *firsts, rest = blocks[:, 4:16].view(torch.int32).T.contiguous()
    scales, mins = (
        torch.stack([first & 0x3F3F3F3F, (rest >> shift) & 0x0F0F0F0F | (first >> 2) & 0x30303030], 1).view(torch.int8)
        for first, shift in zip(firsts, (0, 4), strict=True)
    )
    return Scales(scales, _half(blocks[:, :2])), Scales(mins, _half(blocks[:, 2:4]))


def _q4_0(blocks: Tensor) -> Grouped:
    return Grouped(_fields(blocks[:, 2:], 4, 16), 4, Scales(_half(blocks[:, :2])), 8)


def _q4_1(blocks: Tensor) -> Grouped:
    return Grouped(_fields(blocks[:, 4:], 4, 16), 4, Scales(_half(blocks[:, :2])), mins=Scales(-_half(blocks[:, 2:4])))


def _q5_0(blocks: Tensor) -> Grouped:
    return Grouped(_fields(blocks[:, 6:], 4, 16) | _fifth_bits(blocks[:, 2:6]), 5, Scales(_half(blocks[:, :2])), 16)


def _q5_1(blocks: Tensor) -> Grouped:
    codes = _fields(blocks[:, 8:], 4, 16) | _fifth_bits(blocks[:, 4:8])
    return Grouped(codes, 5, Scales(_half(blocks[:, :2])), mins=Scales(-_half(blocks[:, 2:4])))


def _q8_0(blocks: Tensor) -> Grouped:
    return Grouped(blocks[:, 2:].contiguous() ^ 128, 8, Scales(_half(blocks[:, :2])), 128)


def _q2_k(blocks: Tensor) -> Grouped:
    both = blocks[:, :16]
    scales, mins = (
        Scales(_signed(both & 15), _half(blocks[:, 80:82])),
        Scales(_signed(both >> 4), _half(blocks[:, 82:])),
    )
    return Grouped(_fields(blocks[:, 16:80], 2, 32), 4, scales, mins=mins)


def _q3_k(blocks: Tensor) -> Grouped:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    scales = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return Grouped(codes, 4, Scales(_signed(scales, 32), _half(blocks[:, 108:])), 4)


def _q4_k(blocks: Tensor) -> Grouped:
    scales, mins = _k_scales(blocks)
    return Grouped(_fields(blocks[:, 16:], 4, 32), 4, scales, mins=mins)


def _q5_k(blocks: Tensor) -> Grouped:
    scales, mins = _k_scales(blocks)
    return Grouped(_fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4, 5, scales, mins=mins)


def _q6_k(blocks: Tensor) -> Grouped:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return Grouped(codes, 6, Scales(_signed(blocks[:, 192:208]), _half(blocks[:, 208:])), 32)


def _iq4_nl(blocks: Tensor) -> Grouped:
    return _q4_0(blocks)._replace(zeros=0, table="iq4_nl")


def _iq4_xs(blocks: Tensor) -> Grouped:
    scales = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
    return Grouped(_fields(blocks[:, 8:], 4, 16), 4, Scales(_signed(scales, 32), _half(blocks[:, :2])), table="iq4_nl")


def _mxfp4(blocks: Tensor) -> Grouped:
    scales = (blocks[:, :1].short() << 7).clamp(min=0x40).view(torch.bfloat16)  # 2^(e - 127), subnormal for e = 0
    return Grouped(_fields(blocks[:, 1:], 4, 16), 4, Scales(scales), table="e2m1")


PACKED: dict[Kind, Callable[[Tensor], Grouped]] = {
    **{Kind.Q4_0: _q4_0, Kind.Q4_1: _q4_1, Kind.Q5_0: _q5_0, Kind.Q5_1: _q5_1, Kind.Q8_0: _q8_0},
    **{Kind.Q2_K: _q2_k, Kind.Q3_K: _q3_k, Kind.Q4_K: _q4_k, Kind.Q5_K: _q5_k, Kind.Q6_K: _q6_k},
    **{Kind.IQ4_NL: _iq4_nl, Kind.IQ4_XS: _iq4_xs, Kind.MXFP4: _mxfp4},
}
