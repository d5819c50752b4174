"""JSON that is written a little at a time, so that a large reply neither fills memory nor holds up the others."""

import asyncio
import itertools
import json
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from treedraft.text.quoting import nodes

Json = dict[str, Any]

MOST_DEPTH = 200  # deeper JSON can be read, but perhaps not written back
_ROWS_AT_ONCE = 64
_TURN_SECONDS = 0.005
_PART_SIZE = 2**18

# ASCII only: that survives lone surrogates, and clients that split a stream at Unicode's line separators.
_encoder = json.JSONEncoder(separators=(",", ":"), check_circular=False)
to_json = _encoder.encode


@dataclass
class Lazy:
    """A list whose items are made as they are written. It may stand in a dict, or in another of its kind."""

    items: Iterable[Any]
    is_flat: bool = True  # its items are small, and hold nothing lazy


class Echo:
    """A part of the request that its reply repeats. It is encoded once, in Python, which lets other threads run."""

    def __init__(self, value: Any) -> None:
        self.value, texts = value, _encoder.iterencode(value)
        self.texts = list(iter(lambda: "".join(itertools.islice(texts, 1024)), ""))


def pieces(value: Any) -> Iterator[str]:
    if isinstance(value, Echo):
        for text in value.texts:
            yield from (text[start : start + _PART_SIZE] for start in range(0, len(text), _PART_SIZE))
    elif isinstance(value, Lazy):
        items, comma = iter(value.items), ""
        yield "["
        while rows := list(itertools.islice(items, _ROWS_AT_ONCE if value.is_flat else 1)):
            yield comma
            yield from [to_json(rows)[1:-1]] if value.is_flat else pieces(rows[0])
            comma = ","
        yield "]"
    elif _holds_lazy(value):
        for index, (name, each) in enumerate(value.items()):
            yield f"{',' if index else '{'}{to_json(name)}:"
            yield from pieces(each)
        yield "}"
    else:
        yield to_json(value)


def event(content: Json) -> Iterator[str]:
    yield "data: "
    yield from pieces(content)
    yield "\n\n"


def depth_of(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each.values() if isinstance(each, dict) else each for each in level if type(each) in (dict, list)]:
        depth, level = depth + 1, [child for children in level for child in children]
    return depth


def is_writable(value: Any) -> bool:
    """Python reads NaN and 1e999, which are no JSON. Trying to write it would keep the GIL."""
    return depth_of(value) <= MOST_DEPTH and all(math.isfinite(each) for each in nodes(value) if type(each) is float)


def settled(value: Any) -> Any:
    """The same in plain lists."""
    if isinstance(value, Echo):
        return value.value
    if isinstance(value, Lazy):
        return [settled(item) for item in value.items]
    return {name: settled(each) for name, each in value.items()} if _holds_lazy(value) else value


def listed(item: Any) -> Any:
    """A list of one item, which is lazy only if it must be: a stream's usual chunk is written in one call."""
    return Lazy([item], is_flat=False) if _holds_lazy(item) else [item]


def _holds_lazy(value: Any) -> bool:
    if type(value) is not dict:
        return False
    kinds = set(map(type, value.values()))  # it is asked of every event
    return Lazy in kinds or Echo in kinds or (dict in kinds and any(map(_holds_lazy, value.values())))


async def next_part(texts: Iterator[str]) -> bytes:
    """Enough to send at once, or nothing at the end. The event loop runs in between."""
    part, size, turn_ends = [], 0, time.monotonic() + _TURN_SECONDS
    for text in texts:
        part.append(text)
        size += len(text)
        if size >= _PART_SIZE or time.monotonic() > turn_ends:
            await asyncio.sleep(0)
            turn_ends = time.monotonic() + _TURN_SECONDS
        if size >= _PART_SIZE:
            break
    return "".join(part).encode()
