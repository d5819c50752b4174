"""Where a round's nodes go in its picture: depth runs to the right, with the accepted path along the top."""

import unicodedata
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from treedraft.bench.explain.story import Round
from treedraft.bench.rendering import showable

_CHARACTER, _PADDING, _GAP, _LINE = 7.3, 14, 16, 28  # pixels, for a 12-pixel monospace font
_MOST_CHARACTERS = 18
_WHITE_SPACE = str.maketrans({" ": "·", "\n": "↵", "\t": "→"})


class Box(NamedTuple):
    label: str
    role: str  # root, accepted, rejected or drawn
    sources: int
    survival: float
    x: int
    y: int
    width: int
    parent: int  # an earlier box, or -1


class Drawing(NamedTuple):
    boxes: list[Box]
    width: int
    height: int


def draw(round_: Round, root_token: int, spell: Callable[[int], str]) -> Drawing:
    """The verified nodes, and after the accepted path the target's own token, if that reached the reply."""
    nodes, accepted = round_.tree.nodes[: round_.tree.num_verified], round_.accepted
    nodes[0] = nodes[0]._replace(token=root_token)
    roles = {0: "root"} | dict.fromkeys(accepted, "accepted")
    if round_.count > len(accepted):
        roles[len(nodes)] = "drawn"
        own = nodes[0]._replace(token=round_.tree.tokens[-1], parent=round_.tree.path[-1], depth=round_.count)
        nodes.append(own)

    labels = [_label(spell(node.token)) for node in nodes]
    widths = [round(_CHARACTER * _columns(label)) + _PADDING for label in labels]
    columns = [0] * (1 + max(node.depth for node in nodes))
    for node, width in zip(nodes, widths, strict=True):
        columns[node.depth] = max(columns[node.depth], width)
    lefts = list(accumulate((width + _GAP for width in columns), initial=1))

    lines: dict[int, int] = {}
    taken = [0] * len(columns)  # lines in use in each column

    def place(index: int, line: int) -> None:
        """A node shares its line with its first child, and so needs one that is free in their columns."""
        chain = [index]
        while children := children_of(chain[-1]):
            chain.append(children[0])
        line = max(line, *(taken[nodes[each].depth] for each in chain))
        for each in chain:
            lines[each], taken[nodes[each].depth] = line, line + 1
        for each in reversed(chain):
            for child in children_of(each)[1:]:
                place(child, line + 1)
                taken[nodes[each].depth] = max(taken[nodes[each].depth], lines[child] + 1)  # the edge runs down here

    def children_of(index: int) -> list[int]:
        return sorted((child for child, node in enumerate(nodes) if node.parent == index), key=lambda i: i not in roles)

    place(0, 0)
    boxes = [
        Box(
            *(labels[index], roles.get(index, "rejected"), node.sources, node.survival),
            *(lefts[node.depth], 1 + _LINE * lines[index], columns[node.depth], node.parent),
        )
        for index, node in enumerate(nodes)
    ]
    return Drawing(boxes, lefts[-1] - _GAP + 1, _LINE * max(taken))


def _label(text: str) -> str:
    label = showable(text.translate(_WHITE_SPACE))
    return label if len(label) <= _MOST_CHARACTERS else label[: _MOST_CHARACTERS - 1] + "…"


def _columns(label: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in label)
