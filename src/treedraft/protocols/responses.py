"""/v1/responses, without stored state: a client sends the whole conversation each time."""

import itertools
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field

from treedraft.common import checks
from treedraft.errors import TreedraftError
from treedraft.protocols import translation
from treedraft.protocols.base import WireFormat
from treedraft.protocols.blocks import Block, BlockWriter, Events
from treedraft.protocols.bodies import MAX_TOOLS, ChatBody
from treedraft.protocols.chat import ChatChoice, chat_choices
from treedraft.protocols.errors import ApiError, validated
from treedraft.protocols.model import ServedModel
from treedraft.protocols.translation import Conversation, Objects, OwnFields, objects, string, text_of, unsupported
from treedraft.protocols.writing import MOST_DEPTH, Echo, Json, is_writable
from treedraft.text.deltas import Content, Reasoning, ToolCall

_STATE = ("previous_response_id", "conversation", "prompt")
_NO_STATE = "Nothing is stored, so send the whole conversation as input"
_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "tool_search")
_ITEMS = ("message", "reasoning", "function_call", "function_call_output")
_TEXTS = ("input_text", "output_text", "text", "refusal")
# The prefix of an item's id, and of the names of the events for its text.
_NAMES = {
    Reasoning: ("rs", "response.reasoning_text"),
    Content: ("msg", "response.output_text"),
    ToolCall: ("fc", "response.function_call_arguments"),
}


class ResponsesBody(OwnFields):
    input: str | Objects
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Objects = Field(default=[])
    tool_choice: str | dict[str, Any] = "auto"
    text: dict[str, Any] = Field(default={})
    reasoning: dict[str, Any] = Field(default={})  # the whole thought is given, whatever summary is asked for
    include: list[str] = Field(default=[], fail_fast=True)
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    max_tool_calls: int | None = None  # of hosted tools, and none is ever called
    stream_options: dict[str, Any] | None = None
    client_metadata: dict[str, Any] | None = None


class Responses(WireFormat):
    path, schema = "/v1/responses", ResponsesBody
    body: ChatBody

    def __init__(self, fields: Json) -> None:
        for name in filter(fields.get, _STATE):
            raise unsupported(name, _NO_STATE)
        self.own = own = validated(ResponsesBody, fields)
        if "message.output_text.logprobs" in own.include:
            raise unsupported("logprobs", "Use /v1/chat/completions")
        for name in ("tools", "tool_choice", "metadata"):  # the reply repeats them
            if not is_writable(fields.get(name)):
                raise TreedraftError(f"{name} holds a number that is not finite, or is over {MOST_DEPTH} levels deep.")
        self.callees: dict[str, Json] = {}  # a call's name and namespace, by the name that the model sees
        functions = (function for tool in own.tools for function in self._functions(tool))
        if len(tools := list(itertools.islice(functions, MAX_TOOLS + 1))) > MAX_TOOLS:  # each costs more than its text
            raise ApiError(400, f"tools is over the limit of {MAX_TOOLS} tools.", code="over_limit", param="tools")
        self.body = own.as_chat(
            messages=_messages(own),
            tools=tools,
            tool_choice=_tool_choice(own.tool_choice),
            max_tokens=own.max_output_tokens,
            response_format=_format(own.text.get("format")),
            verbosity=own.text.get("verbosity"),
            reasoning_effort=own.reasoning.get("effort"),
        )

    def choices(self, model: ServedModel) -> list[ChatChoice]:
        return chat_choices(model, self.body)

    def writer(self, model: ServedModel, choices: Sequence[ChatChoice]) -> "_Writer":
        return _Writer(model, choices[0], self)

    def _functions(self, tool: Json) -> Iterator[Json]:
        if translation.is_hosted(tool.get("type"), _HOSTED):
            return
        if checks.choice("A tool's type", tool.get("type"), ("function", "namespace")) == "function":
            yield self._function(tool, {})
            return
        namespace, about = {"namespace": string("A namespace", tool, "name")}, tool.get("description")
        for index, member in enumerate(objects("A namespace's tools", tool.get("tools"))):
            checks.choice("The type of a namespace's tool", member.get("type"), ("function",))
            if about and index == 0:  # templates have no place for it, and once is enough
                member = member | {"description": f"{about}\n\n{member.get('description') or ''}".rstrip()}
            yield self._function(member, namespace)

    def _function(self, tool: Json, namespace: Json) -> Json:
        callee = {"name": string("A tool", tool, "name")} | namespace
        if self.callees.setdefault(name := _flat_name("A tool", callee), callee) != callee:
            raise TreedraftError(f"Two tools would both be shown to the model as {name[:200]!r}. Rename one.")
        return translation.function_tool(name, tool.get("description"), tool.get("parameters"), tool.get("strict"))


def _flat_name(what: str, callee: Json) -> str:
    name = string(what, callee, "name")
    if not callee.get("namespace"):
        return name
    if len(namespace := string(what, callee, "namespace")) > 256:  # it is repeated for each of its tools
        raise TreedraftError("A namespace's name is over the limit of 256 characters.")
    return f"{namespace.rstrip('_')}__{name}"


def _messages(own: ResponsesBody) -> list[Json]:
    conversation = Conversation()
    if own.instructions:
        conversation.say("system", own.instructions)
    for item in [{"role": "user", "content": own.input}] if isinstance(own.input, str) else own.input:
        if item.get("type") == "item_reference":
            raise unsupported("item_reference", _NO_STATE)
        match checks.choice("An input item's type", item.get("type") or "message", _ITEMS):
            case "message":
                role = checks.choice("A message's role", item.get("role"), ("system", "developer", "user", "assistant"))
                text = text_of("A message's content", item.get("content"), _TEXTS)
                conversation.say(role, text)
            case "reasoning":
                parts = item.get("content") or item.get("summary") or ""
                conversation.think(text_of("A reasoning item", parts, ("reasoning_text", "summary_text", "text")))
            case "function_call":
                conversation.call(string("A call", item, "call_id"), _flat_name("A call", item), item.get("arguments"))
            case _:
                output = text_of("A call's output", item.get("output"), _TEXTS)
                conversation.result(string("A call's output", item, "call_id"), output)
    return conversation.messages()


def _tool_choice(choice: str | Json) -> str | Json:
    def named(callee: Json) -> Json:
        return {"type": "function", "function": {"name": _flat_name("tool_choice", callee)}}

    if isinstance(choice, str):
        return choice
    if checks.choice("tool_choice.type", choice.get("type"), ("function", "allowed_tools")) == "function":
        return named(choice)
    listed = objects("tool_choice.tools", choice.get("tools"))
    tools = [named(each) for each in listed if not translation.is_hosted(each.get("type"), _HOSTED)]
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode"), "tools": tools}}


def _format(wanted: Any) -> Json | None:
    if wanted is None:
        return None
    if not isinstance(wanted, dict):
        checks.refuse("text.format", wanted, 'like {"type": "json_schema", "name": "answer", "schema": {...}}')
    kind = checks.choice("text.format.type", wanted.get("type"), ("text", "json_object", "json_schema"))
    return translation.schema_format("text.format", wanted) if kind == "json_schema" else {"type": kind}


class _Writer(BlockWriter):
    def __init__(self, model: ServedModel, choice: ChatChoice, request: Responses) -> None:
        super().__init__(model, choice)
        own, body, params = request.own, request.body, self._request.params
        self._callees, self._numbers = request.callees, itertools.count()
        self._head = {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model or model.name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "instructions": Echo(own.instructions),
            "max_output_tokens": own.max_output_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tools": Echo(own.tools),
            "tool_choice": Echo(own.tool_choice),
            "parallel_tool_calls": body.parallel_tool_calls,
            "metadata": Echo((body.model_extra or {}).get("metadata")),
            "store": False,
        }

    def _reply(self, usage: Json) -> Json:
        counts = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens()},
            "total_tokens": usage["total_tokens"],
        }
        reply = self._head | {"status": "completed", "output": list(map(self._item, self._blocks)), "usage": counts}
        if self._request.finish_reason == "length":
            reply |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return reply | self._choice.about_sample()

    def _waited(self) -> Events:
        yield from self._start_once()
        yield self._event("response.in_progress", response=self._head)

    def _started(self) -> Events:
        yield self._event("response.created", response=self._head)
        yield self._event("response.in_progress", response=self._head)

    def _opened(self, block: Block) -> Events:
        item = self._item(block) | {"status": "in_progress"}
        parts, item = item.get("content", ()), item | ({"content": []} if "content" in item else {})
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        for part in parts:
            yield self._event("response.content_part.added", **_place(block), part=part)

    def _grew(self, block: Block, piece: str) -> Json:
        return self._text_event(block, "delta", delta=piece)

    def _closed(self, block: Block) -> Events:
        item = self._item(block)
        whole = {"text": block.text} if "content" in item else {"name": item["name"], "arguments": block.text}
        yield self._text_event(block, "done", **whole)
        for part in item.get("content", ()):
            yield self._event("response.content_part.done", **_place(block), part=part)
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def _ended(self, usage: Json) -> Events:
        reply = self._reply(usage)
        yield self._event(f"response.{reply['status']}", response=reply)

    def _failed(self, error: ApiError) -> Events:
        fields = error.body["error"]
        yield self._event("error", code=fields["code"], message=error.detail, param=fields["param"], error=fields)
        cause = {"code": "invalid_prompt" if error.status_code < 500 else "server_error", "message": error.detail}
        yield self._event("response.failed", response=self._head | {"status": "failed", "error": cause})

    def _item(self, block: Block) -> Json:
        is_cut = block is self._blocks[-1] and self._request.finish_reason == "length"
        first, item = block.first, {"id": _item_id(block), "status": "incomplete" if is_cut else "completed"}
        if isinstance(first, ToolCall):
            call = {"type": "function_call", "call_id": f"call_{block.call_id}", "arguments": block.text}
            return item | call | self._callees.get(first.name, {"name": first.name})
        if isinstance(first, Reasoning):
            part: Json = {"type": "reasoning_text", "text": block.text}
            return item | {"type": "reasoning", "summary": [], "content": [part]}
        part = {"type": "output_text", "text": block.text, "annotations": []}
        return item | {"type": "message", "role": "assistant", "content": [part]}

    def _text_event(self, block: Block, stage: str, **fields: Any) -> Json:
        if isinstance(block.first, Content):
            fields["logprobs"] = []
        return self._event(f"{_NAMES[type(block.first)][1]}.{stage}", **_place(block), **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}


def _item_id(block: Block) -> str:
    return f"{_NAMES[type(block.first)][0]}_{block.id}"


def _place(block: Block) -> Json:
    place = {"item_id": _item_id(block), "output_index": block.index}
    return place if isinstance(block.first, ToolCall) else place | {"content_index": 0}
