"""Every part of a conversation reaches the prompt, or the conversation is refused."""

import copy
import re

import pytest
from transformers import AutoTokenizer

from support import TARGET
from treedraft import TreedraftError
from treedraft.errors import ContextLengthError
from treedraft.text.prompts import Encoder

TOKENIZER = AutoTokenizer.from_pretrained(TARGET)
TOOLS = [{"type": "function", "function": {"name": "add"}}]
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def asking(*arguments, content=None):
    calls = [
        {"id": f"call_{index:024}", "function": {"name": "add", "arguments": each}}
        for index, each in enumerate(arguments)
    ]
    return said("assistant", content, tool_calls=calls)


def result(content, index=0):
    return said("tool", content, tool_call_id=f"call_{index:024}")


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('Not so.') }}{% endif %}"


def written(body, messages, tools=None, start=""):
    """By a template that puts each message in brackets, after its role's initial."""
    template = start + "{% for m in messages %}{{ m.role[0] }}[" + body + "]{% endfor %}"
    before = copy.deepcopy(messages)
    ids = Encoder(TOKENIZER, "model", len(TOKENIZER), 1024).conversation(messages, tools, {"chat_template": template})
    assert messages == before
    return TOKENIZER.decode(ids)


HI = said("user", "Hi")


@pytest.mark.parametrize(
    ("body", "content", "expected"),
    [
        ("{{ m.content if m.content is string }}", {"é": [1, None]}, '{"é": [1, null]}'),
        ("{{ m.content if m.content is string }}", {}, "{}"),
        ("{{ m.content if m.content is string }}", 0, "0"),
        ("{{ m.content + '' }}", [{"a": "b"}], '[{"a": "b"}]'),
        ("{{ m.content.content or m.content }}", {"content": "a", "more": "b"}, '{"content": "a", "more": "b"}'),
        ("{{ m.content | tojson }}", {"a": 1}, '{"a": 1}'),
    ],
)
def test_a_result_that_is_no_string_shows_whole(body, content, expected):
    assert written(body, [result(content)]) == f"t[{expected}]"


def test_ids_are_shortened_alike_in_calls_and_results():
    body = "{% for id in (m.tool_calls or []) | map(attribute='id') | list or [m.tool_call_id] %}"
    body += refusing("id | length != 9 or not id.isalnum()") + "<{{ id }}>{% endfor %}{{ m.content }}" + CALLS
    first, second, *answered = re.findall("<(.*?)>", written(body, [asking("", ""), result("b", 1), result("a", 0)]))
    assert answered == [second, first]
    assert first != second


@pytest.mark.parametrize("body", [refusing("m.tool_calls | length > 1") + CALLS, CALLS.replace("calls", "calls[:1]")])
def test_calls_go_one_to_a_message_each_before_its_result(body):
    body = "{% if m.tool_calls %}" + body + "{% else %}{{ m.content }}{% endif %}"
    messages = [HI, asking('{"a": 1}', '{"a": 2}', content="On it."), result("two", 1), result("one", 0)]
    assert written(body, messages) == 'u[Hi]a[On it.]a[add{"a": 1}]t[one]a[add{"a": 2}]t[two]'


@pytest.mark.parametrize(
    ("calls", "arguments"),
    [
        ("", '{"a": 1}'),
        ("{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}", '{"a": 1}'),
        (
            "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | items | list }}{% endfor %}",
            '{"a',
        ),
    ],
)
def test_calls_that_have_no_place_show_as_they_were_written(calls, arguments):
    expected = f'a[<tool_call>[{{"name": "add", "arguments": {arguments}}}]</tool_call>]'
    assert written("{{ m.content }}" + calls, [asking(arguments)]) == expected


def test_an_empty_reply_can_be_sent_back():
    messages = [HI, said("assistant", None, reasoning="Hm"), HI]
    assert written(refusing("not m.content") + "{{ m.content }}", messages) == "u[Hi]a[ ]u[Hi]"


@pytest.mark.parametrize(
    ("shows", "expected"),
    [
        ("m.role != 'system' or loop.first", "s[A\n\nB]u[Hi]"),
        ("m.role != 'system' or loop.first or raise_exception('Not so.')", "s[A\n\nB]u[Hi]"),
        ("m.role != 'system'", "u[A\n\nB\n\nHi]"),
    ],
)
def test_system_messages_move_to_where_they_show(shows, expected):
    assert written("{{ m.content if " + shows + " }}", [said("system", "A"), HI, said("system", "B")]) == expected


@pytest.mark.parametrize("otherwise", ["false", "raise_exception('Not so.')"])
def test_a_late_developer_message_moves_as_a_system_message_does(otherwise):
    body = "{{ m.content if m.role not in ('system', 'developer') or loop.first or " + otherwise + " }}"
    assert written(body, [said("system", "A"), HI, said("developer", "B")]) == "s[A\n\nB]u[Hi]"
    assert written(body, [said("developer", "A"), HI]) == "d[A]u[Hi]"


@pytest.mark.parametrize(
    ("body", "message", "cause"),
    [
        ("{{ m.content if m.role == 'user' }}", said("human", "Hi"), "leave out the content .* 'human'"),
        ("{{ m.content if m.role == 'system' }}", result("3"), "leave out the content"),
        ("{{ m.content.split('|')[-1] }}", said("user", "a|b"), "leave out the start .* 'user'"),
        (refusing("m.role == 'system'") + "{{ m.content }}", said("system", "A"), "Not so"),
    ],
)
def test_what_cannot_show_is_refused(body, message, cause):
    with pytest.raises(TreedraftError, match=cause):
        written(body, [HI, message])


def test_a_template_may_cut_an_earlier_thought():
    messages = [HI, said("assistant", "<think>Hm.</think>Yes."), HI]
    assert written("{{ m.content.split('</think>')[-1] }}", messages) == "u[Hi]a[Yes.]u[Hi]"


@pytest.mark.parametrize("guard", ["", refusing("not tools")])
def test_a_template_that_needs_tools(guard):
    start = guard + "{% for tool in tools %}{{ tool.function.name }} {% endfor %}"
    assert written("{{ m.content }}", [HI], TOOLS, start) == "add u[Hi]"
    if not guard:
        assert written("{{ m.content }}", [HI], None, start) == "u[Hi]"


def test_a_huge_result_is_refused_before_any_template_runs():
    with pytest.raises(ContextLengthError, match="JSON values"):
        written(refusing("true"), [result([[]] * 5000)])
