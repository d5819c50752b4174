"""Paged attention that gives a token the same bits as a prefill row, a decoding step or a tree node.

`softmax.py` fixes the order of the sums. `tasks.py` divides them among programs, `tiles.py` runs those, or on Hopper
`hopper.py`, `hopper_runs.py` and `hopper_wide.py`, and `paths.py` finishes what they leave of trees.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.gpu import common
from treedraft.kernels.gpu.attention import hopper, hopper_runs, hopper_wide, tiles
from treedraft.kernels.gpu.attention.hopper_pages import QUERIES, pages_of, suits
from treedraft.kernels.gpu.attention.paths import attend_paths
from treedraft.kernels.gpu.attention.queries import Results
from treedraft.kernels.gpu.attention.shape import MEMBERS, Shape, shape_of
from treedraft.kernels.gpu.attention.softmax import SPANS
from treedraft.kernels.gpu.attention.tasks import Tasks, list_tasks
from treedraft.kernels.gpu.attention.tiling import FEW_REQUESTS, Sizes, Tiling, choose
from treedraft.kernels.gpu.overlap import is_hopper
from treedraft.kernels.gpu.product import exact_options
from treedraft.kernels.reference.attention import Attend
from treedraft.kernels.tables import AttentionSpec, Rows

_AMPLE = 200 * 1024  # shared memory with which 16-bit heads of twice `WIDEST_HEAD` are held whole


@kernels.prepare_attention.register("gpu")
def prepare_attention(rows: Rows, page_table: Tensor, spec: AttentionSpec) -> Attend:
    return Attention(rows, page_table, spec)


class _Work(NamedTuple):
    shape: Shape
    sizes: Sizes
    tiling: Tiling
    tasks: Tasks


class Attention:
    """Of one pass. The first layer divides the work."""

    def __init__(self, rows: Rows, page_table: Tensor, spec: AttentionSpec) -> None:
        self._page_table, self._spec, self._padded_to = page_table, spec, 0 if rows.parts else len(rows.tokens)
        self._parts = [rows._replace(starts=starts, paths=paths, parts=None) for starts, paths in rows.parts or ()]
        self._parts = self._parts or [rows]
        self._work: dict[tuple[int, torch.dtype], _Work] = {}

    def __call__(
        self, queries: Tensor, cache: Tensor, sinks: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        if out is None:
            out = queries.new_empty(len(queries), queries.shape[1] * self._spec.value_size)
        for part in range(len(self._parts)):
            self._attend(part, queries, cache, Results(out, sinks, None, None))
        return out

    def _divide(self, rows: Rows, queries: Tensor, cache: Tensor) -> _Work:
        spec, device = self._spec, cache.device
        shared_memory, planes = common.shared_memory(device), 2 if cache.itemsize == 1 else 1
        has_tma = queries.itemsize == 2 and is_hopper(device)
        is_wide = has_tma and planes == 1 and hopper_wide.suits(spec)
        shape = shape_of(spec, queries.itemsize == 2 and shared_memory >= _AMPLE, planes, rows.paths is None or is_wide)
        num_requests, num_rows = len(rows.starts) - 1, len(queries if rows.paths is None else rows.paths)
        lanes = spec.kv_heads if is_wide else shape.lanes
        sizes = Sizes(
            *(num_requests, num_rows, num_rows * spec.group, lanes, rows.paths is not None),
            *(shape.key_block, shape.value_block, planes, queries.itemsize),
            has_tma=has_tma and suits(shape),
            wide=spec.value_size if is_wide else 0,
        )
        tiling = choose(sizes, shared_memory, common.processors(device))
        tasks = list_tasks(rows, self._page_table, shape, tiling.tile, tiling.ways, tiling.uses_tma or tiling.ways > 0)
        return _Work(shape, sizes, tiling, tasks)

    def _attend(self, part: int, queries: Tensor, cache: Tensor, results: Results) -> None:
        """Fills the rows that its `starts` cover, and for trees any padding."""
        rows, options = self._parts[part], exact_options(cache.device)
        if are_new := (part, cache.dtype) not in self._work:
            self._work[part, cache.dtype] = self._divide(rows, queries, cache)
        shape, sizes, tiling, tasks = self._work[part, cache.dtype]
        if sizes.are_trees:
            count = sizes.queries * shape.lanes * SPANS.value
            sums, totals = (queries.new_empty(count, size, dtype=torch.float32) for size in (2, shape.value_block))
            results = results._replace(sums=sums, totals=totals)
        cache = cache.view(torch.int16) if shape.planes == 2 else cache
        places = cache.shape[1], self._page_table, self._page_table.stride(0), rows
        inputs, prefetches = (queries, cache, *places), sizes.are_trees and sizes.requests <= FEW_REQUESTS
        arguments = *inputs, tasks, int(are_new), int(prefetches), results, shape
        grid = sizes.lanes, min(tiling.programs, common.MAX_GRID)
        if sizes.wide:
            blocks = pages_of(cache, sizes.wide // 2), pages_of(cache, hopper_wide.TAIL.value)
            hopper_wide.attend_wide[grid](
                *(*blocks, queries, *places, tasks, int(are_new), results, shape),
                *(tiling.tiles.num_stages, tiling.ways > 0),
                **options | {"maxnreg": hopper_runs.REGISTERS},
            )
        elif tiling.uses_tma and tiling.tile > QUERIES.value:
            hopper_runs.attend_runs[grid](
                pages_of(cache, shape.key_size),
                *(queries, *places, tasks, int(are_new), results, shape, tiling.tiles.num_stages),
                **options | {"maxnreg": hopper_runs.REGISTERS},
            )
        elif tiling.uses_tma:
            hopper.attend_tiles[grid](pages_of(cache, shape.key_size), *arguments, tiling.tiles.num_stages, **options)
        else:
            tiles.attend_tiles[grid](*arguments, tiling.tile, tiling.ways > 0, **options | tiling.tiles._asdict())
        if sizes.are_trees:
            attend_paths[shape.lanes, sizes.rows, triton.cdiv(shape.group, MEMBERS.value)](
                *(*inputs, tasks.kinds, sizes.requests, self._padded_to, results, shape, tiling.in_pieces),
                **options | tiling.paths._asdict(),
            )
