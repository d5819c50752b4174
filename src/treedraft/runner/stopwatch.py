import time
from typing import Any

import torch


class Stopwatch:
    """Times the work between its laps. On a GPU it marks the stream, and can be read once that work is done."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: list[Any] = []  # events or times
        self.lap()

    def lap(self) -> None:
        self._marks.append(torch.cuda.Event(enable_timing=True) if self._on_gpu else time.perf_counter())
        if self._on_gpu:
            self._marks[-1].record()

    def skip(self, count: int) -> None:
        """Adds laps of no time."""
        self._marks += self._marks[-1:] * count

    def wait(self) -> None:
        if self._on_gpu:
            self._marks[-1].synchronize()

    def seconds(self, lap: int) -> float:
        start, stop = self._marks[lap : lap + 2]
        return 0.0 if start is stop else start.elapsed_time(stop) / 1000 if self._on_gpu else stop - start
