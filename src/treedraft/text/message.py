"""Splitting a reply into reasoning, content and tool calls as it arrives."""

import itertools
import json
from typing import Literal

from treedraft.text.deltas import Content, Delta, Reasoning, ToolCall
from treedraft.text.scanner import Scanner, Step
from treedraft.text.style import CALL, END_CALL, END_THINK, PYTHON_TAG, THINK, ReasoningMode, ToolStyle

_Prose = Literal["reasoning", "content"]
_Part = _Prose | tuple[int, str]  # a call's index and name


class MessageParser:
    """One reply's parser. The joined deltas do not depend on how the text was cut.

    Text counts as a call once it has shown a name and the start of its arguments, which then stream as written. What
    fails to get that far, and anything stray after it, is content. Only markup and the space around it are dropped,
    along with any calls beyond `max_calls`.

    With `reasoning="optional"` the reply may start with `<think>`; with "open" the prompt already did.
    `begun` is the start of a continued message. Its text is not given again, but its calls are, so that each is whole.
    """

    def __init__(
        self, tools: ToolStyle | None, reasoning: ReasoningMode, max_calls: int | None = None, begun: str = ""
    ) -> None:
        self._tools, self._max_calls = tools, max_calls
        self._scanner = Scanner()
        self._ready: list[tuple[_Part, str]] = []
        self._held: list[str] = []  # read, and dropped if it turns out to be markup
        self._name = ""
        self._num_calls = 0
        self._has_content = self._follows_markup = False
        self._num_begun = 0  # characters of `begun` that are still undecided
        self._steps = self._message(reasoning)
        self._scanner.add(begun)
        next(self._steps, None)
        self._ready = [each for each in self._ready if isinstance(each[0], tuple)]
        self._num_begun = len("".join(self._held) + self._scanner.unread)

    def feed(self, text: str) -> list[Delta]:
        self._scanner.add(text)
        return self._advance()

    def finish(self) -> list[Delta]:
        """Gives up what was held back in case it began a marker or a call."""
        self._scanner.end()
        return self._advance()

    def _advance(self) -> list[Delta]:
        next(self._steps, None)
        ready, self._ready = self._ready, []
        runs = itertools.groupby(ready, key=lambda each: each[0])
        return [_delta(part, "".join(text for _, text in run)) for part, run in runs]

    def _message(self, reasoning: ReasoningMode) -> Step[None]:
        scanner, hold = self._scanner, self._held.append
        if reasoning != "none":
            yield from scanner.space(hold)
            if (yield from scanner.accept(THINK, hold)) or reasoning == "open":
                yield from self._reasoning()
        if self._tools == "hermes":
            while (yield from scanner.until(self._content, CALL)):
                yield from self._hermes_call()
        elif self._tools == "llama3":
            yield from self._llama3_calls()  # bare JSON later in the text is an example or an answer
            while (yield from scanner.until(self._content, PYTHON_TAG)):
                yield from self._llama3_calls()
        else:
            yield from scanner.until(self._content)
        if self._held and not self._follows_markup:
            self._give("content", "")

    def _reasoning(self) -> Step[None]:
        scanner, hold = self._scanner, self._held.append
        yield from scanner.space(hold)
        self._drop_markup()
        ends = [END_THINK, *markers_for(self._tools, "none")[:1]]
        while (yield from scanner.until(self._think, *ends)) not in (None, END_THINK):
            if (yield from self._call_ends_thought(ends[1])):
                break
        yield from scanner.accept(END_THINK, hold)
        self._drop_markup()

    def _call_ends_thought(self, marker: str) -> Step[bool]:
        """A thought may mention or draft a call. It is a real one if no closed thought and answer follow."""
        scanner = self._scanner
        call: list[str] = []
        closing: list[str] = []
        yield from scanner.accept(marker, call.append)
        yield from scanner.space(call.append)
        if (yield from scanner.sees("{")):
            yield from scanner.until(call.append, END_THINK)
            yield from scanner.accept(END_THINK, closing.append)
            yield from scanner.space(closing.append)
            if not (yield from scanner.peek()):
                scanner.put_back("".join(call))
                return True
        self._think("".join(call))
        scanner.put_back("".join(closing))
        return False

    def _hermes_call(self) -> Step[None]:
        scanner, hold = self._scanner, self._held.append
        yield from scanner.accept(CALL, hold)
        if (yield from self._call()):
            yield from scanner.space(hold)
            if (yield from scanner.accept(END_CALL, hold)):
                self._drop_markup()
        self._release()

    def _llama3_calls(self) -> Step[None]:
        scanner, hold = self._scanner, self._held.append
        while True:
            yield from scanner.space(hold)
            yield from scanner.accept(PYTHON_TAG, hold)
            if not (yield from self._call()):
                break
            yield from scanner.space(hold)
            if (yield from scanner.accept(";", hold)):
                yield from scanner.space(hold)
                if not (yield from scanner.peek()):
                    self._drop_markup()
        self._release()

    def _call(self) -> Step[bool]:
        """Reads a JSON object for as long as it looks like a call. Returns whether it was one."""
        scanner, hold = self._scanner, self._held.append
        name = arguments = None
        is_call = False
        separator = "{"
        while (yield from self._punctuation(separator)):
            separator = ","
            key = yield from self._string()
            if key is None or not (yield from self._punctuation(":")):
                return is_call
            if key == "name" and name is None:
                if not (name := (yield from self._string())):
                    return False
            elif key in ("arguments", "parameters") and arguments is None:
                if name and (yield from scanner.sees("{")):
                    self._begin_call(name)
                    yield from scanner.json_object(self._arguments)
                    is_call, arguments = True, ""
                elif (arguments := (yield from self._whole_arguments())) is None:
                    return False
            elif key != "type" or (yield from self._string()) != "function":
                return is_call
            if name and arguments is not None and not is_call:
                self._begin_call(name)
                self._arguments(arguments or "{}")
                is_call = True
        if not (yield from scanner.accept("}", hold)):
            return is_call
        if is_call:
            self._drop_markup()
        elif name and self._tools == "hermes":  # without the tags, {"name": "Ada"} is just an answer
            self._begin_call(name)
            self._arguments("{}")
            return True
        return is_call

    def _whole_arguments(self) -> Step[str | None]:
        """Arguments that cannot stream: they come before the name, or are quoted, or null."""
        start, hold = len(self._held), self._held.append
        if (yield from self._scanner.sees("{")):
            return "".join(self._held[start:]) if (yield from self._scanner.json_object(hold)) else None
        return "" if (yield from self._scanner.accept("null", hold)) else (yield from self._string())

    def _string(self) -> Step[str | None]:
        start = len(self._held)
        yield from self._scanner.json_string(self._held.append)
        try:
            value = json.loads("".join(self._held[start:]), strict=False)
            value.encode()  # an escape can spell half of a surrogate pair, which no reply could carry
        except ValueError:
            return None
        return value

    def _punctuation(self, mark: str) -> Step[bool]:
        yield from self._scanner.space(self._held.append)
        found = yield from self._scanner.accept(mark, self._held.append)
        yield from self._scanner.space(self._held.append)
        return found

    def _begin_call(self, name: str) -> None:
        self._drop_markup()
        self._name = name
        self._num_calls += 1

    def _arguments(self, text: str) -> None:
        if self._max_calls is None or self._num_calls <= self._max_calls:
            self._ready.append(((self._num_calls - 1, self._name), text))

    def _drop_markup(self) -> None:
        self._held.clear()
        self._follows_markup, self._num_begun = True, 0

    def _release(self) -> None:
        """What is held was no markup after all."""
        text = "".join(self._held)
        self._held.clear()
        self._content(text)

    def _think(self, text: str) -> None:
        self._say("reasoning", text)

    def _content(self, text: str) -> None:
        if self._follows_markup and not self._has_content:
            self._drop_markup()
            text = text.lstrip()
        if self._tools is None and text:  # no markup can follow, so space need not wait
            self._give("content", text)
        else:
            self._say("content", text)
        if text.strip():
            self._has_content, self._follows_markup = True, False

    def _say(self, part: _Prose, text: str) -> None:
        """Holds back closing space, which belongs to the markup if some follows."""
        if body := text.rstrip():
            self._give(part, body)
        if space := text[len(body) :]:
            self._held.append(space)

    def _give(self, part: _Prose, text: str) -> None:
        text = "".join(self._held) + text
        self._held.clear()
        if new := text[self._num_begun :]:
            self._ready.append((part, new))
        self._num_begun = max(self._num_begun - len(text), 0)


def markers_for(tools: ToolStyle | None, reasoning: ReasoningMode) -> list[str]:
    """Those that a parser with these settings looks for."""
    of_calls = {None: [], "hermes": [CALL, END_CALL], "llama3": [PYTHON_TAG]}[tools]
    return of_calls if reasoning == "none" else [*of_calls, THINK, END_THINK]


def _delta(part: _Part, text: str) -> Delta:
    if isinstance(part, tuple):
        return ToolCall(*part, text)
    return Reasoning(text) if part == "reasoning" else Content(text)
