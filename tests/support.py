"""Shared by the tests. They run on the GPU where there is one, and on the CPU otherwise."""

import json
from pathlib import Path

import pytest
import torch

from treedraft import LLM

DATA = Path(__file__).parent / "data"
TARGET = DATA / "qwen3"
ON_GPU = torch.cuda.is_available()


def make_llm(model=TARGET, **options):
    """A small engine: on a GPU in the checkpoint's bfloat16 and with graphs, unless the options say otherwise."""
    defaults = {"max_requests": 8, "max_batch_tokens": 512}
    if "memory_fraction" not in options:
        defaults["kv_cache_tokens"] = 16384
    return LLM(model, **(defaults | options))


def reference(name):
    return json.loads((DATA / name / "expected.json").read_text())


def assert_same(actual, expected):
    """Two lists of completions agree: on a GPU bit for bit, on a CPU with logprobs that differ only by rounding."""
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        assert (ours.text, ours.finish_reason) == (theirs.text, theirs.finish_reason)
        for name in ("logprobs", "prompt_logprobs"):
            entries, wanted = getattr(ours, name), getattr(theirs, name)
            if ON_GPU or wanted is None:
                assert entries == wanted
            else:
                assert entries == [entry and pytest.approx(entry, abs=1e-3) for entry in wanted]


def tokens_per_round(completions):
    rounds = [accepted for completion in completions for accepted in completion.speculation.accepted_per_round]
    return 1 + sum(rounds) / len(rounds)
