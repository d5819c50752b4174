"""A look into the engine's rounds, for benchmarks and explanations."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from treedraft.engine.scheduler import ScheduledRequest
from treedraft.kernels.tables import Trees
from treedraft.kernels.transfer import download
from treedraft.planner.plan import Plan, Timing
from treedraft.runner.drafting import Drafting
from treedraft.runner.records import RequestStep


class Node(NamedTuple):
    """A draft, or the root: node 0, whose token and parent are -1."""

    token: int
    parent: int
    depth: int
    survival: float  # the engine's estimate of the chance that it is accepted
    sources: int  # a bit for each source that proposed it


class TreeTrace(NamedTuple):
    """One request's share of a round."""

    nodes: list[Node]  # all that were drafted, best first
    num_verified: int  # the leading nodes that the target saw, with the root
    path: list[int]  # the accepted nodes, root first
    tokens: list[int]  # the one drawn at each of those, before any stop or limit is applied


class RoundTrace(NamedTuple):
    plan: Plan
    timing: Timing
    trees: list[TreeTrace]  # of the requests that were still running, if the observer wants them


@dataclass
class Observer:
    """While it is `Engine.observer`, it records each round as the host reads it. It never makes the host wait."""

    wants_trees: bool = False
    rounds: list[RoundTrace] = field(default_factory=list)

    def snapshot(self, drafting: Drafting, plan: Plan) -> list[Trees]:
        """Queues copies of a launched round's trees and each drafter's own, which the next round will overwrite."""
        if not (self.wants_trees and plan.depth):
            return []
        count = plan.stats.num_requests
        tables = [drafting.batch_trees(count, drafter) for drafter in (None, *range(len(plan.shapes)))]
        return [Trees(*(download(table.clone()) for table in each)) for each in tables]

    def record(
        self,
        plan: Plan,
        timing: Timing,
        shares: Sequence[tuple[ScheduledRequest, int, RequestStep]],
        snapshot: Sequence[Trees],
    ) -> None:
        """`shares` has each request, its drafters' bits and its gain, in the order of the snapshot's rows."""
        trees = [
            _tree(snapshot, row, bits, gain)
            for row, (each, bits, gain) in enumerate(shares if self.wants_trees else ())
            if each.is_current
        ]
        self.rounds.append(RoundTrace(plan, timing, trees))


def _tree(snapshot: Sequence[Trees], row: int, bits: int, gain: RequestStep) -> TreeTrace:
    nodes = [Node(-1, -1, 0, 1.0, 0)]
    if bits:
        trees, *own_trees = snapshot
        # The tree of a drafter that sat this round out is stale.
        proposed = {1 << index: set(_texts(each, row)) for index, each in enumerate(own_trees) if bits >> index & 1}
        parents, survivals = trees.parents[row].tolist(), trees.survivals[row].tolist()
        for index, text in enumerate(_texts(trees, row)[1:], 1):
            sources = sum(bit for bit, texts in proposed.items() if text in texts)
            nodes.append(Node(text[-1], parents[index], len(text), survivals[index], sources))
    return TreeTrace(nodes, 1 + gain.num_drafts, [each - gain.rows[0] for each in gain.rows], list(gain.tokens))


def _texts(trees: Trees, row: int) -> list[tuple[int, ...]]:
    """The tokens on the path to each node in use, which name it in any source's tree."""
    texts: list[tuple[int, ...]] = [()]
    for token, parent in zip(trees.tokens[row].tolist(), trees.parents[row].tolist(), strict=True):
        if token >= 0:
            texts.append((*texts[parent], token))
    return texts
