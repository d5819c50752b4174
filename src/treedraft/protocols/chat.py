"""/v1/chat/completions."""

from collections.abc import Sequence
from typing import Any

from treedraft.common import checks
from treedraft.errors import TreedraftError
from treedraft.protocols import logprobs
from treedraft.protocols.base import WireFormat
from treedraft.protocols.bodies import ChatBody
from treedraft.protocols.choices import Choice
from treedraft.protocols.chunks import ChunkWriter
from treedraft.protocols.errors import validated
from treedraft.protocols.model import ServedModel
from treedraft.text.deltas import Delta, ToolCall, join
from treedraft.text.message import MessageParser, markers_for
from treedraft.text.processor import Job
from treedraft.text.prompts import ChatPrompt, Encoder
from treedraft.text.style import function_name, function_of
from treedraft.text.tool_formats.base import ToolFormat
from treedraft.text.tool_formats.registry import DEFAULT_FORMAT, NO_KNOWN_CALLS


class Chat(WireFormat):
    path, schema = "/v1/chat/completions", ChatBody
    body: ChatBody

    def __init__(self, fields: dict[str, Any]) -> None:
        self.body = validated(ChatBody, fields)

    def choices(self, model: ServedModel) -> list["ChatChoice"]:
        return chat_choices(model, self.body)

    def writer(self, model: ServedModel, choices: Sequence[Choice]) -> ChunkWriter:
        kind = "chat.completion.chunk" if self.body.stream else "chat.completion"
        return ChunkWriter("chatcmpl", kind, self.body.model or model.name, self.body, choices)


def chat_prompt(model: ServedModel, body: ChatBody, encoder: Encoder) -> ChatPrompt:
    return _prompt(model, body, encoder, _tool_choice(body)[0])


def _prompt(model: ServedModel, body: ChatBody, encoder: Encoder, tools: list[dict[str, Any]]) -> ChatPrompt:
    settings = _template_kwargs(model, body)
    return encoder.conversation(
        body.messages, tools, settings, add_special_tokens=body.add_special_tokens, style=model.style
    )


def chat_choices(model: ServedModel, body: ChatBody) -> list["ChatChoice"]:
    must_cut = model.reasons and model.efforts.must_cut(body.reasoning_effort)
    params = body.params(model.defaults | ({"thinking_token_budget": 0} if must_cut else {}))
    tools, must_call, name = _tool_choice(body)
    prompt = _prompt(model, body, model.processor.encoder_for(params), tools)
    style, parallel, grammar = _tool_style(model, must_call) if tools else None, body.parallel_tool_calls, None
    prompt.tool_style = style or prompt.tool_style
    if style is not None and (must_call or params.has_grammar):
        params.check_beside_grammar("tool_choice")
        otherwise = None if must_call else params
        grammar = model.processor.grammars.for_tool_calls(
            tools,
            style=style,
            name=name,
            parallel=parallel,
            reasoning=prompt.reasoning,
            think=prompt.think,
            otherwise=otherwise,
        )
    reasoning, max_calls = prompt.expected_reasoning, None if parallel else 1
    jobs = model.processor.samples(prompt, params, grammar, markers_for(style, reasoning, prompt.think), parallel)
    style = style and style.for_tools([function_of(tool) for tool in tools])
    is_enforced = jobs[0].request.grammar is not None and prompt.reasoning != "none"
    settings = style, reasoning, max_calls, prompt.begun, prompt.think, is_enforced
    return [ChatChoice(index, job, body, model.spellings, MessageParser(*settings)) for index, job in enumerate(jobs)]


def _template_kwargs(model: ServedModel, body: ChatBody) -> dict[str, Any]:
    """The request's own variables overrule its effort, and that the server's defaults."""
    given = body.template_kwargs
    if body.reasoning_effort is None:
        return model.template_defaults | given
    del given["reasoning_effort"]
    return model.template_defaults | model.efforts.variables(body.reasoning_effort) | given


def _tool_choice(body: ChatBody) -> tuple[list[dict[str, Any]], bool, str | None]:
    """The tools that the model is shown, whether it must call one, and the name of that one if it is given."""
    names, choice = [function_name("A tool", tool) for tool in body.tools], body.tool_choice
    if choice in ("auto", "none"):
        return body.tools if choice == "auto" else [], False, None
    if not names:
        checks.refuse("tool_choice", choice, '"auto" or "none" when there are no tools')
    if isinstance(choice, str):
        checks.choice("tool_choice", choice, ("auto", "none", "required"))
        return body.tools, True, None
    if choice.get("type") == "allowed_tools":
        return *_allowed_tools(choice.get("allowed_tools"), dict(zip(names, body.tools, strict=True))), None
    return body.tools, True, checks.choice("tool_choice's name", function_name("tool_choice", choice), names)


def _allowed_tools(allowed: Any, tools: dict[str, dict[str, Any]]) -> tuple[list[dict[str, Any]], bool]:
    """The model is shown only these, since nothing else keeps free text from calling the others."""
    if not isinstance(allowed, dict) or not isinstance(listed := allowed.get("tools"), list) or not listed:
        checks.refuse("tool_choice.allowed_tools", allowed, 'like {"mode": "auto", "tools": [...]}, with a tool')
    mode = checks.choice("tool_choice.allowed_tools.mode", allowed.get("mode"), ("auto", "required"))
    names = {checks.choice("An allowed tool's name", function_name("An allowed tool", each), tools) for each in listed}
    return [tool for name, tool in tools.items() if name in names], mode == "required"


def _tool_style(model: ServedModel, must_call: bool) -> ToolFormat | None:
    if must_call:
        return model.tool_style or model.style.think.messages or DEFAULT_FORMAT
    if model.tool_style is None and model.parses_tools:
        raise TreedraftError(
            f"The chat template of {model.name} has {NO_KNOWN_CALLS}. "
            'Set tool_choice to "required" or to a function, or give the server a --tool-call-parser.'
        )
    return model.tool_style


class ChatChoice(Choice):
    def __init__(
        self, index: int, job: Job, body: ChatBody, spellings: logprobs.Spellings, parser: MessageParser
    ) -> None:
        super().__init__(index, job, body, spellings)
        self._parser, self._num_calls = parser, 0

    def deltas(self) -> list[Delta]:
        """What is new of the message, for a format that writes it itself and never calls `take`."""
        if self._is_over:
            return []
        self._is_over = self.job.request.finish_reason is not None
        return self._parsed(self._new_text())

    def about_sample(self) -> dict[str, Any]:
        """The fields that such a format adds to its finished reply."""
        tokens = {"token_ids": self._output(0)} if self._body.return_token_ids else {}
        return self._about_run() | self.about_prompt() | tokens

    def _parsed(self, text: str) -> list[Delta]:
        deltas = self._parser.feed(text)
        return deltas if self.job.request.finish_reason is None else deltas + self._parser.finish()

    def _write(self, choice: dict[str, Any], text: str, tokens: list[int], start: int) -> bool:
        request, deltas = self.job.request, self._parsed(text)
        parts = join(deltas)
        message: dict[str, Any] = {"role": "assistant", "content": ""} if self._is_first else {}
        if parts.content:
            message["content"] = parts.content
        elif self._is_first and (parts.reasoning or parts.tool_calls):
            message["content"] = None
        if parts.reasoning:
            message["reasoning"] = message["reasoning_content"] = parts.reasoning
        if parts.tool_calls:
            message["tool_calls"] = [self._call(call) for call in parts.tool_calls]
        choice.update({"delta": message} if self._body.stream else {"message": message | {"refusal": None}})
        if self._num_calls and request.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        if request.params.logprobs is not None:
            choice["logprobs"] = logprobs.for_chat(self._names, request.logprobs[start:], request.params.logprobs)
        return bool(deltas)

    def _call(self, call: ToolCall) -> dict[str, Any]:
        """Clients join every string that is sent twice, so only a call's first piece has its id and name."""
        written: dict[str, Any] = {"index": call.index} if self._body.stream else {}
        if call.index < self._num_calls:
            return written | {"function": {"arguments": call.arguments}}
        self._num_calls += 1
        function = {"name": call.name, "arguments": call.arguments}
        return written | {"id": call.new_id(), "type": "function", "function": function}
