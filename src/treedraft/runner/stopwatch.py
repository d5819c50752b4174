import time

import torch


class Stopwatch:
    """Times the work between its laps. On a GPU it marks the stream, and can be read once that work is done."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._times: list[float] = []
        self._events: list[torch.cuda.Event] = []
        self.lap()

    def lap(self) -> None:
        if self._on_gpu:
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record()
        else:
            self._times.append(time.perf_counter())

    def wait(self) -> None:
        if self._on_gpu:
            self._events[-1].synchronize()

    def seconds(self, lap: int) -> float:
        if self._on_gpu:
            return self._events[lap].elapsed_time(self._events[lap + 1]) / 1000
        return self._times[lap + 1] - self._times[lap]
