"""Checks on a JSON schema that come before it is read, and that take little time whatever it holds."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

from treedraft.common import checks
from treedraft.errors import TreedraftError

MAX_SCHEMA_CHARS = 500_000  # as JSON; for tools, all of their schemas together
MAX_REGEX_CHARS = 20_000  # of a regex, or of a schema's pattern
MAX_SCHEMA_DEPTH = 100  # objects and arrays inside each other
MAX_PROPERTIES = 5_000  # over all objects
MAX_OPTIONAL = 500  # properties in a row, all of which a mask must consider

_CONTAINERS = list, tuple, dict, Mapping


def checked_schema(name: str, schema: Any) -> dict[str, Any]:
    """A copy of a schema that is given as a mapping or as JSON, made of plain values."""
    if isinstance(schema, str):
        check_size(name, len(schema))
        try:
            schema = json.loads(schema)
        except RecursionError:
            raise _too_deep(name) from None
        except ValueError as error:
            hint = " Give the file's text, not its name." if schema.endswith(".json") else ""
            raise TreedraftError(f"{name} is not valid JSON ({error}).{hint}") from None
    if not isinstance(schema, Mapping):
        checks.refuse(name, schema, "a JSON object")
    if "x-guidance" in schema:
        raise TreedraftError(f"{name} sets x-guidance, and those options are fixed here. Leave it out.")
    _check_values(name, schema)
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, default=_as_dict)
    except (TypeError, ValueError) as error:
        raise TreedraftError(f"{name} cannot be written as JSON ({error}).") from None
    check_size(name, len(text))
    check_unicode(name, text)
    return json.loads(text)


def check_size(name: str, size: int) -> None:
    if size > MAX_SCHEMA_CHARS:
        raise TreedraftError(f"{name} is over the limit of {MAX_SCHEMA_CHARS:,} characters. Shorten it.")


def check_unicode(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise TreedraftError(f"{name} is not valid Unicode. Save it as UTF-8.") from None


def _check_values(name: str, schema: Mapping[str, Any]) -> None:
    """Counts as it goes, since a mapping may hold itself, or hold one value any number of times."""
    pending: list[tuple[Any, int]] = [(schema, 1)]
    size = num_properties = 0  # the size is at most the length of the JSON
    while pending:
        value, depth = pending.pop()
        if depth > MAX_SCHEMA_DEPTH:
            raise _too_deep(name)
        if isinstance(value, Mapping):
            names = [value[key] for key in ("properties", "required") if key in value]
            num_properties += max([0, *(len(each) for each in names if isinstance(each, _CONTAINERS))])
            if num_properties > MAX_PROPERTIES:
                raise TreedraftError(f"{name} is over the limit of {MAX_PROPERTIES:,} properties. Shorten it.")
            _check_optional(name, value.get("properties"), value.get("required"))
            value = [*value, *value.values()]
        for each in value:
            size += 2  # a separator
            if isinstance(each, str):
                size += len(each) + 2
            elif isinstance(each, _CONTAINERS):
                pending.append((each, depth + 1))
            check_size(name, size)


def _check_optional(name: str, properties: Any, required: Any) -> None:
    if isinstance(properties, Mapping) and len(properties) > MAX_OPTIONAL:
        needed = {each for each in required if isinstance(each, str)} if isinstance(required, list | tuple) else set()
        runs = itertools.groupby(properties, needed.__contains__)
        if any(not is_needed and len(list(run)) > MAX_OPTIONAL for is_needed, run in runs):
            raise TreedraftError(
                f"{name} is over the limit of {MAX_OPTIONAL} optional properties in a row. Require or nest some."
            )


def _as_dict(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)


def _too_deep(name: str) -> TreedraftError:
    return TreedraftError(f"{name} is nested over the limit of {MAX_SCHEMA_DEPTH} levels. Flatten it with $defs.")
