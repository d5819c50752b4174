import re
from dataclasses import dataclass
from typing import Any

from treedraft import checks
from treedraft.errors import TreedraftError
from treedraft.limits import MAX_CANDIDATES, MAX_CHILDREN, MAX_DEPTH, MAX_NODES


@dataclass(frozen=True)
class Shape:
    """How trees grow: for `depth` levels, the best `topk` nodes get `topk` children each. The best `nodes` are kept."""

    depth: int
    topk: int
    nodes: int  # with the root

    @staticmethod
    def chain(depth: int) -> "Shape":
        return Shape(depth, 1, depth + 1)

    @property
    def num_candidates(self) -> int:
        return self.topk + (self.depth - 1) * self.topk**2

    def within(self, rows: int) -> "Shape | None":
        """The shape cut so that no pass needs more than `rows` rows for a request; None if only the root fits."""
        if rows < 2:
            return None
        nodes = min(self.nodes, rows)
        return Shape(min(self.depth, nodes - 1), min(self.topk, nodes - 1), nodes)


def parse_tree(tree: Any) -> Shape | None:
    """The shape that the `tree` option pins, or None for "auto"."""
    text = tree.replace(" ", "") if isinstance(tree, str) else ""
    if text == "auto":
        return None
    if match := re.fullmatch(r"chain:(-?\d{1,9})", text):
        return Shape.chain(checks.integer(f"In tree {tree!r}, K", int(match[1]), 1, MAX_DEPTH))
    if not (match := re.fullmatch(r"dynamic:(-?\d{1,9}),(-?\d{1,9}),(-?\d{1,9})", text)):
        checks.refuse("tree", tree, '"auto", "chain:K" or "dynamic:DEPTH,TOPK,NODES"')
    shape = Shape(
        depth=checks.integer(f"In tree {tree!r}, DEPTH", int(match[1]), 1, MAX_DEPTH),
        topk=checks.integer(f"In tree {tree!r}, TOPK", int(match[2]), 1, MAX_CHILDREN),
        nodes=checks.integer(f"In tree {tree!r}, NODES (which counts the root)", int(match[3]), 2, MAX_NODES),
    )
    if shape.num_candidates > MAX_CANDIDATES:
        raise TreedraftError(
            f"The tree {tree!r} would score {shape.num_candidates} candidates, and the limit is {MAX_CANDIDATES}. "
            "Lower DEPTH or TOPK."
        )
    if shape.nodes > shape.num_candidates + 1:
        raise TreedraftError(
            f"The tree {tree!r} cannot have {shape.nodes} nodes: that depth and top-k give at most "
            f"{shape.num_candidates + 1}. Lower NODES, or raise DEPTH or TOPK."
        )
    return shape
