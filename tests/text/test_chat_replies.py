"""Stop strings, continued messages and strict tools, with the model's tokens dictated and then with a real one."""

import json

import pytest

from random_models import copy_model, edit_json
from support import DATA, TARGET, make_llm
from treedraft import SamplingParams, TreedraftError
from treedraft.engine.request import RequestUpdate
from treedraft.options import Options
from treedraft.text.processor import Processor, open_model

HI = {"role": "user", "content": "Hi"}
CONTINUE = {"continue_final_message": True}
PET = {"type": "object", "properties": {"pet": {"enum": ["fox", "frog"]}}, "required": ["pet"]}
PET["additionalProperties"] = False
STRICT = [{"type": "function", "function": {"name": "adopt", "parameters": PET, "strict": True}}]
HERMES = (DATA / "templates/hermes.jinja").read_text()
# As Qwen3's does, this one closes the last message's thought, and as DeepSeek's, the other drops it.
CLOSES = (
    "{% for m in messages %}{{ m.role }}:{{ '<think>\\n\\n</think>\\n\\n' if loop.last }}{{ m.content }};{% endfor %}"
)
DROPS = "{% for m in messages %}{{ m.role }}:{{ m.content.split('</think>')[-1] }};{% endfor %}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = copy_model(tmp_path_factory.mktemp("model"), TARGET)
    edit_json(folder / "tokenizer_config.json", chat_template=HERMES)
    return folder


@pytest.fixture(scope="module")
def processor(model):
    return Processor(open_model(model, Options()), 2048)


@pytest.fixture(scope="module")
def llm(model):
    with make_llm(model, draft="none", tree="chain:1") as loaded:
        yield loaded


def dictated(processor, prompt, text, **params):
    """The reply's text, which streams alike, and whether it was stopped."""
    [(request, detokenizer)] = processor.samples(prompt, SamplingParams(**params))
    pieces = []
    for token in processor.encoder.tokenizer.encode(text):
        if request.finish_reason is None:
            request.apply(RequestUpdate(request.id, [token], [], 0, b"", 0, None))
            pieces.append(detokenizer.take())
    detokenizer.finish()
    assert "".join(pieces) + detokenizer.take() == detokenizer.text
    return detokenizer.text, request.finish_reason == "stop"


@pytest.mark.parametrize(
    ("thinking", "text", "stop", "expected"),
    [
        (False, "<think>a. b</think>c. d", ".", "<think>a. b</think>c"),
        (False, "\n<think>\na\n</think>\n\nb\nc", "\n", "\n<think>\na\n</think>\n\nb"),
        (True, "a. b</think>c. d", ".", "a. b</think>c"),
        (False, "<think>a</think>b<c", "<", "<think>a</think>b"),
        (False, "<b>a", "<", ""),
        (False, "a <think>b. c", ".", "a <think>b"),
        (True, "a</think>b", "</think>", "a"),
        (False, "a<|im_start|>b", "<|im_start|>", "a"),
        (True, "a<|im_start|>b", "<|im_start|>", "a"),
        (False, "a\n<|im_start|>user b", "\n<|im_start|>user", "a"),
    ],
)
def test_where_a_stop_string_ends_a_chat(processor, thinking, text, stop, expected):
    prompt = processor.encoder.conversation([HI], None, {"enable_thinking": thinking})
    assert dictated(processor, prompt, text, stop=stop) == (expected, True)


def test_a_raw_completion_has_no_reasoning_to_pass_over(processor):
    assert dictated(processor, processor.encoder.prompt("<think>"), "a. b</think>c.", stop=".") == ("a", True)


def test_a_special_token_within_min_tokens_neither_stops_nor_shows(processor):
    assert dictated(processor, [1], "a<|im_start|>b", stop="<|im_start|>", min_tokens=2) == ("ab", False)


@pytest.mark.parametrize("template", [CLOSES, DROPS])
@pytest.mark.parametrize(
    ("message", "end", "reasoning"),
    [
        ({"content": "<think>\nSo "}, "<think>\nSo ", "open"),
        ({"content": None, "reasoning": "So"}, "<think>\nSo", "open"),
        ({"content": "Six", "reasoning": "So"}, "<think>\nSo\n</think>\n\nSix", "none"),
    ],
)
def test_a_continued_message_keeps_its_thought(processor, template, message, end, reasoning):
    settings = CONTINUE | {"chat_template": template}
    prompt = processor.encoder.conversation([HI, {"role": "assistant", **message}], None, settings)
    assert processor.encoder.tokenizer.decode(prompt).partition("assistant:")[2] == end
    assert prompt.reasoning == reasoning


def test_a_continued_thought_need_not_have_its_opening_tag(processor):
    messages = [HI, {"role": "assistant", "content": "So</think>Six"}]
    prompt = processor.encoder.conversation(messages, None, CONTINUE | {"chat_template": DROPS})
    assert (processor.encoder.tokenizer.decode(prompt), prompt.begun) == (
        "user:Hi;assistant:<think>\nSo</think>Six",
        "Six",
    )


@pytest.mark.parametrize("thought", ["", "<think>\nHm.\n</think>\n\n"])
def test_a_continued_message_keeps_its_schema(llm, thought):
    for start in ("{", '{"pet": "f', '{"pet":"frog"}'):
        messages = [HI, {"role": "assistant", "content": thought + start}]
        for each in llm.chat(messages, SamplingParams(json_schema=PET, n=3, seed=0), chat_template_kwargs=CONTINUE):
            assert json.loads(start + each.text) in ({"pet": "fox"}, {"pet": "frog"})


def test_a_continued_thought_is_free_until_it_ends(processor):
    prompt = processor.encoder.conversation([HI, {"role": "assistant", "content": "<think>So"}], None, CONTINUE)
    [job] = processor.samples(prompt, SamplingParams(json_schema=PET))
    assert processor.grammars.continued(job.request.grammar, ' a fox.</think>{"pet"')
    with pytest.raises(TreedraftError, match="does not fit"):
        processor.grammars.continued(job.request.grammar, " a fox.</think>A fox")


def test_a_start_that_breaks_the_schema_is_refused(llm):
    messages = [HI, {"role": "assistant", "content": '{"pet": "cat'}]
    with pytest.raises(TreedraftError, match="does not fit the schema"):
        llm.chat(messages, SamplingParams(json_schema=PET), chat_template_kwargs=CONTINUE)


def test_a_strict_tool_is_enforced_in_python_too(llm):
    messages, params = (
        [HI, {"role": "assistant", "content": "<tool_call>"}],
        SamplingParams(seed=0, stop="</tool_call>"),
    )
    [reply] = llm.chat(messages, params, tools=STRICT, chat_template_kwargs=CONTINUE)
    assert json.loads(reply.text) in [{"name": "adopt", "arguments": {"pet": pet}} for pet in ("fox", "frog")]


def test_a_strict_tool_that_cannot_be_enforced_is_an_error(llm):
    with pytest.raises(TreedraftError, match="strict tool cannot be enforced"):
        llm.chat([HI], tools=STRICT, chat_template_kwargs={"chat_template": "{{ tools }}" + DROPS})
