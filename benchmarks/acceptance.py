"""Tokens per round, which depends on no clock: trees against chains, long contexts, rounded drafters, shared noise."""

import json
import math
from unittest import mock

import torch
from common import DATA, engine_of, run_parts, sized
from workloads import DRAFT, TARGET, conversations, greedy, start

from treedraft import LLM, SamplingParams, kernels
from treedraft.bench.figures import tokens_per_round
from treedraft.bench.prompts import MIXED
from treedraft.weights.rounding import rounded as rounding_of

DRAFTERS = {
    **dict.fromkeys(["ngram", "llama-small", "eagle1", "eagle3", "eagle3-speculators", "eagle3-deepspec"], 4),
    **dict.fromkeys(["dflash-zlab", "dflash-deepspec", "dspark-deepspec"], 7),
}
CASES = json.loads((DATA / "qwen3" / "expected.json").read_text())["cases"]
PROMPTS = [case["prompt_ids"] for case in sized(CASES, CASES[:1])]
CHATS = conversations(sized(MIXED, MIXED[:1]))
GREEDY, SAMPLED = greedy(sized(64, 8)), SamplingParams(seed=0, n=8, max_tokens=sized(64, 4))


def tiny(name, prompts, params, **options):
    with LLM(DATA / "qwen3", draft=name if name == "ngram" else DATA / name, device="cpu", **options) as llm:
        return [tokens_per_round(llm.generate(prompts, each)) for each in params]


def trees():
    print("| Drafter | Depth | Chain, T = 0 | Tree, T = 0 | Chain, T = 1 | Tree, T = 1 |")
    params = GREEDY, SAMPLED
    for name, depth in DRAFTERS.items():
        chain, tree = (tiny(name, PROMPTS, params, tree=tree) for tree in (f"chain:{depth}", f"dynamic:{depth},4,32"))
        print(f"| {name} | {depth} | {chain[0]:.2f} | {tree[0]:.2f} | {chain[1]:.2f} | {tree[1]:.2f} |", flush=True)


def windows():
    """Each question follows earlier conversations, to far past the 256 tokens that the models were trained on."""
    history = [token for case in CASES for token in [*case["prompt_ids"], *case["output_ids"], 198]] * 3
    sizes, lengths = (2048, 256, 64), sized((0, 512, 1536), [300])
    print("| Drafter | History |", *(f"Window {size} |" for size in sizes))
    for name in ("eagle3", "eagle3-deepspec", "dspark-deepspec"):
        for length in lengths:
            first = history.index(509, len(history) - length) if length else len(history)
            prompts, tree = [history[first:] + prompt for prompt in PROMPTS], f"chain:{DRAFTERS[name]}"
            rates = [tiny(name, prompts, [GREEDY], tree=tree, draft_window=size)[0] for size in sizes]
            print(f"| {name} | {len(history) - first} |", *(f"{rate:.2f} |" for rate in rates), flush=True)


def rounding():
    """With weights as stored, and in 8 bits. The tiny drafters' matrices are rounded here for all their small size."""
    least = "treedraft.kernels.packing._LEAST_TO_ROUND"
    for name, depth in list(DRAFTERS.items())[sized(2, -1) :]:
        for kind, dtype in ("int8", "float32"), ("FP8", "bfloat16"):
            options = {"tree": f"dynamic:{depth},4,32", "dtype": dtype}
            with mock.patch("treedraft.kernels.cpu.library.is_available", lambda kind=kind: kind == "int8"):
                [stored] = tiny(name, PROMPTS, [SAMPLED], **options)
                with mock.patch(least, 0), mock.patch("treedraft.kernels.packing.dispatch"):  # FP8 as though on a GPU
                    [rounded] = tiny(name, PROMPTS, [SAMPLED], **options)
            print(f"{name}: {stored:.3f} as stored, {rounded:.3f} in {kind} ({rounded / stored - 1:+.1%})", flush=True)
    for kind, size in ("as stored", math.inf), ("in int8", 0):
        with mock.patch(least, size), LLM(TARGET, draft=DRAFT, tree="dynamic:3,2,6", device="cpu") as llm:
            print(f"{DRAFT}: {tokens_per_round(llm.chat(CHATS, GREEDY)):.3f} {kind}", flush=True)


def head():
    """What a drafter would lose if its head, most of a level's bytes with a large vocabulary, had 4 bits."""
    for bits in 8, 4:
        with LLM(TARGET, draft=DRAFT, tree="dynamic:3,2,6", device="cpu") as llm:
            model = engine_of(llm).runner.drafters[0]._model
            if bits == 4:
                model.head = model.head._replace(
                    weight=rounding_of("", model.embed.table, "int4").weight(torch.float32)
                )
            print(f"{DRAFT}: {tokens_per_round(llm.chat(CHATS, GREEDY)):.3f} with its head in {bits} bits", flush=True)


def noise():
    """At temperature 1 on the SmolLM2 pair. Without the noise, the drafter proposes its plain top-k."""
    with start(draft=DRAFT, tree="dynamic:3,2,6") as llm:
        params = [SamplingParams(seed=index, max_tokens=sized(64, 4)) for index in range(len(CHATS))]
        print(f"shared noise: {tokens_per_round(llm.chat(CHATS, params)):.3f}", flush=True)
        add_children = kernels.add_children

        def greedily(logits, vocab_map, frontier, sequences, sampling, *rest):
            sampling = sampling._replace(temperature=0 * sampling.temperature)
            add_children(logits, vocab_map, frontier, sequences, sampling, *rest)

        with mock.patch.object(kernels, "add_children", greedily):
            print(f"plain top-k: {tokens_per_round(llm.chat(CHATS, params)):.3f}")


if __name__ == "__main__":
    run_parts(__doc__, trees, windows, rounding, head, noise)
