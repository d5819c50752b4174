"""What every family must show. On a GPU, bits are compared in bfloat16 and with graphs."""

import functools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pytest
import torch

from harness import assert_idle, generate_with_preemptions, greedy, sampled
from random_models import (
    FAMILIES,
    SCORED,
    complete,
    load_oracle,
    logprob_error,
    random_prompt,
    save_random_model,
    write_config,
)
from support import ON_GPU, assert_same, engine_of, make_llm, tokens_per_round
from treedraft.common.constants import PAGE_SIZE
from treedraft.distributed.group import ALONE, TPGroup
from treedraft.kernels.rows import Segment, segment_rows
from treedraft.models.decoder import Decoder
from treedraft.models.files import ModelFiles
from treedraft.models.keys import with_overrides
from treedraft.models.registry import ARCHITECTURES, parse_decoder
from treedraft.options import Options
from treedraft.runner.slots import Slots

CPU = torch.device("cpu")
# Windows hold at most 32 tokens. The longest prompt leaves pages behind them, and the first reply fills a page.
PROMPTS = [random_prompt(length) for length in (58, 200, 3)]
PARAMS = [
    sampled(14, seed=1, top_p=0.9, logprobs=3),
    greedy(10, logprobs=3, prompt_logprobs=1),
    sampled(10, seed=2, top_k=40, repetition_penalty=1.2, logprobs=3),
]
every_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda family: save_random_model(tmp_path_factory.mktemp(family), **FAMILIES[family]))


def test_every_architecture_has_a_family_here(tmp_path):
    def architecture(settings):
        raw = json.loads((write_config(tmp_path, **settings) / "config.json").read_text())
        return type(parse_decoder(with_overrides(raw, None, ""), "").architecture)

    assert set(map(architecture, FAMILIES.values())) == set(map(type, ARCHITECTURES.values()))


@every_family
def test_logprobs_equal_transformers(saved, family):
    oracle, prompts = load_oracle(saved(family)), PROMPTS[1:]
    for prompt, completion in zip(prompts, complete(saved(family), prompts, SCORED), strict=True):
        assert logprob_error(oracle, prompt, completion) < 1e-3


@dataclass(frozen=True)
class ThreadRanks(TPGroup):
    """Its `group` is a barrier, and a place for each rank's part."""

    def _all(self, part):
        barrier, parts = self.group
        parts[self.index] = part
        barrier.wait(30)
        gathered = torch.stack(parts)
        barrier.wait(30)
        return gathered


@every_family
def test_several_ranks_give_one_ranks_logits(saved, family):
    """Four repeat the KV heads; a hybrid has key heads for only two."""
    files, prompt = ModelFiles.of(saved(family), Options()), PROMPTS[0]
    count = 2 if family.startswith("qwen3.5") else 4

    @torch.inference_mode()
    def logits(ranks):
        sequences = Slots(1, PAGE_SIZE, files.config.vocab_size, CPU).sequences
        sequences.tokens[1, : len(prompt)], sequences.pages[1, 0] = torch.tensor(prompt), 1
        model = Decoder(files.checkpoint(CPU, torch.float32, torch.float32, ranks), files.config, sequences.pages)
        model.stack.cache.allocate(2)
        if states := model.stack.states:
            states.allocate(2, len(prompt))
            states.admit(1, 1, 0)
        return model.logits(model.forward(segment_rows(sequences, [Segment(1, 0, len(prompt))]))[0])

    expected, shared = logits(ALONE), (threading.Barrier(count), [None] * count)
    with ThreadPoolExecutor(count) as threads:
        for actual in threads.map(logits, [ThreadRanks(index, count, shared) for index in range(count)]):
            torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@every_family
def test_trees_batches_chunks_cache_hits_and_preemption_change_no_bit(saved, family):
    start = functools.partial(make_llm, saved(family), dtype="bfloat16" if ON_GPU else "float32", max_requests=4)
    with start(draft="none", prefix_cache=False, cuda_graphs=False, profiled=True) as llm:
        alone = [llm.generate([prompt], params)[0] for prompt, params in zip(PROMPTS, PARAMS, strict=True)]
        next_turns = [[*prompt, *each.token_ids, 7] for prompt, each in zip(PROMPTS[:2], alone, strict=False)]
        uncached = llm.generate(next_turns, PARAMS[2])
        is_recurrent = engine_of(llm).runner.target.stack.states is not None

    draft, params = saved(family), PARAMS
    if is_recurrent:  # so it cannot draft for itself
        draft = "ngram"
        params = [replace(one, prediction=each.token_ids) for one, each in zip(PARAMS, alone, strict=True)]
    with start(draft=draft, tree="dynamic:3,2,6", max_batch_tokens=45) as llm:
        assert bool(engine_of(llm).runner.graphs) == ON_GPU
        together = generate_with_preemptions(llm, PROMPTS, params)
        cached = llm.generate(next_turns, PARAMS[2])
        assert_idle(llm)
    assert_same(together, alone)
    assert tokens_per_round(together) > 1.5
    assert_same(cached, uncached)
    assert [each.cached_tokens for each in cached] == [64, 192]
