"""Tiles, warps, stages and grids of attention, found on an H100 and an H200."""

from typing import NamedTuple

from treedraft.common.constants import PAGE_SIZE

WIDEST_HEAD = 128  # key or value that attention holds whole on any GPU
FEW_REQUESTS = 4  # whose attention waits on memory's latency rather than its bandwidth
_MANY_NODES = 128  # whose branches take more programs than a GPU runs at once
_WIDE_RING = 1024  # columns of a page that shared memory holds beside wide queries


class Sizes(NamedTuple):
    requests: int
    rows: int
    queries: int  # for each KV head
    lanes: int  # that have programs of their own
    are_trees: bool
    key_block: int  # 0 if keys are read in chunks
    value_block: int
    planes: int  # 2 for an FP8 cache
    itemsize: int  # of the queries
    has_tma: bool  # whether `hopper.py` and `hopper_runs.py` could run it
    wide: int  # the size of values if `hopper_wide.py` runs it, or else 0


class Threads(NamedTuple):
    num_warps: int
    num_stages: int


class Tiling(NamedTuple):
    """It changes no bits of a 16-bit result. Float32 has one tile and one number of warps throughout."""

    tile: int  # queries
    uses_tma: bool
    tiles: Threads
    paths: Threads
    programs: int  # for each lane; they take turns at any further tasks
    ways: int  # as `list_tasks` takes it
    in_pieces: bool  # whether `paths.py` reads a page so


def choose(sizes: Sizes, shared_memory: int, processors: int) -> Tiling:
    tile, tiles, paths = _portable(sizes, shared_memory)
    at_once = (1 if sizes.wide else 2) * processors // sizes.lanes  # programs of a lane
    if sizes.wide:
        uses_tma, tile, tiles, paths = True, 64, Threads(4, _WIDE_RING // sizes.wide), Threads(8, 1)
    elif uses_tma := sizes.has_tma and (sizes.are_trees or sizes.value_block == WIDEST_HEAD):
        is_large = not sizes.are_trees and 3 * _count_tiles(sizes, 128) >= at_once
        tile, tiles = (128, Threads(4, 6)) if is_large else (64, Threads(4, 3))
    if in_pieces := uses_tma and not sizes.wide and sizes.rows >= _MANY_NODES:
        paths = Threads(1, 1)
    count = _count_tiles(sizes, tile)
    # Merging spans takes a second total in registers. One of 512 goes through memory, which only full tiles repay.
    can_merge = sizes.value_block <= WIDEST_HEAD and sizes.planes == 1
    if sizes.wide:
        can_merge = sizes.wide < 512 or 2 * sizes.queries > tile * sizes.requests
    # Tasks for each processor, from which requests are read whole. The spans of few queries cost little to hand on.
    crowd = 8 / 3 if not uses_tma else 1 if sizes.queries <= 8 * sizes.requests else 2 / 3
    if not sizes.are_trees:
        programs, ways = count + sizes.requests, 1
    elif can_merge and count * sizes.lanes >= crowd * processors:
        programs, ways = count + min(15 * count, 4 * at_once), max(min(at_once, count * 3 // 4), 1)
    else:
        programs, ways = 16 * count, 0
    if sizes.wide:  # one that goes on to a further task has fetched its first pages meanwhile
        programs = min(programs, max(at_once, 1))
    return Tiling(tile, uses_tma, tiles, paths, programs, ways, in_pieces)


def _count_tiles(sizes: Sizes, tile: int) -> int:
    """If all requests are of the mean size."""
    return sizes.requests * -(-sizes.queries // (sizes.requests * tile))


def _portable(sizes: Sizes, shared_memory: int) -> tuple[int, Threads, Threads]:
    itemsize = sizes.itemsize
    few_queries = 16 * sizes.requests if sizes.key_block else max(16 * sizes.requests, 128)
    tile = 16 if sizes.queries <= few_queries or itemsize == 4 else 64
    page_bytes = PAGE_SIZE * ((sizes.key_block or WIDEST_HEAD) + sizes.value_block) * itemsize
    stages = max(1, min(2 if tile == 16 else 3, shared_memory // page_bytes - 1))
    few_warps = 2 if itemsize == 2 else 4
    if not sizes.key_block:  # the stages are then those of the loop over chunks, which are small
        stages, few_warps = 3 if itemsize == 2 else 1, 4
    warps = few_warps if tile == 16 else 4
    if sizes.planes == 2 and warps == 2 and sizes.requests > FEW_REQUESTS:
        warps = 1  # widening bounds it, and every warp would repeat the softmax
    if sizes.value_block > WIDEST_HEAD:
        few_warps = warps = 4
        if sizes.are_trees:
            stages = 3 if sizes.requests <= FEW_REQUESTS else 2
        elif tile > 16:
            tile, warps = 128 if sizes.queries >= 2048 else 64, 8
    return tile, Threads(warps, stages), Threads(few_warps if sizes.rows > 16 else 4, 1 if sizes.key_block else stages)
