"""GGUF models beside llama.cpp on the same files: greedy, one request at a time, with a draft model and n-grams.

Each file of prompts is one kind of text, and built-in code edits are another. For each, llama.cpp's best mode counts.
"""

import json
import os
import subprocess
import sys
import time
from statistics import geometric_mean

from common import command_line
from cpu_peers import kinds_of_prompts, run_on_prompts, spans_of

from treedraft import TreedraftError
from treedraft.bench.benchmark import Workload, measure, open_peer
from treedraft.bench.figures import Phases, Speed, tokens_per_round
from treedraft.bench.llama_cpp import PLAIN, find_program
from treedraft.options import Options

# Says when its first token came, and then gives the resident memory after its imports and at its peak.
FIRST_REPLY = """
import json, sys, psutil
from treedraft import LLM, SamplingParams
from treedraft.bench.machine import Memory
model, draft, tokens, max_tokens = json.loads(sys.argv[1])
own = psutil.Process().memory_info().rss
with LLM(model, draft=[draft, "ngram"], device="cpu") as llm:
    with llm.stream(tokens, SamplingParams(temperature=0, max_tokens=max_tokens)) as stream:
        next(stream, "")
        print(flush=True)
        list(stream)
    print(own, Memory.of(llm._engine).peak_bytes)
"""


def in_a_new_process(model, draft, task):
    """Seconds to the first token, the interpreter's own memory, and the peak."""
    command = [sys.executable, "-c", FIRST_REPLY, json.dumps([model, draft, task.tokens, task.params.max_tokens])]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        return time.perf_counter() - start, *map(int, process.stdout.read().split())


def compare_pair(model, draft, program, arguments, status):
    options = Options(draft=[draft, "ngram"], device="cpu")
    kinds = kinds_of_prompts(arguments, model, options, status)
    prompts = [prompt for _, some in kinds for prompt in some]
    measured = measure(model, options, Workload("", prompts, len(prompts), [1]))
    report, [race], peer = measured.report, measured.races, open_peer(model, options, measured, program)
    modes = {mode: peer.measure(mode, race.waves) for mode in peer.modes(1)}
    runs = {**{f"llama.cpp, {mode}": run for mode, run in modes.items()}, "Plain": race.plain}
    runs["Speculative"] = race.speculative

    print(f"{report.title}\n{report.machine}\nDecoding tokens/s, for up to {arguments.max_tokens} tokens\n")
    print(f"| Prompts | {' | '.join(runs)} | Tokens per round |\n{'|---' * (len(runs) + 2)}|")
    over_plain, over_best, with_prefill = [], [], []
    for kind, span in spans_of(kinds):
        *theirs, plain, ours = speeds = [Speed.of(run[span]).tokens_per_second for run in runs.values()]
        gained = tokens_per_round([wave.completions[0] for wave in race.speculative[span]])
        print(f"| {kind} | {' | '.join(f'{speed:.1f}' for speed in speeds)} | {gained:.2f} |")
        over_plain.append(plain / theirs[0])
        over_best.append(ours / max(theirs))
        *theirs, _, ours = (Speed.of(run[span]).tokens_per_second_with_prefill for run in runs.values())
        with_prefill.append(ours / max(theirs))

    print()
    names = "Plain over its plain", "Speculative over its best", "The same, with prefill"
    for name, ratios in zip(names, (over_plain, over_best, with_prefill), strict=True):
        print(f"{name}: {geometric_mean(ratios):.2f}x as a geometric mean, and {min(ratios):.2f}x at worst")
    length = sum(len(task.tokens) for [task] in race.waves) / len(prompts)
    ours, theirs = (length / Speed.of(run).prefill_seconds for run in (race.plain, modes[PLAIN]))
    print(f"Prefill of {length:.0f} tokens: {ours:.0f} tokens/s, and {theirs:.0f} in llama.cpp ({ours / theirs:.2f}x)")
    phases = Phases.of(race.speculative)
    parts = phases.round_seconds, phases.verify_seconds, phases.draft_seconds, phases.catch_up_seconds
    whole, verify, drafting, catch_up = (f"{1000 * seconds:.0f}" for seconds in parts)
    print(f"The mean round: {whole} ms; {verify} verify {phases.rows:.1f} rows, {drafting} draft, {catch_up} catch up")
    seconds, own, peak = in_a_new_process(model, draft, race.waves[0][0])
    stored = sum(map(os.path.getsize, (model, draft)))
    print(f"From a new process to the first token: {seconds:.1f} s")
    print(
        f"Peak memory: {peak / 1e9:.2f} GB, which is the interpreter's {own / 1e9:.2f} and "
        f"{(peak - own) / stored:.2f} times the files' {stored / 1e9:.2f}"
    )
    for name, run in ("plain decoding", race.plain), ("llama.cpp's plain decoding", modes[PLAIN]):
        same = sum(
            one.replies[0].token_ids == other.replies[0].token_ids
            for one, other in zip(race.speculative, run, strict=True)
        )
        print(f"Identical to {name}: {same} of {len(prompts)} replies")
    print(flush=True)
    if not report.identical:
        raise TreedraftError("A reply differs from plain decoding's.")


def compare(arguments, status):
    program = find_program(arguments.llama_server)
    for model, draft in arguments.pair:
        compare_pair(model, draft, program, arguments, status)


def main():
    parser = command_line(__doc__)
    files = {"nargs": 2, "metavar": ("MODEL", "DRAFT"), "help": "two GGUF files; repeat it for further formats"}
    parser.add_argument("--pair", action="append", required=True, **files)
    parser.add_argument("--llama-server", help="the program; by default the one on PATH")
    run_on_prompts(parser, compare)


if __name__ == "__main__":
    main()
