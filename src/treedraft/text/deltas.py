"""The parts of an assistant's message, in pieces and whole."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class ToolCall:
    """A call, or a piece of one. Every piece has the name, and a call's pieces follow one another."""

    index: int
    name: str
    arguments: str
    """JSON text, which does not parse if the call was cut short or garbled."""


Delta = Reasoning | Content | ToolCall


@dataclass(frozen=True)
class Message:
    reasoning: str = ""
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


def join(deltas: Iterable[Delta]) -> Message:
    reasoning, content = [], []
    calls: dict[tuple[int, str], list[str]] = {}
    for delta in deltas:
        if isinstance(delta, Reasoning):
            reasoning.append(delta.text)
        elif isinstance(delta, Content):
            content.append(delta.text)
        else:
            calls.setdefault((delta.index, delta.name), []).append(delta.arguments)
    whole = tuple(ToolCall(index, name, "".join(pieces)) for (index, name), pieces in calls.items())
    return Message("".join(reasoning), "".join(content), whole)
