"""Reading one schema's keywords: which are well formed, which forbid nothing, and which cannot be enforced."""

from collections.abc import Callable
from typing import Any

TYPES = "null", "boolean", "integer", "number", "string", "array", "object"
_LARGEST_COUNT = 2**31 - 2  # that llguidance can repeat a thing; no text is that long


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 10**309


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_string(value: Any) -> bool:
    return isinstance(value, str)


def _list_of(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(check, value))


_FORMS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    keyword: (form, check)
    for keywords, form, check in [
        ("type", f"one or more of {', '.join(TYPES)}", lambda v: v in TYPES or _list_of(TYPES.__contains__)(v)),
        ("enum allOf anyOf oneOf prefixItems", "a list", lambda value: isinstance(value, list)),
        ("properties patternProperties", "an object", lambda value: isinstance(value, dict)),
        ("items additionalProperties propertyNames", "a schema", _is_schema),
        ("required", "a list of strings", _list_of(_is_string)),
        ("$ref pattern format", "a string", _is_string),
        ("minimum maximum exclusiveMinimum exclusiveMaximum", "a number", _is_number),
        ("multipleOf", "a positive number", lambda value: _is_number(value) and value > 0),
        ("minLength maxLength minItems maxItems minProperties maxProperties", "a whole number from 0", _is_count),
        ("uniqueItems", "true or false", lambda value: isinstance(value, bool)),
    ]
    for keyword in keywords.split()
}
_APPLICATORS = "$ref", "allOf", "anyOf", "oneOf"
_DEPENDENCIES = "dependencies", "dependentRequired", "dependentSchemas"
# With the type that each applies to, if only one.
UNENFORCEABLE = {
    **dict.fromkeys(["not", "if", "$dynamicRef", "$recursiveRef"], None),
    **dict.fromkeys(["contains", "unevaluatedItems"], "array"),
    **dict.fromkeys([*_DEPENDENCIES, "unevaluatedProperties"], "object"),
}
_KNOWN = {*_FORMS, *UNENFORCEABLE, "const"}


def keywords_of(schema: dict[str, Any], complain: Callable[[str], None]) -> dict[str, Any]:
    """Those that forbid something, in their newest form. One that is malformed is left out, after a complaint."""
    kept = {}
    for keyword, value in _modernised(schema).items():
        if keyword in _FORMS and not _FORMS[keyword][1](value):
            complain(f"{keyword} must be {_FORMS[keyword][0]}, not {repr(value)[:60]}.")
        elif keyword in _KNOWN and not _is_harmless(keyword, value, schema):
            kept[keyword] = min(int(value), _LARGEST_COUNT) if _FORMS.get(keyword, "  ")[1] is _is_count else value
    return kept


def _modernised(schema: dict[str, Any]) -> dict[str, Any]:
    schema = dict(schema)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], schema.get("additionalItems", True)
    for bound, exclusive in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if "not" in schema and _allows_all(schema["not"]):
        del schema["not"]
        schema["enum"] = []
    for keyword, usual in ("unevaluatedProperties", "additionalProperties"), ("unevaluatedItems", "items"):
        if keyword in schema and (usual in schema or not schema.keys() & {*_APPLICATORS, "if"}):
            schema.setdefault(usual, schema.pop(keyword))
    return schema


def _is_harmless(keyword: str, value: Any, schema: dict[str, Any]) -> bool:
    if keyword in _DEPENDENCIES:
        return isinstance(value, dict) and all(each == [] or _allows_all(each) for each in value.values())
    if keyword == "if":
        return _allows_all(schema.get("then", True)) and _allows_all(schema.get("else", True))
    if keyword == "contains":
        return schema.get("minContains") == 0 and "maxContains" not in schema
    if keyword in ("not", "uniqueItems"):
        return value is False
    return keyword.startswith("unevaluated") and _allows_all(value)


def _allows_all(schema: Any) -> bool:
    return schema is True or (isinstance(schema, dict) and _KNOWN.isdisjoint(schema))
