"""What a line asks for. Every field is used, refused or named in a warning."""

import difflib
import json
import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from treedraft import checks
from treedraft.cli.batch import settings
from treedraft.cli.batch.prompt_file import Line
from treedraft.cli.replies import opening
from treedraft.errors import TreedraftError
from treedraft.params import SamplingParams

logger = logging.getLogger(__name__)

_URLS = {"/v1/chat/completions": "messages", "/v1/completions": "prompt"}
_CHAT = frozenset({"tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs"})
_KNOWN = settings.NAMES | _CHAT | {"prompt", "messages", "system", "model"}
_HARMLESS = frozenset({"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"})
_LACKING = {  # with the value that asks for nothing
    "stream": False,
    "echo": False,
    "best_of": 1,
    "suffix": "",
    "modalities": ["text"],
    **dict.fromkeys(["audio", "functions", "function_call", "reasoning_effort", "verbosity", "web_search_options"]),
}
_MOST_WARNINGS = 100
_MOST_DEPTH = 200


@dataclass
class Row:
    line: Line
    params: SamplingParams
    custom_id: str | int | None = None
    is_openai: bool = False
    prompt: Any = None  # text or token ids to continue, unless there are messages
    messages: Any = None
    tools: list[Any] | None = None
    parses_calls: bool = False
    max_calls: int | None = None
    template_kwargs: Any = None
    extra: dict[str, Any] = field(default_factory=dict)


@dataclass
class RowReader:
    """Holds what the command line says of every row."""

    model: str
    is_json: bool
    raw: bool
    system: str | None
    fate_of_extras: str = 'only copied to "extra"'
    _warned: set[str] = field(default_factory=set)

    def fill(self, row: Row) -> None:
        """In place, so that a row that is refused still has its `custom_id`."""
        text = row.line.checked_text()
        fields = _parse(text) if self.is_json else {"prompt": text}
        if not isinstance(custom_id := fields.pop("custom_id", None), str | int | None):
            checks.refuse("custom_id", custom_id, "a string or an integer")
        row.custom_id, row.is_openai = custom_id, "body" in fields and not fields.keys() & {"prompt", "messages"}
        request = _body(fields) if row.is_openai else fields
        for name, neutral in _LACKING.items():
            if request.pop(name, neutral) != neutral:
                raise TreedraftError(f"{name} is not supported in a batch. Leave it out.")
        self._prompt(row, request)
        _tools(row, request)
        given = {name: request.pop(name) for name in settings.NAMES & request.keys()}
        row.params = settings.sampling_params(given, row.params)
        if (model := request.pop("model", self.model)) != self.model:
            self._warn(row, "model", f"names the model {model}. Every row runs on {self.model}.")
        if row.is_openai:
            for name in request:
                if name not in _HARMLESS:
                    raise TreedraftError(f"The body has an unknown field, {name}.{_hint(name) or ' Leave it out.'}")
                self._warn(row, name, f"has {name}, which has no effect here.")
        row.extra = fields
        for name in fields:
            self._warn(row, name, f"has {name}, which is no setting and is {self.fate_of_extras}.{_hint(name)}")

    def _prompt(self, row: Row, request: dict[str, Any]) -> None:
        prompt, messages, system = (request.pop(name, None) for name in ("prompt", "messages", "system"))
        if (prompt is None) == (messages is None):
            raise TreedraftError('A row needs exactly one of "prompt", "messages" and "body".')
        if isinstance(prompt, list) and any(isinstance(each, str | list | dict) for each in prompt):
            checks.refuse("prompt", prompt, "one string or one list of token ids")
        if prompt == "":
            raise TreedraftError("The prompt is empty. Give at least one token.")
        if isinstance(prompt, str) and not self.raw and not row.is_openai:
            messages = [{"role": "user", "content": prompt}]
        if messages is None:
            if system is not None or self.system is not None:
                raise TreedraftError("This prompt is continued as it is, so it has no place for a system message.")
            row.prompt = prompt
            return
        match messages:
            case [{"role": "system" | "developer"}, *_]:
                if system is not None:
                    raise TreedraftError('The system message is given twice, in "system" and in "messages". Give one.')
            case [_, *_]:
                messages = [*opening(self.system if system is None else system), *messages]
        row.messages = messages

    def _warn(self, row: Row, name: str, message: str) -> None:
        if name not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(name)
            logger.warning("Line %d %s", row.line.number, message)


def _parse(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text, object_pairs_hook=_object, strict=False)
    except TreedraftError:
        raise
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise TreedraftError(f"The line is not valid JSON ({cause} at character {error.pos + 1}).") from None
    except (ValueError, RecursionError):
        raise TreedraftError("The line's JSON is nested too deeply, or has too long a number.") from None
    if _depth(value) > _MOST_DEPTH:  # it could be read, but perhaps not written back
        raise TreedraftError(f"The line's JSON is nested too deeply, with over {_MOST_DEPTH} levels.")
    return _without_nulls("A row", value)


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each.values() if isinstance(each, dict) else each for each in level if type(each) in (dict, list)]:
        depth, level = depth + 1, [child for children in level for child in children]
    return depth


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise TreedraftError(f"The key {key} is given twice. Give it once.")
    return value


def _without_nulls(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        checks.refuse(name, value, 'an object such as {"prompt": "Hi"}')
    return {key: each for key, each in value.items() if each is not None}


def _body(fields: dict[str, Any]) -> dict[str, Any]:
    body = _without_nulls("body", fields.pop("body"))
    checks.choice("method", fields.pop("method", "POST"), ["POST"])
    if "url" in fields and (needed := _URLS[checks.choice("url", fields.pop("url"), _URLS)]) not in body:
        raise TreedraftError(f'A body for this url needs "{needed}".')
    if misplaced := _KNOWN & fields.keys():
        raise TreedraftError(f"{min(misplaced)} is outside the body. Move it in.")
    return body


def _tools(row: Row, request: dict[str, Any]) -> None:
    if row.messages is None and (misplaced := _CHAT & request.keys()):
        raise TreedraftError(f"{min(misplaced)} needs a conversation, and this prompt is continued as it is.")
    row.template_kwargs, row.tools = request.pop("chat_template_kwargs", None), request.pop("tools", None)
    if not isinstance(row.tools, list | None):
        checks.refuse("tools", row.tools, "a list")
    choice = checks.choice("In a batch, tool_choice", request.pop("tool_choice", "auto"), ["auto", "none"])
    row.parses_calls = bool(row.tools) and choice == "auto"
    row.max_calls = None if checks.flag("parallel_tool_calls", request.pop("parallel_tool_calls", True)) else 1


def _hint(name: str) -> str:
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, _KNOWN, 1, 0.8))
