"""The headline figures of a GPU: bfloat16, random weights, one request after 1,024 tokens, unless stated.

Random drafters are hardly ever accepted, so this measures what a round costs and says nothing of what it gains.
"""

import functools
import gc
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from common import DEVICE, command_line, folder, random_prompt, require_gpu, sized

from treedraft import LLM, SamplingParams
from treedraft.bench import machine
from treedraft.bench.engines import Engines, Task
from treedraft.bench.figures import Phases
from treedraft.bench.peer import PLAIN, Peer
from treedraft.options import Options
from treedraft.text.processor import open_model

SAMPLED = {"temperature": 0.8, "top_p": 0.9, "presence_penalty": 0.5, "repetition_penalty": 1.1}
WINDOWED = "gemma4-31b", "gpt-oss-120b", "gemma4-26b-a4b", "gpt-oss-20b", "muse-glimmer"
LONG = sized(32768, 200)


def tasks(count=1, context=1024, max_tokens=80, **settings):
    params = SamplingParams(max_tokens=min(max_tokens, sized(80, 6)), seed=0, **{"temperature": 0} | settings)
    return [Task(random_prompt(sized(context, 8), seed), params) for seed in range(count)]


def while_all_run(wave):
    """Without the rounds after its first request has ended."""
    end, count = min(reply.arrivals[-1] for reply in wave.replies), len(wave.replies)
    replies = [reply._replace(arrivals=[each for each in reply.arrivals if each <= end]) for reply in wave.replies]
    rounds = [trace for trace in wave.rounds if trace.plan.stats.num_requests == count]
    return replace(wave, replies=replies, rounds=rounds)


class Bench:
    def __init__(self, bandwidth, profile):
        self.bandwidth, self.profile, self.steps = bandwidth, profile, {}

    def measure(self, engines, engine, wave, repeats=3):
        """The phases of the median run, its distance from the memory floor, and its tokens."""
        engines.run(engine, [task.cut(4) for task in wave])
        runs = [while_all_run(engines.run(engine, wave)) for _ in range(repeats)]
        run = sorted(runs, key=lambda run: Phases.of([run]).round_seconds)[repeats // 2]
        phases, floor = Phases.of([run]), machine.bytes_per_round(engine, [run]) / self.bandwidth
        return phases, phases.round_seconds / floor, [reply.token_ids for reply in run.replies]

    def rounds(self, shape, draft="none", tree="auto", also=None, max_tokens=80, **options):
        drafter = draft if draft in ("none", "mtp") else folder(draft)
        options = {"max_requests": 1, "kv_cache_tokens": 4096, "max_batch_tokens": 1024} | options
        with LLM(folder(shape), draft=drafter, tree=tree, load_format="dummy", **options) as llm:
            engines = Engines(llm)
            plain, over_floor, expected = self.measure(engines, engines.plain, tasks(max_tokens=max_tokens))
            step = self.steps[shape] = plain.round_seconds
            print(
                f"{shape}: a plain step takes {step * 1e3:.3f} ms, {1 / step:.1f} tokens/s, {over_floor:.2f} times "
                f"the floor of {step / over_floor * 1e3:.2f} ms; idle {plain.other_seconds / step:.2%}"
            )
            if draft != "none":
                greedy, _, tokens = self.measure(engines, engines.speculative, tasks(max_tokens=max_tokens))
                assert tokens == expected, "speculation changed the output"
                sampled, *_ = self.measure(engines, engines.speculative, tasks(max_tokens=max_tokens, **SAMPLED))
                print(
                    f"  {draft}, {tree}: {greedy.round_seconds * 1e3:.3f} ms a round ({greedy.draft_seconds * 1e3:.3f} "
                    f"drafting), {greedy.round_seconds / step:.3f} plain steps; "
                    f"idle {greedy.other_seconds / greedy.round_seconds:.2%}; with temperature, top-p and penalties "
                    f"{sampled.round_seconds / greedy.round_seconds:.3f} of that"
                )
            if self.profile:
                print_profile(llm, engines)
            if also:
                also(engines)
            del engines
        gc.collect()
        torch.cuda.empty_cache()

    def windowed(self, shape):
        rounds = functools.partial(self.rounds, shape, max_tokens=32)
        if shape == "gemma4-31b":
            smallest = {"kv_cache_tokens": LONG, "max_batch_tokens": 512, "prefix_cache": False}
            rounds(f"{shape}-assistant", "dynamic:5,8,32", whole_context, **smallest)
        elif (
            shape == "gpt-oss-120b"
        ):  # all but 80 GB of the GPU is taken, and this process's own use counts among those
            spare = sized(0, 1) or max(torch.cuda.mem_get_info()[1] - 80 * 10**9, 0)
            ballast = torch.empty(spare, dtype=torch.uint8, device=DEVICE)
            rounds(f"{shape}-eagle3", "chain:3", whole_context, kv_cache_tokens=LONG, max_batch_tokens=2048)
            print(f"  beside {len(ballast) / 1e9:.0f} GB of ballast")
        else:
            rounds()

    def under_load(self, engines):
        wave = tasks(context=32768, max_tokens=40)
        plain, tree = (self.measure(engines, each, wave, 1)[0] for each in (engines.plain, engines.speculative))
        print(
            f"  after 32,768 tokens: a plain step takes {plain.round_seconds * 1e3:.2f} ms, and verifying "
            f"{tree.rows:.0f} nodes {tree.verify_seconds / plain.round_seconds:.3f} of that"
        )
        self.many(engines)
        peer = Peer(open_model(folder("llama-8b"), Options(load_format="dummy")), None, engines.device, torch.bfloat16)
        wave = tasks(context=4096, max_tokens=1)
        pairs = [(engines.run(engines.plain, wave), *peer.measure(PLAIN, [wave])) for _ in range(3)]
        ours, theirs = (statistics.median(run.prefill_seconds for run in runs) for runs in zip(*pairs, strict=True))
        print(f"  prefill of 4,096 tokens: {ours * 1e3:.0f} ms, and {theirs * 1e3:.0f} ms in transformers")

    def many(self, engines, count=64, max_tokens=80):
        phases, over_floor, _ = self.measure(engines, engines.plain, tasks(count, max_tokens=max_tokens), 1)
        milliseconds = phases.round_seconds * 1e3
        print(f"  {count} requests: a plain step takes {milliseconds:.2f} ms, {over_floor:.2f} times the floor")

    def with_states(self, engines):
        self.many(engines, 32, 24)
        states = engines.plain.runner.target.stack.states
        each_row = (states.nbytes - states.num_states * states.bytes_per_state) / engines.plain.runner.max_rows
        print(f"  a request's state and 32 nodes' records take {(states.bytes_per_state + 32 * each_row) / 1e6:.0f} MB")

        def prefill():
            wave = tasks(context=4096, max_tokens=1)
            return statistics.median(engines.run(engines.plain, wave).prefill_seconds for _ in range(3))

        def only_z(rows, spec):
            return lambda projected, *_: projected[:, spec.channels :].contiguous()

        seconds = prefill()
        with mock.patch("treedraft.kernels.prepare_gated_delta", only_z):
            share = 1 - prefill() / seconds
        print(f"  prefill of 4,096 tokens: {seconds * 1e3:.0f} ms, and {share:.1%} less without the recurrent kernels")


def whole_context(engines):
    params, engine = SamplingParams(max_tokens=sized(32, 4), temperature=0, ignore_eos=True), engines.speculative
    [reply] = engines._llm.generate([random_prompt(LONG - params.max_tokens)], params)
    print(
        f"  {len(reply.token_ids)} tokens after {LONG - params.max_tokens:,}, with {reply.speculation.drafted} drafts, "
        f"in caches of {sum(stack.cache.nbytes for stack in engine.runner.stacks) / 2**30:.2f} GiB for passes of "
        f"{engine.max_batch_tokens:,} tokens"
    )


def second_turn(engines):
    """A template drops the reasoning of the last reply, and so its opening too."""
    history, params = random_prompt(sized(16384, 300)), SamplingParams(max_tokens=sized(70, 2), temperature=0)
    [first] = engines._llm.generate([history], params)
    for name, seen in {"is kept": history + first.token_ids, "is dropped": history[:-5]}.items():
        [second] = engines._llm.generate([seen + random_prompt(30, 1)], SamplingParams(max_tokens=1))
        print(
            f"  a second turn prefills {len(seen) - second.cached_tokens} of {len(seen):,} tokens if the reply {name}"
        )


def print_profile(llm, engines):
    """Kernels overlap, so each is charged the time from the end of the one before."""
    stream = llm.stream(random_prompt(1024), SamplingParams(max_tokens=40, seed=0, **SAMPLED))
    for _ in range(4):
        engines.speculative.step()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(10):
            engines.speculative.step()
        torch.cuda.synchronize()
    list(stream)
    events = sorted((event for event in profile.events() if event.device_time_total), key=lambda e: e.time_range.end)
    times = {}
    for before, event in itertools.pairwise(events):
        times.setdefault(event.name[:60], []).append(event.time_range.end - before.time_range.end)
    for name, each in sorted(times.items(), key=lambda item: -sum(item[1]))[:16]:
        print(f"    {sum(each) / 10:8.1f} us a round, {len(each) / 10:6.1f} x {name}")


def start_up():
    """In fresh processes: with no compiled kernels, and then with those of the first."""
    with tempfile.TemporaryDirectory() as cache:
        for state in sized(("cold", "cached"), ()):
            print(state, end=" ", flush=True)
            script = Path(__file__).with_name("start_up.py")
            subprocess.run([sys.executable, script], env=os.environ | {"TRITON_CACHE_DIR": cache}, check=True)


def main():
    parts = ["dense", "experts", "latent", "hybrid", "windowed", "start"]
    parser = command_line(__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"any of {', '.join(parts)}, or of the windowed {', '.join(WINDOWED)}; all by default"
    )
    parser.add_argument("--profile", action="store_true", help="list the kernels that take the most time")
    arguments, began = parser.parse_args(), time.perf_counter()
    if unknown := set(arguments.parts) - {*parts, *WINDOWED}:
        parser.error(f"unknown parts: {', '.join(unknown)}")
    require_gpu()
    parts = arguments.parts or parts
    if "start" in parts:  # first, while this process holds none of the GPU's memory
        start_up()
    bench = Bench(machine.read_bandwidth(DEVICE), arguments.profile)
    print(f"{machine.describe(DEVICE)}, torch {torch.__version__}, reads {bench.bandwidth / 1e12:.2f} TB/s")
    load = {"max_requests": 64, "kv_cache_tokens": 80000, "max_batch_tokens": 4096}
    if "dense" in parts:
        bench.rounds("llama-8b", "llama-8b-eagle3", "dynamic:6,8,32", bench.under_load, **load)
        bench.rounds("qwen-8b", "qwen-8b-dspark", "dynamic:7,8,32")
        bench.rounds("qwen-8b-fp8")
        print(f"  {bench.steps['qwen-8b'] / bench.steps['qwen-8b-fp8']:.2f} times as fast as in bfloat16")
    if "experts" in parts:
        bench.rounds("qwen-30b-a3b", also=bench.many, **load)
    if "latent" in parts:
        bench.rounds("deepseek-v3-7-layers", "mtp", "chain:2")
    if "hybrid" in parts:
        load = {"max_requests": 32, "kv_cache_tokens": 40000, "max_batch_tokens": 4096, "prefix_cache": False}
        bench.rounds("qwen3.5-27b", "mtp", "dynamic:5,8,32", bench.with_states, **load)
        bench.rounds("qwen3.5-27b", "qwen3.5-27b-dflash2", "dynamic:7,8,32", second_turn, kv_cache_tokens=20000)
        bench.rounds("qwen3.5-35b-a3b")
    for shape in WINDOWED if "windowed" in parts else filter(WINDOWED.__contains__, parts):
        bench.windowed(shape)
    print(f"took {time.perf_counter() - began:.0f} s")


if __name__ == "__main__":
    main()
