"""`tree="auto"` beside plain decoding and fixed shapes: Llama-3.1-8B shape, random weights, scripted acceptance.

Each request has a cached 128-token prompt and samples 160 tokens. Every run's output is checked against plain decoding.
"""

import collections
import functools
import gc
import itertools
import operator
import time
from unittest import mock

from common import DEVICE, command_line, engine_of, folder, prompts_first, random_prompt, require_gpu, sized
from scripted import EASY, HARD, NEVER, TYPICAL, Script

from treedraft import LLM, SamplingParams
from treedraft.bench.engines import without_drafters
from treedraft.bench.machine import describe
from treedraft.kernels.transfer import working_on

LOADS = sized((1, 8, 32, 128, 256), (1, 8))
SHAPES = ("chain:1", "chain:2", "chain:3", "chain:5", "chain:8", "dynamic:4,2,8", "dynamic:6,4,16", "dynamic:6,8,32")
NUM_TOKENS = sized(160, 48)
PROMPTS = [[index, *random_prompt(127, seed=index)] for index in range(max(LOADS))]
PARAMS = [SamplingParams(max_tokens=NUM_TOKENS, seed=index) for index in range(max(LOADS))]


def start(**options):
    began = time.perf_counter()
    llm = LLM(folder("llama-8b"), load_format="dummy", max_model_len=2048, **options)
    print(f"Started in {time.perf_counter() - began:.1f} s")
    return prompts_first(llm)


def cached(llm):
    llm.generate(PROMPTS, SamplingParams(max_tokens=1))  # fills the prefix cache
    return llm


def run(llm, batch):
    """The texts; tokens and seconds from the first round until a request ends; seconds until all have; the plans."""
    engine, marks, plans = engine_of(llm), [], []
    launch = engine._launch

    def noting():
        if (step := launch()) and step.plan.stats.num_requests == batch.stop - batch.start:
            marks.append((time.perf_counter(), sum(each.request.num_output for each in step.batch)))
            plans.append((step.plan.depth, step.plan.num_rows))
        return step

    gc.collect()  # a full pass is due every few thousand requests, and would spoil whichever run it fell in
    with mock.patch.object(engine, "_launch", noting):
        began = time.perf_counter()
        outputs = llm.generate(PROMPTS[batch], PARAMS[batch])
        seconds = time.perf_counter() - began
    (start_time, start_tokens), (end_time, end_tokens) = marks[2], marks[-1]  # by then the host keeps step with the GPU
    texts = [prompt + output.token_ids for prompt, output in zip(PROMPTS[batch], outputs, strict=True)]
    return texts, end_tokens - start_tokens, end_time - start_time, seconds, plans


def measure(label, llm, loads, expected=None, show_plans=False):
    """Prints tokens a second at each load, and returns the texts of the largest."""
    llm.generate(PROMPTS[:8], [SamplingParams(max_tokens=sized(64, 4), seed=index) for index in range(8)])  # warm-up
    cells = []
    for load in loads:
        runs = [run(llm, slice(first, first + load)) for first in range(0, max(load, 3), load)]
        texts, tokens, loaded_seconds, seconds, plans = (
            functools.reduce(operator.add, each) for each in zip(*runs, strict=True)
        )
        assert expected is None or texts == expected[: len(texts)], "speculation changed the output"
        cells.append(f"{load}: {tokens / loaded_seconds:.0f} ({len(texts) * NUM_TOKENS / seconds:.0f})")
        if show_plans:
            cells[-1] += f" {collections.Counter(plans).most_common(3)}"
    print(f"{label:34}", *cells, sep=" | ", flush=True)
    return texts


def apart(llm):
    """Each request counts as a call of its own, as on a server, so that none is awaited with another."""
    add, groups = engine_of(llm).add, itertools.count()

    def add_apart(request):
        request.group = next(groups)
        add(request)

    return mock.patch.object(engine_of(llm), "add", add_apart)


def main():
    parser = command_line(__doc__)
    parser.add_argument("--shapes", nargs="*", default=sized(SHAPES, SHAPES[:1]), help="the fixed shapes to try")
    parser.add_argument("--plans", action="store_true", help="show the planner's commonest depths and row counts")
    arguments = parser.parse_args()
    require_gpu()
    print(f"{describe(DEVICE)}; tokens a second while all requests run (and over the whole batch)")
    script = Script(len(PROMPTS), len(PROMPTS[0]) + NUM_TOKENS, DEVICE)
    for tree in ("auto", *arguments.shapes):
        with mock.patch("treedraft.drafters.registry.Eagle3", script.drafter()):
            llm = start(draft=folder("llama-8b-eagle3"), tree=tree)
        with llm:
            plans = arguments.plans and tree == "auto"
            if tree == "auto":
                with working_on(DEVICE):
                    plain = without_drafters(engine_of(llm))
                with mock.patch.object(llm, "_engine", plain):
                    script.set_texts(texts := measure("plain", cached(llm), LOADS))
                del plain  # or its cache would outlive the LLM, and leave the next one no memory
            cached(llm)
            if tree == "auto":
                script.set_rates([NEVER], claimed=TYPICAL)
                measure("auto, confident and always wrong", llm, LOADS, texts, plans)
            script.set_rates([TYPICAL])
            measure(f"{tree}, typical", llm, LOADS, texts, plans)
            script.set_rates([EASY, HARD])
            measure(f"{tree}, easy and hard, one call", llm, LOADS[1:], texts, plans)
            if tree == "auto":
                with apart(llm):
                    measure("auto, easy and hard, a call each", llm, LOADS[1:], texts, plans)


if __name__ == "__main__":
    main()
