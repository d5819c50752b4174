"""Bit equality at the sizes of published models, with random weights."""

from dataclasses import replace

import pytest

from support import assert_same, engine_of, make_llm, tokens_per_round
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


def full_size(shape="llama-8b", **options):
    return make_llm(folder(shape), load_format="dummy", **{"max_requests": 4} | options)


def alone(shape, graphs=True):
    with full_size(shape, draft="none", cuda_graphs=graphs, prefix_cache=False, max_batch_tokens=4096) as llm:
        return [llm.generate([prompt], params)[0] for prompt, params in zip(PROMPTS, PARAMS, strict=True)]


@pytest.fixture(scope="module")
def plain():
    return alone("llama-8b", graphs=False)


@pytest.mark.parametrize("options", [{}, {"cuda_graphs": False, "max_batch_tokens": 333}])
def test_the_target_drafting_for_itself(plain, options):
    with full_size(draft=folder("llama-8b"), tree="dynamic:16,2,62", **options) as llm:
        for _ in ("cold", "cached"):
            completions = llm.generate(PROMPTS, PARAMS)
            assert_same(completions, plain)
            assert tokens_per_round(completions) > 2
    assert completions[0].cached_tokens == 1024


def test_a_deep_chain_under_preemption(plain):
    with full_size(draft=folder("llama-8b"), tree="chain:16", kv_cache_tokens=3200, max_batch_tokens=4096) as llm:
        completions = llm.generate(PROMPTS, PARAMS)
        assert engine_of(llm).scheduler.num_preemptions > 0
    assert_same(completions, plain)
    assert tokens_per_round(completions[:2]) > 12


@pytest.mark.parametrize(("draft", "tree"), [("llama-8b-eagle3", "dynamic:6,8,32"), ("ngram", "dynamic:8,4,32")])
def test_other_drafters(plain, draft, tree):
    with full_size(draft=draft if draft == "ngram" else folder(draft), tree=tree) as llm:
        completions = llm.generate(PROMPTS, PARAMS)
    assert_same(completions, plain)
    assert sum(completion.speculation.drafted for completion in completions) > 0


@pytest.mark.parametrize(
    ("shape", "draft"),
    [
        ("deepseek-v3-7-layers", "mtp"),
        ("qwen-30b-a3b", "ngram"),
        ("qwen-8b-fp8", "ngram"),
        ("qwen3.5-27b", "mtp"),
        ("llama-8b-q4_k", "ngram"),
        ("qwen3.5-27b-int4", "mtp"),
    ],
)
def test_experts_latent_attention_codes_and_recurrence(shape, draft):
    """A random MTP layer is hardly ever right, so two requests bring their own reply as a prediction."""
    expected = alone(shape)
    params = [
        replace(each, prediction=completion.token_ids if index % 2 else None)
        for index, (each, completion) in enumerate(zip(PARAMS, expected, strict=True))
    ]
    with full_size(shape, draft=draft, tree="dynamic:4,2,12") as llm:
        assert engine_of(llm).runner.graphs
        completions = llm.generate(PROMPTS, params)
    assert_same(completions, expected)
    assert tokens_per_round(completions[1::2]) > 3
    assert completions[0].speculation.drafted > 0
