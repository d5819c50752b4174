import itertools
import json
import random
import re
from collections import Counter

import pytest

from support import DATA
from treedraft.text.deltas import Content, Message, Reasoning, ToolCall, join
from treedraft.text.message import MessageParser
from treedraft.text.scanner import Scanner
from treedraft.text.style import DEFAULT_TAGS, Style, detect_style
from treedraft.text.tool_formats.base import Call
from treedraft.text.tool_formats.registry import FORMATS

TEMPLATES = DATA / "templates"
AWKWARD = json.dumps({"a": {"b": ['}"\\', "</tool_call>; <think>"]}, "森": "Zoë 🙂"}, ensure_ascii=False)


def hermes(name, arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def llama3(name, arguments="{}"):
    return f'{{"name": "{name}", "parameters": {arguments}}}'


def xml(name, **parameters):
    lines = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in parameters.items())
    return f"<tool_call>\n<function={name}>\n{lines}</function>\n</tool_call>"


def message(content="", *, reasoning="", **calls):
    return Message(reasoning, content, tuple(ToolCall(index, *call) for index, call in enumerate(calls.items())))


def parse(pieces, tools, *settings):
    parser = MessageParser(FORMATS.get(tools, tools), *settings)
    deltas = [delta for piece in pieces for delta in parser.feed(piece)] + parser.finish()
    assert all(delta.arguments if isinstance(delta, ToolCall) else delta.text for delta in deltas)
    return join(deltas)


def assert_parses(text, expected, *settings):
    assert parse(text, *settings) == expected  # a character at a time
    for cut in range(len(text) + 1):
        assert parse([text[:cut], text[cut:]], *settings) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (hermes("f", AWKWARD), message(f=AWKWARD)),
        ("\n".join(map(hermes, "fgh")) + "\n", message(f="{}", g="{}", h="{}")),
        (f"Let me see.\n\n{hermes('f')}\nDone. ", message("Let me see.\nDone. ", f="{}")),
        (f"{hermes('f')}\nDone.", message("Done.", f="{}")),
        ('<tool_call>{"arguments":{"a":1},"name":"f"}</tool_call>', message(f='{"a":1}')),
        ('<tool_call>{"name": "f"}</tool_call>', message(f="{}")),
        (hermes("f", "null"), message(f="{}")),
        (hermes("f", json.dumps('{"a": 1}')), message(f='{"a": 1}')),
        ('<tool_call>{"name": "f", "arguments": {"a": "b', message(f='{"a": "b')),
        ('<tool_call>{"name": "f", "arguments": {}\n</tool_call>', message(f="{}")),
        ('<tool_call>{"name": "f", "arguments": {"a": 1</tool_call>' + hermes("g"), message(f='{"a": 1', g="{}")),
        ('<tool_call>{"name": "f", "arguments": {}}' + hermes("g"), message(f="{}", g="{}")),
        ('<tool_call>{"name": "f", "arguments": {}, "id": 7}', message(', "id": 7}', f="{}")),
        ("<tool_call>\n" + hermes("f"), message("<tool_call>", f="{}")),
    ],
)
def test_hermes_calls(text, expected):
    assert_parses(text, expected, "hermes", "none")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (llama3("f", AWKWARD), message(f=AWKWARD)),
        (f"\n<|python_tag|>{llama3('f')}; {llama3('g')}\n{llama3('h')};\n", message(f="{}", g="{}", h="{}")),
        (f"Let me see. <|python_tag|>{llama3('f')}", message("Let me see.", f="{}")),
        ('{"type": "function", "name": "f", "arguments": {}}', message(f="{}")),
        (llama3("f") + '; {"name": "g', message('; {"name": "g', f="{}")),
        (llama3("f") + "\nDone.", message("Done.", f="{}")),
    ],
)
def test_llama3_calls(text, expected):
    assert_parses(text, expected, "llama3", "none")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (xml("f", a='  "Zoë"\\\n\n\t🙂 \n', b=""), message(f=r'{"a": "  \"Zoë\"\\\n\n\t🙂 \n", "b": ""}')),
        (f"Let me see.\n\n{xml('f')}\n{xml('g', a=1)}\nDone.", message("Let me see.\nDone.", f="{}", g='{"a": 1}')),
        (xml("f", a="<b>1</parameter>\n</parameter>\n2"), message(f=r'{"a": "<b>1</parameter>\n</parameter>\n2"}')),
        (xml("f", a="</function> <tool_call> </think>"), message(f='{"a": "</function> <tool_call> </think>"}')),
        (xml("f", a='["</parameter></function>"]'), message(f='{"a": ["</parameter></function>"]}')),
        ("<tool_call><function=f><parameter=a>b</parameter></function></tool_call>", message(f='{"a": "b"}')),
        (xml("f", a="b").replace("b\n", "b"), message(f='{"a": "b"}')),
        (xml("f", a="").replace("\n\n", "\n"), message(f='{"a": ""}')),
        *((xml("f", a="b").replace(f"\n</{tag}>", ""), message(f='{"a": "b"}')) for tag in ("parameter", "function")),
        (xml("f").removesuffix("</tool_call>") + xml("g"), message(f="{}", g="{}")),
        ("<tool_call>\n<function=f>\n<parameter=a>\n12", message(f='{"a": "12')),
        ("<tool_call>\n<function=f>\n<parameter=a>\n12\n</parameter>\n", message(f='{"a": 12')),
        ("<tool_call>\n<function=f>\n<parameter=a", message("<parameter=a", f="{")),
        ("<tool_call>\n<function=f>\nHm.", message("Hm.", f="{")),
    ],
)
def test_xml_calls(text, expected):
    assert_parses(text, expected, "qwen3_xml", "none")


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"type": "string"}, {"5": "5", "None": "None", "[1]": "[1]", '"a"': '"a"', " a\n": " a\n"}),
        ({"type": "integer"}, {"5": 5, " -5\n": -5, "1.5": 1.5, "None": None, "five": "five", "05": "05"}),
        ({"type": "number"}, {"1e-05": 1e-5, "NaN": "NaN", "": ""}),
        ({"type": "boolean"}, {"True": True, "false": False}),
        ({"type": "array"}, {'[\n  1,\n  "a"\n]': [1, "a"], "[1": "[1", "[NaN]": "[NaN]", '[],"b":[]': '[],"b":[]'}),
        ({"type": ["string", "null"]}, {"None": None, "null": None, "Nonesuch": "Nonesuch", "5": "5", "True": "True"}),
        ({"type": "string", "nullable": True}, {"None": None, "5": "5"}),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, {"1234567": 1234567, "1.5": "1.5", "5 ": "5 "}),
        ({"oneOf": [{"$ref": "#/$defs/code"}, {"type": "object"}]}, {"5": "5", '{"a": 1}': {"a": 1}, "{a}": "{a}"}),
        ({"allOf": [{"$ref": "#/$defs/code"}]}, {"5": "5"}),
        ({"enum": ["5", True]}, {"5": "5", "True": True}),
        ({"anyOf": [{"$ref": "#/properties/a"}, {"type": "integer"}]}, {"5": 5}),
        ({"type": "whole", "$ref": "other.json"}, {"5": 5, "[1]": [1], "True": True, "a": "a", '"a"': '"a"'}),
    ],
)
def test_a_tools_schema_types_its_xml_parameters(schema, values):
    parameters = {"properties": {"a": schema}, "$defs": {"code": {"type": "string"}}}
    style = FORMATS["qwen3_xml"].for_tools([{"name": "f", "parameters": parameters}])
    for text, value in values.items():
        for pieces in xml("f", a=text, unknown=7), [xml("f", a=text, unknown=7)]:
            [call] = parse(pieces, style, "none").tool_calls
            assert repr(json.loads(call.arguments)) == repr({"a": value, "unknown": 7})


def test_an_xml_call_may_lack_its_marker_unless_it_would_escape_a_grammar():
    style = FORMATS["qwen3_xml"].for_tools([{"name": "f"}, {"name": "g", "strict": True}])
    known, strict, unknown = (xml(name, a=1).replace("<tool_call>", "So.") for name in "fgh")
    assert_parses(known, message("So.", f='{"a": 1}'), style, "none")
    for text in strict, unknown, "Write <function=f> first.":
        assert_parses(text, message(text), style, "none")


@pytest.mark.parametrize("schema", [{"type": "string"}, {"type": ["string", "null"]}, {}])
def test_a_string_parameter_streams_as_it_is_written(schema):
    style = FORMATS["qwen3_xml"].for_tools([{"name": "f", "parameters": {"properties": {"a": schema}}}])
    parser = MessageParser(style, "none")
    assert parser.feed("<tool_call>\n<function=f>\n") == [ToolCall(0, "f", "{")]
    assert parser.feed("<parameter=a>\nimport os\n") == [ToolCall(0, "f", '"a": "import os')]
    assert parser.feed("1 <") == [ToolCall(0, "f", r"\n1 ")]
    assert parser.feed(" 2\n</parameter>\n") == [ToolCall(0, "f", "< 2")]
    assert parser.feed("</function>") == [ToolCall(0, "f", '"}')]


@pytest.mark.parametrize(
    ("tools", "text"),
    [
        (None, f" {hermes('f')} "),
        ("hermes", " \n"),
        ("hermes", " a < b <tool_cal"),
        ("hermes", 'See <tool_call>\n{"name": "f", "argum'),
        ("hermes", "<tool_call>\nf(1)\n</tool_call>\n"),
        ("hermes", "<tool_call>}</tool_call>"),
        ("hermes", hermes("")),
        ("hermes", hermes("\\ud800")),
        ("hermes", hermes("f", "[1]")),
        ("hermes", "Write <think> and </think>."),
        ("llama3", '{"name": "Ada"}'),
        ("llama3", ' {"name": "Ada", "age": 36}\n'),
        ("llama3", f"For example, {llama3('f')}"),
        ("llama3", "<|python_tag|>print(1); print(2)"),
        ("qwen3_xml", hermes("f")),
        ("qwen3_xml", xml("")),
        ("qwen3_xml", "See <tool_call>\n<function=f"),
    ],
)
def test_anything_else_is_content_to_the_letter(tools, text):
    assert_parses(text, message(text), tools, "optional")


@pytest.mark.parametrize(
    ("mode", "text", "expected"),
    [
        ("optional", "\n<think>\nHm.\n\nSo.\n</think>\n\nYes.\n", message("Yes.\n", reasoning="Hm.\n\nSo.")),
        ("optional", "<think>\n\n</think>\n\nYes.", message("Yes.")),
        ("optional", "<think>Hm. </thi", message(reasoning="Hm. </thi")),
        ("optional", "<thi", message("<thi")),
        ("open", "Hm.</think>Yes.", message("Yes.", reasoning="Hm.")),
        ("open", "<think>Hm.</think>\n", message(reasoning="Hm.")),
        ("none", "<think>Hm.</think>", message("<think>Hm.</think>")),
    ],
)
@pytest.mark.parametrize("tools", [None, *FORMATS])
def test_reasoning(tools, mode, text, expected):
    assert_parses(text, expected, tools, mode)


@pytest.mark.parametrize(("tools", "call"), [("hermes", hermes), ("llama3", llama3), ("qwen3_xml", xml)])
def test_calls_count_only_after_the_reasoning_and_up_to_the_limit(tools, call):
    text = f"{call('f')}</think>\n\n{call('g')}\n{call('h')}"
    assert_parses(text, message(reasoning=call("f"), g="{}"), tools, "open", 1)


@pytest.mark.parametrize(
    ("tools", "text", "expected"),
    [
        ("hermes", f"Hm.\n{hermes('f')}\n{hermes('g')}", message(reasoning="Hm.", f="{}", g="{}")),
        ("hermes", f"Hm.\n{hermes('f')}\n</think>\n", message(reasoning="Hm.", f="{}")),
        ("llama3", f"Hm.<|python_tag|>{llama3('f')}", message(reasoning="Hm.", f="{}")),
        ("hermes", f"Or {hermes('f')}? No.</think>Yes.", message("Yes.", reasoning=f"Or {hermes('f')}? No.")),
        ("hermes", "I need a <tool_call> tag.", message(reasoning="I need a <tool_call> tag.")),
        ("qwen3_xml", f"Hm.\n{xml('f', a=1)}\n{xml('g')}", message(reasoning="Hm.", f='{"a": 1}', g="{}")),
        ("qwen3_xml", f"Or {xml('f')}? No.</think>Yes.", message("Yes.", reasoning=f"Or {xml('f')}? No.")),
        (None, f"Hm.{hermes('f')}", message(reasoning=f"Hm.{hermes('f')}")),
    ],
)
def test_a_call_straight_out_of_a_thought_is_a_call(tools, text, expected):
    assert_parses(text, expected, tools, "open")


@pytest.mark.parametrize("tools", ["hermes", "llama3", "qwen3_xml"])
def test_an_enforced_call_ends_a_thought_whatever_it_spells(tools):
    call = FORMATS[tools].written([Call("f", {"a": "</think> b"})])
    text = f"Hm.{'' if FORMATS[tools].needs_marker else '<|python_tag|>'}{call}"
    expected = message(reasoning="Hm.", f='{"a": "</think> b"}')
    assert_parses(text, expected, tools, "open", None, "", DEFAULT_TAGS, True)


@pytest.mark.parametrize(
    ("mode", "begun", "rest", "expected"),
    [
        ("open", "\nSo ", "six.\n</think>\n\nSix.", message("Six.", reasoning="six.")),
        ("open", "So.</thi", "nk>Six.", message("Six.")),
        ("none", "It is", " six.", message(" six.")),
        ("none", "a <", " b", message(" b")),
        ("none", 'See. <tool_call>\n{"name": "f", "arguments": {"a', '": 1}}\n</tool_call>', message(f='{"a": 1}')),
    ],
)
def test_a_continued_message_gives_new_text_and_whole_calls(mode, begun, rest, expected):
    assert_parses(rest, expected, "hermes", mode, None, begun)


def test_deltas_come_as_soon_as_they_are_certain():
    parser = MessageParser(FORMATS["hermes"], "optional")
    assert parser.feed("<think>Hm </") == [Reasoning("Hm")]
    assert parser.feed("think>On it.\n<tool") == [Content("On it.")]
    assert parser.feed('_call>{"name": "f", "arguments": {"a') == [ToolCall(0, "f", '{"a')]
    assert parser.feed('": 1}}</tool_call><tool_call>{"name": "g", "arguments": {') == [
        ToolCall(0, "f", '": 1}'),
        ToolCall(1, "g", "{"),
    ]
    assert parser.finish() == []


@pytest.mark.parametrize("tools", [None, *FORMATS])
@pytest.mark.parametrize("mode", ["none", "optional", "open"])
def test_garbled_replies_lose_no_text_however_they_are_cut(tools, mode):
    rng = random.Random(0)
    scraps = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", *' \n;,{}"\\<78', "🙂"]
    scraps += [call("9", '{"5": "6"}') for call in (hermes, llama3)] * 3
    scraps += ['<tool_call>{"arguments": {"3": 4}, "name": "2"}', '{"name": "1"', ', "0": 0']
    if tools == "qwen3_xml":
        scraps += [xml("9", **{"5": "6", "4": "[3]"}), "<tool_call>\n<function=2>\n", "<parameter=1>\n"] * 5
        scraps += ["\n</parameter>\n", "</parameter>", "</function>", "</function>\n</tool_call>", "None", "["] * 2
    for _ in range(300):
        chosen = rng.choices(scraps, k=rng.randint(1, 8))
        text = "".join(each[: rng.randint(1, len(each))] if rng.random() < 0.2 else each for each in chosen)
        whole = parse([text], tools, mode)
        cuts = [0, *sorted(rng.choices(range(len(text)), k=rng.randint(1, 12))), len(text)]
        assert parse([text[start:end] for start, end in itertools.pairwise(cuts)], tools, mode) == whole, text
        assert parse(text, tools, mode) == whole, text
        kept = whole.reasoning + whole.content + "".join(call.name + call.arguments for call in whole.tool_calls)
        assert Counter(re.findall(r"\d", kept)) == Counter(re.findall(r"\d", text)), text  # markup has no digits


@pytest.mark.parametrize(
    ("tools", "start"),
    [("hermes", each) for each in ("", "<think>", "<tool_call>", '<tool_call>{"name": "', '<tool_call>{"arguments": {')]
    + [
        ("qwen3_xml", f"<tool_call><function=f{each}") for each in ("", "><parameter=a>[", "><parameter=a></parameter>")
    ],
)
@pytest.mark.parametrize("piece", [" ", "<", "<tool_call>", "{", "\\"])
def test_text_is_not_kept_to_be_read_again(monkeypatch, tools, start, piece):
    def add(scanner, text, add=Scanner.add):
        add(scanner, text)
        sizes.append(len(scanner._text) - len(text))

    sizes = []
    monkeypatch.setattr(Scanner, "add", add)
    parse([start, *[piece] * 200], tools, "optional")
    assert max(sizes) < len("</tool_call>")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ((TEMPLATES / "hermes.jinja").read_text(), Style(FORMATS["hermes"], True)),
        ((TEMPLATES / "llama3.jinja").read_text(), Style(FORMATS["llama3"], False)),
        ({"default": "{{ messages }}", "tool_use": "<tool_call>"}, Style(FORMATS["hermes"], False)),
        ((TEMPLATES / "qwen3_xml.jinja").read_text(), Style(FORMATS["qwen3_xml"], True)),
        ("{{ tools }}<tool_call>{{ name }}<arg_key>", Style(None, False)),
        ("{{ content.split('</think>')[-1] }}", Style(FORMATS["generic"], True)),
        (None, Style(None, False)),
    ],
    ids=["hermes", "llama3", "named", "qwen3_xml", "other xml", "reasoning", "none"],
)
def test_style_follows_the_template(template, expected):
    assert detect_style(template) == expected
