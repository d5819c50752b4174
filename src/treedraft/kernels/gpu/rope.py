import triton
import triton.language as tl
from torch import Tensor

from treedraft.kernels.gpu.common import Pointer, Scalar, block_size
from treedraft.kernels.plain.rope import RotateAndStore
from treedraft.kernels.tables import HeadNorms, Rope, Rows

_HEADS = tl.constexpr(8)  # for one program


def prepare_rope(rows: Rows, rope: Rope) -> RotateAndStore:
    half = len(rope.frequencies)

    def rotate_and_store(projected: Tensor, cache: Tensor, norms: HeadNorms | None) -> Tensor:
        kv_heads, num_addresses, _ = cache.shape
        heads = projected.shape[1] // (2 * half)
        queries = projected.new_empty(len(projected), heads - 2 * kv_heads, 2 * half)
        _rotate_and_store[len(projected), triton.cdiv(heads, _HEADS.value)](
            *(projected, queries, cache, num_addresses, rows.positions, rows.addresses, *rope),
            *(norms or (None, None, None)),
            *(heads - 2 * kv_heads, kv_heads, half, block_size(half)),
            num_warps=4,
        )
        return queries

    return rotate_and_store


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
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    heads, columns = tl.program_id(1) * _HEADS + tl.arange(0, _HEADS)[:, None], tl.arange(0, BLOCK)[None, :]
    is_query, is_value = heads < QUERY_HEADS, heads >= QUERY_HEADS + KV_HEADS
    in_head = columns < HALF
    inside = (heads < QUERY_HEADS + 2 * KV_HEADS) & in_head
    source = projected + (row * (QUERY_HEADS + 2 * KV_HEADS) + heads) * 2 * HALF + columns
    raw_low, raw_high = tl.load(source, inside, 0.0).to(tl.float32), tl.load(source + HALF, inside, 0.0).to(tl.float32)

    low, high = raw_low, raw_high
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
        low *= scale * tl.where(is_query, tl.load(query_norm + columns, in_head), tl.load(key_norm + columns, in_head))
        upper = columns + HALF
        high *= scale * tl.where(is_query, tl.load(query_norm + upper, in_head), tl.load(key_norm + upper, in_head))
    angles = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + columns, in_head, 0.0)
    cos, sin = tl.cos(angles) * gain, tl.sin(angles) * gain
    low, high = (
        tl.where(is_value, raw_low, low * cos - high * sin),
        tl.where(is_value, raw_high, high * cos + low * sin),
    )

    if QUERY_HEADS > 0:
        target = queries + (row * QUERY_HEADS + heads) * 2 * HALF + columns
        tl.store(target, low, inside & is_query)
        tl.store(target + HALF, high, inside & is_query)
    kv_head = (heads - QUERY_HEADS) % KV_HEADS
    cell = kv_head.to(tl.int64) * num_addresses + tl.load(addresses + row)
    target = cache + cell * 4 * HALF + is_value * 2 * HALF + columns
    tl.store(target, low, inside & ~is_query)
    tl.store(target + HALF, high, inside & ~is_query)
