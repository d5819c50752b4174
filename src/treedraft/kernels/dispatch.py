"""Each operation is defined in `reference/`. Twins register themselves: all have one in `gpu/`, some in `cpu/`."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, Protocol, TypeVar, cast

from torch import Tensor

from treedraft.kernels.cpu import library

P = ParamSpec("P")
R = TypeVar("R")
Backend = Literal["gpu", "cpu"]


class Operation(Protocol[P, R]):
    reference: Callable[P, R]
    twins: dict[Backend, Callable[P, R]]  # those of a back end appear once it is loaded

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Runs the reference or a twin, by the device of the first tensor among the arguments."""

    def register(
        self, backend: Backend, when: Callable[..., bool] | None = None
    ) -> Callable[[Callable[P, R]], Callable[P, R]]:
        """Decorates a twin. A CPU's runs `when` that holds of the positional arguments, or else if the C compiled."""


def uses_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda


@functools.cache
def load(backend: Backend) -> None:
    """Imports a back end's twins. That waits for their first use, since a CPU installation has no Triton."""
    package = importlib.import_module(f"{__package__}.{backend}")
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)


def operation(reference: Callable[P, R]) -> Operation[P, R]:
    twins: dict[Backend, Callable[P, R]] = {}
    conditions: dict[Backend, Callable[..., bool] | None] = {}

    @functools.wraps(reference)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:  # a function, which Python calls faster than an object
        first: Any = args[0]
        while isinstance(first, tuple):
            first = first[0]
        backend: Backend = "gpu" if uses_triton(first) else "cpu"
        if backend not in twins:
            load(backend)
        if backend == "gpu":
            return twins["gpu"](*args, **kwargs)
        if "cpu" in twins and (when(*args) if (when := conditions["cpu"]) else library.is_available()):
            return twins["cpu"](*args, **kwargs)
        return reference(*args, **kwargs)

    def register(backend: Backend, when: Callable[..., bool] | None = None) -> Callable[..., Any]:
        assert when is None or backend == "cpu"
        conditions[backend] = when
        return lambda twin: twins.setdefault(backend, twin)

    vars(run).update(reference=reference, twins=twins, register=register)
    return cast(Operation[P, R], run)
