"""What arriving prompts cost the streams that are running: the longest gap, and tokens a second under steady load.

`--beside` first runs it on the source of another checkout.
"""

import gc
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import time

from common import command_line, engine_of, folder, request_of, sized

from treedraft import LLM, SamplingParams


def prompt(length, seed):
    return random.Random(seed).choices(range(100, 500), k=length)


def params(max_tokens, seed=0):
    return SamplingParams(max_tokens=max_tokens, seed=seed, ignore_eos=True, speculate=False)


def start(llm, tokens, max_tokens):
    """A request, whose tokens are counted as they come. A model without a tokenizer streams no text."""
    stream = llm.stream(tokens, params(max_tokens, sum(tokens[:9])))
    return stream, request_of(stream)


def steps_until(llm, is_done, watched=None):
    """The time at which each step ended that gave `watched` a token."""
    times = []
    while not is_done():
        before = watched and watched.num_output
        engine_of(llm).step()
        if watched and watched.num_output > before:
            times.append(time.perf_counter())
    return times


def long_prompt(llm, length, seed):
    """Seconds: a plain step, the prompt's first token alone and beside a stream, and that stream's longest gap."""
    text, began = prompt(length, seed), time.perf_counter()
    llm.generate([text], params(1))
    alone = time.perf_counter() - began
    stream, running = start(llm, prompt(min(length // 8, 1024), seed + 1), length // 2)
    with stream:
        text, quiet = prompt(length, seed + 2), steps_until(llm, lambda: running.num_output >= 12, running)
        began, (other, arrival) = time.perf_counter(), start(llm, text, 1)
        with other:
            busy = steps_until(llm, lambda: arrival.finish_reason, running)
        beside = time.perf_counter() - began
        busy += steps_until(llm, lambda count=running.num_output: running.num_output > count, running)
    step = statistics.median(after - before for before, after in itertools.pairwise(quiet))
    return step, alone, beside, max(after - before for before, after in itertools.pairwise(quiet[-1:] + busy))


def steady(llm, concurrency, num_arrivals, low, high):
    """Output tokens a second, and mean seconds to a first token, when each request that ends is replaced at once."""
    rng, seeds, live = random.Random(concurrency), itertools.count(1000 * concurrency), []
    for _ in range(concurrency):  # caught in mid-reply, as if the load had always been there
        output = max(rng.randint(low, high), rng.randint(low, high))
        done = rng.randrange(output)
        live.append(start(llm, prompt(rng.randint(low, high) + done, next(seeds)), output - done + 1))
    began, tokens, arrivals, waits = None, 0, {}, []
    while len(waits) < num_arrivals or not began:
        engine_of(llm).step()
        if not began and all(request.num_output for _, request in live):  # no prompt is left over from the start
            began, tokens, waits = time.perf_counter(), -sum(request.num_output for _, request in live), []
        for index, (_, request) in enumerate(live):
            if request.num_output and request in arrivals:
                waits.append(time.perf_counter() - arrivals.pop(request))
            if request.finish_reason:
                tokens += request.num_output
                live[index] = start(llm, prompt(rng.randint(low, high), next(seeds)), rng.randint(low, high))
                arrivals[live[index][1]] = time.perf_counter()
    seconds = time.perf_counter() - began
    for stream, request in live:
        tokens += request.num_output
        stream.close()
    return tokens / seconds, statistics.mean(waits)


def measure(arguments):
    is_shape = "/" not in arguments.model
    options = {"load_format": "dummy"} if is_shape else {}
    with LLM(folder(arguments.model) if is_shape else arguments.model, **options | arguments.options) as llm:
        gc.freeze()
        for repeat in range(arguments.repeats if arguments.length else 0):
            step, alone, beside, gap = long_prompt(llm, arguments.length, 3 * repeat)
            print(
                f"  {arguments.length:,} tokens: {alone:.2f} s alone, {beside / alone:.2f} times that beside a stream, "
                f"whose longest gap is {gap / step:.1f} plain steps of {1e3 * step:.2f} ms",
                flush=True,
            )
        for concurrency in arguments.concurrency:
            rate, wait = steady(llm, concurrency, arguments.arrivals + concurrency // 2, *arguments.between)
            print(f"  {concurrency} at once: {rate:,.1f} tokens/s, first token after {1e3 * wait:,.0f} ms", flush=True)


def main():
    parser = command_line(__doc__)
    parser.add_argument("model", nargs="?", default="llama-8b", help="a hub name, a folder, or one of bench's shapes")
    parser.add_argument("--length", type=int, default=sized(32768, 400), help="of the long prompt; 0 for none")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--concurrency", type=int, nargs="*", default=sized([16, 64, 256], [2]))
    parser.add_argument("--arrivals", type=int, default=16, help="to time, plus half of the concurrency")
    parser.add_argument("--between", type=int, nargs=2, default=sized([100, 1024], [2, 9]), help="tokens in and out")
    parser.add_argument("--options", type=json.loads, default={}, help="for LLM, as JSON")
    parser.add_argument("--beside", help="the src folder of another checkout")
    arguments = parser.parse_args()
    if not arguments.beside:
        return measure(arguments)
    for name, path in {arguments.beside: arguments.beside, "this source": os.environ.get("PYTHONPATH", "")}.items():
        print(name, flush=True)
        subprocess.run([sys.executable, *sys.argv, "--beside="], env=os.environ | {"PYTHONPATH": path}, check=True)


if __name__ == "__main__":
    main()
