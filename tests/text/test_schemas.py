"""A schema's grammar allows what jsonschema and pydantic allow, however it is spelled, and nothing else."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import random
import re
import uuid
from typing import Annotated, Literal

import pydantic
import pytest
from schema_support import BYTES, accepts, is_valid, random_schema, random_text, random_value

from treedraft import SamplingParams, TreedraftError
from treedraft.models.vocabulary import Vocabulary
from treedraft.text.grammars import Grammars


@pytest.fixture(autouse=True)
def one_token_per_byte(monkeypatch):
    monkeypatch.setattr(Vocabulary, "trie", BYTES)


def compiled(schema):
    grammars = Grammars(Vocabulary(None, 256, [0]))
    return grammars._vocabulary.matcher(grammars.for_params(SamplingParams(json_schema=schema)))


def spelled(value, rng):
    """As one of many JSON writers would."""

    def respelled(match):
        if match[0][0] != '"':
            return format(decimal.Decimal(match[0]), rng.choice(["f", "e", "E", ".9f"]))
        return f'"{"".join(map(character, json.loads(match[0])))}"'

    def character(each):
        units = "".join(rf"\u{unit}" for unit in each.encode("utf-16-be").hex(" ", 2).split())
        ways = [json.dumps(each, ensure_ascii=False)[1:-1], json.dumps(each)[1:-1].replace("/", r"\/")]
        return rng.choice(ways if each in "abxy_1 " else [*ways, units, units.upper().replace("U", "u")])

    text = json.dumps(value, separators=rng.choice([None, (",", ":")]))
    return re.sub(r'"(\\.|[^"\\])*"|-?\d+(\.\d+(e-\d+)?|e-\d+)', respelled, text)


@pytest.mark.parametrize("seed", range(4))
def test_random_schemas_agree_with_jsonschema(seed):
    rng, num_valid, num_drawn = random.Random(seed), 0, 0
    for _ in range(40):
        schema, texts = random_schema(rng), [spelled(random_value(rng), rng) for _ in range(60)]
        valid = [text for text in texts if is_valid(schema, text)]
        try:
            matcher = compiled(schema)
        except TreedraftError as error:
            assert ("no value meets it" in str(error), valid) == (True, []), schema  # noqa: PT017
            continue
        assert [text for text in texts if accepts(matcher, text)] == valid, schema
        drawn = [text for _ in range(4) if (text := random_text(matcher, rng)) and not re.search(r"[eE].?\d{4}", text)]
        assert [text for text in drawn if not is_valid(schema, text)] == [], schema
        num_valid, num_drawn = num_valid + len(valid), num_drawn + len(drawn)
    assert num_valid > 150
    assert num_drawn > 60


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        ({"maxLength": 4}, [r'"Caf\u00e9"', r'"a\/b\uD83D\ude00"'], [r'"Caf\u00e9s"', r'"\ud83d"', r'"\x41"']),
        ({"pattern": "^😀$"}, [r'"\ud83d\uDE00"'], [r'"\ud83d\Ude00"']),
        ({"pattern": r"^\p{L}+$"}, [r'"Caf\u00E9"', '"Café"'], [r'"Caf\u007f"']),
        ({"pattern": "(?i)^é$"}, [r'"\u00c9"'], ['"e"']),
        ({"enum": ["Café", 1, 1.5]}, [r'"Caf\u00e9"', "1.0", "1.50"], ['"Cafe"', "1.2"]),
        ({"const": {"a": [1]}}, ['{"a": [1]}'], ['{"a": []}', "{}"]),
        ({"minimum": 0, "maximum": 1}, ["1e-5", "2.5E-03", "1.000"], ["1e5", "1.001", "-1e-5"]),
        ({"type": "integer", "maximum": 2**63 - 1}, [str(2**63 - 1)], [str(2**63), "1.5"]),
        ({"items": {"type": "number", "multipleOf": 0.5}}, ["[1.5, 2]"], ["[1.2]"]),
        ({"properties": {"é": {"type": "integer"}}}, [r'{"\u00e9": 1}'], [r'{"\u00e9": ""}']),
        ({"properties": {"a": {}, "b": {}}}, ['{"b": 1, "a": 2}'], ['{"a": 1, "a": 2}']),
        ({"properties": {"a": {}, "b": {}}, "required": ["a"]}, ['{"a": 1, "b": 2}'], ['{"b": 1, "a": 2}']),
        ({"minProperties": 1, "maxProperties": 1}, ['{"a": 1}'], ["{}", '{"a": 1, "b": 2}']),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, ['""'], ["1"]),
        ({"uniqueItems": False, "if": {"type": "array"}, "dependentRequired": {}}, ["[1, 1]"], []),
        ({"items": [{"const": 1}], "additionalItems": False}, ["[1]"], ["[1, 1]"]),
        ({"items": {"$ref": "#"}, "type": "array"}, ["[[], [[]]]"], ["[[1]]"]),
        ({}, ['{"a":[1,2], "b": 3}'], [" 1", "1\n", "[\n1]", "[1,  2]", "[1 ,2]", '{"a" :1}']),
    ],
)
def test_spellings_and_keywords(schema, allowed, refused):
    matcher = compiled(schema)
    assert [text for text in allowed + refused if accepts(matcher, text)] == allowed


class Color(enum.Enum):
    RED, GREEN = "red", "green"


class Ring(pydantic.BaseModel):
    shape: Literal["ring"] = "ring"
    radius: float = 1


class Cube(pydantic.BaseModel):
    shape: Literal["cube"] = "cube"
    inside: "Cube | None" = None


@pytest.mark.parametrize(
    ("annotation", "value", "is_exact"),
    [
        (Annotated[Ring | Cube, pydantic.Field(discriminator="shape")], Cube(inside=Cube()), False),
        (datetime.date, datetime.date(2024, 2, 29), True),
        (datetime.datetime, datetime.datetime(2024, 1, 2, 3, 4, 5, 6, datetime.UTC), True),
        (datetime.timedelta, datetime.timedelta(days=2, seconds=1.5), False),
        (decimal.Decimal, decimal.Decimal("1.50"), False),
        (pydantic.UUID4, uuid.UUID(int=7, version=4), True),
        (pydantic.HttpUrl, "https://example.com/a?b=c", False),
        (pydantic.SecretStr, "secret", True),
        (pydantic.PositiveFloat, 1e-7, True),
        (pathlib.Path, pathlib.Path("/a/b"), True),
        (bytes, b"ab", True),
        (ipaddress.IPv4Address, "10.0.0.1", True),
        (ipaddress.IPv6Address, "fe80::1", True),
        (set[Color], {Color.RED, Color.GREEN}, True),
        (dict[Color, bool], {Color.RED: True}, True),
        (tuple[int, str], (1, "é"), True),
    ],
)
def test_pydantic_types(annotation, value, is_exact):
    """A type `is_exact` if pydantic takes all that its schema allows."""
    adapter, rng = pydantic.TypeAdapter(annotation), random.Random(0)
    matcher = compiled(adapter.json_schema())
    assert accepts(matcher, adapter.dump_json(adapter.validate_python(value)).decode())
    for text in filter(None, (random_text(matcher, rng) for _ in range(10 * is_exact))):
        adapter.validate_json(text)


def test_a_tagged_union_always_gets_its_tag():
    adapter = pydantic.TypeAdapter(Annotated[Ring | Cube, pydantic.Field(discriminator="shape")])
    matcher = compiled(adapter.json_schema())
    texts = '{"shape": "ring"}', '{"radius": 2}', "{}", '{"shape": "ring", "radius": null}'
    assert [accepts(matcher, text) for text in texts] == [True, False, False, False]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"not": {"type": "string"}}, "no grammar can express not"),
        ({"oneOf": [{"minimum": 1}, {"maximum": 2}]}, "Write anyOf"),
        ({"pattern": r"(a)\1"}, "back-reference"),
        ({"type": "string", "pattern": "^a$", "minLength": 2}, "no value meets it"),
        ({"allOf": [{"anyOf": [{"minLength": n}, {"maxItems": n}]} for n in range(40)]}, "too much work"),
    ],
)
def test_what_cannot_be_enforced_is_refused(schema, message):
    with pytest.raises(TreedraftError, match=message):
        compiled(schema)
