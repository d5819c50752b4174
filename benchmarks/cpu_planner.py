"""`tree="auto"` on the SmolLM2 pair: beside plain decoding and fixed shapes, with a useless drafter, on code edits."""

import argparse
import collections
import copy
from unittest import mock

import numpy as np
from workloads import DRAFT, EDITS, HARD, MIXED, TARGET, decode_rate, greedy, replan, tokens_per_round

from treedraft import LLM, SamplingParams

LOADS = {1: [[prompt] for prompt in MIXED[:4]], 4: [MIXED[:4]], 16: [MIXED]}
SHAPES = ("chain:1", "chain:2", "chain:3", "chain:5", "dynamic:3,2,6")
NUM_TOKENS = 48


def measure(label, llm, loads, params, expected=None):
    cells, planner = [], llm._engine.planner
    for load, batches in loads.items():
        with mock.patch.object(planner, "observe", wraps=planner.observe) as observe:
            rate, completions = decode_rate(llm, batches, params)
        tokens = [completion.token_ids for completion in completions]
        differing = sum(ours != theirs for ours, theirs in zip(tokens, expected or tokens, strict=False))
        depths = collections.Counter(getattr(call.args[0].shapes[0], "depth", 0) for call in observe.call_args_list)
        cells.append(f"{load}: {rate:.2f} ({tokens_per_round(completions):.2f} a round, {differing} differ)")
        cells[-1] += f" depths {dict(sorted(depths.items()))}" * bool(depths)
    print(f"{label:16}", *cells, sep=" | ", flush=True)
    return tokens


def warm_up(llm):
    decode_rate(llm, [[HARD[-1]], [MIXED[-2]]], greedy(32))


def sweep(llm, model, ngram, predictions):
    params = greedy(NUM_TOKENS, ignore_eos=True)
    expected = measure("plain", llm, LOADS, greedy(NUM_TOKENS, ignore_eos=True, speculate=False))
    useless = copy.copy(model)

    def wrong(*arguments):  # does all of the draft model's work, and keeps its confidence
        candidates = model.propose(*arguments)
        return candidates._replace(tokens=candidates.tokens ^ 1)

    useless.propose = wrong
    for label, tree, source in [("auto, useless", "auto", useless), ("auto", "auto", model)] + [
        (tree, tree, model) for tree in SHAPES
    ]:
        replan(llm, tree, [source, predictions])
        if tree == "auto":
            warm_up(llm)
        measure(label, llm, LOADS, params, expected)


def edits(llm, model, ngram, predictions):
    expected = None
    for label, sources in {"n-gram": [ngram], "draft model": [model], "both": [model, ngram]}.items():
        replan(llm, "auto", [*sources, predictions])
        warm_up(llm)
        expected = measure(label, llm, {1: [[prompt] for prompt in EDITS]}, greedy(160), expected)


def calibration(llm, model, ngram, predictions):
    """The expected calibration error, over ten bins, of chances that were given before their outcomes were known."""
    replan(llm, "auto", [model, ngram, predictions])
    planner = llm._engine.planner
    for temperature in (0, 1):
        params = SamplingParams(temperature=temperature, max_tokens=80, seed=0)
        decode_rate(llm, [MIXED[:4]], params)
        with mock.patch.object(planner, "observe", wraps=planner.observe) as observe:
            decode_rate(llm, [MIXED[first : first + 4] for first in (4, 8, 12)], params)
        rounds = [call.args[2] for call in observe.call_args_list if call.args[2] is not None]
        hits = np.concatenate([each.hit[each.tried] for each in rounds])
        for name in ("raw_chances", "chances"):
            chances = np.concatenate([getattr(each, name)[each.tried] for each in rounds])
            error = np.abs(np.bincount((chances * 10).astype(int).clip(max=9), chances - hits)).sum() / len(hits)
            print(
                f"T = {temperature}, {name}: {100 * error:.1f} points over {len(hits)} drafts, {hits.sum()} right",
                flush=True,
            )


def main():
    parts = {part.__name__: part for part in (sweep, edits, calibration)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    chosen = parser.parse_args().parts
    print("Decoding tokens a second by the number of requests")
    with LLM(TARGET, draft=[DRAFT, "ngram"], tree="chain:1", device="cpu", max_batch_tokens=2048) as llm:
        sources = llm._engine.planner.sources
        for name in chosen:
            parts[name](llm, *sources)


if __name__ == "__main__":
    main()
