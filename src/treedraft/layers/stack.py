from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from treedraft.kernels.tables import Accepted, DeltaSpec, Rows
from treedraft.layers.base import ForwardBatch, Layer
from treedraft.layers.c_loop import c_loop
from treedraft.layers.cache import KVSpec, PagedKV, SharedKV
from treedraft.layers.states import RecurrentStates


class Stack:
    """A loop over layers, their KV cache, and the states of any that are recurrent."""

    def __init__(
        self,
        layers: Sequence[Layer],
        page_table: Tensor,
        dtype: torch.dtype,
        views: Sequence[Callable[[Rows], Rows] | None] = (),
    ) -> None:
        """`views` has a function for each layer, if they attend as though the rows were otherwise."""
        self.layers, self._page_table, self._views = layers, page_table, views or [None] * len(layers)
        self.dtype, specs = dtype, [layer.cache_spec for layer in layers]
        self.cache = PagedKV([spec for spec in specs if isinstance(spec, KVSpec)], dtype, page_table.device)
        recurrent = [spec for spec in specs if isinstance(spec, DeltaSpec)]
        assert len(set(recurrent)) <= 1
        self.states = RecurrentStates(recurrent[0], len(recurrent), dtype, page_table) if recurrent else None
        self._last_writer = max(index for index, spec in enumerate(specs) if not isinstance(spec, SharedKV))
        self._is_abridged = False
        self._kinds = [(view, False) for view in self._views]  # and whether the layer has the windows' pages
        self.relink()

    def free_windows(self, windows: Sequence[int | None]) -> None:
        """Gives the layers that have one of these windows a page table of their own. Call it before any pass."""
        specs = [layer.cache_spec for layer in self.layers]
        windows = [windows[spec.layer if isinstance(spec, SharedKV) else index] for index, spec in enumerate(specs)]
        if any(windows):
            own = [window or 0 for window, spec in zip(windows, specs, strict=True) if isinstance(spec, KVSpec)]
            self.cache.free_windows(own, torch.zeros_like(self._page_table))
            self._kinds = list(zip(self._views, map(bool, windows), strict=True))

    def page_table(self, layer: int) -> Tensor:
        """By which this layer's keys in `caches` are found."""
        table = self.cache.window_table
        return table if table is not None and self._kinds[layer][1] else self._page_table

    def relink(self) -> None:
        """The loop in C holds the weights' addresses, which an update may change."""
        self._in_c = c_loop(self.layers)

    @contextmanager
    def abridged(self) -> Iterator[None]:
        """For a dry run: `forward` skips each layer that would launch the same kernels as an earlier one."""
        self._is_abridged = True
        try:
            yield
        finally:
            self._is_abridged = False

    def forward(
        self,
        rows: Rows,
        hidden: Tensor,
        keep: Sequence[int] = (),
        inputs: Sequence[Tensor] = (),
        in_windows: Rows | None = None,
        read: Rows | None = None,
    ) -> dict[int, Tensor]:
        """Runs the residual stream `hidden` [N, size] through the layers, of which each may have its own input.

        Returns the stream by the number of layers that it has passed: for all of them, and for each count in `keep`.
        A caller that will commit the rows already has `cache.in_windows` of them.

        A caller that will `read` only the first rows' results names those. The others stop once they have written their
        last keys or states and given their last stream in `keep`, so the result may lack them.
        """
        paged = [(rows, self._page_table)]
        if (table := self.cache.window_table) is not None:
            paged.append((in_windows or self.cache.in_windows(rows), table))
            hidden = hidden.clone()  # a GPU's layers read addresses early, so an ordinary launch must come between
        by_kind = {
            (view, is_windowed): ForwardBatch(*paged[is_windowed], view(rows) if view else None)
            for view, is_windowed in dict.fromkeys(self._kinds)
        }
        batches, streams = [by_kind[kind] for kind in self._kinds], {}
        if read and (last := max((self._last_writer, *keep))) < len(batches):
            fewer = [ForwardBatch(read, table) for _, table in paged]  # these write nothing, so any addresses will do
            batches[last:] = [fewer[is_windowed] for _, is_windowed in self._kinds[last:]]
            batches[last] = ForwardBatch(*paged[self._kinds[last][1]], read)
        if self._in_c and self.cache.dtype == torch.float32:
            return self._in_c(hidden, batches, self.cache, keep)
        seen = set()
        for index, (layer, batch, cache) in enumerate(zip(self.layers, batches, self.caches(), strict=True)):
            if inputs:
                batch.layer_input = inputs[index][: len(batch.view.tokens)]
            if index in keep:
                streams[index] = hidden
            if self._is_abridged:
                if (layer.spec, batch) in seen:
                    continue
                seen.add((layer.spec, batch))
            hidden = layer(hidden, batch, cache)
        return streams | {len(self.layers): hidden}

    def caches(self) -> list[Any]:
        """Each layer's keys or states."""
        keys, states = iter(self.cache.by_layer), iter(self.states.by_layer if self.states else ())
        found: list[Any] = []
        for spec in (layer.cache_spec for layer in self.layers):
            if isinstance(spec, SharedKV):
                found.append(found[spec.layer])
            else:
                found.append(next(keys) if isinstance(spec, KVSpec) else next(states))
        return found

    def commit(self, rows: Rows, in_windows: Rows, accepted: Accepted) -> None:
        """Makes each accepted path its request's text."""
        self.cache.commit(rows, in_windows, accepted)
        if self.states:
            self.states.commit(rows, accepted)
