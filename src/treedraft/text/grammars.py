"""From schemas, regexes and tools to grammars, in llguidance's dialect of Lark."""

import functools
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from treedraft.engine.grammar import Vocabulary, after, error_of
from treedraft.errors import TreedraftError
from treedraft.params import SamplingParams
from treedraft.text.schemas import check_size, checked_schema
from treedraft.text.style import CALL, END_CALL, END_THINK, PYTHON_TAG, THINK, ReasoningMode, ToolStyle, function_of

MAX_REGEX_CHARS = 20_000

# Given any more room for whitespace, a model that wants to say something else pads its reply to the limit.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Forcing would spell out all the text that must follow, however long, for every mask.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_TEXT = "/(?s:.*)/"
_OPENING = {"hermes": CALL, "llama3": PYTHON_TAG}
_QUOTED_TOKENS = 8
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


class Grammars:
    """Makes values for `Request.grammar`. Each has been compiled once, so a bad one is refused before it runs."""

    def __init__(self, tokenizer: Any | None, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer, self._vocabulary = tokenizer, Vocabulary(tokenizer, vocab_size, eos_ids)
        self._error = functools.lru_cache(maxsize=32)(functools.partial(_compile_error, self._vocabulary))

    def for_params(self, params: SamplingParams, *, reasoning: ReasoningMode = "none") -> str | None:
        answer = _answer(params)
        return answer and self._grammar("json_schema" if params.regex is None else "regex", answer, reasoning)

    def for_tool_calls(
        self,
        tools: Sequence[Mapping[str, Any]],
        *,
        style: ToolStyle = "hermes",
        name: str | None = None,
        parallel: bool = True,
        reasoning: ReasoningMode = "none",
        otherwise: SamplingParams | None = None,
    ) -> str:
        """A reply made of calls: one, to the function `name`, or else to any of `tools`, whose form has been checked.

        `parallel` allows more than one where no function is named, except in Llama 3's style, which has only one.
        The reply may instead fit the schema or regex of `otherwise`.
        """
        rules = _call_rule([tool for tool in tools if name in (None, function_of(tool)["name"])], style)
        instead = f" | {answer}" if otherwise and (answer := _answer(otherwise)) else ""
        marker, block = self._marker(_OPENING[style]), self._block(style)
        if style == "llama3":
            return self._grammar("tools", f"{marker}? call{instead}\ncalls: call\n{rules}", reasoning, style)
        calls = rf'calls: block ("\n" {marker} block)*' if parallel and name is None else "calls: block"
        return self._grammar("tools", f"{marker} calls{instead}\n{calls}\n{block}\n{rules}", reasoning, style)

    def for_strict_tools(
        self, tools: Sequence[Mapping[str, Any]], style: ToolStyle, parallel: bool, reasoning: ReasoningMode
    ) -> str:
        """Free text, in which any call names one of `tools` and, if that one is strict, fits its schema."""
        prose = f"PROSE: /(?s:.+)/ & {_without(_OPENING[style])}"
        answer, calls = "opening calls | PROSE?", "calls: block"
        if style == "llama3":  # a call may start the answer without a marker, so prose must not look like one
            start = rf"/\s*(\{{|{THINK})/" if reasoning == "optional" else r"/\s*\{/"  # or hide a thought
            answer, prose = f"call | {answer}", f"{prose} & ~({start} {_TEXT})"
        elif parallel:
            calls += " (opening block)* PROSE?"
        loosened = [
            tool if is_strict(tool) else {"name": function_of(tool)["name"], "parameters": {}} for tool in tools
        ]
        opening = self._up_to("opening", "PROSE?", _OPENING[style])
        rules = answer, calls, self._block(style), opening, prose, _call_rule(loosened, style)
        return self._grammar("tools", "\n".join(rules), reasoning, style)

    def continued(self, grammar: str, written: str) -> str:
        """The grammar for the rest of a reply that starts with `written`, markers and all."""
        trie, matcher = self._vocabulary.trie, self._vocabulary.matcher(grammar)
        tokens = trie.tokenize_str(written, parse_special=True)
        if (num_fitting := matcher.try_consume_tokens(tokens)) < len(tokens):
            rest = trie.decode_str(tokens[num_fitting:][:_QUOTED_TOKENS])
            raise TreedraftError(
                f"The message to continue does not fit the schema, regex or tools, from {rest!r} on. "
                "Change it or cut it there. JSON may have no whitespace but one space after a comma or a colon."
            )
        return after(grammar, tokens)

    def _grammar(self, what: str, answer: str, reasoning: ReasoningMode, style: ToolStyle | None = None) -> str:
        """`answer` is the body of a rule, followed by any rules that it uses.

        With a `style`, one of those is `calls`: all that follows the first call's marker, which also ends a thought.
        """
        if reasoning == "none":
            grammar = f"start: {answer}"
        else:
            start = "thinking" if reasoning == "open" else f"{self._marker(THINK)} thinking | answer"
            thinking, text, rules = "thought gap? answer", _TEXT, [r"gap: /[ \n]{1,2}/"]
            if style is not None:
                thinking, text = f"{thinking} | cut_short calls", "THOUGHT"
                rules += (
                    self._up_to("cut_short", text, _OPENING[style]),
                    f"{text}: {_TEXT} & {_without(_OPENING[style])}",
                )
            rules += self._up_to("thought", text, END_THINK), f"thinking: {thinking}", f"answer: {answer}"
            grammar = "\n".join([f"start: {start}", *rules])
        grammar = _OPTIONS + grammar
        try:
            grammar.encode()
        except UnicodeEncodeError:
            raise TreedraftError(f"{what} is not valid Unicode. Save it as UTF-8.") from None
        if error := self._error(grammar):
            raise TreedraftError(f"{what} cannot be enforced: {error}")
        return grammar

    def _block(self, style: ToolStyle) -> str:
        """What follows a call's marker."""
        return "block: call" if style == "llama3" else rf'block: "\n" call "\n" {self._marker(END_CALL)}'

    def _up_to(self, rule: str, text: str, marker: str) -> str:
        """A rule for `text` and then the marker. If that is text too, the rule must end where it first can."""
        end = self._marker(marker)
        return f"{rule}{'[lazy]' if end == _literal(marker) else ''}: {text} {end}"

    def _marker(self, text: str) -> str:
        """llguidance gives most added tokens no text, so they can only be named by id."""
        trie = self._vocabulary.trie
        token = self._tokenizer.get_added_vocab().get(text)  # type: ignore[union-attr]  # `trie` has checked
        return f"<[{token}]>" if token is not None and trie.is_special_token(token) else _literal(text)


def is_strict(tool: Mapping[str, Any]) -> bool:
    return isinstance(function := function_of(tool), Mapping) and bool(function.get("strict"))


def _call_rule(tools: Sequence[Mapping[str, Any]], style: ToolStyle) -> str:
    key = "arguments" if style == "hermes" else "parameters"
    calls, size = [], 0
    for function in map(function_of, tools):
        # Each schema is a document of its own, so that its $refs keep their meaning.
        head = f'{{"name": {json.dumps(function["name"], ensure_ascii=False)}, "{key}": '
        calls.append(f'{_literal(head)} {_json(_arguments(function))} "}}"')
        size += len(calls[-1])
        check_size("tools", size)
    return "call: " + "\n    | ".join(calls)


def _compile_error(vocabulary: Vocabulary, grammar: str) -> str:
    matcher = vocabulary.matcher(grammar)
    matcher.compute_bitmask()  # some faults only show here
    return error_of(matcher)


def _answer(params: SamplingParams) -> str | None:
    if params.json_schema is not None:
        return _json(checked_schema("json_schema", params.json_schema))
    return params.regex and _regex(params.regex)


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


def _without(marker: str) -> str:
    return f"~({_TEXT} {_literal(marker)} {_TEXT})"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
