"""Compiling on spare cores, while start-up goes on, the variants of a kernel that it will soon need."""

import sys
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from treedraft.kernels.transfer import working_on

_MOST_THREADS = 6  # part of each compilation holds the GIL
_CAN_PARSE_IN_THREADS = sys.version_info >= (3, 11, 8)  # before it, Triton's calls of `ast.parse` would race


class Compilers:
    def __init__(self, pool: ThreadPoolExecutor, device: torch.device) -> None:
        self._pool, self._device = pool, device
        self.jobs: dict[Hashable, Future[None]] = {}

    def submit_once(self, key: Hashable, compile_: Callable[[], None]) -> None:
        def job() -> None:
            with working_on(self._device):
                compile_()

        if key not in self.jobs:
            self.jobs[key] = self._pool.submit(job)

    def wait_for(self, key: Hashable) -> None:
        if key in self.jobs:
            self.jobs[key].result()


compilers: ContextVar[Compilers | None] = ContextVar("compilers", default=None)


@contextmanager
def compiling_ahead(device: torch.device) -> Iterator[None]:
    """Within it there are `compilers`, if there are threads to spare. It ends when their jobs have."""
    spare = min(torch.get_num_threads() - 1, _MOST_THREADS)
    if not (spare and _CAN_PARSE_IN_THREADS):
        yield
        return
    pool = ThreadPoolExecutor(spare, "treedraft-compiler")
    token = compilers.set(present := Compilers(pool, device))
    try:
        yield
        for job in present.jobs.values():
            job.result()
    finally:
        compilers.reset(token)
        pool.shutdown(cancel_futures=True)
