"""Bit equality at the size of Llama-3.1-8B, with random weights."""

import pytest

from support import assert_same, make_llm, tokens_per_round
from treedraft import SamplingParams
from treedraft.bench.shapes import folder, random_prompt

pytestmark = pytest.mark.large

PROMPTS = [random_prompt(length, seed=length) for length in (1024, 2030, 61, 300)]
COMMON = {"max_tokens": 100, "logprobs": 3}
PARAMS = [
    SamplingParams(temperature=0, **COMMON),
    SamplingParams(seed=1, **COMMON),
    SamplingParams(seed=2, temperature=0.3, top_k=2000, top_p=0.9, min_p=0.001, **COMMON),
    SamplingParams(seed=3, temperature=0.5, frequency_penalty=1, repetition_penalty=1.2, prompt_logprobs=1, **COMMON),
]


def full_size(**options):
    return make_llm(folder("llama-8b"), load_format="dummy", **{"max_requests": 4} | options)


@pytest.fixture(scope="module")
def plain():
    with full_size(draft="none", cuda_graphs=False, prefix_cache=False, max_batch_tokens=4096) as llm:
        return [llm.generate([prompt], params)[0] for prompt, params in zip(PROMPTS, PARAMS, strict=True)]


@pytest.mark.parametrize("options", [{}, {"cuda_graphs": False, "max_batch_tokens": 333}])
def test_the_target_drafting_for_itself(plain, options):
    with full_size(draft=folder("llama-8b"), tree="dynamic:16,2,62", **options) as llm:
        for _ in ("cold", "cached"):
            completions = llm.generate(PROMPTS, PARAMS)
            assert_same(completions, plain)
            assert tokens_per_round(completions) > 2
    assert completions[0].cached_tokens == 1024


def test_a_deep_chain_under_preemption(plain):
    with full_size(draft=folder("llama-8b"), tree="chain:16", kv_cache_tokens=3200) as llm:
        completions = llm.generate(PROMPTS, PARAMS)
        assert llm._engine.scheduler.num_preemptions > 0
    assert_same(completions, plain)
    assert tokens_per_round(completions[:2]) > 12


@pytest.mark.parametrize(("draft", "tree"), [("llama-8b-eagle3", "dynamic:6,8,32"), ("ngram", "dynamic:8,4,32")])
def test_other_drafters(plain, draft, tree):
    with full_size(draft=draft if draft == "ngram" else folder(draft), tree=tree) as llm:
        completions = llm.generate(PROMPTS, PARAMS)
    assert_same(completions, plain)
    assert sum(completion.speculation.drafted for completion in completions) > 0
