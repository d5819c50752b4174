"""The fields of requests, over HTTP or in a batch. Types are checked here; ranges are left to `SamplingParams`."""

import dataclasses
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from treedraft import checks
from treedraft.errors import TreedraftError
from treedraft.limits import MAX_LOGPROBS
from treedraft.params import SamplingParams
from treedraft.server.errors import ApiError

# These cannot change the output.
HARMLESS = {"user", "metadata", "store", "service_tier", "safety_identifier", "request_id"}
HARMLESS |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
_SCHEMA_KEYS = {"name", "description", "schema", "strict"}
_STREAM_OPTIONS = {"include_usage", "continuous_usage_stats", "include_obfuscation"}
TEMPLATE_SWITCHES = ("add_generation_prompt", "continue_final_message")

# Options that are not built, each with the values that ask for nothing: OpenAI's, then vLLM's and SGLang's too.
OPENAI_LACKING: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("audio", "web_search_options"), ()),
    "best_of": (1,),
    "echo": (False,),  # in a chat
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "suffix": ("",),
    "verbosity": ("medium",),
}
LACKING: dict[str, tuple[Any, ...]] = {
    **OPENAI_LACKING,
    **dict.fromkeys(("moderation", "chat_template", "documents", "cache_salt"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"), ()),
    **dict.fromkeys(("guided_whitespace_pattern", "ebnf", "structural_tag", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(("prompt_embeds", "lora_path", "custom_logit_processor", "thinking_token_budget"), ()),
    **dict.fromkeys(("bad_words", "allowed_token_ids", "logits_processors", "stop_regex"), ([],)),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "no_stop_trim"), (False,)),
    **dict.fromkeys(("return_tokens_as_token_ids", "return_hidden_states"), (False,)),
    **dict.fromkeys(("skip_special_tokens", "separate_reasoning", "include_reasoning"), (True,)),
    "length_penalty": (1,),
    "priority": (0,),
}


def whole(value: Any) -> Any:
    """JSON Schema counts 4.0 as an integer, and data frames write it so. Past 2^53, digits may have been lost."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")
    _kept_nulls: ClassVar[tuple[str, ...]] = ()

    model: str | None = None
    stream: bool = False
    stream_options: dict[str, bool | None] = {}
    n: int = Field(1, ge=1)
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    prompt_logprobs: int | None = None
    response_format: dict[str, Any] | None = None
    json_schema: dict[str, Any] | str | None = None
    regex: str | None = None
    prediction: dict[str, Any] | str | list[int] | None = None
    speculate: bool | None = None
    return_token_ids: bool = False

    @model_validator(mode="before")
    @classmethod
    def _sort_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {name: whole(value) for name, value in given.items() if value is not None or name in cls._kept_nulls}
        if given.get("best_of") == given.get("n"):  # every sample is returned, so there is nothing to choose
            given.pop("best_of", None)
        if isinstance(options := given.get("stream_options"), dict):
            for name in sorted(options.keys() - _STREAM_OPTIONS):
                checks.warn_once(f"Ignoring the unknown stream option {reprlib.repr(name)}")
        for name in sorted(given.keys() - cls.model_fields.keys() - HARMLESS):
            if name not in LACKING and name not in ChatBody.model_fields:
                checks.warn_once(f"Ignoring the unknown request field {reprlib.repr(name)}")  # short, and escaped
            elif given[name] not in LACKING.get(name, ()):
                raise ApiError(400, f"{name} is not supported here. Leave it out.", code="unsupported", param=name)
        return given

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def params(self, defaults: Mapping[str, Any], **own: Any) -> SamplingParams:
        """`own` holds what the two routes spell differently."""
        given = {field.name: getattr(self, field.name, None) for field in dataclasses.fields(SamplingParams)}
        given |= {"json_schema": self._schema(), "prediction": self._prediction(), **own}
        if self.stop is not None:
            given["stop"] = [each for each in self.stops if each]  # clients send "" for none
        if self.top_p == 0:  # OpenAI allows it, for the likeliest token alone
            given |= {"top_p": 1.0, "top_k": 1}
        return SamplingParams(**{**defaults, **{name: value for name, value in given.items() if value is not None}})

    def _schema(self) -> Any:
        wanted = self.response_format or {"type": "text"}
        kind = checks.choice("response_format.type", wanted.get("type"), ("text", "json_object", "json_schema"))
        if kind == "text":
            return self.json_schema
        if self.json_schema is not None:
            checks.refuse("json_schema", self.json_schema, "left out when response_format asks for JSON")
        if kind == "json_object":
            return {"type": "object"}
        named = wanted.get("json_schema")
        if isinstance(named, dict) and named.get("schema") is None and named.keys() <= _SCHEMA_KEYS and "name" in named:
            return {"type": "object"}  # OpenAI requires only the name
        if not isinstance(named, dict) or not isinstance(named.get("schema"), dict):
            checks.refuse("response_format.json_schema", named, 'like {"name": "answer", "schema": {...}}')
        return named["schema"]

    def _prediction(self) -> Any:
        if not isinstance(self.prediction, dict):
            return self.prediction or None
        checks.choice("prediction.type", self.prediction.get("type"), ("content",))
        content = self.prediction.get("content")
        parts: list[Any] = content if isinstance(content, list) else [{"text": content}]
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
            checks.refuse("prediction.content", content, "a string or a list of text parts")
        return "".join(part["text"] for part in parts) or None


class CompletionBody(Body):
    _kept_nulls = ("max_tokens",)  # as in vLLM, null lifts OpenAI's default

    prompt: str | Annotated[list[Any], Field(min_length=1)]
    max_tokens: int | None = 16
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[Any]:
        is_batch = isinstance(self.prompt, list) and isinstance(self.prompt[0], str | list)
        return list(self.prompt) if is_batch else [self.prompt]


class ChatBody(Body):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool = False  # the template puts them in

    @property
    def template_kwargs(self) -> dict[str, Any]:
        given = self.model_dump(include={*TEMPLATE_SWITCHES, "reasoning_effort"}, exclude_none=True)
        return self.chat_template_kwargs | given

    def params(self, defaults: Mapping[str, Any], **own: Any) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise TreedraftError('top_logprobs needs "logprobs": true. Add it.')
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return super().params(defaults, max_tokens=limit, logprobs=self.top_logprobs if self.logprobs else None, **own)
