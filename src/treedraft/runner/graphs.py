import gc
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class Graphs:
    """CUDA graphs of functions over fixed buffers, one for each function and set of sizes.

    They share one memory pool, so a result must be copied out before the next replay.
    """

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Any]] = {}

    def capture(self, function: Callable[..., object], *sizes: Hashable) -> None:
        """It must have run before. Capture the largest first: the smaller then fit in the memory that it leaves."""
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # freeing another engine's graphs would end the capture
        try:
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    result = function(*sizes)
                finally:
                    graph.capture_end()
        finally:
            if was_collecting:
                gc.enable()
        self._graphs[function.__name__, sizes] = graph, result

    def has(self, function: Callable[..., object], *sizes: Hashable) -> bool:
        return (function.__name__, sizes) in self._graphs

    def replay(self, function: Callable[..., T], *sizes: Hashable) -> T:
        graph, result = self._graphs[function.__name__, sizes]
        graph.replay()
        return result
