"""Each operation is defined in `reference/`, and has a Triton twin of the same name in the same file of `gpu/`.

Those that every layer runs have one in `cpu/` too.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, ParamSpec, TypeVar

from torch import Tensor

from treedraft.kernels.cpu import library

P = ParamSpec("P")
R = TypeVar("R")


def uses_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda


def operation(definition: Callable[P, R]) -> Callable[P, R]:
    """Runs the definition or a twin, by the device of the first tensor among the arguments."""

    @functools.cache
    def on_gpu() -> Callable[P, R]:  # imported late: a CPU installation has no Triton
        return getattr(
            importlib.import_module(definition.__module__.replace(".reference.", ".gpu.")), definition.__name__
        )

    @functools.cache
    def on_cpu() -> Callable[P, R] | None:
        name = definition.__module__.replace(".reference.", ".cpu.")
        return getattr(importlib.import_module(name), definition.__name__, None) if find_spec(name) else None

    @functools.wraps(definition)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        first: Any = args
        while isinstance(first, tuple):
            first = first[0]
        if uses_triton(first):
            return on_gpu()(*args, **kwargs)
        twin = on_cpu()
        return (twin if twin and library.is_available() else definition)(*args, **kwargs)

    return run


def definition_of(run: Callable[P, R]) -> Callable[P, R]:
    return inspect.unwrap(run)
