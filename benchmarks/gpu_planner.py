"""`tree="auto"` beside plain decoding and fixed shapes: Llama-3.1-8B shape, random weights, scripted acceptance.

Each request has a cached 128-token prompt and samples 160 tokens. Every run's output is checked against plain decoding.
"""

import argparse
import collections
import time
from unittest import mock

import torch
from scripted import EASY, HARD, NEVER, TYPICAL, Script
from shapes import folder, random_prompt

from treedraft import LLM, SamplingParams

LOADS = (1, 8, 32, 128, 256)
SHAPES = ("chain:1", "chain:2", "chain:3", "chain:5", "chain:8", "dynamic:4,2,8", "dynamic:6,4,16", "dynamic:6,8,32")
PROMPTS = [[index, *random_prompt(127, seed=index)] for index in range(max(LOADS))]
PARAMS = [SamplingParams(max_tokens=160, seed=index) for index in range(max(LOADS))]


def start(**options):
    began = time.perf_counter()
    llm = LLM(folder("llama-8b"), load_format="dummy", max_model_len=2048, **options)
    print(f"Started in {time.perf_counter() - began:.1f} s with {len(llm._engine.round.graphs)} graphs")
    llm.generate(PROMPTS, SamplingParams(max_tokens=1))  # fills the prefix cache
    return llm


def measure(label, llm, loads, expected=None, plans=False):
    """Prints tokens a second at each load, and returns the texts of the largest."""
    llm.generate(PROMPTS[:8], [SamplingParams(max_tokens=96, seed=index) for index in range(8)])  # warm-up
    cells, planner = [], llm._engine.planner
    for load in loads:
        batches = [slice(first, first + load) for first in range(0, max(load, 3), load)]
        with mock.patch.object(planner, "observe", wraps=planner.observe) as observe:
            began = time.perf_counter()
            outputs = [each for batch in batches for each in llm.generate(PROMPTS[batch], PARAMS[batch])]
            seconds = time.perf_counter() - began
        texts = [prompt + output.token_ids for prompt, output in zip(PROMPTS, outputs, strict=False)]
        assert expected is None or texts == expected[: len(texts)], "speculation changed the output"
        cells.append(f"{load}: {sum(len(output.token_ids) for output in outputs) / seconds:.0f}")
        if plans:
            used = collections.Counter((call.args[0].depth, call.args[0].num_rows) for call in observe.call_args_list)
            cells[-1] += f" {used.most_common(4)}"
    print(f"{label:34}", *cells, sep=" | ", flush=True)
    return texts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", default=SHAPES, help="the fixed shapes to try")
    parser.add_argument("--plans", action="store_true", help="show the planner's commonest depths and row counts")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}; tokens a second by the number of requests")
    with start(draft="none") as llm:
        texts = measure("plain", llm, LOADS)
    with start(draft="ngram") as llm:
        measure("auto, n-gram on random text", llm, LOADS, texts, arguments.plans)

    script = Script(texts, "cuda")
    for tree in ("auto", *arguments.shapes):
        with mock.patch("treedraft.drafters.loading.Eagle3", script.drafter()):
            llm = start(draft=folder("llama-8b-eagle3"), tree=tree)
        with llm:
            plans = arguments.plans and tree == "auto"
            if tree == "auto":
                script.set_rates([NEVER], claimed=TYPICAL)
                measure("auto, confident and always wrong", llm, LOADS, texts, plans)
            script.set_rates([TYPICAL])
            measure(f"{tree}, typical", llm, LOADS, texts, plans)
            script.set_rates([EASY, HARD])
            measure(f"{tree}, easy and hard", llm, LOADS[1:], texts, plans)


if __name__ == "__main__":
    main()
