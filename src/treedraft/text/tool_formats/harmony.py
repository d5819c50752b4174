"""gpt-oss's Harmony. A header names a channel, and a call's also its recipient, before or after that:

<|channel|>analysis                                           a thought
<|channel|>commentary                                         a preamble: text for the user before a call
<|channel|>commentary to=functions.NAME <|constrain|>json     a call, which ends the reply
<|channel|>final                                              the answer
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treedraft.text.parts import Parts
from treedraft.text.scanner import Scanner, Step
from treedraft.text.schema.characters import bare_strings
from treedraft.text.tool_formats.addressed import (
    IN_NAME,
    MESSAGE,
    NEXT,
    START,
    TO,
    Addressed,
    Header,
    check_names,
    recipient,
)
from treedraft.text.tool_formats.base import Call, Messages
from treedraft.text.tool_formats.turns import as_system, described, with_text_first

_END, _CHANNEL, _CONSTRAIN = "<|end|>", "<|channel|>", "<|constrain|>"
_COMMENTARY, _FUNCTIONS = f"{_CHANNEL}commentary", "functions."
_ANALYSIS = re.compile(rf"{re.escape(_CHANNEL)}\s*analysis")
_QUOTED_RESULT = re.compile(r'(?<=to=assistant<\|channel\|>commentary<\|message\|>)"(?:[^"\\]|\\.)*+"(?=<\|end\|>)')


class Harmony(Addressed):
    name, aliases = "harmony", ("openai", "gpt-oss")
    markers, stops = (_END, START, MESSAGE, _CHANNEL, _CONSTRAIN), ("<|return|>", "<|call|>")
    end, gap, openers = _END, _END + NEXT, (_CHANNEL, TO, MESSAGE)
    thought, answer, preamble = (f"{_CHANNEL}{each}{MESSAGE}" for each in ("analysis", "final", "commentary"))
    fields = re.compile(
        rf"(\s*({TO}{IN_NAME}*|<\|channel\|>(analysis|commentary|final|[a-z]*)|<\|constrain\|>[a-z]*|json\b))*"
    )
    efforts = "low", "medium", "high"

    def fits(self, template: str) -> bool:
        return _CHANNEL in template and MESSAGE in template

    def header(self, text: str) -> Header:
        to = recipient(text)
        return Header(bool(_ANALYSIS.search(text)), "" if to in ("assistant", "user") else to.removeprefix(_FUNCTIONS))

    def call_starts(self, names: Sequence[str]) -> list[str]:
        return [_COMMENTARY]

    def grammar(self, names: Mapping[str, Sequence[str]], marker: Callable[[str], str], several: bool) -> str:
        check_names(name for each in names.values() for name in each)
        ways = []
        for rule, each in names.items():
            # The lexer cannot turn back, so all the text between two markers is one terminal.
            late = bare_strings(f"commentary {TO}{_FUNCTIONS}{name} " for name in each)
            early = bare_strings(f" {TO}{_FUNCTIONS}{name}" for name in each)
            header = f'{marker(_CHANNEL)} {late} | {early} {marker(_CHANNEL)} "commentary "'
            ways.append(f'({header}) {marker(_CONSTRAIN)}? "json" {marker(MESSAGE)} {rule}')
        return f"block: {' | '.join(ways)}"

    def written(self, calls: Sequence[Call]) -> str:
        texts = (f"{_COMMENTARY} {TO}{_FUNCTIONS}{each.name} {_CONSTRAIN}json{MESSAGE}{each.json}" for each in calls)
        return self.gap.join(texts)

    def shown_tools(self, tools: Sequence[Any]) -> list[Any]:
        return [described(tool, _with_text_defaults) for tool in tools]

    def shown_history(self, messages: Messages) -> Messages:
        """The template shows `thinking` until an answer follows, and has no place for a preamble but at its end."""
        messages = as_system(messages)
        answers = (at for at, each in enumerate(messages) if each["role"] == "assistant" and "tool_calls" not in each)
        num_answered = max(answers, default=0)
        return [*with_text_first(messages[:num_answered]), *map(self._with_thinking, messages[num_answered:])]

    def mended(self, prompt: str) -> str:
        """The template writes a tool's text as a JSON string, but OpenAI's own renderer writes it as it is."""
        prompt = prompt.replace(self.thought + self.gap + self.preamble, self.preamble)  # one that had no thought
        return _QUOTED_RESULT.sub(_unquoted, prompt)

    def _with_thinking(self, message: dict[str, Any]) -> dict[str, Any]:
        if "tool_calls" not in message:
            return message
        preamble = message["content"] and self.gap + self.preamble + message["content"]
        if not (thought := message.get("reasoning")):
            return message | {"content": preamble}  # which the template shows as a thought
        return message | {"thinking": thought + preamble, "content": ""}

    def _read_call(self, scanner: Scanner, parts: Parts, tool: str) -> Step[None]:
        parts.begin_call(tool)
        parts.arguments("")
        if (yield from scanner.sees("{")):
            yield from scanner.json_object(parts.arguments)
        else:  # such as code, for a built-in tool
            yield from scanner.until(parts.arguments, _END, NEXT)


def _unquoted(found: re.Match[str]) -> str:
    try:
        return str(json.loads(found[0]))
    except ValueError:  # it was no template's doing
        return found[0]


def _with_text_defaults(schema: Any) -> Any:
    """The template adds the default of an enum or a oneOf to a string."""
    if not isinstance(schema, Mapping) or not isinstance(properties := schema.get("properties"), Mapping):
        return schema

    def shown(each: Any) -> Any:
        is_added = isinstance(each, Mapping) and "default" in each and (each.get("enum") or each.get("oneOf"))
        if not is_added or isinstance(each["default"], str):
            return each
        return {**each, "default": json.dumps(each["default"], ensure_ascii=False)}

    return {**schema, "properties": {name: shown(each) for name, each in properties.items()}}
