"""Models, prompts and timing for the CPU benchmarks."""

import time
from dataclasses import replace

import torch

from treedraft import SamplingParams
from treedraft.drafters.shape import parse_tree
from treedraft.engine.planning.auto import AutoPlanner
from treedraft.engine.planning.pinned import PinnedPlanner
from treedraft.engine.prefill import Prefill
from treedraft.engine.rehearsal import Rehearsal
from treedraft.engine.round import Round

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
    return [[{"role": "user", "content": prompt}] for prompt in prompts]


def replan(llm, tree, sources):
    """Gives a CPU engine another tree or other drafters, which saves loading its weights again for each case."""
    engine, shape = llm._engine, parse_tree(tree)
    limits = engine.planner.limits
    limits = replace(limits, rule=limits.rule._replace(min_survival=0.0 if shape else 1e-6))
    engine.planner = PinnedPlanner(sources, limits, shape) if shape else AutoPlanner(sources, limits)
    engine.round = Round(engine.target, engine.planner, engine.slots, engine.max_model_len, None)
    engine.prefill = Prefill(engine.target, engine.slots, engine.round)
    if shape is None:
        engine.scheduler = engine.scheduler.emptied()  # the rehearsal writes over the cache
        with torch.inference_mode():
            rehearsal = Rehearsal(
                engine.planner, engine.round, engine.slots, engine.scheduler.pool.size, engine.max_model_len
            )
            engine.planner.costs = rehearsal.measure()


def decode(llm, prompts, params):
    """The completions, and the seconds spent on everything but the target's prefill."""
    prefill, spent = llm._engine.prefill, []

    def timed(chunks):
        began = time.perf_counter()
        result = Prefill.launch(prefill, chunks)
        spent.append(time.perf_counter() - began)
        return result

    prefill.launch = timed
    began = time.perf_counter()
    completions = llm.chat(conversations(prompts), params)
    return completions, time.perf_counter() - began - sum(spent)


def decode_rate(llm, batches, params):
    """Tokens a second after the first of each request, and all the completions."""
    runs = [decode(llm, batch, params) for batch in batches]
    completions = [completion for batch, _ in runs for completion in batch]
    return sum(len(each.token_ids) - 1 for each in completions) / sum(seconds for _, seconds in runs), completions


def tokens_per_round(completions):
    rounds = [accepted for completion in completions for accepted in completion.speculation.accepted_per_round]
    return 1 + sum(rounds) / len(rounds)


def greedy(max_tokens, **settings):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **settings)
