"""Python's garbage collector, whose full pass over PyTorch's objects takes as long as dozens of rounds."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def short_collections() -> Iterator[None]:
    """Within it the collector skips the objects that exist already. That affects the process, so `LLM` never asks."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
