"""Bit equality at the sizes of published models, with random weights."""

import math
from dataclasses import replace

import pytest
import torch

from harness import generate_with_preemptions, greedy
from support import assert_same, engine_of, make_llm, tokens_per_round, with_costs
from treedraft import LLM, SamplingParams
from treedraft.bench.shapes import folder, random_prompt

pytestmark = pytest.mark.large

H100_BYTES = 85 * 10**9  # as CUDA counts its "80 GB"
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


def alone(shape, graphs=True, **options):
    options |= {"draft": "none", "cuda_graphs": graphs, "prefix_cache": False, "max_batch_tokens": 4096}
    with full_size(shape, **options) as llm:
        return [llm.generate([prompt], params)[0] for prompt, params in zip(PROMPTS, PARAMS, strict=True)]


def half_predicted(expected):
    """A random drafter is hardly ever right, so two requests bring their own reply as a prediction."""
    return [
        replace(each, prediction=completion.token_ids if index % 2 else None)
        for index, (each, completion) in enumerate(zip(PARAMS, expected, strict=True))
    ]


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
        drafted, predicted = llm.generate(PROMPTS, PARAMS), llm.generate(PROMPTS, half_predicted(plain))
    assert_same(drafted + predicted, plain * 2)
    assert sum(completion.speculation.drafted for completion in drafted) > 0
    assert tokens_per_round(predicted[1::2]) > 3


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
    expected = alone(shape)
    with full_size(shape, draft=draft, tree="dynamic:4,2,12") as llm:
        assert engine_of(llm).runner.graphs
        completions = llm.generate(PROMPTS, half_predicted(expected))
    assert_same(completions, expected)
    assert tokens_per_round(completions[1::2]) > 3
    assert completions[0].speculation.drafted > 0 or shape == "qwen-8b-fp8"  # whose reply gives n-grams no match


def test_the_whole_of_gpt_oss_120b_runs_32768_tokens_in_80_gb(monkeypatch):
    """With default options. Its weights take 70, so loading must strand little."""
    monkeypatch.setattr("treedraft.engine.startup._AMPLE_BYTES", math.inf)  # a larger GPU must not raise the defaults
    torch.cuda.empty_cache()
    ballast = torch.empty(max(torch.cuda.mem_get_info()[1] - H100_BYTES, 0), dtype=torch.uint8, device="cuda")
    prompts, params = [random_prompt(32768 - 32)], greedy(32, logprobs=1)
    options = {"max_model_len": 32768, "load_format": "dummy", "draft": folder("gpt-oss-120b-eagle3")}
    with with_costs(LLM(folder("gpt-oss-120b"), **options)) as llm:  # so that no clock decides whether it drafts
        expected = llm.generate(prompts, replace(params, speculate=False))
        drafted = llm.generate(prompts, params)
        predicted = llm.generate(prompts, replace(params, prediction=expected[0].token_ids))
    del ballast
    assert len(expected[0].token_ids) == 32
    assert_same(drafted + predicted, expected * 2)
    assert drafted[0].speculation.drafted > 0
    assert tokens_per_round(predicted) > 2


# Each is cut to one or two periods of its layers.
WINDOWED = {
    "gemma4-31b": ({"num_hidden_layers": 6}, "gemma4-31b-assistant", None),
    "gemma4-26b-a4b": ({"num_hidden_layers": 6}, None, None),
    "gemma4-e4b": ({"num_hidden_layers": 12, "num_kv_shared_layers": 6}, "gemma4-e4b-assistant", None),
    "gpt-oss-120b": ({"num_hidden_layers": 4}, "gpt-oss-120b-eagle3", None),
    "muse-glimmer": (
        {"num_hidden_layers": 4},
        "muse-glimmer-assistant",
        {"num_hidden_layers": 2, "target_layer_ids": [0, 2]},
    ),
}


@pytest.mark.parametrize("shape", WINDOWED)
def test_windows_with_their_own_drafters(shape):
    cut, draft, draft_cut = WINDOWED[shape]
    expected = alone(shape, graphs=False, config_overrides=cut)
    drafting = {"draft": folder(draft) if draft else "ngram", "draft_config_overrides": draft_cut}
    with full_size(shape, config_overrides=cut, tree="dynamic:4,2,12", max_batch_tokens=333, **drafting) as llm:
        assert engine_of(llm).runner.graphs
        completions = generate_with_preemptions(llm, PROMPTS, half_predicted(expected))
        cached = llm.generate(PROMPTS[1:2], PARAMS[1])
    assert_same(completions + cached, expected + expected[1:2])
    assert cached[0].cached_tokens == 1984
    assert tokens_per_round(completions[1::2]) > 3
    assert completions[0].speculation.drafted > 0 or not draft
