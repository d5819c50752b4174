"""The shapes that trees grow to."""

import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from treedraft.common import checks
from treedraft.common.constants import MAX_CANDIDATES, MAX_CHILDREN, MAX_DEPTH, MAX_NODES
from treedraft.errors import TreedraftError

Path = tuple[int, ...]  # each step's rank among its siblings
_NUMBER = r" ?(-?\d{1,9}) ?"
_FORMS = '"auto", "chain:K", "dynamic:DEPTH,TOPK,NODES" or a list of paths such as [[0], [1], [0, 0]]'


class Level(NamedTuple):
    """One step of the drafting loop: `width` nodes get `topk` children each."""

    width: int
    picks: tuple[int, ...] | None = None  # which children of the level above they are; None for the best


@dataclass(frozen=True)
class TreeShape:
    """For `depth` levels, the best `width` nodes get `topk` children each, and the best `nodes` of all are kept.

    A static tree instead names its nodes by `paths`.
    """

    depth: int
    topk: int
    nodes: int  # with the root
    width: int
    paths: tuple[Path, ...] | None = None  # the likelier first, so that a parent precedes its children
    should_continue: Callable[[list[list[float]]], bool] | None = field(default=None, compare=False)
    """If given, it is asked whether to draft another level, with the survivals [B, children] of the latest."""

    @staticmethod
    def static(paths: list[Path]) -> "TreeShape":
        ordered = tuple(sorted(paths, key=lambda path: (len(path) + sum(path), path)))
        widest = max(Counter(map(len, {path[:-1] for path in paths})).values())
        return TreeShape(max(map(len, paths)), 1 + max(map(max, paths)), len(paths) + 1, widest, ordered)

    @cached_property
    def levels(self) -> list[Level]:
        if self.paths is None:
            return [Level(min(self.width, self.topk**depth)) for depth in range(self.depth)]
        levels = [Level(1)]
        for above, parents in zip(self._parents, self._parents[1:], strict=False):
            levels.append(Level(len(parents), tuple(above.index(path[:-1]) * self.topk + path[-1] for path in parents)))
        return levels

    @cached_property
    def named(self) -> tuple[bool, ...] | None:
        """For a static tree, whether each candidate is one of its nodes."""
        if self.paths is None:
            return None
        paths = set(self.paths)
        return tuple((*path, rank) in paths for level in self._parents for path in level for rank in range(self.topk))

    @property
    def num_candidates(self) -> int:
        return self.topk * self.num_expanded

    @property
    def num_expanded(self) -> int:
        return sum(level.width for level in self.levels)

    def within(self, nodes: int, depth: int, width: int) -> "TreeShape | None":
        """The shape cut to these limits; None if only the root is left."""
        if self.paths is not None and self.width > width:
            nodes = min(nodes, width + 1)
        nodes, depth = min(self.nodes, nodes), min(self.depth, depth, nodes - 1)
        if depth < 1:
            return None
        if (nodes, depth) == (self.nodes, self.depth) and self.width <= width:
            return self
        if self.paths is not None:
            return TreeShape.static([path for path in self.paths if len(path) <= depth][: nodes - 1])
        return TreeShape(depth, min(self.topk, nodes - 1), nodes, min(self.width, width, nodes - 1))

    @cached_property
    def _parents(self) -> list[list[Path]]:
        parents = {path[:-1] for path in self.paths or ()}
        return [sorted(path for path in parents if len(path) == depth) for depth in range(self.depth)]


def parse_tree(tree: Any) -> TreeShape | None:
    """The shape that the `tree` option pins, or None for "auto"."""
    text = " ".join(tree.split()) if isinstance(tree, str) else None
    if text == "auto":
        return None
    if text is None:
        shape = _parse_paths(tree)
    elif text.startswith("["):
        try:
            paths = json.loads(text)
        except (ValueError, RecursionError):
            checks.refuse("tree", tree, _FORMS)
        shape = _parse_paths(paths)
    elif match := re.fullmatch(f"chain ?:{_NUMBER}", text):
        depth = checks.integer(f"In tree {tree!r}, K", int(match[1]), 1, MAX_DEPTH)
        shape = TreeShape(depth, 1, depth + 1, 1)
    elif match := re.fullmatch(f"dynamic ?:{_NUMBER},{_NUMBER},{_NUMBER}", text):
        depth = checks.integer(f"In tree {tree!r}, DEPTH", int(match[1]), 1, MAX_DEPTH)
        topk = checks.integer(f"In tree {tree!r}, TOPK", int(match[2]), 1, MAX_CHILDREN)
        nodes = checks.integer(f"In tree {tree!r}, NODES (which counts the root)", int(match[3]), 2, MAX_NODES)
        shape = TreeShape(depth, topk, nodes, topk)
        if nodes > shape.num_candidates + 1:
            raise TreedraftError(
                f"The tree {tree!r} cannot have {nodes} nodes: that depth and top-k give at most "
                f"{shape.num_candidates + 1}. Lower NODES, or raise DEPTH or TOPK."
            )
    else:
        checks.refuse("tree", tree, _FORMS)
    if shape.num_candidates > MAX_CANDIDATES:
        raise TreedraftError(
            f"The tree would score {shape.num_candidates} candidates, and the limit is {MAX_CANDIDATES}. "
            "Lower DEPTH or TOPK."
        )
    return shape


def _parse_paths(tree: Any) -> TreeShape:
    if not isinstance(tree, list | tuple) or not tree or not all(isinstance(path, list | tuple) for path in tree):
        checks.refuse("tree", tree, _FORMS)
    checks.integer("The number of paths in a tree", len(tree), 1, MAX_NODES - 1)
    paths: Counter[Path] = Counter()
    for path in tree:
        checks.integer("The length of a tree's path (the root is implied)", len(path), 1, MAX_DEPTH)
        paths[
            tuple(checks.integer(f"A rank in the tree's path {path}", rank, 0, MAX_CHILDREN - 1) for rank in path)
        ] += 1
    for path, count in paths.items():
        if count > 1:
            raise TreedraftError(f"The tree has a duplicate path, {list(path)}. Give each path once.")
        if len(path) > 1 and path[:-1] not in paths:
            raise TreedraftError(f"The tree's path {list(path)} lacks its parent, {list(path[:-1])}. Add that path.")
    return TreeShape.static(list(paths))
