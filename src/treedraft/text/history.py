"""Conversations as clients send them, put in the form that chat templates expect."""

import json
import re
import reprlib
from collections.abc import Mapping
from typing import Any

from treedraft import checks
from treedraft.errors import TreedraftError
from treedraft.text.style import Template, function_of, template_source

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")

_DEVELOPER = re.compile("""["']developer["']""")
_JOINS_ARGUMENTS = re.compile(r"""\[["']arguments["']\] *\+""")
# DeepSeek-V3's writes calls only where content is None, which transformers does not pass on.
_CALLS_NEED_NONE = re.compile(r"""assistant["'] and message\[["']content["']\] is none""")


def normalised(messages: Any, chat_template: Template) -> list[dict[str, Any]]:
    """Leaves the caller's messages as they are."""
    if not (isinstance(messages, list | tuple) and messages and all(map(_is_message, messages))):
        checks.refuse("A conversation", messages, 'a list of messages such as {"role": "user", "content": "Hi"}')
    source = template_source(chat_template)
    for name in ("function_call", "audio"):  # the template would drop them in silence
        if name not in source and any(message.get(name) is not None for message in messages):
            raise TreedraftError(f"A message has {name}, which the chat template has no place for. Leave it out.")
    for role in {message["role"] for message in messages}.difference(ROLES):
        if f'"{role}"' not in source and f"'{role}'" not in source:  # many templates drop such a message in silence
            checks.warn_once(
                f"A message has the role {reprlib.repr(role)}, which the chat template does not name, so the model "
                "may not see it. The usual roles are system, user and assistant."
            )
    knows_developer = _DEVELOPER.search(source) is not None
    cleaned = [_message(message, knows_developer) for message in messages]
    drops_calls = "tool_calls" not in source or _CALLS_NEED_NONE.search(source)
    if drops_calls and any("tool_calls" in message for message in cleaned):
        checks.warn_once("A message has tool_calls, which the chat template has no place for, so the model sees none.")
    if _JOINS_ARGUMENTS.search(source):  # to strings, as DeepSeek's templates do
        for call in (call for message in cleaned for call in message.get("tool_calls", ())):
            function = function_of(call)
            if not isinstance(function["arguments"], str):
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return cleaned


def _message(message: Mapping[str, Any], knows_developer: bool) -> dict[str, Any]:
    # Templates ask whether a key is there, not whether it holds anything.
    clean = {key: value for key, value in message.items() if value is not None}
    clean["content"] = _content(message)
    if clean["role"] == "developer" and not knows_developer:  # most templates would drop it in silence
        clean["role"] = "system"
    calls = clean.pop("tool_calls", ())
    if not isinstance(calls, list | tuple):
        checks.refuse("A message's tool_calls", calls, "a list")
    if calls:
        clean["tool_calls"] = [_call(call) for call in calls]
    if reasoning := clean.get("reasoning_content") or clean.get("reasoning"):
        if not isinstance(reasoning, str):
            checks.refuse("A message's reasoning", reasoning, "a string")
        clean["reasoning"] = clean["reasoning_content"] = reasoning
    return clean


def _content(message: Mapping[str, Any]) -> Any:
    """Given anything but a string, many templates fail, drop it or print its repr."""
    content, is_result = message.get("content"), message["role"] in ("tool", "ipython")
    if content is None and (is_result or message["role"] == "assistant"):
        return refusal if isinstance(refusal := message.get("refusal"), str) else ""
    if isinstance(content, list | tuple) and all(map(_is_text_part, content)):
        return "\n".join(part[part["type"]] for part in content)
    if isinstance(content, str) or is_result:  # templates write a tool's result as JSON
        return content
    checks.refuse("A message's content", content, 'a string or a list of parts such as {"type": "text", "text": "Hi"}')


def _call(call: Any) -> dict[str, Any]:
    function = function_of(call)
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        checks.refuse("A tool call", call, 'like {"type": "function", "function": {"name": "add", "arguments": "{}"}}')
    function = {**function, "arguments": _arguments(function.get("arguments"))}
    return {**call, "function": function} if "function" in call else function


def _arguments(arguments: Any) -> Any:
    if not isinstance(arguments, str | Mapping | None):
        checks.refuse("A tool call's arguments", arguments, "an object, or one as a JSON string")
    if not isinstance(arguments, str):
        return arguments or {}
    try:
        parsed = json.loads(arguments.strip() or "null")
    except (ValueError, RecursionError):
        return arguments  # the model's own broken call: refusing it would end the conversation for good
    return (parsed or {}) if isinstance(parsed, dict | None) else arguments


def _is_text_part(part: Any) -> bool:
    is_text = isinstance(part, Mapping) and part.get("type") in ("text", "refusal")
    return is_text and isinstance(part.get(part["type"]), str)


def _is_message(message: Any) -> bool:
    return (
        isinstance(message, Mapping)
        and isinstance(message.get("role"), str)
        and any(key in message for key in ("content", "tool_calls", "reasoning", "reasoning_content", "refusal"))
    )
