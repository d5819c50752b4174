"""Each operation is defined in `plain/`, and has a Triton twin of the same name in the same file of `gpu/`."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")


def uses_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda


def operation(definition: Callable[P, R]) -> Callable[P, R]:
    """Runs the definition or its twin, by the device of the first tensor among the arguments."""

    @functools.cache
    def twin() -> Callable[P, R]:  # imported late: a CPU installation has no Triton
        return getattr(importlib.import_module(definition.__module__.replace(".plain.", ".gpu.")), definition.__name__)

    @functools.wraps(definition)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        first: Any = args
        while isinstance(first, tuple):
            first = first[0]
        return (twin() if uses_triton(first) else definition)(*args, **kwargs)

    return run
