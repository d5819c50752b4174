"""`tree="auto"` on the SmolLM2 pair: beside plain decoding and fixed shapes, with a useless drafter, on code edits."""

import json
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from common import engine_of, run_parts, sized
from workloads import DRAFT, conversations, greedy, race, start

from treedraft import LLM, SamplingParams
from treedraft.bench.figures import tokens_per_round
from treedraft.bench.prompts import BUILT_IN, EDITS, HARD, MIXED
from treedraft.weights.repo import ModelRepo

LOADS = {1: [[prompt] for prompt in MIXED[:4]], 4: [MIXED[:4], MIXED[4:8]], 16: [MIXED]}
SHAPES = sized(("chain:1", "chain:2", "chain:3", "chain:5", "dynamic:3,2,6"), ["chain:2"])


def compare(label, llms, batches, params, is_one_call=False):
    """Prints each engine's decoding tokens a second, and how many replies differ from the first engine's."""
    runs, expected = [race(llms, batch, params, is_one_call) for batch in batches], None
    for name in llms:
        completions = [completion for run in runs for completion in run[name][1]]
        tokens = [completion.token_ids for completion in completions]
        expected = expected or tokens
        rate = (sum(map(len, tokens)) - len(tokens)) / sum(run[name][0] for run in runs)
        differing = sum(ours != theirs for ours, theirs in zip(tokens, expected, strict=True))
        print(
            f"{label}, {name:14} {rate:6.2f}, {tokens_per_round(completions):5.2f} a round, {differing} differ",
            flush=True,
        )


def warmed(llm):
    llm.chat(conversations([HARD[-1]]), greedy(32))
    return llm


def useless():
    """The draft model does all of its work and keeps its confidence, but its tokens are spoilt."""
    llm = start(draft=DRAFT)
    drafter = engine_of(llm).planner.drafters[0]
    propose = drafter.propose

    def spoilt(*arguments):
        candidates = propose(*arguments)
        return candidates._replace(tokens=candidates.tokens ^ 1)

    drafter.propose = spoilt
    return llm


def costs():
    """What the planner measures at start-up."""
    measured = engine_of(start(draft=DRAFT)).planner.costs
    for count in (1, 4, 6, 7, 12, 13, 16, 32):
        print(f"{count:2} rows of the target: {1000 * measured.rows(count):.0f} ms")
    print(f"A level of the draft model: {1000 * measured.drafters[0].further(1):.0f} ms", flush=True)


def sweep(loads=(1,), shapes=SHAPES):
    llms = {"plain": start(draft="none"), "auto, useless": warmed(useless()), "auto": warmed(start(draft=DRAFT))}
    llms |= {tree: start(draft=DRAFT, tree=tree) for tree in shapes}
    for load in loads:
        compare(f"{load:2} requests", llms, LOADS[load], greedy(40, ignore_eos=True))


def batches():
    sweep((4, 16), ("chain:1",))


def edits():
    drafts = {"n-gram": "ngram", "draft model": DRAFT, "both": [DRAFT, "ngram"]}
    llms = {name: warmed(start(draft=draft)) for name, draft in drafts.items()}
    compare("code edits", llms, [[prompt] for prompt in EDITS], greedy(160))


def small():
    """The draft model as a target, whose step is so short that planning shows."""
    llms = {draft: warmed(LLM(DRAFT, device="cpu", draft=draft)) for draft in ("none", "auto")}
    for label, prompts in {"prose": HARD[:6], "code edits": EDITS}.items():
        compare(f"135M, {label}", llms, [[prompt] for prompt in prompts], greedy(96))


def in_four_bits():
    drafts = {"none": "none", "draft model": [DRAFT, "suffix"]}
    return {name: warmed(start(draft=draft, quantization="int4")) for name, draft in drafts.items()}


def calls():
    """Whole calls of easy and hard prompts. In 4 bits, arithmetic bounds a pass from its second row on."""
    llms = in_four_bits()
    for load in 2, 4, 8:
        batches = [BUILT_IN[first : first + load] for first in range(0, 8, load)]
        compare(f"calls of {load}", llms, batches, greedy(64, cache_salt=str(load)), is_one_call=True)


def sampled():
    """With temperature and top-p, which models' own defaults ask for: the small model, and the pair in 4 bits."""
    small = {draft: warmed(LLM(DRAFT, device="cpu", draft=draft)) for draft in ("none", "auto")}
    for model, llms in {"135M": small, "1.7B": in_four_bits()}.items():
        for seed, (label, prompts) in enumerate({"prose": HARD[:6], "code edits": EDITS}.items()):
            params = SamplingParams(temperature=0.7, top_p=0.9, seed=seed, max_tokens=sized(160, 4))
            compare(f"{model}, {label}", llms, [[prompt] for prompt in prompts], params)


def resting():
    """The same model with an EAGLE-3 drafter of random weights: as planned, and with no round drafted."""
    config = ModelRepo(DRAFT).read_config() | {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1}
    config |= sized({"draft_vocab_size": 4096}, {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]})
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        drafts = {"plain": "none", "auto, useless": folder, "resting": folder}
        llms = {name: LLM(DRAFT, device="cpu", load_format="dummy", draft=draft) for name, draft in drafts.items()}
    planner = engine_of(llms["resting"]).planner
    planner.plan = planner.plain
    llms = {name: warmed(llm) for name, llm in llms.items()}
    compare("135M, random weights", llms, [[prompt] for prompt in HARD[:4]], greedy(128, ignore_eos=True))


def calibration():
    """The expected calibration error, over ten bins, of chances that were given before their outcomes were known."""
    llm = start(draft=DRAFT, max_requests=1, min_verify_len=sized(1, 2))  # a batch would hardly draft
    planner = engine_of(llm).planner
    for temperature in (0, 1):
        params = SamplingParams(temperature=temperature, max_tokens=sized(64, 8), seed=0)
        llm.chat(conversations(MIXED[:4]), params)
        with mock.patch.object(planner, "observe", wraps=planner.observe) as observe:
            for first in (4, 8, 12):
                llm.chat(conversations(MIXED[first : first + 4]), params)
        rounds = [call.args[2] for call in observe.call_args_list if call.args[2] is not None]
        hits = np.concatenate([each.accepted[each.reached] for each in rounds])
        for name in ("raw_chances", "chances"):
            chances = np.concatenate([getattr(each, name)[each.reached] for each in rounds])
            error = np.abs(np.bincount((chances * 10).astype(int).clip(max=9), chances - hits)).sum() / len(hits)
            print(
                f"T = {temperature}, {name}: {100 * error:.1f} points over {len(hits)} drafts, {hits.sum()} right",
                flush=True,
            )


if __name__ == "__main__":
    run_parts(__doc__, costs, sweep, batches, edits, small, calls, sampled, resting, calibration)
