"""Qwen's XML calls, from a template or a grammar through the parser. jsonschema and pydantic judge the arguments."""

import datetime
import itertools
import json
import random
from types import SimpleNamespace
from typing import Literal

import pydantic
import pytest
from schema_support import BYTES, NAMES, accepts, is_valid, random_schema, random_text, random_value
from transformers import AutoTokenizer

from support import DATA, TARGET
from treedraft import TreedraftError
from treedraft.models.vocabulary import Vocabulary
from treedraft.text.deltas import join
from treedraft.text.grammars import Grammars
from treedraft.text.message import MessageParser
from treedraft.text.prompts import Encoder
from treedraft.text.tool_formats.registry import FORMATS

XML = FORMATS["qwen3_xml"]
TOKENIZER = AutoTokenizer.from_pretrained(TARGET, chat_template=(DATA / "templates/qwen3_xml.jinja").read_text())
HI = {"role": "user", "content": "Hi"}
SCRAPS = "</parameter>", "<parameter=a>", "</function>", "</tool_call>", "None", "True", *'\n\n 15[]{}"a'


class Stop(pydantic.BaseModel):
    city: str
    onward: "Stop | None" = None


class Trip(pydantic.BaseModel, extra="forbid"):
    code: str
    day: datetime.date
    stops: list[Stop]
    seats: Literal[1, 2, "all"] = 1
    is_return: bool = False
    note: str | None = "none"
    price: float | None = 0.0


@pytest.fixture(autouse=True)
def one_token_per_byte(monkeypatch):
    monkeypatch.setattr(Vocabulary, "trie", BYTES)


def tool(schema, strict=True):
    return {"name": "f", "parameters": schema, "strict": strict}


def compiled(*tools, parallel=False, is_required=True):
    vocabulary = Vocabulary(SimpleNamespace(get_added_vocab=dict), 256, [0])
    if is_required:
        grammar = Grammars(vocabulary).for_tool_calls(tools, style=XML, parallel=parallel)
    else:
        grammar = Grammars(vocabulary).for_strict_tools(tools, XML, parallel, "none")
    return vocabulary.matcher(grammar.partition("\n// otherwise\n")[0])


def asking(arguments, name="f"):
    return {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}


def written(arguments, name="f"):
    """By the template."""
    text = TOKENIZER.apply_chat_template([HI, asking(arguments, name)], tokenize=False)
    return text.partition("</think>\n\n")[2].removesuffix("<|im_end|>\n")


def parsed(function, text, rng):
    parser = MessageParser(XML.for_tools([function]), "none")
    cuts = [0, *sorted(rng.choices(range(len(text)), k=rng.randrange(12))), len(text)]
    deltas = [delta for start, end in itertools.pairwise(cuts) for delta in parser.feed(text[start:end])]
    message = join(deltas + parser.finish())
    [call] = message.tool_calls
    assert (message.content, call.name) == ("", "f")
    return call.arguments


def random_parameters(rng):
    def one():
        properties = {name: random_schema(rng, 1) for name in rng.sample(NAMES, 2)}
        others = rng.choice([False, False, True, random_schema(rng, 0)])
        required = [name for name in properties if rng.random() < 0.5]
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": others}

    return {"anyOf": [one(), one()]} if rng.random() < 0.2 else one()


@pytest.mark.parametrize("seed", range(3))
def test_whatever_a_strict_tools_grammar_allows_meets_its_schema(seed):
    rng, num_checked = random.Random(seed), 0
    for _ in range(25):
        function = tool(schema := random_parameters(rng))
        try:
            matcher = compiled(function)
        except TreedraftError as error:
            assert "no value meets it" in str(error)  # noqa: PT017
            continue
        texts = [random_text(matcher, rng, ["\n</parameter>", "\n</function>", ">\n", *SCRAPS]) for _ in range(6)]
        for _ in range(60):
            values = [random_value(rng), "".join(rng.choices(SCRAPS, k=rng.randrange(5)))]
            texts.append(written({name: rng.choice(values) for name in rng.sample(NAMES, rng.randint(1, 2))}))
        for text in texts:
            if text and accepts(matcher, text):
                assert is_valid(schema, parsed(function, text, rng)), (schema, text)
                num_checked += 1
    assert num_checked > 150


@pytest.mark.parametrize("strict", [True, False])
def test_a_valid_value_passes_the_grammar_and_comes_back_as_it_was(strict):
    rng, num_checked = random.Random(0), 0
    for _ in range(60):
        schema = {"properties": {"a": random_schema(rng, 1)}}
        matcher = compiled(function := tool(schema, strict))
        for value in (random_value(rng) for _ in range(30)):
            if is_valid(schema, json.dumps({"a": value})):
                text, is_ambiguous = written({"a": value}), isinstance(value, str) and value.strip("1") == "" != value
                if not is_ambiguous:
                    assert accepts(matcher, text), (schema, text)
                    assert repr(json.loads(parsed(function, text, rng))) == repr({"a": value}), (schema, text)
                    num_checked += 1
    assert num_checked > 150


@pytest.mark.parametrize("strict", [True, False])
def test_a_pydantic_model(strict):
    function, rng = tool(Trip.model_json_schema(), strict), random.Random(0)
    matcher, stops = compiled(function), [Stop(city="</parameter></function>", onward=Stop(city="東京"))]
    plain = Trip(code="007", day=datetime.date(2024, 2, 29), stops=[])
    full = Trip(code="None", day=plain.day, stops=stops, seats="all", is_return=True, note=None, price=None)
    for trip in plain, full, plain.model_copy(update={"code": " <parameter>1</parameter>\n", "note": "5", "seats": 2}):
        assert accepts(matcher, text := written(trip.model_dump(mode="json")))
        assert Trip.model_validate_json(parsed(function, text, rng), strict=True) == trip
    for change in {"day": "2023-02-29"}, {"seats": 3}, {"is_return": "yes"}, {"stops": [{}]}, {"pets": 1}:
        assert not accepts(matcher, written(plain.model_dump(mode="json") | change))
    assert not accepts(matcher, written({"code": "1", "stops": []}))


@pytest.mark.parametrize("types", ["string", ["string", "array"]])
def test_a_string_with_much_room_left_can_end(types):
    matcher = compiled(tool({"properties": {"a": {"type": types, "maxLength": 1_000_000}}}))
    for byte in written({"a": "b"}).encode():
        assert matcher.compute_logit_bias()[byte]
        assert matcher.consume_token(byte)
    assert matcher.is_accepting()


def test_free_text_holds_only_valid_calls():
    tools = tool({"properties": {"a": {"type": "integer"}}}), {"name": "g", "parameters": {"required": ["b"]}}
    good, loose, wrong = written({"a": 1}), written({"a": "{\n  [x]\n}"}, "g"), written({"a": "x"})
    texts = "Hi", good, loose, wrong, written({}, "h"), f"So.\n\n{good}", f"{good}\n{good}", f"{good}\n{wrong}"
    for settings, expected in [
        ({"is_required": False, "parallel": True}, {"Hi", good, loose, f"So.\n\n{good}", f"{good}\n{good}"}),
        ({"is_required": False}, {"Hi", good, loose, f"So.\n\n{good}"}),
        ({"parallel": True}, {good, f"{good}\n{good}"}),
        ({}, {good}),
    ]:
        matcher = compiled(*tools, **settings)
        assert {text for text in texts if accepts(matcher, text)} == expected


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"patternProperties": {"^a": {"type": "integer"}}}, "only inside a parameter"),
        ({"properties": {"a>b": {}}}, "cannot stand in an XML tag"),
        ({"properties": {"a": {"type": ["string", "integer"], "multipleOf": 2}}}, "cannot also be a string"),
        ({"properties": {"a": {"type": "string", "not": {"const": "b"}}}}, "no grammar can express not"),
        ({"dependentRequired": {"a": ["b"]}}, "no grammar can express dependentRequired"),
        ({"properties": {"a": {"const": "\n</parameter>"}}, "required": ["a"]}, "no value meets it"),
    ],
)
def test_what_cannot_be_enforced_fails_only_a_strict_tool(schema, cause):
    with pytest.raises(TreedraftError, match=cause):
        compiled(tool(schema))
    assert accepts(compiled(tool(schema, strict=False)), written({"a": "c"}))


def test_a_name_that_would_break_its_tag_is_refused():
    with pytest.raises(TreedraftError, match="'a>b' cannot stand in an XML tag"):
        compiled({"name": "a>b"})


def test_a_call_that_is_cut_anywhere_can_be_sent_back_or_continued():
    arguments = {"code": 'a "b"\n', "stops": [{"city": "é"}], "seats": 2}
    style, text = XML.for_tools([tool(Trip.model_json_schema())]), written(arguments)
    encoder = Encoder(TOKENIZER, "model", len(TOKENIZER), 1024)
    for cut in range(text.index("<parameter"), len(text)):
        parser = MessageParser(style, "none")
        [call] = join(parser.feed(text[:cut]) + parser.finish()).tool_calls
        prompt = TOKENIZER.decode(encoder.conversation([HI, asking(call.arguments), HI], None, None))
        assert text[:cut].rpartition("<parameter")[0] in prompt
        assert '"code"' not in prompt

        parser = MessageParser(style, "none", begun=text[:cut])
        message = join(parser.feed(text[cut:]) + parser.finish())
        assert (message.content, [json.loads(each.arguments) for each in message.tool_calls]) == ("", [arguments])
