"""A layer's geometry as the kernels take it. A *query* is one head of one row.

Latent attention's keys and values are too wide for registers. Scores are then summed over chunks of the key, and the
values are cut into slices: a *lane* is one slice of one KV head.
"""

import functools
import math
from dataclasses import dataclass

import triton
import triton.language as tl

from treedraft.errors import TreedraftError
from treedraft.kernels.gpu.attention.tiling import WIDEST_HEAD
from treedraft.kernels.gpu.common import Block, block_size
from treedraft.kernels.tables import AttentionSpec

KEY_CHUNK = tl.constexpr(64)  # of each plane
MEMBERS = tl.constexpr(16)  # of a group, for one program that finishes a node


@dataclass(frozen=True)
class Shape:
    """An AttentionSpec as compile-time constants, with sizes also rounded up to blocks."""

    kv_heads: int
    group: int
    group_block: int
    key_size: int
    key_block: int  # 0 if it is read in chunks
    slices: int
    lanes: int
    value_size: int  # of a slice
    value_block: int
    planes: int  # cells to each element of the cache, as the kernels read it
    value_offset: int  # in those elements
    width: int  # likewise
    scale: float
    window: int  # 0 for none
    first_key: int


@functools.cache
def shape_of(spec: AttentionSpec, has_room: bool, planes: int, is_broad: bool) -> Shape:
    """Slices are broad for `hopper_wide.py`, and in runs, where computing scores again costs more than registers do."""
    widest = WIDEST_HEAD * (2 if has_room and (spec.key_size <= 2 * WIDEST_HEAD or (is_broad and planes == 1)) else 1)
    slices = triton.cdiv(spec.value_size, widest)
    if (spec.key_size | spec.value_size // slices) % planes:
        raise TreedraftError("An FP8 cache needs heads of even sizes. Leave kv_cache_dtype out.")
    key_block = block_size(spec.key_size, 16 * planes) if spec.key_size <= widest else 0
    value_block = block_size(spec.value_size // slices, 16)
    if planes == 2:
        # Widened keys and values take turns at one place in shared memory. If their planes differ in width, ptxas 12.8
        # leaves a descriptor for tensor cores unset.
        value_block = key_block or planes * KEY_CHUNK.value
    return Shape(
        kv_heads=spec.kv_heads,
        group=spec.group,
        group_block=min(block_size(spec.group, 1), MEMBERS.value),
        key_size=spec.key_size,
        key_block=key_block,
        slices=slices,
        lanes=slices * spec.kv_heads,
        value_size=spec.value_size // slices,
        value_block=value_block,
        planes=planes,
        value_offset=spec.value_offset // planes,
        width=spec.width // planes,
        scale=spec.scale * math.log2(math.e),
        window=spec.window or 0,
        first_key=spec.first_key,
    )


@triton.jit
def lowest_key(position: Block, last_key: Block, S: tl.constexpr) -> Block:
    lowest = tl.minimum(last_key, S.first_key)
    if S.window > 0:
        lowest = tl.maximum(lowest, position - S.window + 1)
    return lowest
