"""How a model writes tool calls and reasoning, as told by its chat template."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from treedraft.common import checks
from treedraft.text.tool_formats.base import ToolFormat
from treedraft.text.tool_formats.registry import format_of
from treedraft.weights.tokenizer import Tokenizer

ReasoningMode = Literal["none", "optional", "open"]
"""Whether free text in a think block comes first: no, if the reply opens one, or since the prompt has."""
Template = str | Mapping[str, str] | None  # some tokenizers have several, by name

THINK, END_THINK = "<think>", "</think>"

_TAIL = 16  # tokens at the end of a prompt that are searched for a marker


class Style(NamedTuple):
    tools: ToolFormat | None
    reasoning: bool


def detect_style(chat_template: Template) -> Style:
    source = template_source(chat_template)
    return Style(format_of(source), THINK in source or END_THINK in source)


def reasoning_after(prompt: Sequence[int], tokenizer: Tokenizer | None) -> ReasoningMode:
    """By how the prompt ends, and else by whether the chat template knows of think blocks."""
    if tokenizer is None:
        return "none"
    tail = tokenizer.decode(list(prompt[-_TAIL:]), skip_special_tokens=False).rstrip()
    if tail.endswith(THINK):
        return "open"
    may_think = END_THINK in template_source(tokenizer.chat_template) and not tail.endswith(END_THINK)
    return "optional" if may_think else "none"


def special_tokens(tokenizer: Tokenizer | None) -> dict[int, str]:
    """Those that decoding drops, by token id."""
    added = {} if tokenizer is None else tokenizer.added_tokens_decoder
    return {token: each.content for token, each in added.items() if each.special}


def function_of(entry: Any) -> Any:
    """Of a tool or a call, which transformers takes with or without OpenAI's wrapper. None if it is no mapping."""
    return entry.get("function", entry) if isinstance(entry, Mapping) else None


def function_name(what: str, tool: Any) -> str:
    function = function_of(tool)
    if not isinstance(function, Mapping) or tool.get("type", "function") != "function":
        checks.refuse(what, tool, 'like {"type": "function", "function": {"name": "add"}}')
    if not isinstance(name := function.get("name"), str) or not name:
        checks.refuse(f"{what}'s name", name, "a non-empty string")
    return name


def template_source(chat_template: Template) -> str:
    return "\n".join(chat_template.values()) if isinstance(chat_template, Mapping) else chat_template or ""
