"""From schemas, regexes and tools to grammars, in llguidance's dialect of Lark."""

import functools
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, get_args

from treedraft import checks
from treedraft.engine.grammar import Vocabulary, error_of
from treedraft.errors import TreedraftError
from treedraft.params import SamplingParams
from treedraft.text.schemas import check_size, checked_schema

Reasoning = Literal["none", "optional", "open"]
"""Whether free text in a think block comes first: no, if the reply opens one, or since the prompt has."""
ToolStyle = Literal["hermes", "llama3"]

MAX_REGEX_CHARS = 20_000

_THINK, _END_THINK = "<think>", "</think>"
_TAIL = 16  # tokens at the end of a prompt that are searched for those
# Given any more room for whitespace, a model that wants to say something else pads its reply to the limit.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Forcing would spell out all the text that must follow, however long, for every mask.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


class Grammars:
    """Makes values for `Request.grammar`. Each has been compiled once, so a bad one is refused before it runs."""

    def __init__(self, tokenizer: Any | None, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer, self._vocabulary = tokenizer, Vocabulary(tokenizer, vocab_size, eos_ids)
        self._error = functools.lru_cache(maxsize=32)(functools.partial(_compile_error, self._vocabulary))

    def for_params(self, params: SamplingParams, *, reasoning: Reasoning = "none") -> str | None:
        answer = _answer(params)
        return answer and self._grammar("json_schema" if params.regex is None else "regex", answer, reasoning)

    def for_tool_calls(
        self,
        tools: Sequence[Mapping[str, Any]],
        *,
        style: ToolStyle = "hermes",
        name: str | None = None,
        parallel: bool = True,
        reasoning: Reasoning = "none",
        otherwise: SamplingParams | None = None,
    ) -> str:
        """A reply made of calls: one, to the function `name`, or else to any of OpenAI-style `tools`.

        `parallel` allows more than one where no function is named, except in Llama 3's style, which has only one.
        The reply may instead fit the schema or regex of `otherwise`.
        """
        key = "arguments" if checks.choice("style", style, get_args(ToolStyle)) == "hermes" else "parameters"
        functions = [function for function in _functions(tools) if name in (None, function["name"])]
        if not functions:
            checks.refuse("tool_choice", name, "the name of a function in tools")
        calls, size = [], 0
        for function in functions:
            # Each schema is a document of its own, so that its $refs keep their meaning.
            head = f'{{"name": {json.dumps(function["name"], ensure_ascii=False)}, "{key}": '
            calls.append(f'{_literal(head)} {_json(_arguments(function))} "}}"')
            size += len(calls[-1])
            check_size("tools", size)
        rules = "call: " + "\n    | ".join(calls)
        instead = f" | {answer}" if otherwise and (answer := _answer(otherwise)) else ""
        if style == "llama3":
            return self._grammar("tools", f"call{instead}\n{rules}", reasoning)
        block = rf'block: {self._marker("<tool_call>")} "\n" call "\n" {self._marker("</tool_call>")}'
        blocks = r'block ("\n" block)*' if parallel and name is None else "block"
        return self._grammar("tools", f"{blocks}{instead}\n{block}\n{rules}", reasoning)

    def reasoning_after(self, prompt: Sequence[int]) -> Reasoning:
        """By how the prompt ends, and else by whether the chat template knows of think blocks."""
        if self._tokenizer is None:
            return "none"
        tail = self._tokenizer.decode(list(prompt[-_TAIL:]), skip_special_tokens=False).rstrip()
        if tail.endswith(_THINK):
            return "open"
        may_think = _END_THINK in str(self._tokenizer.chat_template) and not tail.endswith(_END_THINK)
        return "optional" if may_think else "none"

    def _grammar(self, what: str, answer: str, reasoning: Reasoning) -> str:
        """`answer` is the body of a rule, followed by any rules that it uses."""
        if checks.choice("reasoning", reasoning, get_args(Reasoning)) == "none":
            grammar = f"start: {answer}"
        else:
            start = "thought gap?" if reasoning == "open" else f"({self._marker(_THINK)} thought gap?)?"
            end = self._marker(_END_THINK)
            thought = f"thought[lazy]: TEXT {end}" if end == _literal(_END_THINK) else f"thought: TEXT {end}"
            rules = f"start: {start} answer", thought, "TEXT: /(?s:.*)/", r"gap: /[ \n]{1,2}/", f"answer: {answer}"
            grammar = "\n".join(rules)
        grammar = _OPTIONS + grammar
        try:
            grammar.encode()
        except UnicodeEncodeError:
            raise TreedraftError(f"{what} is not valid Unicode. Save it as UTF-8.") from None
        if error := self._error(grammar):
            raise TreedraftError(f"{what} cannot be enforced: {error}")
        return grammar

    def _marker(self, text: str) -> str:
        """llguidance gives most added tokens no text, so they can only be named by id."""
        trie = self._vocabulary.trie
        token = self._tokenizer.get_added_vocab().get(text)  # type: ignore[union-attr]  # `trie` has checked
        return f"<[{token}]>" if token is not None and trie.is_special_token(token) else _literal(text)


def _compile_error(vocabulary: Vocabulary, grammar: str) -> str:
    matcher = vocabulary.matcher(grammar)
    matcher.compute_bitmask()  # some faults only show here
    return error_of(matcher)


def _answer(params: SamplingParams) -> str | None:
    if params.json_schema is not None:
        return _json(checked_schema("json_schema", params.json_schema))
    return params.regex and _regex(params.regex)


def _functions(tools: Any) -> list[Mapping[str, Any]]:
    if isinstance(tools, list | tuple) and tools and all(isinstance(tool, Mapping) for tool in tools):
        functions = [tool.get("function", tool) for tool in tools]
        if all(isinstance(each, Mapping) and isinstance(each.get("name"), str) for each in functions):
            return functions
    checks.refuse("tools", tools, 'a list of tools such as {"type": "function", "function": {"name": "f"}}')


def _arguments(function: Mapping[str, Any]) -> dict[str, Any]:
    if function.get("parameters") is None:
        return _NO_ARGUMENTS
    return {"type": "object"} | checked_schema(f"The schema of the tool {function['name']!r}", function["parameters"])


def _json(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_OPTIONS}, ensure_ascii=False)


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    if len(pattern) > MAX_REGEX_CHARS:
        raise TreedraftError(f"regex is over the limit of {MAX_REGEX_CHARS:,} characters. Shorten it.")
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would let it pass
        raise TreedraftError("regex ends in a lone backslash. Double it, or leave it out.")
    try:
        return f"/{regex_to_lark(pattern, 'dw')}/"  # \d and \w are ASCII, as in a schema's patterns
    except UnicodeEncodeError:
        raise TreedraftError("regex is not valid Unicode. Save it as UTF-8.") from None


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
