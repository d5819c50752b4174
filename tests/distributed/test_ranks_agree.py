"""Several ranks give one rank's tokens, and nothing but the speed depends on drafts or batch."""

import signal
import sys
from dataclasses import replace

import psutil
import pytest
import torch
from ranks_support import assert_on_loopback, cpu_llm, has_ended, token_ids, workers

from format_support import save_quantised
from harness import (
    COPYING,
    COUNTING,
    JSON,
    PROMPTS,
    SMALL,
    STORY,
    acceptance,
    assert_speculated,
    drain,
    greedy,
    prompt_of,
    sampled,
    with_overlap,
)
from random_models import (
    GEMMA_MOE,
    GEMMA_SMALL,
    HYBRID_MOE,
    QWEN_MOE,
    add_mtp_layer,
    copy_model,
    load_oracle,
    quantise,
    save_random_model,
)
from support import DATA, TARGET, assert_same, engine_of, with_costs
from treedraft import SamplingParams, TreedraftError, kernels

RANDOM = {
    "mistral": {"family": "Mistral", "sliding_window": 16},
    "gemma4": GEMMA_MOE | GEMMA_SMALL | {"moe_intermediate_size": 96},
    "qwen3-moe-fp8": QWEN_MOE | {"moe_intermediate_size": 64},
}


@pytest.mark.parametrize(
    ("name", "draft"),
    [
        ("qwen3", "eagle1"),
        ("qwen3", "dflash-zlab"),
        ("qwen3", "dspark-deepspec"),
        ("qwen3.5", "dflash2"),
        ("deepseek-v3", "mtp"),
        ("gemma4", "itself"),
        ("qwen3-moe-fp8", "itself"),
    ],
)
def test_two_ranks_give_one_ranks_tokens_and_drafts(name, draft, tmp_path):
    """The other tests have Llama, EAGLE-3 and n-grams, and test_families.py has the logits of every family."""
    if draft == "itself":
        model = draft = save_random_model(tmp_path / "model", **RANDOM[name])
        if name.endswith("fp8"):
            quantise(model, (32, 32))
    else:
        model, draft = DATA / name, draft if draft == "mtp" else DATA / draft
    results = []
    for num_ranks in (1, 2):
        with cpu_llm(model, num_ranks, draft=draft, tree="dynamic:3,2,6") as llm:
            results.append(llm.generate(PROMPTS[:4], greedy(16)))
    expected, actual = results
    assert token_ids(actual) == token_ids(expected)
    assert acceptance(actual) == acceptance(expected)
    assert_speculated(actual)


def test_two_ranks_share_a_hybrids_heads_and_snapshots(tmp_path):
    model = save_random_model(tmp_path / "model", **HYBRID_MOE | {"moe_intermediate_size": 64})
    add_mtp_layer(model, load_oracle(model))
    quantise(model, (32, 32))
    with cpu_llm(model, 1, draft="none") as llm:
        [expected] = llm.generate([STORY], greedy(80))
    with cpu_llm(model, 2, draft="mtp", tree="dynamic:3,2,6") as llm:
        [first] = llm.generate([STORY], greedy(70, prediction=expected.token_ids))
        [second] = llm.generate([STORY + first.token_ids], greedy(10))
    assert (first.token_ids + second.token_ids, second.cached_tokens) == (expected.token_ids, 64)
    assert_speculated([first])


def test_two_ranks_free_their_windows_and_hit_them(tmp_path):
    model = save_random_model(tmp_path, **RANDOM["mistral"], max_position_embeddings=2048)
    prompt, sizes = prompt_of(1100), {"max_requests": 1, "max_batch_tokens": 128, "kv_cache_tokens": 2048}
    with cpu_llm(model, 1, draft="none") as llm:
        [expected] = llm.generate([prompt], greedy(16))
    with cpu_llm(model, 2, draft="ngram", tree="chain:3", **sizes) as llm:
        assert engine_of(llm).scheduler.windows.pool.size * 64 < len(prompt)
        [first] = llm.generate([prompt], greedy(10, prediction=expected.token_ids))
        [second] = llm.generate([prompt + first.token_ids], greedy(6))
    assert (first.token_ids + second.token_ids, second.cached_tokens) == (expected.token_ids, 1088)
    assert_speculated([first])


def test_two_ranks_share_a_quantised_hybrid_and_its_mtp_layer(tmp_path):
    """A CPU rounds a product's inputs, so another number of ranks is close to one, and not equal."""
    model = copy_model(tmp_path / "model", DATA / "qwen3.5")
    save_quantised(model, "compressed-tensors")
    with cpu_llm(model, 1, draft="none") as llm:
        expected = llm.generate(PROMPTS[:2], greedy(12, prompt_logprobs=0))
    with cpu_llm(model, 2, draft="mtp", tree="dynamic:3,2,6") as llm:
        actual = llm.generate(PROMPTS[:2], greedy(12, prompt_logprobs=0))
        assert_same(actual, llm.generate(PROMPTS[:2], greedy(12, prompt_logprobs=0, speculate=False)))
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.prompt_logprobs[1:] == [pytest.approx(entry, abs=0.1) for entry in theirs.prompt_logprobs[1:]]
    assert_speculated(actual)


def test_a_planned_draft_model_goes_as_deep_on_every_rank():
    """One rank chooses the depth as it drafts, which several cannot."""
    results = []
    for num_ranks in (1, 2):
        with cpu_llm(TARGET, num_ranks, draft=SMALL, max_requests=1, max_batch_tokens=64) as llm:
            results.append(with_costs(llm).generate([STORY], greedy(24)))
        assert_speculated(results[-1])
    assert token_ids(results[0]) == token_ids(results[1])


@pytest.fixture(scope="module")
def pair():
    """An engine of one rank and one of two, which read long prompts in chunks."""
    options = {"draft": [DATA / "eagle3", SMALL, "ngram"], "max_batch_tokens": 96}
    with cpu_llm(TARGET, 1, **options) as one, cpu_llm(TARGET, 2, **options) as two:
        yield one, two


@pytest.mark.parametrize("overlap", [False, True])
def test_shared_prefixes_and_mixed_settings(pair, overlap):
    one, two = pair
    engine = engine_of(with_overlap(two, overlap))
    shared = (STORY + COUNTING + COPYING) * 3
    prompts = [shared[:70] + prompt[:50] for prompt in PROMPTS]
    params = [
        greedy(30),
        sampled(30, 1, top_p=0.8),
        greedy(20, logit_bias={13: -100, 275: 4}, repetition_penalty=1.3, min_tokens=5),
        sampled(16, 2, top_p=0.95, top_k=20, presence_penalty=1, logprobs=3),
        greedy(10, prompt_logprobs=2),
        SamplingParams(max_tokens=20, seed=3, regex="(the|a) (cat|fox) [0-9]{3}"),
        greedy(12, prediction=JSON),
        sampled(8, 4, speculate=False),
    ]
    streams = [two.stream(prompt, each) for prompt, each in zip(prompts, params, strict=True)]
    while not any(seat.request.num_output > 1 for seat in engine.scheduler.running):
        engine.step()
    engine.scheduler.preempt(engine.scheduler.running[0].request)
    expected, actual = one.generate(prompts, params), drain(streams)
    assert token_ids(actual) == token_ids(expected)
    assert actual[3].logprobs == [pytest.approx(entry, abs=1e-3) for entry in expected[3].logprobs]
    assert actual[4].prompt_logprobs[1:] == [
        pytest.approx(entry, abs=1e-3) for entry in expected[4].prompt_logprobs[1:]
    ]
    assert_speculated(actual)
    assert any(completion.cached_tokens for completion in actual)


@pytest.mark.skipif(sys.platform != "linux", reason="reads a process's mapped files")
def test_other_ranks_load_no_tokenizer(pair):
    [rank] = workers()
    assert not [each.path for each in rank.memory_maps() if "/tokenizers/" in each.path]
    assert [each.path for each in psutil.Process().memory_maps() if "/tokenizers/" in each.path]


def test_rank_0_decides_where_the_ranks_would_differ(pair, monkeypatch):
    """Only this process is patched, so the other rank ranks other drafts and draws other tokens."""
    unpatched = pair[0].generate(PROMPTS[:3], greedy(16))
    sample, rank_candidates = kernels.sample, kernels.rank_candidates

    def odd_sample(logits, rows, *tables):
        return torch.where(rows.positions % 5 == 0, 13, sample(logits, rows, *tables))

    def odd_ranking(candidates, *rest):
        rank_candidates(candidates._replace(chances=candidates.chances * (candidates.tokens % 3 > 0)), *rest)

    monkeypatch.setattr(kernels, "sample", odd_sample)
    monkeypatch.setattr(kernels, "rank_candidates", odd_ranking)
    expected, actual = (llm.generate(PROMPTS[:3], greedy(16, logprobs=0)) for llm in pair)
    assert token_ids(actual) == token_ids(expected) != token_ids(unpatched)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.logprobs == [pytest.approx(entry, abs=1e-3) for entry in theirs.logprobs]
    assert_speculated(actual)


def test_ctrl_c_in_the_middle_of_a_pass_leaves_the_ranks_in_step(pair, monkeypatch):
    one, two = pair
    accept = kernels.accept

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return accept(*arguments)

    stream = two.stream(COUNTING, greedy(40))
    next(stream)
    with monkeypatch.context() as patch:
        patch.setattr(kernels, "accept", interrupted)
        with pytest.raises(KeyboardInterrupt):
            list(stream)
    assert token_ids(two.generate(PROMPTS[:2], greedy(12))) == token_ids(one.generate(PROMPTS[:2], greedy(12)))


def test_four_ranks_from_start_to_the_death_of_one(tmp_path):
    """One test, since starting ranks takes seconds. The model has two KV heads, so each is on two ranks."""
    model, others, num_threads = save_random_model(tmp_path), workers(), torch.get_num_threads()
    params = [greedy(12) if index % 2 else sampled(8 + index, index, top_p=0.9) for index in range(6)]
    with cpu_llm(model, 4, draft=[model, "ngram"], tree="dynamic:3,2,6", prefix_cache=False) as llm:
        ranks = [process for process in workers() if process not in others]
        assert len(ranks) == 3
        assert_on_loopback([psutil.Process(), *ranks])
        assert torch.get_num_threads() == max(num_threads // 4, 1)

        together = llm.generate(PROMPTS[:6], params)
        alone = [llm.generate([PROMPTS[index]], replace(one, speculate=False))[0] for index, one in enumerate(params)]
        assert token_ids(together) == token_ids(alone)
        assert_speculated(together)

        bystander = llm.stream(COUNTING, greedy(100))
        ranks[1].kill()
        for _ in range(2):
            with pytest.raises(TreedraftError, match=r"Rank \d has died"):
                llm.generate([COUNTING], greedy(100))
        with pytest.raises(TreedraftError, match=r"Rank \d has died"):
            list(bystander)
        assert all(map(has_ended, ranks))
    assert torch.get_num_threads() == num_threads


def test_suffix_and_a_drafter_of_one_s_own(monkeypatch):
    monkeypatch.chdir(DATA.parents[1] / "examples")
    erratic, results = greedy(25, temperature=3.0, seed=11), []
    for num_ranks in 1, 2:
        with cpu_llm(TARGET, num_ranks, draft=["counting_drafter:Counting", "suffix"], tree="dynamic:5,2,8") as llm:
            runs = [(COUNTING, greedy(16)), (STORY, erratic), (STORY, erratic)]
            results.append([llm.generate([prompt], params)[0] for prompt, params in runs])
    one, two = results
    assert token_ids(two) == token_ids(one)
    assert [each.speculation for each in two] == [each.speculation for each in one]
    assert [each.speculation.accepted > 4 for each in two] == [True, False, True]
