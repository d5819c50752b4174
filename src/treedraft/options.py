"""The settings of an `LLM`. The command line derives its flags from this class."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from treedraft import checks
from treedraft.limits import MAX_ROUND_ROWS, PAGE_SIZE


def _option(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass(frozen=True, kw_only=True)
class Options:
    draft: str | os.PathLike[str] = _option("ngram", "The drafter: ngram, none, or a hub name or folder.")
    tree: str = _option("auto", "The trees' shape: auto, chain:K or dynamic:DEPTH,TOPK,NODES.")
    dtype: str = _option("auto", "Arithmetic: auto, bfloat16, float16 or float32.")
    device: str = _option("auto", "auto, cpu, cuda or cuda:N.")
    max_model_len: int | None = _option(None, "Most tokens in a prompt and its output. Default: the model's limit.")
    max_requests: int | None = _option(None, "Most requests running at once. Default: 256 on a GPU, 32 on a CPU.")
    max_batch_tokens: int | None = _option(None, "Most tokens in one pass. Default: 4096 on a GPU, 512 on a CPU.")
    memory_fraction: float | None = _option(None, "Share of free memory to use. Default on a GPU: 0.9.")
    kv_cache_tokens: int | None = _option(None, "Size of the KV cache, instead of a memory fraction.")
    prefix_cache: bool = _option(True, "Reuse the keys and values of text seen before.")
    cuda_graphs: bool | None = _option(None, "Replay rounds from CUDA graphs. Default: on, with a GPU.")
    config_overrides: Mapping[str, Any] | None = _option(None, "Values that replace those in the model's config.json.")
    load_format: str = _option("auto", "auto, or dummy for random weights.")

    @staticmethod
    def from_keywords(keywords: Mapping[str, Any]) -> "Options":
        known = [option.name for option in fields(Options)]
        for name in keywords.keys() - known:
            hints = difflib.get_close_matches(name, known, 1) or known
            raise TypeError(f"LLM has no option {name!r}. Try {', '.join(hints)}.")
        return Options(**keywords)

    def __post_init__(self) -> None:
        checks.choice("dtype", self.dtype, ("auto", "bfloat16", "float16", "float32"))
        checks.choice("load_format", self.load_format, ("auto", "dummy"))
        checks.flag("prefix_cache", self.prefix_cache)
        if not isinstance(self.draft, str | os.PathLike):
            checks.refuse("draft", self.draft, '"ngram", "none", a hub name or a folder')
        if self.cuda_graphs is not None:
            checks.flag("cuda_graphs", self.cuda_graphs)
        if self.config_overrides is not None and not isinstance(self.config_overrides, Mapping):
            checks.refuse("config_overrides", self.config_overrides, "a mapping of config keys to values")
        bounds = {
            "max_model_len": (2, 2**24),
            "max_requests": (1, MAX_ROUND_ROWS),
            "max_batch_tokens": (1, 2**16),
            "kv_cache_tokens": (PAGE_SIZE, 2**30),
        }
        for name, (least, most) in bounds.items():
            if getattr(self, name) is not None:
                checks.integer(name, getattr(self, name), least, most)
        if self.memory_fraction is not None:
            checks.number("memory_fraction", self.memory_fraction, 0, 1, above=True)
            if self.kv_cache_tokens is not None:
                checks.refuse("memory_fraction", self.memory_fraction, "left out when kv_cache_tokens sizes the cache")
