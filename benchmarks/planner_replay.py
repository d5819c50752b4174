"""The planner beside plain decoding and fixed shapes, on recorded drafts and in simulated time. It needs no GPU.

The tiny test drafters' trees are recorded at every position of some replies, so that any run of rounds can be replayed.
`gpu_planner.py`'s scripted acceptance is replayed too.
The planners are the engine's own. Their clock is a table of costs, with noise. Only decoding is counted.
"""

import copy
import functools
import json
import math
from collections import Counter, deque
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from common import DATA, command_line, engine_of
from scripted import EASY, HARD, NEVER, TYPICAL, layout

from treedraft import LLM, SamplingParams
from treedraft.common.constants import MAX_DEPTH, SAMPLE
from treedraft.drafters.shape import TreeShape, parse_tree
from treedraft.engine.observer import Observer
from treedraft.kernels.reference.merging import curve_features
from treedraft.kernels.tables import BudgetRule
from treedraft.planner.auto import PlanAheadPlanner
from treedraft.planner.cost_model import CostModel, DrafterCosts, LatencyTable
from treedraft.planner.feedback import DraftFeedback, token_worths
from treedraft.planner.plan import BatchStats, Buckets, PinnedPlanner, Timing
from treedraft.planner.stepwise import StepwisePlanner

CASES = json.loads((DATA / "qwen3" / "expected.json").read_text())["cases"]
NEURAL, NGRAM = 0, 1
RECORDED = "dynamic:10,4,40", "dynamic:16,4,24"
SHAPES = ("chain:1", "chain:2", "chain:3", "chain:5", "chain:8", "dynamic:3,2,6", "dynamic:6,4,16", "dynamic:8,4,32")
SPOILT = {"useless": (NEURAL,), "hopeless": (NEURAL, NGRAM)}  # good replies, but these drafters' tokens are made wrong
SCRIPTED = {"typical": TYPICAL, "easy": EASY, "hard": HARD, "never": NEVER}
# A draft from either drafter. Each gives it a chance, and needs a top-k and a width to find it.
NODE = np.dtype(
    [("parent", "i2"), ("depth", "i2"), ("right", bool), ("chance", float, 2), ("topk", "i2", 2), ("width", "i2", 2)]
)


class Machine(NamedTuple):
    """Times are in milliseconds, and follow docs/performance.md."""

    is_gpu: bool
    drafter: str
    loads: tuple[int, ...]
    rows: dict[int, float]
    level: dict[int, float]  # of the neural drafter, by requests
    matching: dict[int, float]  # likewise of n-grams, and of selecting
    context: float  # for 1,000 tokens
    jitter: float


H100_ROWS = {1: 5.55, 16: 5.65, 32: 5.8, 64: 6.1, 128: 6.85, 192: 8.4, 256: 8.8, 384: 12.5, 512: 15.7, 1024: 28}
H200_ROWS = {1: 4.2, 16: 4.35, 32: 4.6, 64: 5.2, 128: 6.4, 192: 8.6, 256: 9.2, 384: 13, 512: 16, 1024: 29}
AVX2_ROWS = {1: 123, 2: 127, 4: 136, 6: 164, 7: 191, 8: 218, 12: 326, 13: 352, 16: 433, 24: 648, 32: 863, 64: 1726}
GPU_MATCHING = {1: 0.03, 256: 0.06}
MACHINES = {
    "H100": Machine(True, "eagle3", (1, 32, 128, 256), H100_ROWS, {1: 0.2, 128: 0.45}, GPU_MATCHING, 0.04, 0.01),
    "H200": Machine(True, "eagle3", (8, 128, 256), H200_ROWS, {1: 0.18, 128: 0.4}, GPU_MATCHING, 0.035, 0.01),
    "CPU": Machine(False, "llama-small", (1, 4, 16), AVX2_ROWS, {1: 11, 8: 20}, {1: 0.5, 8: 1.5}, 5, 0.08),
}


class Scenario(NamedTuple):
    texts: str  # kinds of reply; "+" mixes them, and ">" divides the run into equal phases
    drafters: tuple[int, ...] = (NEURAL,)
    loads: tuple[float, ...] = (1,)  # shares of the load, in equal phases
    prompt: int = 40  # tokens
    clock: str = "steady"
    is_closed: bool = False  # then the requests start together, and none takes the place of one that has ended
    is_even: bool = True  # or else a closed batch's replies differ in length


SCENARIOS = {
    "good": Scenario("good"),
    "poor": Scenario("poor"),
    "useless": Scenario("useless"),
    "turns bad": Scenario("good>useless"),
    "turns good": Scenario("useless>good"),
    "turns bad and back": Scenario("good>useless>good>good"),
    "turns poor and back": Scenario("good>poor>good"),
    "good and useless": Scenario("good+useless"),
    "good and poor": Scenario("good+poor"),
    "n-grams, useless": Scenario("hopeless", (NGRAM,)),
    "n-grams, copying": Scenario("hopeless>copying", (NGRAM,)),
    "both, copying": Scenario("copying+good", (NEURAL, NGRAM)),
    "both, good": Scenario("good", (NEURAL, NGRAM)),
    "both, one useless": Scenario("useless", (NEURAL, NGRAM)),
    "load comes and goes": Scenario("good", loads=(1, 0, 1, 0)),
    "a crowd of good": Scenario("useless>good", loads=(0.125, 1)),
    "crowds of each kind": Scenario("useless>good>poor>good", loads=(0, 1) * 4),
    "long prompts, good": Scenario("good", prompt=2000),
    "long prompts, useless": Scenario("useless", prompt=2000),
    "scripted, typical": Scenario("typical", prompt=128),
    "scripted, easy and hard": Scenario("easy+hard", prompt=128),
    "scripted, easy and hard, closed": Scenario("easy+hard", prompt=128, is_closed=True),
    "scripted, typical, closed": Scenario("typical", prompt=128, is_closed=True),
    "scripted, never right, closed": Scenario("never", prompt=128, is_closed=True),
    "good and useless, closed": Scenario("good+useless", is_closed=True),
    "good and poor, closed, uneven": Scenario("good+poor", is_closed=True, is_even=False),
    "both, copying, closed": Scenario("copying+poor", (NEURAL, NGRAM), is_closed=True),
    "stalled start, good": Scenario("good", clock="stalled start"),
    **{
        f"{clock}, {texts}": Scenario(texts, clock=clock)
        for clock in ("stalls", "drift", "slow start")
        for texts in ("good", "poor", "useless")
    },
}


# Recording


@functools.cache
def record(drafter, tree, kind, length):
    """The replies, and each one's tree at every position. With no budget, a round moves on by one token."""
    chats = [[*case["prompt_ids"], *case["output_ids"], 198] for case in CASES]
    # Drafters are poor far past the length that they were trained on. A question that is asked again gets copied.
    before = {"good": [[]] * len(chats), "poor": [sum(chats, [])] * len(chats), "copying": chats}[kind]  # noqa: RUF017
    prompts = [history + case["prompt_ids"] for history, case in zip(before, CASES, strict=True)]
    params = SamplingParams(temperature=float(kind != "copying"), seed=0, max_tokens=length + 1, ignore_eos=True)
    draft = drafter if drafter == "ngram" else DATA / drafter
    with LLM(DATA / "qwen3", draft=draft, tree=tree, verify_budget=0, device="cpu", max_batch_tokens=8192) as llm:
        engine_of(llm).observer = observer = Observer(wants_trees=True)
        texts = [each.token_ids[1:] for each in llm.generate(prompts, params)]
    traces = list(zip(*(each.trees for each in observer.rounds), strict=True))
    assert [[tree.tokens[0] for tree in trace] for trace in traces] == texts, "the requests did not keep in step"
    return texts, [[tree.nodes for tree in trace] for trace in traces]


def scripted(rates, length, count=256):
    parents, depths, ranks = layout(TreeShape(8, 4, 64, 3), "cpu").numpy()
    truths = np.searchsorted(np.cumsum(rates), np.random.default_rng(0).random((count, length + 8)))
    table = np.zeros((count, length, len(parents)), NODE)
    claimed = TYPICAL if rates == NEVER else rates
    table["parent"], table["depth"], table["chance"][..., NEURAL] = parents, depths, np.take(claimed, ranks)
    for node, (parent, depth, rank) in enumerate(zip(parents, depths, ranks, strict=True)):
        cells, above = table[..., node], table[..., parent]
        cells["right"] = (truths[:, depth - 1 :][:, :length] == rank) & (above["right"] | (parent < 0))
        cells["topk"][..., NEURAL] = rank + 1
        cells["width"][..., NEURAL] = np.maximum(above["width"][..., NEURAL], 1 + (depths[:node] == depth).sum() // 4)
    return table


@functools.cache
def drafts(drafter, kind, length):
    """[replies, positions, nodes] of `NODE`."""
    if kind in SCRIPTED:
        return scripted(SCRIPTED[kind], length)
    recorded = "good" if kind in SPOILT else kind
    texts, neural = record(drafter, RECORDED[NEURAL], recorded, length)
    _, ngram = record("ngram", RECORDED[NGRAM], recorded, length)
    table = np.zeros((len(texts), length, sum(parse_tree(tree).nodes for tree in RECORDED)), NODE)
    for reply, position in np.ndindex(table.shape[:2]):
        found, truth = {}, tuple(texts[reply][position:])
        for index, nodes in enumerate((neural[reply][position], ngram[reply][position])):
            spoilt = index in SPOILT.get(kind, ())
            # For each node: its tokens, the top-k that finds it, and the width that gives it children.
            grown, children, others = [((), 1, 1)], Counter(), Counter()
            for token, parent, depth, survival, _ in nodes[1:]:
                above, topk, width = grown[parent]
                children[parent] += 1
                path, topk = (*above, ~token if spoilt else token), max(topk, children[parent])
                others[depth] += topk > 1
                grown.append((path, topk, max(width, 1 + others[depth] * (topk > 1))))
                cell = table[reply, position, found.setdefault(path, len(found))]
                cell["parent"], cell["depth"], cell["right"] = found.get(above, -1), depth, path == truth[:depth]
                cell["chance"][index] = survival / max(nodes[parent].survival, 1e-30)
                cell["topk"][index], cell["width"][index] = topk, width
    return table


# The clock


def in_seconds(milliseconds):
    return LatencyTable({size: time / 1000 for size, time in milliseconds.items()})


def costs_of(machine, drafters):
    nothing, matching, level = LatencyTable({1: 0}), in_seconds(machine.matching), machine.level
    each = DrafterCosts(in_seconds(level), in_seconds(level)), DrafterCosts(matching, nothing)
    context = in_seconds({1000: machine.context})
    by_row = nothing if machine.is_gpu else context
    tables = in_seconds(machine.rows), nothing, context, by_row, matching
    return CostModel(*map(copy.deepcopy, tables), [copy.deepcopy(each[index]) for index in drafters])


def planner_for(machine, scenario, tree):
    traits = [
        SimpleNamespace(
            is_neural=index == NEURAL,
            lazy_prefill=index == NEURAL and not machine.is_gpu,
            stops_early=index == NEURAL,
            follows_predictions=False,
            max_depth=MAX_DEPTH,
        )
        for index in scenario.drafters
    ]
    buckets = Buckets(max(machine.loads), 1024, machine.is_gpu, BudgetRule(), None)
    if tree != "auto":  # plain decoding is a pinned tree with no drafter
        return PinnedPlanner(traits if tree else [], buckets, parse_tree(tree or "chain:1"))
    planner = (PlanAheadPlanner if machine.is_gpu else StepwisePlanner)(traits, buckets)
    if scenario.clock == "slow start":  # a neighbour took memory bandwidth while the costs were measured
        floor = 1.7 * machine.rows[1]
        machine = machine._replace(rows={rows: max(time, floor) for rows, time in machine.rows.items()})
    if scenario.clock == "stalled start":  # while the drafter was being measured
        machine = machine._replace(level={size: 5 * time for size, time in machine.level.items()})
    planner.costs = costs_of(machine, scenario.drafters)
    return planner


# Replaying


@dataclass
class Request:
    number: int
    reply: int
    position: int
    unread: int  # by a draft model
    history: list[int] = field(default_factory=list)  # drafts accepted in each round

    @property
    def num_output(self):
        return len(self.history) + sum(self.history)


def nodes_of(batch, tables):
    """[B, nodes]. Requests take turns among the tables."""
    rows = [tables[each.number % len(tables)][each.reply, each.position] for each in batch]
    return np.frombuffer(b"".join(row.tobytes() for row in rows), NODE).reshape(
        len(batch), -1
    )  # far quicker than stacking records


class Round:
    """What the device does with the recorded trees [B, nodes] of a batch."""

    def __init__(self, nodes, drafters, planner, plan):
        self.nodes, self.bits = nodes, np.zeros(len(nodes), int)
        self.drafters, self.raw = np.zeros(nodes.shape, int), np.zeros(nodes.shape)
        for bit, (index, shape) in enumerate(zip(drafters, plan.shapes, strict=False)):
            if shape:
                count = len(nodes)
                if plan.is_probe and planner.drafters[bit].lazy_prefill:
                    count = min(count, SAMPLE) // 16 + 1
                self.bits[:count] |= 1 << bit
                found, chances = self._propose(index, shape, count)
                self.drafters |= found << bit
                self.raw += chances * (1 - self.raw)
        self.chances, live = self.raw.copy(), self.drafters > 0
        if planner.calibration is not None:
            features = curve_features(self.raw[live], nodes["depth"][live])
            odds = (features * planner.calibration[0, self.drafters[live]]).sum(1)
            self.chances[live] = 1 / (1 + np.exp(-odds))
        self.survivals = self._along_paths(self.chances)
        self.ranked = -np.sort(-self.survivals)[:, : plan.nodes - 1]

    def verify(self, budget):
        """The drafts that each request accepts, and the number that were verified."""
        owners, nodes = ((self.survivals >= self.ranked[:, -1:]) & (self.survivals > 0)).nonzero()
        best = np.argsort(-self.survivals[owners, nodes], kind="stable")[:budget]  # scripted chances often tie
        return np.bincount(owners[best][self.nodes["right"][owners, nodes][best]], minlength=len(self.nodes)), len(best)

    def feedback(self, requests, accepted, is_closed):
        tokens = np.where(self.drafters > 0, ~self.nodes["right"], -1)  # the right token is always 0
        chances = (each.astype(np.float32).view(np.int32) for each in (self.chances, self.raw))
        cells = np.array([tokens, self.nodes["parent"], *chances, self.nodes["depth"], self.drafters], np.int32)
        histories, gained = [each.history for each in requests], [[0] * (count + 1) for count in accepted]
        bits, outputs = self.bits[: len(gained)].tolist(), [each.num_output for each in requests if is_closed]
        return DraftFeedback.gather(cells, bits, [0] * len(gained), histories, gained, outputs)

    def _propose(self, index, shape, count):
        chances, topk, width = (self.nodes[name][..., index] for name in ("chance", "topk", "width"))
        depths, depth = self.nodes["depth"], shape.depth
        found = (topk > 0) & (topk <= shape.topk) & (width <= shape.width)
        found[count:] = False
        if shape.should_continue:
            survivals = self._along_paths(chances * found)
            depth = next((n for n in range(1, depth) if not shape.should_continue(survivals * (depths == n))), depth)
        found &= depths <= depth
        return found, chances * found

    def _along_paths(self, chances):
        parents = self.nodes["parent"]
        above = np.where(parents < 0, -1, parents + parents.shape[1] * np.arange(len(parents))[:, None])
        products, above = np.append(chances, 1), np.append(above, -1)
        for _ in range(4):  # 16 levels
            products, above = products * products[above], above[above]
        return products[:-1].reshape(parents.shape)


def replay(machine, scenario, load, tree, length, seed=0):
    """Tokens a second, while each of `load` places is kept filled until it has made `4 * length` tokens."""
    planner, true = planner_for(machine, scenario, tree), costs_of(machine, scenario.drafters)
    is_lazy = any(each.lazy_prefill for each in planner.drafters)
    arrivals, noise = np.random.default_rng(seed), np.random.default_rng(seed)
    phases = [[drafts(machine.drafter, kind, length) for kind in each.split("+")] for each in scenario.texts.split(">")]
    batch, in_flight, number, progress, tokens, elapsed = [], deque(), 0, 0.0, 0, 0.0
    while progress < 1:
        tables = phases[int(progress * len(phases))]
        size = max(int(load * scenario.loads[int(progress * len(scenario.loads))]), 1)
        batch = [each for each in batch if each.position < length]
        batch = sorted(batch, key=lambda each: each.number)[:size]
        size = len(batch) or size if scenario.is_closed else size
        while len(batch) < size:
            reply = (seed + number // 2 + number % 2 * 3) % len(tables[0])
            position = 0 if scenario.is_closed and scenario.is_even else int(arrivals.integers(length // 2))
            batch.append(Request(number, reply, position, scenario.prompt))
            number += 1
        stats = BatchStats(size, size, context=sum(scenario.prompt + each.position for each in batch))
        stats = stats._replace(is_closed=scenario.is_closed)
        if planner.wants_worths and scenario.is_closed and size <= SAMPLE:
            worths = token_worths([each.history for each in batch], [each.num_output for each in batch])
            stats = stats._replace(worths=worths.tolist())
        if planner.wants_matching and NGRAM in scenario.drafters:
            nodes = nodes_of(batch, tables)
            stats = stats._replace(match_chance=(nodes["chance"][..., NGRAM] * (nodes["depth"] == 1)).max(1).mean())
        if is_lazy:
            left = sum(length - each.position for each in batch)
            stats = stats._replace(draft_lag=sum(each.unread for each in batch) / left)

        plan, accepted, num_drafts, times = planner.plan(stats), np.zeros(size, int), 0, np.zeros(3)
        is_reading, trees = np.zeros(size, bool), None
        if plan.depth:
            if size > SAMPLE and not plan.is_probe:
                noise.shuffle(batch)
            trees = Round(nodes_of(batch, tables), scenario.drafters, planner, plan)
            plan = planner.revise(plan, functools.partial(np.insert, trees.ranked, 0, 1, 1))
            accepted, num_drafts = trees.verify(plan.budget)
            is_reading = is_lazy & (trees.bits & 1 > 0)
            unread = sum(each.unread for each, reads in zip(batch, is_reading, strict=True) if reads)
            times[:2] = unread * true.reading(0), true.drafting(plan.num_requests, [plan.shapes])[0]
        times[2] = true.verifying(stats, num_rows := plan.num_rows or size + num_drafts)
        times *= 1 + 0.6 * math.sin(2 * math.pi * progress) ** 2 * (scenario.clock == "drift")
        for each, count, reads in zip(batch, accepted.tolist(), is_reading, strict=True):
            each.position, each.unread = each.position + count + 1, 0 if reads else each.unread + count + 1
            each.history.append(count)
        gained = size + int(accepted.sum()) - sum(max(each.position - length, 0) for each in batch)
        tokens, elapsed = tokens + gained, elapsed + times.sum()
        progress = tokens / load / (4 * length) if scenario.is_closed else progress + gained / size / (4 * length)

        if planner.studies(plan):
            # Noise misleads the planner, but is left out of the score, since it would fall on any plan alike.
            stalls = (scenario.clock == "stalls") * (noise.random(3) < 0.05) * 4 * times[2]
            catch_up, draft, verify = times * noise.lognormal(0, machine.jitter, 3) + stalls * (times > 0)
            feedback = trees and trees.feedback(batch[:SAMPLE], accepted[:SAMPLE], scenario.is_closed)
            in_flight.append((plan, Timing(draft, verify, num_rows, catch_up), feedback))
            if len(in_flight) > machine.is_gpu:  # a GPU plans each round before it has read the last
                planner.observe(*in_flight.popleft())
    return tokens / elapsed


def main():
    tiny = command_line(__doc__).parse_args().tiny
    length, shapes = (6, SHAPES[2:3]) if tiny else (128, SHAPES)
    scenarios = {name: SCENARIOS[name] for name in ("turns good", "both, one useless")} if tiny else SCENARIOS
    print("Simulated speed of auto over plain decoding (and over the best of that and the fixed shapes)")
    for name, machine in MACHINES.items():
        print(f"\n| {name}, requests |", *(f"{load} |" for load in machine.loads))
        for label, scenario in scenarios.items():
            cells = []
            for load in machine.loads:
                auto, *fixed = (replay(machine, scenario, load, tree, length) for tree in ("auto", None, *shapes))
                cells.append(f"{auto / fixed[0]:.2f} ({auto / max(fixed):.2f}) |")
            print(f"| {label} |", *cells, flush=True)


if __name__ == "__main__":
    main()
