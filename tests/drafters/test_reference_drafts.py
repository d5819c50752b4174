"""Drafts equal those of each format's own code. Output cannot show this, since verification repairs any draft."""

import functools
import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
from draft_spy import assert_reproduces, generate, params_for, spied
from transformers import AutoModelForCausalLM

from harness import drain
from support import DATA, engine_of, reference
from treedraft import SamplingParams
from treedraft.common.constants import PAGE_SIZE

EAGLES = ["eagle1", "eagle3", "eagle3-speculators", "eagle3-deepspec"]
BLOCKS = ["dflash-zlab", "dflash-deepspec", "dspark-deepspec", "dflash2"]
WITH_MTP = ["deepseek-v3", "qwen3.5"]
SHORT, NEARLY_A_PAGE, TWO_PAGES = 0, 5, 7  # the cases with prompts of 19, 60 and 133 tokens

every_drafter = pytest.mark.parametrize("name", [*EAGLES, *BLOCKS, "llama-small", *WITH_MTP])


@functools.cache
def recorded(name):
    """A drafter's expected.json; for the draft model, the same from transformers."""
    if name in WITH_MTP:
        return reference(name, "expected-mtp.json")
    if name != "llama-small":
        return reference(name)
    model = AutoModelForCausalLM.from_pretrained(DATA / name, dtype=torch.float32)
    return {
        "target": "qwen3",
        "depth": 3,
        "cases": [with_rounds(case, model, 3) for case in reference("qwen3")["cases"]],
    }


@torch.inference_mode()
def with_rounds(case, model, depth):
    rounds, committed, output = [], 1, case["output_ids"]
    while committed < len(output):
        draft, logprob = [], []
        for _ in range(depth):
            logits = model(torch.tensor([case["prompt_ids"] + output[:committed] + draft])).logits
            best = logits[0, -1, :512].log_softmax(0).max(0)  # the rest of its vocabulary is padding
            draft.append(int(best.indices))
            logprob.append(float(best.values))
        accepted = sum(draft[:count] == output[committed:][:count] for count in range(1, depth + 1))
        rounds.append({"committed": committed, "draft": draft, "logprob": logprob, "accepted": accepted})
        committed += accepted + 1
    return case | {"rounds": rounds}


def chain_of(name, *indices, **options):
    """An engine with the reference's depth, its proposals, and the cases at these indices or else all."""
    expected = recorded(name)
    draft, model = "mtp" if name in WITH_MTP else DATA / name, DATA / expected["target"]
    llm, proposals = spied(draft, f"chain:{expected['depth']}", model=model, **options)
    return llm, proposals, [expected["cases"][index] for index in indices] or expected["cases"]


def resumed(case, least):
    """The case from its first round with `least` tokens before the root, all of which become the prompt."""
    rounds = [each for each in case["rounds"] if len(case["prompt_ids"]) + each["committed"] > least]
    moved = rounds[0]["committed"] - 1
    return {
        "prompt_ids": case["prompt_ids"] + case["output_ids"][:moved],
        "output_ids": case["output_ids"][moved:],
        "rounds": [each | {"committed": each["committed"] - moved} for each in rounds],
    }


@every_drafter
def test_alone(name):
    llm, proposals, cases = chain_of(name, SHORT)
    assert_reproduces(cases, generate(llm, cases), proposals)


@every_drafter
def test_in_a_batch_that_reuses_slots(name):
    llm, proposals, cases = chain_of(name, max_requests=5)
    assert_reproduces(cases, generate(llm, cases), proposals)


@every_drafter
def test_after_a_hit_on_pages_that_rounds_filled(name):
    llm, proposals, cases = chain_of(name, 4, NEARLY_A_PAGE)
    generate(llm, cases)
    proposals.clear()
    cases = [resumed(case, PAGE_SIZE + 1) for case in reversed(cases)]
    completions = generate(llm, cases)
    assert [completion.cached_tokens for completion in completions] == [PAGE_SIZE] * 2
    assert_reproduces(cases, completions, proposals)


@every_drafter
def test_after_a_hit_on_pages_that_went_on_differently(name):
    """EAGLE pairs each state with the next token, which must not leak into a shared page."""
    llm, proposals, [case] = chain_of(name, TWO_PAGES)
    llm.generate([[*case["prompt_ids"][: 2 * PAGE_SIZE], 7, 8, 9]], SamplingParams(temperature=0, max_tokens=4))
    completions = generate(llm, [case])
    assert completions[0].cached_tokens == 2 * PAGE_SIZE
    assert_reproduces([case], completions, proposals)


@every_drafter
@pytest.mark.parametrize(("size", "indices"), [(1, [SHORT]), (7, [SHORT, NEARLY_A_PAGE]), (66, [TWO_PAGES, SHORT])])
def test_with_any_prefill_chunk_size(name, size, indices):
    llm, proposals, cases = chain_of(name, *indices)
    scheduler = engine_of(llm).scheduler
    schedule = scheduler.schedule_prefill
    scheduler.schedule_prefill = lambda room: schedule(lambda _: size)  # the option would shrink trees too
    assert_reproduces(cases, generate(llm, cases), proposals)


@every_drafter
@pytest.mark.parametrize(("prefix_cache", "overlap"), [(True, True), (False, False)])
def test_after_preemption(name, prefix_cache, overlap):
    llm, proposals, cases = chain_of(name, NEARLY_A_PAGE, TWO_PAGES, prefix_cache=prefix_cache)
    engine = engine_of(llm)
    engine.overlap |= overlap
    # A request resumes with a plain step, so its rounds begin elsewhere. With no budget, one begins at every token.
    pinned = engine.planner.plan
    with mock.patch.object(engine.planner, "plan", lambda stats: replace(pinned(stats), budget=0)):
        generate(llm, cases)
    undisturbed = {tuple(proposal.text): proposal for proposal in proposals}
    for case in cases:
        for each in case["rounds"]:
            assert undisturbed[(*case["prompt_ids"], *case["output_ids"][: each["committed"]])].tokens == each["draft"]
    engine.abort_all()  # forgets the prefix cache
    proposals.clear()

    streams, scheduler = [llm.stream(case["prompt_ids"], params_for(case)) for case in cases], engine.scheduler
    for step in itertools.count(1):
        engine.step()
        if not scheduler.running and not scheduler.num_waiting:
            break
        if step % 5 == 0 and scheduler.running:
            scheduler.preempt(scheduler.running[0].request)
    assert [completion.token_ids for completion in drain(streams)] == [case["output_ids"] for case in cases]
    assert scheduler.num_preemptions >= 2
    known = [(each, undisturbed[tuple(each.text)]) for each in proposals if tuple(each.text) in undisturbed]
    assert len(known) >= max(len(proposals) - 2, 10)  # a round may be launched past each request's end
    for proposal, expected in known:
        assert proposal.tokens == expected.tokens
        assert proposal.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("eagle1", {"rope_theta": 1e6}),
        ("eagle3", {"rope_theta": 1e6}),
        ("eagle3", {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 4, 5]}}),
        ("eagle3-speculators", {"eagle_aux_hidden_state_layer_ids": [1, 4, 5]}),
        ("eagle3-deepspec", {"target_layer_ids": [0, 2, 3, 4, 6]}),
        ("dflash-zlab", {"target_layer_ids": [2, 4, 6]}),
        ("dflash2", {"target_layer_ids": [0, 2]}),
        ("dspark-deepspec", {"rope_theta": 1e4}),
    ],
)
def test_a_shifted_tap_or_a_wrong_rope_base_fails_the_comparison(name, overrides):
    llm, proposals, cases = chain_of(name, SHORT, draft_config_overrides=overrides)
    completions = generate(llm, cases)
    with pytest.raises(AssertionError, match="other drafts"):
        assert_reproduces(cases, completions, proposals)
