"""Models, prompts and timing for the CPU benchmarks."""

import copy
import itertools
import time
from unittest import mock

from treedraft import LLM, SamplingParams
from treedraft.models.decoder import Decoder
from treedraft.models.layers import Stack

TARGET, DRAFT = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"

EASY = [
    "Write a Python function that returns the n-th Fibonacci number, with a docstring.",
    "Write a Python class Stack with push, pop, peek and is_empty methods.",
    "List the twelve months of the year in a numbered list, with the number of days in each.",
    "Write a Python function that performs binary search on a sorted list.",
    "A shop sells pens at $3 each and pads at $5 each. What do 4 pens and 6 pads cost? Show each step.",
    "Write a C program that prints the numbers from 1 to 100.",
    "Write a Python function that checks whether a number is prime.",
    "Write out the seven times table from 7 x 1 to 7 x 12.",
]
HARD = [
    "Write the opening of a gothic novel set on a lighthouse.",
    "Invent a holiday and describe its strangest custom.",
    "Argue that cities should have fewer traffic lights.",
    "Describe the smell of a library to someone who has never been in one.",
    "Write a long poem about an old fishing boat.",
    "Give advice to a dragon who is afraid of heights.",
    "Tell a story about a cartographer who draws a street that does not exist.",
    "Review an imaginary restaurant on the Moon.",
]
MIXED = [prompt for pair in zip(EASY, HARD, strict=True) for prompt in pair]

CODE = '''def summarise(orders, tax_rate):
    """Return the total and the largest order, with tax."""
    total = 0
    largest = None
    for order in orders:
        if order["status"] == "cancelled":
            continue
        price = order["quantity"] * order["unit_price"]
        price += price * tax_rate
        total += price
        if largest is None or price > largest["price"]:
            largest = {"id": order["id"], "price": price}
    return {"total": round(total, 2), "largest": largest}
'''
EDITS = [
    f"{request} Reply with the whole function.\n```python\n{CODE}```"
    for request in (
        "Rename the variable price to cost in this function.",
        "Add a discount parameter to this function, and subtract it from each price.",
        "Add type hints and a comment on each step to this function.",
    )
]


def conversations(prompts):
    return [[{"role": "system", "content": "Be helpful."}, {"role": "user", "content": prompt}] for prompt in prompts]


_loaded = {}


def start(**options):
    """An engine for the target on the CPU. All of them share one copy of each model's weights."""

    def shared(checkpoint, config, page_table):
        if checkpoint.name not in _loaded:
            _loaded[checkpoint.name] = Decoder(checkpoint, config, page_table)
        model = copy.copy(_loaded[checkpoint.name])
        model.stack = Stack(model.stack._layers, config, page_table)
        return model

    with (
        mock.patch("treedraft.engine.startup.Decoder", shared),
        mock.patch("treedraft.drafters.loading.Decoder", shared),
    ):
        return LLM(TARGET, device="cpu", max_batch_tokens=2048, prefix_cache=False, **options)


def race(llms, prompts, params):
    """Decodes one batch on each engine. Returns, by name, the seconds after prefill and the completions.

    The engine with the fewest tokens takes the next step, so a machine that speeds up or slows down does so for all.
    """
    streams = {name: [llm.stream(each, params) for each in conversations(prompts)] for name, llm in llms.items()}
    requests = {name: list(llm._engine.scheduler.waiting) for name, llm in llms.items()}
    seconds = dict.fromkeys(llms, 0.0)
    while running := [name for name in llms if not all(request.finish_reason for request in requests[name])]:
        name = min(running, key=lambda name: sum(request.num_output for request in requests[name]))
        is_decoding, began = all(request.num_output for request in requests[name]), time.perf_counter()
        llms[name]._engine.step()
        seconds[name] += is_decoding * (time.perf_counter() - began)
    for stream in itertools.chain(*streams.values()):
        list(stream)
    return {name: (seconds[name], [stream.completion for stream in streams[name]]) for name in llms}


def tokens_per_round(completions):
    rounds = [accepted for completion in completions for accepted in completion.speculation.accepted_per_round]
    return 1 + sum(rounds) / len(rounds)


def greedy(max_tokens, **settings):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **settings)
