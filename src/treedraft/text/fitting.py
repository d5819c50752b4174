"""Putting a conversation in a form of which its chat template shows every part.

Templates drop in silence what they do not expect, and what that is depends on a message's place. So each conversation
is tried with a tag in every part. One that shows whole is left as it is.
"""

import hashlib
import itertools
import json
import re
import secrets
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from treedraft.text.deltas import short_id_in
from treedraft.text.history import Messages, is_result
from treedraft.text.quoting import with_leaves
from treedraft.text.style import function_of
from treedraft.text.tool_formats.base import Call, ToolFormat
from treedraft.text.tool_formats.registry import DEFAULT_FORMAT
from treedraft.text.tool_formats.turns import as_system, with_text_first
from treedraft.text.tool_prompt import results_text

Render = Callable[[Messages], str]
_Repair = Callable[[Messages], Messages]

_FIRST_TAG = (10**11 + secrets.randbelow(9 * 10**11)) * 10**8  # digits, so that a tag can stand for a number too
_TAG = re.compile(rf"{_FIRST_TAG // 10**8}\d{{8}}")


class _DroppedError(ValueError):
    def __init__(self, part: str, message: dict[str, Any]) -> None:
        self.role = message["role"]
        super().__init__(
            f"it would leave out {part} of a message with the role {self.role[:40]!r}. "
            "Put that in a user's message, or use another template."
        )


def fitted(messages: Messages, render: Render, style: ToolFormat | None) -> Messages:
    """With as few repairs as it takes. If none help, raises what the template did, or what it would drop."""
    if (first_fault := _fault(messages, render)) is None:
        return messages
    repairs: list[_Repair] = [_results_as_text, _short_ids, _no_empty_replies, _one_call_each]
    repairs += as_system, _one_system, _system_as_user, with_text_first, _taking_turns
    repairs += [partial(each, style=style or DEFAULT_FORMAT) for each in (_calls_as_text, tool_turns_as_text)]
    used, latest, fault = [], messages, first_fault
    for repair in repairs:
        if repair is _system_as_user and getattr(fault, "role", None) != "system":
            continue  # a template that refuses any system message has said so
        if (repaired := repair(latest)) != latest:
            used.append(repair)
            latest = repaired
            if (next_fault := _fault(latest, render)) is None:
                return _with_fewest(used, messages, render)
            fault = next_fault
    raise fault if isinstance(fault, _DroppedError) else first_fault


def _with_fewest(repairs: Sequence[_Repair], messages: Messages, render: Render) -> Messages:
    def after(chosen: Sequence[_Repair]) -> Messages:
        return reduce(lambda each, repair: repair(each), chosen, messages)

    for repair in repairs[:-1]:
        if _fault(after(others := [each for each in repairs if each is not repair]), render) is None:
            repairs = others
    return after(repairs)


def _fault(messages: Messages, render: Render) -> Exception | None:
    parts: dict[str, tuple[str, dict[str, Any]]] = {}

    def tag(part: str, message: dict[str, Any]) -> str:
        parts[new := str(_FIRST_TAG + len(parts))] = part, message
        return new

    def tagged(message: dict[str, Any]) -> dict[str, Any]:
        def leaf(value: Any, part: str = "the content") -> Any:
            if not isinstance(value, str):
                return int(tag(part, message))
            if not value.strip():
                return value
            # A template may cut an earlier thought from the start of a reply.
            start = "" if message["role"] == "assistant" else tag("the start", message)
            return start + value + tag(part, message)

        def tagged_call(call: dict[str, Any]) -> dict[str, Any]:
            arguments = with_leaves(function_of(call)["arguments"], partial(leaf, part="a call's arguments"))
            fields = {"name": tag("a tool call", message), "arguments": arguments}
            if (own := f".{function_of(call)['name']}:") in str(call.get("id")):  # Kimi's templates show only the id
                call = call | {"id": str(call["id"]).replace(own, f".{fields['name']}:")}
            return call | {"function": call["function"] | fields} if "function" in call else call | fields

        content = message["content"]
        copy = message | {"content": leaf(content) if content in ([], {}) else with_leaves(content, leaf)}
        if "tool_calls" in message:
            copy["tool_calls"] = [tagged_call(call) for call in message["tool_calls"]]
        return copy

    try:
        shown = set(_TAG.findall(render([tagged(message) for message in messages])))
    except Exception:  # a template can raise anything, and its complaint must not quote tags
        try:
            render(messages)
        except Exception as error:
            return error
        return None  # it parses the content, and so has a use for it
    dropped = [part for each, part in parts.items() if each not in shown]
    if not dropped:
        return None
    return _DroppedError(*max(dropped, key=lambda part: (part[1]["role"] == "system", part[0] != "the start")))


def _results_as_text(messages: Messages) -> Messages:
    return [
        each if isinstance(each["content"], str) else each | {"content": _as_json(each["content"])} for each in messages
    ]


def _short_ids(messages: Messages) -> Messages:
    """Mistral's templates take only ids of nine characters. Equal ids stay equal, and the model's own come back."""

    def short(entry: dict[str, Any], key: str) -> dict[str, Any]:
        if key not in entry or len(given := str(entry[key])) == 9:
            return entry
        return entry | {key: short_id_in(given) or hashlib.sha256(ascii(given).encode()).hexdigest()[:9]}

    return [
        each | {"tool_calls": [short(call, "id") for call in each["tool_calls"]]}
        if "tool_calls" in each
        else short(each, "tool_call_id")
        for each in messages
    ]


def _no_empty_replies(messages: Messages) -> Messages:
    """Mistral's templates refuse one, and a model may well end at once, or be cut short in its thought."""
    return [
        each | {"content": " "}
        if each["role"] == "assistant" and not (each["content"] or "tool_calls" in each)
        else each
        for each in messages
    ]


def _one_call_each(messages: Messages) -> Messages:
    """Llama 3's templates take one call in a message. They show no ids, so each call is followed by its result."""
    split, rest = [], deque(messages)
    while rest:
        message = rest.popleft()
        if len(calls := message.get("tool_calls", ())) < 2:
            split.append(message)
            continue
        for place, (call, results) in enumerate(zip(calls, _take_results(calls, rest), strict=True)):
            start = {"role": message["role"], "content": ""} if place else message
            split += [start | {"tool_calls": [call]}, *results]
    return split


def _take_results(calls: Sequence[dict[str, Any]], rest: deque[dict[str, Any]]) -> list[Messages]:
    """Those of each call, from the start of `rest`: by id, or else in order."""
    places = {str(call["id"]): place for place, call in enumerate(calls) if "id" in call}
    results: list[Messages] = [[] for _ in calls]
    count = 0
    while rest and is_result(rest[0]):
        place = places.get(str(rest[0].get("tool_call_id"))) if len(places) == len(calls) else None
        results[min(count, len(calls) - 1) if place is None else place].append(rest.popleft())
        count += 1
    return results


def _one_system(messages: Messages) -> Messages:
    """Qwen3.5's templates refuse one that is not first, and others skip it."""
    if not (systems := [each for each in messages if each["role"] == "system"]):
        return messages
    others = [each for each in messages if each["role"] != "system"]
    return [systems[0] | {"content": "\n\n".join(each["content"] for each in systems)}, *others]


def _system_as_user(messages: Messages) -> Messages:
    """Mistral's templates show the system message only if a user's comes last, and so not after a tool's result."""
    system, *others = _one_system(messages)
    if others and others[0]["role"] == "user":
        return [others[0] | {"content": f"{system['content']}\n\n{others[0]['content']}"}, *others[1:]]
    return [system | {"role": "user"}, *others]


def _taking_turns(messages: Messages) -> Messages:
    """Mistral's and Gemma's templates want a reply between any two of the user's turns, and the other way round."""

    def side(message: dict[str, Any]) -> object:
        return message["role"] if message["role"] in ("user", "assistant") and "tool_calls" not in message else object()

    joined: Messages = []
    for role, (first, *others) in ((role, list(run)) for role, run in itertools.groupby(messages, side)):
        if role == "user" and joined and is_result(joined[-1]):
            joined.append({"role": "assistant", "content": " "})
        if others:
            first = first | {"content": "\n\n".join(each["content"] for each in (first, *others))}
        joined.append(first)
    return joined


def _calls_as_text(messages: Messages, style: ToolFormat) -> Messages:
    """As the model wrote them, for a template that has no place for calls, or none for broken arguments."""

    def read(call: dict[str, Any]) -> Call:
        return Call(function_of(call)["name"], function_of(call)["arguments"], str(call.get("id") or ""))

    def without_calls(message: dict[str, Any]) -> dict[str, Any]:
        text = style.gap.join(filter(None, [message["content"], style.written([*map(read, message["tool_calls"])])]))
        return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": text}

    return [without_calls(each) if "tool_calls" in each else each for each in messages]


def tool_turns_as_text(messages: Messages, style: ToolFormat) -> Messages:
    """With no role for tools, results go to the user's turn. No ids are shown, so they take the order of the calls."""
    retold, rest = [], deque(_results_as_text(messages))
    while rest:
        calls = [{"name": ""}]  # for results that follow no call
        if not is_result(rest[0]):
            retold.append(message := rest.popleft())
            if not (calls := message.get("tool_calls", [])):
                continue
        taken = zip(calls, _take_results(calls, rest), strict=True)
        if results := [(function_of(call)["name"], each["content"]) for call, found in taken for each in found]:
            retold.append({"role": "user", "content": results_text(results)})
    return _taking_turns(_calls_as_text(retold, style))


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
