"""Requests come and go, and their neighbours do not notice."""

import random
from dataclasses import replace

import pytest

from harness import (
    DRAFTERS,
    PROMPTS,
    SMALL,
    acceptance,
    assert_idle,
    assert_speculated,
    both_modes,
    greedy,
    plain,
    prompt_of,
    sampled,
    small_oracle,
    with_overlap,
)
from support import assert_same, engine_of, make_llm, request_of, watch_steps

SHORT_PROMPTS = PROMPTS[:4]


def own_settings(index):
    rng = random.Random(index)
    return sampled(
        16,
        seed=index,
        temperature=0.05 * index,
        logit_bias={token: rng.uniform(-4, 13) for token in rng.sample(range(500), 40)},
        presence_penalty=rng.uniform(-1, 1),
        frequency_penalty=rng.uniform(-0.5, 0.5),
        repetition_penalty=rng.uniform(0.8, 1.4),
        logprobs=index % 3,
    )


def requests_of(lengths):
    """Prompts and params that repeat, so that few plain runs are needed."""
    prompts = [SHORT_PROMPTS[index % 4] for index in range(len(lengths))]
    return prompts, [sampled(length, seed=index % 4, logprobs=1) for index, length in enumerate(lengths)]


@pytest.fixture(scope="module", params=["eagle3", "model"])
def crowd(request):
    """An engine, 24 requests, and what each of them accepts alone. Five end in round two, and one before round one."""
    prompts, params = SHORT_PROMPTS * 6, [own_settings(index) for index in range(24)]
    with make_llm(draft=DRAFTERS[request.param], tree="chain:3", max_requests=24, max_batch_tokens=1024) as llm:
        solo = acceptance([llm.generate([prompt], one)[0] for prompt, one in zip(prompts, params, strict=True)])
        for index in 0, 1, 7, 12, 22:
            solo[index] = solo[index][:2]
            params[index] = replace(params[index], max_tokens=3 + sum(solo[index]))
        params[9], solo[9] = replace(params[9], max_tokens=1), []
        yield llm, list(zip(prompts, params, solo, strict=True))


@both_modes
@pytest.mark.parametrize("shift", [0, 1, 10])
def test_requests_that_leave_take_their_settings_with_them(crowd, shift, overlap, monkeypatch):
    llm, requests = crowd
    prompts, params, solo = map(list, zip(*requests[shift:], *requests[:shift], strict=True))
    rounds = watch_steps(with_overlap(llm, overlap), monkeypatch, lambda step: step.batch)
    completions = llm.generate(prompts, params)
    assert_same(completions, plain(prompts, params))
    assert acceptance(completions) == solo
    assert_speculated(completions)
    assert [len(rounds[1]), len(rounds[4])] == [23, 18]


def test_the_crowds_settings_give_different_replies_to_one_prompt():
    params = [own_settings(index) for index in range(24)]
    replies = {tuple(one.token_ids) for one in plain(SHORT_PROMPTS * 6, params)}
    assert len(replies) >= 20


@both_modes
def test_closing_half_of_the_streams(overlap):
    prompts, params = requests_of([14] * 16)
    expected = plain(prompts, params, SMALL)
    with with_overlap(small_oracle(max_requests=16), overlap) as llm:
        for repeat in range(12):
            streams = [llm.stream(prompt, one) for prompt, one in zip(prompts, params, strict=True)]
            order = random.Random(repeat).sample(range(16), 16)
            texts = [""] * 16
            for num_chunks, group in enumerate([order[:3], order[3:6], order[6:8]]):
                for index in group:
                    texts[index] = "".join(next(streams[index]) for _ in range(num_chunks))
                    streams[index].close()
            for index in order[8:]:
                assert "".join(streams[index]) == expected[index].text
            survivors = [streams[index].completion for index in order[8:]]
            assert_same(survivors, [expected[index] for index in order[8:]])
            assert_speculated(survivors)
            for index in order[:8]:
                closed = streams[index].completion
                assert closed.finish_reason == "abort"
                assert closed.token_ids == expected[index].token_ids[: len(closed.token_ids)]
                assert expected[index].text.startswith(texts[index])
            assert_idle(llm)


@both_modes
def test_closing_a_stream_in_the_middle_of_its_prefill(overlap):
    prompt, params = prompt_of(300), greedy(12, logprobs=1)
    with with_overlap(small_oracle(max_batch_tokens=100), overlap) as llm:
        with llm.stream(prompt, params):
            engine_of(llm).step()
            engine_of(llm).step()
        assert_idle(llm)
        [again] = llm.generate([prompt], params)
    assert again.cached_tokens == 192
    assert_same([again], plain([prompt], params, SMALL))
    assert_speculated([again])


@both_modes
def test_preempted_streams_lose_and_repeat_nothing(overlap):
    prompts = [prompt_of(57 + index, variant=index) for index in range(12)]
    params = [replace(own_settings(index), max_tokens=72) for index in range(12)]
    with with_overlap(small_oracle(max_requests=12, kv_cache_tokens=3 * 192), overlap) as llm:
        streams, texts = [llm.stream(prompt, one) for prompt, one in zip(prompts, params, strict=True)], [""] * 12
        while any(stream.completion is None for stream in streams):
            texts = [text + next(stream, "") for text, stream in zip(texts, streams, strict=True)]
        assert engine_of(llm).scheduler.num_preemptions > 0
        assert_idle(llm)
    completions = [stream.completion for stream in streams]
    assert_same(completions, plain(prompts, params, SMALL))
    assert texts == [completion.text for completion in completions]
    assert_speculated(completions)


@pytest.mark.parametrize(
    "options",
    [pytest.param({"cuda_graphs": True}, marks=pytest.mark.gpu), {"cuda_graphs": False}],
    ids=["graphs", "eager"],
)
def test_batches_that_shrink_through_every_size(options, monkeypatch):
    with small_oracle("chain:1", max_requests=32, **options) as llm:
        engine_of(llm).planner.buckets = replace(engine_of(llm).planner.buckets, is_padded=True)  # as on a GPU
        rounds = watch_steps(llm, monkeypatch, lambda step: step.batch)
        for size in 16, 3, 9, 5, 17, 1:
            rounds.clear()
            prompts, params = requests_of([4 + 2 * index for index in range(size)])
            completions = llm.generate(prompts, params)
            assert_same(completions, plain(prompts, params, SMALL))
            assert_speculated(completions)
            assert {len(requests) for requests in rounds} == set(range(1, size + 1))


def test_one_node_total_in_different_layouts():
    with small_oracle("chain:5", max_requests=48, max_batch_tokens=2048) as llm:
        for nodes in [1] * 48, [6] * 8, [1, 1, 6, 1, 1, 1, 1] * 4, [6] * 8:
            prompts, params = requests_of([13] * len(nodes))
            params = [replace(one, speculate=count > 1) for one, count in zip(params, nodes, strict=True)]
            completions = llm.generate(prompts, params)
            assert_same(completions, plain(prompts, params, SMALL))
            assert acceptance(completions) == [[5, 5] if count > 1 else [0] * 12 for count in nodes]


@both_modes
def test_long_prompts_and_decoding_share_a_small_step_budget(overlap, monkeypatch):
    prompts, params = requests_of([180] * 16)
    long_prompts, long_params = [prompt_of(2000, variant) for variant in range(2)], greedy(6, logprobs=1)
    with with_overlap(small_oracle("chain:2", max_requests=18, max_batch_tokens=128), overlap) as llm:
        streams = [llm.stream(prompt, one) for prompt, one in zip(prompts, params, strict=True)]
        first_piece = next(streams[-1])
        plans = watch_steps(llm, monkeypatch, lambda step: step.plan)
        arrivals = llm.generate(long_prompts, long_params)
        assert all(request_of(stream).finish_reason is None for stream in streams[8:])
        texts = ["".join(stream) for stream in streams]
    mixed = [plan for plan in plans if plan.prefill_rows]
    assert sum(plan.prefill_rows for plan in mixed) == 4000
    assert {plan.prefill_rows + 3 * plan.stats.num_requests for plan in mixed[:-1]} == {128}
    assert min(plan.stats.num_requests for plan in mixed[:20]) >= 16
    completions = [stream.completion for stream in streams]
    assert first_piece + texts[-1] == completions[-1].text
    assert_same(completions + arrivals, plain(prompts, params, SMALL) + plain(long_prompts, long_params, SMALL))
    assert_speculated(completions)
    assert_speculated(arrivals)
