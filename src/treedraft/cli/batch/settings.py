"""A row's sampling settings, under this project's names or OpenAI's."""

import dataclasses
from typing import Any

from treedraft import checks
from treedraft.errors import TreedraftError
from treedraft.params import SamplingParams

_OWN = frozenset(field.name for field in dataclasses.fields(SamplingParams))
NAMES = _OWN | {"max_completion_tokens", "top_logprobs", "response_format"}


def sampling_params(given: dict[str, Any], defaults: SamplingParams) -> SamplingParams:
    """`given` has only keys in `NAMES`, and no nulls."""
    given = dict(given)
    if "max_completion_tokens" in given:
        limit = checks.integer("max_completion_tokens", given.pop("max_completion_tokens"), 1)
        if given.setdefault("max_tokens", limit) != limit:
            raise TreedraftError("max_tokens and max_completion_tokens differ. Give one of them.")
    alternatives = given.pop("top_logprobs", 0)
    if given.get("logprobs") is True:
        given["logprobs"] = alternatives
    elif alternatives:
        raise TreedraftError('top_logprobs needs "logprobs": true. Add it.')
    elif given.get("logprobs") is False:
        given["logprobs"] = None
    if isinstance(given.get("prediction"), dict):
        given["prediction"] = _predicted_text(given["prediction"])
    if (schema := _schema(given.pop("response_format", {"type": "text"}))) is not None:
        if "json_schema" in given:
            raise TreedraftError("response_format and json_schema are both set. Give one of them.")
        given["json_schema"] = schema
    if unknown := given.keys() - _OWN:
        raise TreedraftError(f"{min(unknown)} is not supported in a batch. Leave it out.")
    return dataclasses.replace(defaults, **given)


def _predicted_text(prediction: dict[str, Any]) -> str:
    match prediction:
        case {"type": "content", "content": str(text)}:
            return text
        case {"type": "content", "content": list(parts)} if all(
            isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts
        ):
            return "".join(part["text"] for part in parts)
    checks.refuse("prediction", prediction, 'a string or {"type": "content", "content": ...}')


def _schema(response_format: Any) -> dict[str, Any] | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    checks.refuse("response_format", response_format, "of type text, json_object, or json_schema with a schema")
