"""Random schemas and values, and walks through grammars over bytes."""

import decimal
import functools
import json
import re

import jsonschema
from llguidance import LLTokenizer

BYTES = LLTokenizer("byte")
CHARACTERS = 'ab_1 /é"\\\n\x7f\u2028😀'
NUMBERS = 0, 1, -1, 7, 12, 100, -30, 2**63, 0.5, -0.25, 1e-5, 2.5e-7, 12.75, 1.5e20
NAMES = "a", "ab", "é", "x/y"
PATTERNS = "a", "^[a-zé/ ]*$", r"^\w+$", "^(?!a)", "^(a|é|😀)b?", r"[^\d]{2}", "^.{2}", r"1$|^\\"


def accepts(matcher, text):
    matcher, tokens = matcher.deep_copy(), list(text.encode())
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def random_text(matcher, rng, scraps=()):
    """A walk that favours the bytes that end things, and `scraps`. None if it gets long."""
    matcher, text = matcher.deep_copy(), b""
    while len(text) < 300:
        if scraps and rng.random() < 0.8:
            scrap = rng.choice(scraps).encode()
            if not matcher.is_accepting() and matcher.validate_tokens(list(scrap)) == len(scrap):
                assert matcher.consume_tokens(list(scrap))
                text += scrap
                continue
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:255]) if bias]
        assert not matcher.is_error(), text
        if matcher.is_accepting() and (not allowed or rng.random() < 0.3):
            return text.decode()
        [byte] = rng.choices(allowed, [30 if each in b'"]},\\' else 1 if each < 128 else 0.1 for each in allowed])
        assert matcher.consume_token(byte)
        text += bytes([byte])
    return None


def random_schema(rng, depth=2):
    def inner():
        return random_schema(rng, depth - 1)

    def some(**keywords):
        return {keyword: value for keyword, value in keywords.items() if rng.random() < 0.4}

    kind = rng.choice(["string", "number", "integer", "enum"] + ["array", "object", "anyOf", "allOf"] * depth)
    low, high = sorted(rng.sample(NUMBERS, 2))
    least, most = sorted(rng.choices(range(4), k=2))
    if kind == "enum":
        return {"enum": [random_value(rng, 0) for _ in range(4)]}
    if kind in ("anyOf", "allOf"):
        return {kind: [inner(), inner()]}
    if kind == "string":
        keywords = some(minLength=least, maxLength=most, pattern=rng.choice(PATTERNS))
    elif kind == "array":
        keywords = some(items=inner(), prefixItems=[inner()], minItems=least, maxItems=most)
    elif kind == "object":
        keywords = {"properties": {name: inner() for name in rng.sample(NAMES, 2)}} | some(
            required=[rng.choice(NAMES)],
            additionalProperties=rng.choice([False, inner()]),
            patternProperties={"^a": inner()},
            propertyNames={"maxLength": 2},
        )
    else:
        keywords = some(minimum=low, exclusiveMaximum=high) or some(exclusiveMinimum=low, maximum=high)
    return {"type": kind} | keywords


def random_value(rng, depth=2):
    kind = rng.randrange(5 if depth else 3)
    if kind == 3:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind == 4:
        return {rng.choice(NAMES): random_value(rng, depth - 1)}  # one property, so that order plays no part
    string = "".join(rng.choices(CHARACTERS, k=rng.randrange(4)))
    return [rng.choice([None, True, 3]), rng.choice(NUMBERS[:-1]), string][kind]


def is_valid(schema, value):
    """In a schema, $ matches only at the very end, and \\w and \\d are ASCII."""
    text = re.sub(r'"pattern": "((?:\\.|[^"\\])*)"', lambda m: f'"pattern": "(?a){m[1]}"', json.dumps(schema))
    text = re.sub(r'("pattern": "[^"$]*)\$', r"\1\\\\Z", text)
    exact = functools.partial(json.loads, parse_float=decimal.Decimal)
    return jsonschema.Draft202012Validator(exact(text)).is_valid(exact(value))
