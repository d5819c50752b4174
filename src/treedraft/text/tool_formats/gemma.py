"""Gemma 4's calls, `<|tool_call>call:NAME{key:<|"|>text<|"|>,n:3}<tool_call|>`.

Arguments are JSON's values, with sorted bare keys, and strings that stand unescaped between two quote tokens.
"""

import functools
import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treedraft.text.parts import Parts
from treedraft.text.scanner import Scanner, Sink, Step
from treedraft.text.schema.lark import Lark, Unenforceable
from treedraft.text.schema.rules import Writer
from treedraft.text.schema.scalars import Scalars
from treedraft.text.schema.shapes import Shape
from treedraft.text.tool_formats.bare_values import PYTHON_WORDS, SCALARS
from treedraft.text.tool_formats.base import Call, MakeWriter, Messages
from treedraft.text.tool_formats.delimited import Delimited
from treedraft.text.tool_formats.turns import as_system, described, with_objects
from treedraft.text.tool_formats.xml_parameters import ANY_BYTES

_CALL, _END_CALL, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_NOT_IN_KEY = r':,{}\[\]<"'
_KEY = rf"[^{_NOT_IN_KEY}\s]([^{_NOT_IN_KEY}\n]*[^{_NOT_IN_KEY}\s])?"  # for Python's regexes and llguidance's alike
_IN_KEY, _IN_VALUE = re.compile(r"[^:,{}\[\]<]*"), re.compile(r"[^,{}\[\]<]*")
_SCALAR = re.compile("|".join(SCALARS.values()))
_EDGE = secrets.token_hex(16)  # on both sides of the text before a reply's calls, until the prompt is mended
_NEW_TURN, _THOUGHT = r"<turn\|>\n(?:<\|turn>model\n)?", r"<\|channel>(?:(?!<channel\|>).)*+<channel\|>"
_TEXT_FIRST = re.compile(rf"{_EDGE}(.*?){_EDGE}(?:(?:{_NEW_TURN})?({_THOUGHT})?(?={re.escape(_CALL)}))?", re.DOTALL)


class Gemma4(Delimited):
    name = "gemma4"
    markers, stops, call_start = (_CALL, _END_CALL, _QUOTE), ("<turn|>", "<|tool_response>"), "call:"
    head, tail, has_list, takes_raw_replies = (call_start,), (_END_CALL,), False, False

    def fits(self, template: str) -> bool:
        return _CALL in template

    def writer(self, marker: Callable[[str], str]) -> MakeWriter:
        return functools.partial(_Writer, marker(_QUOTE))

    def grammar(self, names: Mapping[str, Sequence[str]], marker: Callable[[str], str], several: bool) -> str:
        return f"block: {self._call_rule(names, marker)}"

    def written(self, calls: Sequence[Call]) -> str:
        return "".join(_CALL + self._call_text(call) for call in calls)

    def call_id(self, name: str, index: int) -> str:
        return f"call_{index}"  # the template names a result by it

    def shown_tools(self, tools: Sequence[Any]) -> list[Any]:
        return [*map(described, tools)]

    def shown_history(self, messages: Messages) -> Messages:
        """The template would put a reply's text after its results, and end the turn that the model must go on with."""
        return [part for each in with_objects(as_system(messages)) for part in _text_apart(each)]

    def mended(self, prompt: str) -> str:
        """The thought goes back before that text. Early templates end the turn after the text, too."""
        prompt = _TEXT_FIRST.sub(r"\2\1", prompt).replace(_EDGE, "")  # one is left if the template cut the text short
        return prompt.replace(f"<turn|>\n{_CALL}", _CALL)

    def _read_block(self, scanner: Scanner, parts: Parts) -> Step[None]:
        yield from self._read_call(scanner, parts)

    def _read_arguments(self, scanner: Scanner, sink: Sink) -> Step[None]:
        """Writes them as JSON, which does not parse if they were cut short. JSON's own strings are read too."""
        brackets: list[str] = []
        last = comma = ""
        while True:
            yield from scanner.space(lambda _: None)
            if not (first := (yield from scanner.peek())) or (yield from _sees_call_marker(scanner)):
                return
            is_key = brackets[-1:] == ["{"] and last in "{,"
            if first not in ",}]":
                sink(comma)  # so one before a closing bracket is dropped
            if first in ",{}[]" or (first == ":" and last == '"'):
                yield from scanner.accept(first, lambda _: None)
                sink({",": "", ":": ": "}.get(first, first))
                last = first
            else:
                yield from _read_scalar(scanner, sink, is_key)
                last = '"'
            comma = ", " if last == "," else ""
            if last in "{[":
                brackets.append(last)
            elif last in "}]":
                brackets.pop()
                if not brackets:
                    return

    def _arguments_text(self, call: Call) -> str:
        return call.arguments if isinstance(call.arguments, str) else _written(call.arguments)


def _text_apart(message: dict[str, Any]) -> Messages:
    """The thought stays with the calls, since most of the templates show it nowhere else."""
    if "tool_calls" not in message or not (text := message["content"].strip()):
        return [message]
    return [{"role": message["role"], "content": _EDGE + text + _EDGE}, message | {"content": ""}]


def _sees_call_marker(scanner: Scanner) -> Step[bool]:
    return (yield from scanner.sees(_END_CALL)) or (yield from scanner.sees(_CALL))


def _read_scalar(scanner: Scanner, sink: Sink, is_key: bool) -> Step[None]:
    """A bare word that is no number, boolean or null is a string that lacks its quotes."""
    if (yield from scanner.accept(_QUOTE, lambda _: sink('"'))):
        yield from scanner.until(lambda text: sink(json.dumps(text, ensure_ascii=False)[1:-1]), _QUOTE)
        yield from scanner.accept(_QUOTE, lambda _: sink('"'))
    elif (yield from scanner.sees('"')):
        yield from scanner.json_string(sink)
    else:
        pieces: list[str] = []
        if not (yield from scanner.accept("<", pieces.append)):
            yield from scanner.accept(":", pieces.append)
        yield from scanner.run(_IN_KEY if is_key else _IN_VALUE, pieces.append)
        word = "".join(pieces).strip()
        is_scalar = not is_key and _SCALAR.fullmatch(word)
        sink(PYTHON_WORDS.get(word, word) if is_scalar else json.dumps(word, ensure_ascii=False))


def _written(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_written(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_written, value))}]"
    return f"{_QUOTE}{value}{_QUOTE}" if isinstance(value, str) else json.dumps(value)


class _Writer(Writer):
    def __init__(self, quote: str, lark: Lark, scalars: Scalars, schema: dict[str, Any], is_strict: bool) -> None:
        """`quote` is in Lark: a token's id, or else text."""
        super().__init__(lark, Scalars(lark, is_bare=True), schema, is_strict)
        self._quote = quote

    def _text(self, shape: Shape) -> str | None:
        if not (string := super()._text(shape)):
            return None
        text = f"({string} & ~({ANY_BYTES} {json.dumps(_QUOTE)} {ANY_BYTES}))"
        terminal = self._lark.terminal if string == self._scalars.any_string else self._lark.if_possible
        if self._quote == json.dumps(_QUOTE):  # the lexer could not turn back from the start of a closing one
            return terminal(f"{self._quote} {text} {self._quote}")
        return (name := terminal(text)) and f"{self._quote} {name} {self._quote}"

    def _in_order(self, shape: Shape) -> list[str]:
        for name in shape.names:
            if not re.fullmatch(_KEY, name):
                raise Unenforceable(
                    f"the name {name[:60]!r} cannot stand without quotes. "
                    'Give one without a colon, a comma, brackets, <, " or space at its ends.'
                )
        return sorted(shape.names, key=str.lower)  # as the template shows them

    def _other_properties(self, shape: Shape, keys: str | None, patterns: dict[str, str]) -> str | None:
        terminal = self._lark.terminal if keys == self._scalars.any_string else self._lark.if_possible
        return super()._other_properties(shape, keys and terminal(f"{keys} & /{_KEY}/"), patterns)
