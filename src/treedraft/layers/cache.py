"""The KV cache of one stack of layers. All caches of an engine share one page table, but for the target's windows."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.common.constants import PAGE_SIZE, SCRATCH_PAGE
from treedraft.kernels.reference.cells import FP8_CELLS
from treedraft.kernels.rows import readdressed
from treedraft.kernels.tables import Accepted, Rows


class KVSpec(NamedTuple):
    """What a layer keeps of each token, on this rank."""

    kv_heads: int
    width: int


class SharedKV(NamedTuple):
    """Of a layer that keeps nothing, and attends to the keys of an earlier one."""

    layer: int


class PagedKV:
    """Layers of one kind share a tensor [layers, kv_heads, addresses, width], and so one launch to commit."""

    def __init__(self, specs: Sequence[KVSpec], dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self._kinds = [(spec, False) for spec in specs]  # and whether the layer has the windows' pages
        self.window = 0  # the longest of those layers'
        self.window_table: Tensor | None = None  # as `Sequences.pages`; entries outside a request's window are stale
        self.allocate(0)

    @property
    def bytes_per_page(self) -> int:
        return self._page_bytes(False)

    @property
    def bytes_per_window_page(self) -> int:
        return self._page_bytes(True)

    def bytes_seen(self, context: int, num_requests: int) -> float:
        """By requests of equal lengths, which have so many tokens in all."""
        in_windows = min(context, num_requests * self.window)
        return (context * self.bytes_per_page + in_windows * self.bytes_per_window_page) / PAGE_SIZE

    def hold_in_fp8(self) -> None:
        self.dtype = FP8_CELLS
        self.allocate(0)

    def free_windows(self, windows: Sequence[int], table: Tensor) -> None:
        """`windows` has each layer's, or 0."""
        self._kinds = [(spec, window > 0) for (spec, _), window in zip(self._kinds, windows, strict=True)]
        self.window, self.window_table = max(windows), table
        self.allocate(0)

    def allocate(self, num_pages: int, num_window_pages: int | None = None) -> None:
        """Replaces the tensors. They are left uninitialised, so on a CPU they take memory only as they fill."""
        counts, kinds = Counter(self._kinds), self._kinds
        self.num_pages, self.num_window_pages = sizes = num_pages, num_window_pages or num_pages
        self.tensors = [
            torch.empty(count, heads, sizes[is_windowed] * PAGE_SIZE, width, dtype=self.dtype, device=self.device)
            for ((heads, width), is_windowed), count in counts.items()
        ]
        self.are_windowed = [is_windowed for _, is_windowed in counts]  # of the tensors
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors)
        parts = dict(zip(counts, map(iter, self.tensors), strict=True))
        self.by_layer: list[Tensor] = [next(parts[kind]) for kind in kinds]
        self.breaks = [index for index in range(1, len(kinds)) if kinds[index] != kinds[index - 1]]  # in `by_layer`
        self.clear(SCRATCH_PAGE + 1)

    def clear(self, num_pages: int) -> None:
        """Zeroes the first pages."""
        for tensor in self.tensors:
            tensor[:, :, : num_pages * PAGE_SIZE].zero_()

    def in_windows(self, rows: Rows) -> Rows:
        """As the layers with a window write them."""
        return rows if self.window_table is None else readdressed(rows, self.window_table)

    def commit(self, rows: Rows, in_windows: Rows, accepted: Accepted) -> None:
        """Makes each accepted path follow its prefix."""
        for tensor, is_windowed in zip(self.tensors, self.are_windowed, strict=True):
            kernels.compact_kv(tensor, accepted, in_windows if is_windowed else rows)

    def _page_bytes(self, is_windowed: bool) -> int:
        cells = sum(heads * width for (heads, width), kind in self._kinds if kind == is_windowed)
        return cells * PAGE_SIZE * self.dtype.itemsize
