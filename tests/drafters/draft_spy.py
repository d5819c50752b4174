"""Records what a drafter proposes, and compares that with the rounds in an expected.json."""

from typing import NamedTuple

import pytest
import torch

from support import engine_of, make_llm
from treedraft import SamplingParams
from treedraft.common.constants import SCRATCH_SLOT


class Proposal(NamedTuple):
    """One request's candidates in one round."""

    text: list[int]  # with the root
    tokens: list[int]
    parents: list[int]
    logprobs: list[float]
    confidences: list[float] | None  # one for each expanded node

    def path_to(self, index):
        return [] if index < 0 else [*self.path_to(self.parents[index]), self.tokens[index]]


def spied(draft, tree, **options):
    """A float32 engine, and a list that gains each of its drafter's proposals."""
    llm = make_llm(draft=draft, tree=tree, dtype="float32", cuda_graphs=False, kv_cache_tokens=4096, **options)
    drafter, sequences, proposals = engine_of(llm).planner.drafters[0], engine_of(llm).runner.slots.sequences, []
    method = "draft" if hasattr(drafter, "draft") else "propose"  # a block drafter's scores, before any blending
    original = getattr(drafter, method)

    def recording(slots, *arguments):
        result = original(slots, *arguments)
        (tokens, parents, chances), confidences = result if method == "draft" else (result, None)
        for row, slot in enumerate(slots.tolist()):
            if slot != SCRATCH_SLOT:
                text = sequences.tokens[slot, : int(sequences.lengths[slot]) + 1]
                columns = text, tokens[row], parents[row], torch.log(chances[row])
                sureness = None if confidences is None else confidences[row].tolist()
                proposals.append(Proposal(*(column.tolist() for column in columns), sureness))
        return result

    setattr(drafter, method, recording)
    return llm, proposals


def params_for(case):
    return SamplingParams(temperature=0, max_tokens=len(case["output_ids"]))


def generate(llm, cases):
    return llm.generate([case["prompt_ids"] for case in cases], [params_for(case) for case in cases])


def assert_reproduces(cases, completions, proposals):
    for case, completion in zip(cases, completions, strict=True):
        assert completion.token_ids == case["output_ids"]
        for expected in case["rounds"]:
            text = case["prompt_ids"] + case["output_ids"][: expected["committed"]]
            matching = [proposal for proposal in proposals if proposal.text == text]
            assert matching, f"no round began after {expected['committed']} tokens"
            for proposal in matching:  # a preempted round is drafted again
                assert proposal.tokens == expected["draft"], "other drafts"
                assert proposal.logprobs == pytest.approx(expected["logprob"], abs=1e-3), "other drafts"
                confidences = expected.get("confidence")
                assert proposal.confidences == (confidences and pytest.approx(confidences, abs=1e-3))
        assert completion.speculation.accepted_per_round == [each["accepted"] for each in case["rounds"]]
