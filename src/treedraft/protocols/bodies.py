"""The fields of requests, over HTTP or in a batch. Types are checked here; ranges are left to `SamplingParams`."""

import dataclasses
import hashlib
import itertools
import json
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from treedraft.common import checks
from treedraft.common.constants import MAX_LOGPROBS
from treedraft.errors import TreedraftError
from treedraft.params import SamplingParams
from treedraft.protocols.errors import ApiError
from treedraft.protocols.foreign_fields import INSTEAD, LACKING, MEDIA

SCOPES = ("user", "safety_identifier", "prompt_cache_key")  # of the prefix cache, beside the API key and cache_salt
# These cannot change the output.
HARMLESS = {*SCOPES, "metadata", "store", "service_tier", "request_id"}
HARMLESS |= {"prompt_cache_retention", "prompt_cache_options"}
MAX_TOOLS = 512  # on the server, and for /v1/responses anywhere
_SCHEMA_KEYS = {"name", "description", "schema", "strict"}
_STREAM_OPTIONS = {"include_usage", "continuous_usage_stats", "include_obfuscation"}
TEMPLATE_SWITCHES = ("add_generation_prompt", "continue_final_message")
# vLLM's older names, and SGLang's
_ALIASES = {"guided_json": "json_schema", "guided_regex": "regex", "guided_choice": "choice"}
_ALIASES |= {"guided_grammar": "grammar", "ebnf": "grammar", "no_stop_trim": "include_stop_str_in_output"}

_FIRST_ERROR = Field(fail_fast=True)  # an error for each wrong item would take hundreds of times the body's size
_Strings = Annotated[list[str], _FIRST_ERROR]
_Tokens = Annotated[list[int], _FIRST_ERROR]
_Objects = Annotated[list[dict[str, Any]], _FIRST_ERROR]


def whole(value: Any) -> Any:
    """JSON Schema counts 4.0 as an integer, and data frames write it so. Past 2^53, digits may have been lost."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")
    _kept_nulls: ClassVar[tuple[str, ...]] = ()
    _key_index: int | None = None

    model: str | None = None
    stream: bool = False
    stream_options: Annotated[dict[str, bool | None], _FIRST_ERROR] = {}
    n: int = Field(1, ge=1)
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[str, float], _FIRST_ERROR] | None = None
    stop: str | _Strings | None = None
    stop_token_ids: _Tokens | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    no_stop_trim: bool | None = None
    skip_special_tokens: bool | None = None
    bad_words: _Strings | None = None
    allowed_token_ids: _Tokens | None = None
    thinking_token_budget: int | None = None
    truncate_prompt_tokens: int | None = None
    prompt_logprobs: int | None = None
    logprobs_mode: str | None = None
    prompt_logprobs_mode: str | None = None
    response_format: dict[str, Any] | None = None
    json_schema: dict[str, Any] | str | None = None
    regex: str | None = None
    choice: _Strings | None = None
    grammar: str | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: _Strings | None = None
    guided_grammar: str | None = None
    ebnf: str | None = None
    prediction: dict[str, Any] | str | _Tokens | None = None
    speculate: bool | None = None
    cache_salt: str | None = Field(None, min_length=1)
    priority: int | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @model_validator(mode="before")
    @classmethod
    def _sort_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {name: whole(value) for name, value in given.items() if value is not None or name in cls._kept_nulls}
        if given.get("best_of") == given.get("n"):  # every sample is returned, so there is nothing to choose
            given.pop("best_of", None)
        if isinstance(options := given.get("stream_options"), dict):
            for name in itertools.islice((name for name in options if name not in _STREAM_OPTIONS), 8):
                checks.warn_once(f"Ignoring the unknown stream option {reprlib.repr(name)}")
        for name in sorted(given.keys() - cls.model_fields.keys() - HARMLESS):
            if name not in LACKING and name not in ChatBody.model_fields:
                checks.warn_once(f"Ignoring the unknown request field {reprlib.repr(name)}")  # short, and escaped
            elif given[name] not in LACKING.get(name, ()):
                advice = f"Use {INSTEAD[name]}" if name in INSTEAD else "Leave it out"
                fault = "is not supported here" + (", since treedraft reads text only" if name in MEDIA else "")
                raise ApiError(400, f"{name} {fault}. {advice}.", code="unsupported", param=name)
        return given

    @model_validator(mode="after")
    def _prefer_newer_limit(self) -> Self:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        return self

    def sent_with(self, key_index: int | None) -> None:
        """Notes which of the server's API keys came with it."""
        self._key_index = key_index

    @property
    def key_index(self) -> int | None:
        return self._key_index

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def params(self, defaults: Mapping[str, Any], **own: Any) -> SamplingParams:
        """`own` holds what the two routes spell differently."""
        given = {field.name: getattr(self, field.name) for field in dataclasses.fields(SamplingParams)}
        given |= {"json_schema": self._schema(), "prediction": self._prediction(), **own}
        given |= {"grammar": self.grammar or None, "allowed_token_ids": self.allowed_token_ids or None}  # as for stop
        given["structured_outputs"] = self.structured_outputs
        for alias, name in _ALIASES.items():
            if (value := getattr(self, alias)) is not None:
                if given[name] not in (None, value):
                    raise TreedraftError(f"{alias} and {name} are both set. Give one of them.")
                given[name] = value
        given["cache_salt"] = self._cache_scope(self.cache_salt or defaults.get("cache_salt"))
        if self.stop is not None:
            given["stop"] = [each for each in self.stops if each]  # clients send "" for none
        if self.top_p == 0:  # OpenAI allows it, for the likeliest token alone
            given |= {"top_p": 1.0, "top_k": 1}
        return SamplingParams(**{**defaults, **{name: value for name, value in given.items() if value is not None}})

    def _cache_scope(self, salt: str | None) -> str | None:
        """Each part has its own place in a JSON list, so that no value of one can pose as another."""
        parts = [self._key_index, salt, *map((self.model_extra or {}).get, SCOPES)]
        if all(part is None for part in parts):
            return None
        digest = hashlib.sha256()
        for piece in json.JSONEncoder(ensure_ascii=False).iterencode(parts):  # `dumps` would keep the GIL
            digest.update(piece.encode(errors="surrogatepass"))
        return digest.hexdigest()

    def _schema(self) -> Any:
        wanted = self.response_format or {"type": "text"}
        kind = checks.choice("response_format.type", wanted.get("type"), ("text", "json_object", "json_schema"))
        if kind == "text":
            return self.json_schema
        if self.json_schema is not None:
            checks.refuse("json_schema", self.json_schema, "left out when response_format asks for JSON")
        if kind == "json_object":
            return wanted.get("schema") or {"type": "object"}  # llama.cpp takes a schema here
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
    messages: _Objects
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: _Objects = []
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
        return super().params(defaults, logprobs=self.top_logprobs if self.logprobs else None, **own)
