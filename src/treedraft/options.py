"""The settings of an `LLM`. The command line derives its flags from this class."""

import difflib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypedDict

from treedraft.common import checks, vllm_keywords
from treedraft.common.constants import MAX_NODES, MAX_ROUND_ROWS, MAX_SOURCES, PAGE_SIZE

Name = str | os.PathLike[str]

_FILE_METHODS = (  # other engines' names for the format of a file that is quantised already
    *("awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16", "compressed-tensors", "w8a8_int8", "w8a8_fp8"),
    *("modelopt", "modelopt_fp8", "modelopt_fp4", "modelopt_mixed", "mxfp4", "gguf"),
)


def described(default: Any, description: str, *, is_secret: bool = False) -> Any:
    """A field with the help text of its flag."""
    return field(default=default, repr=not is_secret, metadata={"help": description})


@dataclass(frozen=True, kw_only=True)
class Options:
    draft: Name | Sequence[Name] = described(
        "auto",
        "The drafter: auto (suffix, with the model's own mtp if it fits), suffix, ngram, mtp, none, a hub name, "
        "a path or package.module:Name.",
    )
    tree: str | Sequence[Sequence[int]] = described(
        "auto", "The trees' shape: auto, chain:K, dynamic:DEPTH,TOPK,NODES, or paths such as [[0],[1],[0,0]]."
    )
    dtype: str = described("auto", "Arithmetic: auto, bfloat16, float16 or float32.")
    device: str = described("auto", "auto, cpu, cuda or cuda:N.")
    max_model_len: int | None = described(None, "Most tokens in a prompt and its output. Default: the model's limit.")
    max_requests: int | None = described(None, "Most requests running at once. Default: 256 or 512 on a GPU, else 32.")
    max_batch_tokens: int | None = described(None, "Most tokens in one pass. Default: 4096 on a GPU, 512 on a CPU.")
    memory_fraction: float | None = described(None, "Share of free memory to use. Default on a GPU: 0.9 to 0.95.")
    kv_cache_tokens: int | None = described(None, "Size of the KV cache, instead of a memory fraction.")
    kv_cache_dtype: str = described("auto", "auto, or fp8 to hold twice the tokens. Changes the output.")
    prefix_cache: bool = described(True, "Reuse the keys and values of text seen before.")
    cuda_graphs: bool | None = described(None, "Replay rounds from CUDA graphs. Default: on, with a GPU.")
    tensor_parallel: int = described(
        1, "Processes that share the weights, each with a GPU of its own if there are GPUs."
    )
    config_overrides: Mapping[str, Any] | None = described(
        None, "Values that replace those in the model's config.json."
    )
    load_format: str = described("auto", "auto, or dummy for random weights.")
    tokenizer: Name | None = described(
        None, "A hub name or a folder whose tokenizer and chat template replace the model's."
    )
    quantization: str | None = described(
        None, "Round a 16-bit model as it loads: int4, int8 or fp8. Changes the output."
    )
    lora: Name | None = described(None, "A PEFT LoRA adapter, merged as the model loads: a hub name or a folder.")
    revision: str | None = described(None, "A branch, tag or commit of the model on the hub. Default: main.")
    download_dir: Name | None = described(None, "The folder that caches downloads. Default: Hugging Face's cache.")
    generation_config: Name = described(
        "auto", "Sampling defaults: auto (the model's), vllm (none), or a folder with a generation_config.json."
    )
    seed: int | None = described(None, "Seeds the draw of seeds for requests that bring none.")
    suffix_cache_tokens: int | None = described(
        None, "Tokens of replies that the suffix drafter remembers. Default: 2^20 on a GPU, 2^18 on a CPU."
    )
    draft_window: int | None = described(None, "Recent tokens that a neural drafter sees. Default: its own window.")
    draft_config_overrides: Mapping[str, Any] | None = described(
        None, "Values that replace those in the drafter's config."
    )
    verify_budget: int | None = described(
        None, "Drafts to verify in each round, over the whole batch. Default: planned."
    )
    max_draft_depth: int | None = described(None, "Deepest tree that the planner may draft.")
    max_draft_topk: int | None = described(None, "Most children that the planner may give a node; 1 means chains.")
    min_verify_len: int = described(1, "Fewest nodes to verify for a request, with its root.")
    max_verify_len: int | None = described(None, "Most nodes to verify for a request, with its root.")
    survival_eps: float | None = described(
        None, "Drafts less likely than this win no budget. Default: 1e-6; 0 if pinned."
    )
    accept_threshold_single: float = described(1.0, "Below 1, accept a draft this likely. Changes sampled output.")
    accept_threshold_acc: float = described(1.0, "Below 1, divides the chance of accepting. Changes sampled output.")

    @property
    def drafters(self) -> list[Name]:
        names = [self.draft] if isinstance(self.draft, str | os.PathLike) else list(self.draft)
        return [] if names == ["none"] else names

    @staticmethod
    def from_keywords(keywords: Mapping[str, Any]) -> "Options":
        """Ours or vLLM's."""
        keywords, known = vllm_keywords.as_options(keywords), [option.name for option in fields(Options)]

        def remedy(name: str) -> str:
            return vllm_keywords.answer(name) or f"Try {', '.join(difflib.get_close_matches(name, known, 1) or known)}."

        if unknown := [name for name in keywords if name not in known]:
            raise TypeError(" ".join(f"LLM has no option {name!r}. {remedy(name)}" for name in unknown))
        return Options(**keywords)

    def __post_init__(self) -> None:
        checks.choice("dtype", self.dtype, ("auto", "bfloat16", "float16", "float32"))
        checks.choice("load_format", self.load_format, ("auto", "dummy"))
        if self.quantization not in (None, *_FILE_METHODS):
            checks.choice("quantization", self.quantization, ("int4", "int8", "fp8"))
        checks.choice("kv_cache_dtype", self.kv_cache_dtype, ("auto", "fp8", "fp8_e4m3"))
        checks.flag("prefix_cache", self.prefix_cache)
        checks.integer("tensor_parallel", self.tensor_parallel, 1, 1024)
        self._check_draft()
        for name in ("tokenizer", "lora"):
            if not isinstance(place := getattr(self, name), str | os.PathLike | None) or place == "":
                checks.refuse(name, place, "a hub name or a folder")
        if not isinstance(self.revision, str | None) or self.revision == "":
            checks.refuse("revision", self.revision, "the name of a branch, a tag or a commit")
        if not isinstance(self.download_dir, str | os.PathLike | None) or self.download_dir == "":
            checks.refuse("download_dir", self.download_dir, "a folder")
        if not isinstance(self.generation_config, str | os.PathLike) or self.generation_config == "":
            checks.refuse("generation_config", self.generation_config, '"auto", "vllm" or a folder')
        if self.cuda_graphs is not None:
            checks.flag("cuda_graphs", self.cuda_graphs)
        for name in ("config_overrides", "draft_config_overrides"):
            if not isinstance(getattr(self, name), Mapping | None):
                checks.refuse(name, getattr(self, name), "a mapping of config keys to values")
        for name in ("accept_threshold_single", "accept_threshold_acc"):
            checks.number(name, getattr(self, name), 0, 1)
        if self.survival_eps is not None:
            checks.number("survival_eps", self.survival_eps, 0, 1)
        bounds = {
            "max_model_len": (2, 2**24),
            "max_requests": (1, MAX_ROUND_ROWS),
            "max_batch_tokens": (1, 2**16),
            "kv_cache_tokens": (PAGE_SIZE, 2**30),
            "seed": (0, 2**64 - 1),
            "suffix_cache_tokens": (MAX_ROUND_ROWS, 2**26),  # a round must not write over itself
            "draft_window": (1, 2**30),
            "max_draft_depth": (1, 2**30),
            "max_draft_topk": (1, 2**30),
            "verify_budget": (0, 2**30),
            "max_verify_len": (1, 2**30),
        }
        for name, (least, most) in bounds.items():
            if getattr(self, name) is not None:
                checks.integer(name, getattr(self, name), least, most)
        checks.integer("min_verify_len", self.min_verify_len, 0, min(self.max_verify_len or MAX_NODES, MAX_NODES))
        if self.memory_fraction is not None:
            checks.number("memory_fraction", self.memory_fraction, 0, 1, above=True)
            if self.kv_cache_tokens is not None:
                checks.refuse("memory_fraction", self.memory_fraction, "left out when kv_cache_tokens sizes the cache")

    def _check_draft(self) -> None:
        is_list = isinstance(self.draft, list | tuple) and all(
            isinstance(name, str | os.PathLike) for name in self.draft
        )
        if not (is_list and self.draft) and not isinstance(self.draft, str | os.PathLike):
            checks.refuse(
                "draft", self.draft, '"auto", "none", a drafter\'s name, hub name or folder, or a list of them'
            )
        names = [os.fspath(name) for name in self.drafters]
        is_misplaced = "none" in names or ("auto" in names and len(names) > 1)
        if is_misplaced or len(set(names)) < len(names) or len(names) >= MAX_SOURCES:
            checks.refuse(
                "draft", self.draft, f'a list of at most {MAX_SOURCES - 1} different drafters, without "none" or "auto"'
            )


class OptionKeywords(TypedDict, total=False):
    """`Options` as keywords, for type checkers and editors."""

    draft: Name | Sequence[Name]
    tree: str | Sequence[Sequence[int]]
    dtype: str
    device: str
    max_model_len: int | None
    max_requests: int | None
    max_batch_tokens: int | None
    memory_fraction: float | None
    kv_cache_tokens: int | None
    kv_cache_dtype: str
    prefix_cache: bool
    cuda_graphs: bool | None
    tensor_parallel: int
    config_overrides: Mapping[str, Any] | None
    load_format: str
    quantization: str | None
    tokenizer: Name | None
    lora: Name | None
    revision: str | None
    download_dir: Name | None
    generation_config: Name
    seed: int | None
    suffix_cache_tokens: int | None
    draft_window: int | None
    draft_config_overrides: Mapping[str, Any] | None
    verify_budget: int | None
    max_draft_depth: int | None
    max_draft_topk: int | None
    min_verify_len: int
    max_verify_len: int | None
    survival_eps: float | None
    accept_threshold_single: float
    accept_threshold_acc: float
