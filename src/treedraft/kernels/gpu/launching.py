"""Launching kernels, and dry runs, which compile on several threads all that some work would launch."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ZEROED: dict[object, Callable[..., Tensor]] = {
    torch.empty: torch.zeros,
    torch.empty_like: torch.zeros_like,
    Tensor.new_empty: Tensor.new_zeros,
}
_Launches = dict[Hashable, Any]  # each one's kernel, or the promise of it
_dry_launches: ContextVar[_Launches | None] = ContextVar("dry_launches", default=None)


class Kernel:
    """Decorates a Triton function that the host launches, so that a dry run can hold it back."""

    def __init__(self, jitted: triton.KernelInterface) -> None:
        self.jitted = jitted

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., object]:
        seen = _dry_launches.get()
        launch = self.jitted[grid] if seen is None else partial(self._compile, seen, grid)
        return partial(launch, enable_fp_fusion=True)  # Triton's default until 3.10

    def _compile(self, seen: _Launches, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        # Triton is slow to recognise a compilation that is under way, and every layer would ask for it again.
        if (launch := (self, _outline((*args, *options.values())))) not in seen:
            seen[launch] = self.jitted.run(*args, grid=grid, warmup=True, **options)


def compile_ahead(work: Callable[[], None], device: torch.device, num_threads: int) -> None:
    """Runs `work` without its kernels, whose results read as zeros. PyTorch's own operations do run."""

    def dry_run() -> None:
        _dry_launches.set(launches)
        triton.AsyncCompileMode(compilers).__enter__()  # ends with the context; its own exit would hold up Ctrl-C
        with _Zeroing():
            work()

    def collect(*, ignore_errors: bool) -> None:
        for each in launches.values():
            if isinstance(each, triton.FutureKernel):
                each.result(ignore_errors)

    launches: _Launches = {}
    compilers = _Compilers(num_threads, "treedraft-compiler", torch.cuda.set_device, (device,))
    try:
        copy_context().run(dry_run)
        collect(ignore_errors=False)
    finally:
        compilers.shutdown(cancel_futures=True)
        collect(ignore_errors=True)  # or Triton would answer later launches with the cancelled ones


class _Compilers(ThreadPoolExecutor):
    def submit(self, compile_: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        def compile_and_load() -> Any:
            compiled = compile_(*args, **kwargs)
            compiled[1, 1, 1]  # loads it; Triton 3.6 also builds its launcher, which takes as long as a kernel
            return compiled

        return super().submit(compile_and_load)


class _Zeroing(TorchFunctionMode):
    """What a kernel would have written may be used as an index."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _ZEROED.get(function, function)(*args, **kwargs or {})


def _outline(value: Any) -> Hashable:
    """What two launches' arguments must share for one compilation to serve both."""
    if isinstance(value, tuple):
        return tuple(map(_outline, value))
    if hasattr(value, "block_shape"):  # a tensor descriptor, Triton's or Gluon's
        return value.base.dtype, *value.block_shape
    return (value.dtype, value.data_ptr() % 16) if isinstance(value, Tensor) else value
