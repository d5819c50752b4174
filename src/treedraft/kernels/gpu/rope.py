import math

import triton
import triton.language as tl
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.gpu.cells import to_cells
from treedraft.kernels.gpu.common import Block, Pointer, Scalar, block_size
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import await_inputs, let_next_start, overlapping
from treedraft.kernels.reference.rope import RotateAndStore, RotateAndStoreLatent
from treedraft.kernels.tables import LatentNorm, QKNorm, Rope, Rows

_HEADS = tl.constexpr(8)  # that a program rotates at once
_MANY_ROWS = 1024  # which occupy the GPU with a program each, so that a row's sines are computed only once


@kernels.prepare_rope.register("gpu")
def prepare_rope(rows: Rows, rope: Rope) -> RotateAndStore:
    half = len(rope.frequencies)

    def rotate_and_store(projected: Tensor, cache: Tensor, norms: QKNorm | None) -> Tensor:
        kv_heads, num_addresses, _ = cache.shape
        heads = projected.shape[1] // (2 * half)
        queries = projected.new_empty(len(projected), heads - 2 * kv_heads, 2 * half)
        _rotate_and_store[len(projected), 1 if len(projected) >= _MANY_ROWS else triton.cdiv(heads, _HEADS.value)](
            *(projected, queries, cache, num_addresses, rows.positions, rows.addresses, *rope),
            *(norms or (None, None, None, False)),
            *(heads - 2 * kv_heads, kv_heads, half, block_size(half)),
            num_warps=4,
            **overlapping(cache.device),
        )
        return queries

    return rotate_and_store


@kernels.prepare_latent_rope.register("gpu")
def prepare_latent_rope(rows: Rows, rope: Rope, interleaved: bool) -> RotateAndStoreLatent:
    half = len(rope.frequencies)

    def rotate_and_store(
        x: Tensor, cache: Tensor, norm: LatentNorm, queries: Tensor | None, out: Tensor | None
    ) -> None:
        heads, rank = 0 if queries is None else queries.shape[1], len(norm.gains)
        strides = [(0, 0) if each is None else each.stride()[:2] for each in (queries, out)]
        _rotate_and_store_latent[len(x), 1 + triton.cdiv(heads, _HEADS.value)](
            *(x, x.stride(0), cache, *norm, queries, *strides[0], out, *strides[1], rows.positions, rows.addresses),
            *(*rope, heads, rank, block_size(rank), half, block_size(half), interleaved),
            num_warps=2,
            **overlapping(cache.device),
        )

    return rotate_and_store


@Kernel
@triton.jit
def _rotate_and_store(
    projected: Pointer,
    queries: Pointer,
    cache: Pointer,
    num_addresses: Scalar,
    positions: Pointer,
    addresses: Pointer,
    frequencies: Pointer,
    gain: Scalar,
    query_norm: Pointer,
    key_norm: Pointer,
    eps: Scalar,
    OF_VALUES: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    let_next_start()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)[None, :]
    in_head = columns < HALF
    cos, sin = _turn(tl.load(positions + row), tl.load(frequencies + columns, in_head, 0.0), gain)
    address = tl.load(addresses + row)
    await_inputs()
    for first in range(tl.program_id(1) * _HEADS, QUERY_HEADS + 2 * KV_HEADS, tl.num_programs(1) * _HEADS):
        heads = first + tl.arange(0, _HEADS)[:, None]
        is_query, is_value = heads < QUERY_HEADS, heads >= QUERY_HEADS + KV_HEADS
        inside = (heads < QUERY_HEADS + 2 * KV_HEADS) & in_head
        source = projected + (row * (QUERY_HEADS + 2 * KV_HEADS) + heads) * 2 * HALF + columns
        raw_low, raw_high = (
            tl.load(source, inside, 0.0).to(tl.float32),
            tl.load(source + HALF, inside, 0.0).to(tl.float32),
        )

        low, high = raw_low, raw_high
        if query_norm is not None:
            scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
            if OF_VALUES:
                raw_low, raw_high = low * scale, high * scale
            low *= scale * tl.where(
                is_query, tl.load(query_norm + columns, in_head), tl.load(key_norm + columns, in_head)
            )
            upper = columns + HALF
            high *= scale * tl.where(is_query, tl.load(query_norm + upper, in_head), tl.load(key_norm + upper, in_head))
        low, high = low * cos - high * sin, high * cos + low * sin
        low, high = tl.where(is_value, _finite(raw_low), low), tl.where(is_value, _finite(raw_high), high)

        if QUERY_HEADS > 0:
            target = queries + (row * QUERY_HEADS + heads) * 2 * HALF + columns
            tl.store(target, low, inside & is_query)
            tl.store(target + HALF, high, inside & is_query)
        if KV_HEADS > 0:
            cell = ((heads - QUERY_HEADS) % KV_HEADS).to(tl.int64) * num_addresses + address
            target = cache + cell * 4 * HALF + is_value * 2 * HALF + columns
            tl.store(target, to_cells(low, cache), inside & ~is_query)
            tl.store(target + HALF, to_cells(high, cache), inside & ~is_query)


@Kernel
@triton.jit
def _rotate_and_store_latent(
    x: Pointer,
    x_stride: Scalar,
    cache: Pointer,
    norm: Pointer,
    eps: Scalar,
    queries: Pointer,
    row_stride: Scalar,
    head_stride: Scalar,
    out: Pointer,
    out_row_stride: Scalar,
    out_head_stride: Scalar,
    positions: Pointer,
    addresses: Pointer,
    frequencies: Pointer,
    gain: Scalar,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """A row's first program stores its cell, and the others rotate its queries."""
    let_next_start()
    row, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    first, gap = 2 * pairs if INTERLEAVED else pairs, 1 if INTERLEAVED else HALF
    cos, sin = _turn(tl.load(positions + row), tl.load(frequencies + pairs, pairs < HALF, 0.0), gain)
    await_inputs()
    if tl.program_id(1) == 0:
        cell, columns = cache + tl.load(addresses + row).to(tl.int64) * (RANK + 2 * HALF), tl.arange(0, RANK_BLOCK)
        latent = tl.load(x + row * x_stride + columns, columns < RANK, 0.0).to(tl.float32)
        latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + eps)
        latent = _finite(latent * tl.load(norm + columns, columns < RANK))
        tl.store(cell + columns, to_cells(latent, cache), columns < RANK)
        key = x + row * x_stride + RANK + first
        _copy_rotated(key, gap, cell + RANK + pairs, HALF, pairs < HALF, cos, sin)
    elif HEADS > 0:
        heads = (tl.program_id(1) - 1) * _HEADS + tl.arange(0, _HEADS)[:, None]
        source = queries + row * row_stride + heads * head_stride + first
        target = out + row * out_row_stride + heads * out_head_stride + pairs
        _copy_rotated(source, gap, target, HALF, (heads < HEADS) & (pairs < HALF), cos, sin)


@triton.jit
def _finite(values: Block) -> Block:
    """Attention multiplies later rows' values by 0, and a wrong draft that overflows must not spoil earlier rows."""
    return tl.where(tl.abs(values) < math.inf, values, 0.0)


@triton.jit
def _copy_rotated(
    source: Block, gap: Scalar, target: Block, half: Scalar, inside: Block, cos: Block, sin: Block
) -> None:
    low, high = tl.load(source, inside, 0.0).to(tl.float32), tl.load(source + gap, inside, 0.0).to(tl.float32)
    tl.store(target, to_cells(low * cos - high * sin, target), inside)
    tl.store(target + half, to_cells(high * cos + low * sin, target), inside)


@triton.jit
def _turn(position: Scalar, frequencies: Block, gain: Scalar) -> tuple[Block, Block]:
    angles = position.to(tl.float32) * frequencies
    return tl.cos(angles) * gain, tl.sin(angles) * gain
