"""Tokens and logprobs under random drafters, trees, loads, chunks, cache hits and preemption, beside plain runs.

Each model first answers its cases with no drafter, cache, graph or preemption. Two other engines then get them again
and again, at random, and some are aborted. Passes if no bit differs, every page returns, and each engine accepted
drafts, hit the cache and preempted.
"""

import dataclasses
import random
import sys
import time
from collections import Counter

from common import DATA, engine_of, sized
from soaking import LENGTH, ON_GPU, OPTIONS, over_models, soak_command_line

from harness import assert_idle
from support import jobs_of
from treedraft import LLM, SamplingParams

TREES = "chain:3", "dynamic:3,2,6", "dynamic:5,4,16"  # few, since each has kernels of its own
CHUNKS = 100, 256, 512
SETTINGS = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.7, "top_p": 0.9, "min_p": 0.01},
    {"top_k": 20, "repetition_penalty": 1.2, "frequency_penalty": 0.3, "logit_bias": {70: 2}},
    {"temperature": 0.8, "top_k": 8, "logprobs_mode": "processed_logprobs"},
]
PLAIN = {"draft": "none", "tree": "chain:1", "prefix_cache": False, "cuda_graphs": False, "max_batch_tokens": 512}
ROOM = OPTIONS["max_requests"] * LENGTH  # tokens, if every slot were full
NUM_ENGINES, REPEATS = sized(2, 1), 4  # the second is how often an engine meets each case, on average


def make_cases(num_tokens, rng):
    """Prompts and their parameters, for so much output. Prompts share their starts, and part anywhere."""
    stems, cases = [rng.choices(range(500), k=200) for _ in range(4)], []
    while num_tokens > 0:
        prompt = rng.choice(stems)[: rng.randrange(200)] + rng.choices(range(500), k=rng.randint(1, 60))
        length = rng.randint(1, min(LENGTH - len(prompt), sized(LENGTH, 30), max(num_tokens // 4, 30)))
        scores = {"logprobs": rng.choice((0, 1, 4)), "prompt_logprobs": 1 if rng.random() < 0.05 else None}
        params = SamplingParams(max_tokens=length, seed=len(cases), ignore_eos=True, **scores, **rng.choice(SETTINGS))
        cases.append((prompt, params))
        num_tokens -= length
    return cases


def varied(params, reply, rng):
    """With settings that must change only the speed. A prediction is right but for a few tokens."""
    prediction = [token if rng.random() < 0.9 else 7 for token in reply] if rng.random() < 0.3 else None
    speed = {"speculate": rng.random() < 0.9, "priority": -(rng.random() < 0.1), "cache_salt": rng.choice("aaab")}
    return dataclasses.replace(params, prediction=prediction, **speed)


def stress(llm, cases, plain, num_tokens, deadline, rng):
    engine, counts, live, num_asked = engine_of(llm), Counter(), {}, 0
    load = most = OPTIONS["max_requests"] * 5 // 4
    while (wants_more := num_asked < num_tokens and time.monotonic() < deadline) or live:
        if rng.random() < 0.02:
            load = rng.choice((most, most, rng.randint(1, most)))
        for _ in range(load - len(live) if wants_more and (not live or rng.random() < 0.3) else 0):
            (prompt, params), expected = cases[index := rng.randrange(len(cases))], plain[index]
            [job] = jobs_of(llm, [prompt], varied(params, expected.token_ids, rng))
            engine.add(job.request)
            live[job.request.id], num_asked = (job, expected), num_asked + params.max_tokens
        if rng.random() < 0.02:
            job, _ = live.pop(rng.choice(list(live)))
            engine.abort(job.request)
            num_asked -= job.request.params.max_tokens
            counts["aborts"] += 1
        if rng.random() < sized(0.03, 0.3) and engine.scheduler.running:  # besides those that lack pages or priority
            engine.scheduler.preempt(rng.choice(engine.scheduler.running).request)
        for job, expected in (live.pop(each.request_id) for each in engine.step() if each.finish_reason):
            actual = job.completion()
            is_same = all(
                getattr(actual, name) == getattr(expected, name)
                for name in ("token_ids", "logprobs", "prompt_logprobs", "text", "finish_reason")
            )
            counts.update(tokens=len(actual.token_ids), replies=1, differ=int(not is_same))
            counts["accepted"] += 0 if job.request.prediction else actual.speculation.accepted  # the drafters' own
            counts["cached"] += actual.cached_tokens
    assert_idle(llm)
    counts["preemptions"] = engine.scheduler.num_preemptions
    return counts


def engines_for(model, rng):
    """The options of each that is stressed."""
    for index in range(NUM_ENGINES):
        own = [model.drafters[index % len(model.drafters)]] if model.drafters else []
        draft = own + rng.choice([["suffix"], ["ngram"], *[[]] * len(own)])
        tree = "auto" if index == 1 and rng.random() < 0.2 else rng.choice(TREES)
        yield {
            "draft": draft,
            "tree": tree,
            "max_batch_tokens": rng.choice(CHUNKS),
            "kv_cache_tokens": ROOM // sized(3, 6),
        }


def soak(name, model, arguments, deadline):
    rng, checks = random.Random(f"{name} {arguments.seed}"), {}
    engines = list(engines_for(model, rng))
    num_tokens = -(-arguments.tokens // (len(arguments.models) * NUM_ENGINES))
    cases = make_cases(num_tokens // REPEATS, rng)
    with LLM(model.path, kv_cache_tokens=2 * ROOM, **PLAIN, **model.options) as llm:
        plain = llm.generate(*zip(*cases, strict=True), use_tqdm=False)
    checks["the plain runs ended well"] = {each.finish_reason for each in plain} == {"length"}
    totals = Counter({"plain tokens": sum(len(each.token_ids) for each in plain)})

    for options in engines:
        with LLM(model.path, **options, **model.options) as llm:
            counts = stress(llm, cases, plain, num_tokens, deadline, rng)
        totals.update(counts)
        checks[f"no reply differs, with {options}"] = not counts["differ"]
        for what in ("cached", "preemptions") + ("accepted",) * (
            options["tree"] != "auto"
        ):  # the planner may find no gain
            checks[f"some {what}, with {options}"] = counts[what] > 0
    return totals, checks


def compile_shared_kernels():
    """On several threads, and once: otherwise every process would compile them for itself."""
    for tree in TREES if ON_GPU else ():
        options = {"draft": [DATA / "qwen3", "suffix"], "tree": tree, "max_batch_tokens": 512, "cuda_graphs": False}
        LLM(DATA / "qwen3", kv_cache_tokens=LENGTH, **options, **OPTIONS).close()


def main():
    parser = soak_command_line(__doc__, cores_each=1)
    parser.add_argument("--tokens", type=int, default=sized(10_000_000, 400), help="to compare, over all models")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    totals, failed = over_models(soak, arguments, compile_shared_kernels)
    failed += ["too few tokens were compared"] * (totals["tokens"] < arguments.tokens)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
