"""LLM inference by tree speculation."""

import importlib
from typing import TYPE_CHECKING, Any

from treedraft.completion import Completion
from treedraft.errors import TreedraftError
from treedraft.params import SamplingParams

if TYPE_CHECKING:
    from treedraft.llm import LLM

__version__ = "0.1.0"
__all__ = ["LLM", "Completion", "SamplingParams", "TreedraftError"]


def __getattr__(name: str) -> Any:
    if name == "LLM":  # imported on first use, so that `treedraft --help` does not wait for PyTorch
        from treedraft.llm import LLM

        return LLM
    if name == "tree":
        return importlib.import_module("treedraft.tree")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
