"""Gemma 4, gpt-oss and Muse Glimmer, whose thoughts, stop tokens and history differ from the other formats'."""

import json

import pytest
from test_tool_formats import (
    CALLS,
    CITY,
    HI,
    STYLES,
    TEMPLATES,
    THINKING,
    THOUGHTS,
    TOOLS,
    ZURICH,
    answered,
    calls_in,
    folder,  # noqa: F401
    parsed,
    prompt_of,
    results_for,
    served,
    spelled,
)

from support import make_llm
from treedraft import SamplingParams, TreedraftError
from treedraft.engine.grammar import GrammarState
from treedraft.engine.request import RequestUpdate
from treedraft.protocols.bodies import ChatBody
from treedraft.protocols.chat import chat_choices
from treedraft.protocols.choices import usage
from treedraft.protocols.effort import LEVELS
from treedraft.protocols.messages import Messages
from treedraft.protocols.responses import Responses
from treedraft.text.deltas import Message, ToolCall
from treedraft.text.style import THINK_TAGS, detect_style
from treedraft.text.tool_formats.base import Call
from treedraft.text.tool_formats.gemma import Gemma4

FAMILIES = "gemma4", "harmony", "muse_glimmer"
ADDRESSED = FAMILIES[1:]
NEXT = "<|end|><|start|>assistant"
PREAMBLES = {
    "gemma4": "Wait.",
    "harmony": f"<|channel|>commentary<|message|>Wait.{NEXT}",
    "muse_glimmer": " to=user<|message|>Wait.<|eom|><|start|>assistant",
}
special = pytest.mark.parametrize("folder", ["special"], indirect=True)


@pytest.fixture
def model(folder, name):  # noqa: F811
    return served(folder, TEMPLATES[name], template_defaults={"enable_thinking": True} if name == "gemma4" else None)


def write(model, choice, text):
    request = choice.job.request
    request.apply(
        RequestUpdate(request.id, model.tokenizer.encode(text, add_special_tokens=False), [], 0, b"", 0, None)
    )


def read(name, text, functions=()):
    settings = STYLES[name].for_tools(functions), "optional"
    message = parsed([text], *settings, think=THINK_TAGS[name])
    assert parsed(text, *settings, think=THINK_TAGS[name]) == message
    return message


@pytest.mark.parametrize("name", FAMILIES)
def test_a_schema_and_stop_strings_apply_only_to_the_answer(model, name):
    thought, answer = THOUGHTS[name], THINK_TAGS[name].answer
    for start in thought, "":
        message = answered(model, start + answer + ZURICH, tools=[], json_schema=CITY)[1]
        assert (message.get("reasoning", ""), message["content"]) == (start and "Hm.", ZURICH)
    assert answered(model, f"{thought}{answer}No.", tools=[], json_schema=CITY) is None
    assert answered(model, thought + answer + ZURICH, json_schema=CITY)[1]["content"] == ZURICH
    assert calls_in(answered(model, thought + spelled(name, 0), json_schema=CITY)[1]) == CALLS[:1]
    stops = ["assistant", "user", "final", "thought", "channel", "Hm", "\n", "!"]
    message = answered(model, f"{thought}{answer}\nYes! No.", stop=stops)[1]
    assert (message["reasoning"], message["content"]) == ("Hm.", "Yes")


@pytest.mark.parametrize("name", FAMILIES)
def test_text_before_a_call_comes_back_as_the_same_tokens(model, name):
    strict = [{"name": "rain", "parameters": CITY, "strict": True}]
    tokens, message = answered(model, THOUGHTS[name] + PREAMBLES[name] + spelled(name, 0), tools=strict)
    assert (message["reasoning"], message["content"], calls_in(message)) == ("Hm.", "Wait.", CALLS[:1])
    turn = [HI, message, *results_for(message)]
    assert prompt_of(model, turn, tools=strict)[: len(tokens) - 1] == tokens[:-1]
    later = [*turn, {"role": "assistant", "content": "So."}, {"role": "developer", "content": "Rule."}, HI]
    assert all(each in model.tokenizer.decode(prompt_of(model, later)) for each in ("Wait.", "Dry.", "So.", "Rule."))


@pytest.mark.parametrize("name", FAMILIES)
def test_text_before_a_call_stays_text_without_a_thought(model, name):
    tokens, message = answered(model, PREAMBLES[name] + spelled(name, 0))
    assert prompt_of(model, [HI, message, *results_for(message)])[: len(tokens) - 1] == tokens[:-1]


@pytest.mark.parametrize("joins_turns", [True, False])
@pytest.mark.parametrize("shows", ["message.reasoning and message.tool_calls", "false"])
def test_gemmas_thought_precedes_its_text_if_the_template_shows_it_beside_calls(folder, shows, joins_turns):  # noqa: F811
    template = TEMPLATES["gemma4"].replace("if message.reasoning else", f"if {shows} else")
    model = served(folder, template if joins_turns else template.replace("== turn.last ==", "== 'none' =="))
    message = answered(model, THOUGHTS["gemma4"] + "Wait." + spelled("gemma4", 0), **THINKING)[1]
    text = model.tokenizer.decode(prompt_of(model, [HI, *[message, *results_for(message)] * 2], **THINKING))
    reply = THOUGHTS["gemma4"] * (shows != "false") + "Wait." + spelled("gemma4", 0)
    assert f"Hi<turn|>\n<|turn>model\n{reply}" in text
    assert text.count(reply) == 2


def test_text_that_gemmas_template_cuts_short_leaves_no_mark_of_ours():
    """Published ones drop whatever follows a thought that is never closed."""
    style, call = Gemma4(), {"type": "function", "function": {"name": "f", "arguments": "{}"}}
    text, _ = style.shown_history([{"role": "assistant", "content": "Wait.<|channel>so", "tool_calls": [call]}])
    assert style.mended(text["content"].partition("<|channel>")[0]) == "Wait."


@pytest.mark.parametrize("name", FAMILIES)
def test_the_python_apis_text_can_be_sent_back(model, name):
    text, encoder = THOUGHTS[name] + PREAMBLES[name] + spelled(name, 0), model.processor.encoder
    prompt = encoder.conversation([HI], TOOLS, THINKING["chat_template_kwargs"])
    [job] = model.processor.samples(prompt, SamplingParams())
    job.request.apply(RequestUpdate(job.request.id, model.tokenizer.encode(text), [], 0, b"", 0, None))
    assert job.completion().text == text
    turn = [HI, {"role": "assistant", "content": text}, {"role": "tool", "content": "Dry."}]
    again = encoder.conversation(turn, TOOLS, THINKING["chat_template_kwargs"])
    assert again[: len(job.request.tokens)] == job.request.tokens


@pytest.mark.parametrize("name", FAMILIES)
def test_a_message_is_continued_in_its_thought_or_its_answer(model, name):
    think = THINK_TAGS[name]

    def continued(last, text, **fields):
        messages = [HI, {"role": "assistant", **last}]
        tokens, message = answered(model, text, messages, continue_final_message=True, tools=[], **fields)
        return model.tokenizer.decode(tokens[:-1]), message.get("reasoning"), message["content"]

    whole, *parts = continued({"reasoning": "H"}, f"m.{think.end}{think.answer}{ZURICH}", json_schema=CITY)
    assert whole.endswith(THOUGHTS[name] + think.answer + ZURICH)
    assert parts == ["m.", ZURICH]
    begun = {"reasoning": "Hm.", "content": ZURICH[:3]}
    assert continued(begun, ZURICH[3:], json_schema=CITY) == (whole, None, ZURICH[3:])
    assert continued({"content": "Up"}, " to=self.")[1:] == (None, " to=self.")


@special
@pytest.mark.parametrize("name", FAMILIES)
def test_the_formats_own_tokens_stop_it_and_the_end_of_a_thought_does_not(model, name, monkeypatch):
    end = model.tokenizer.convert_tokens_to_ids(STYLES[name].markers[0])
    monkeypatch.setattr(model.processor, "_eos_ids", frozenset([end]))  # as some converters have it
    for stop in STYLES[name].stops:
        [choice] = chat_choices(model, ChatBody(messages=[HI], tools=TOOLS))
        write(model, choice, THOUGHTS[name] + spelled(name, 0) + stop + "More.")
        reply = choice.take()
        assert (reply["finish_reason"], reply["message"]["content"]) == ("tool_calls", None)


@pytest.mark.parametrize("fields", [{"tools": []}, {}, {"tool_choice": "required"}, {"tools": [], "regex": "a"}])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_budget_closes_the_thought_for_good(model, name, fields):
    think, vocabulary = THINK_TAGS[name], model.processor.grammars._vocabulary
    [choice] = chat_choices(model, ChatBody(messages=[HI], thinking_token_budget=2, **{"tools": TOOLS} | fields))
    request = choice.job.request

    def allows(text):
        state = GrammarState(vocabulary, request.grammar, [], request.stop_ids, request.bans)
        tokens = model.tokenizer.encode(text, add_special_tokens=False)
        return all(state.masks([0], [-1])[0][each // 32] >> each % 32 & 1 and state.take(each) for each in tokens)

    state, forced = GrammarState(vocabulary, request.grammar, [], request.stop_ids, request.bans), ""
    for token in model.tokenizer.encode(think.start + "12", add_special_tokens=False):
        assert state.take(token)
    while forced != think.end:
        [token] = (each for each in range(vocabulary.size) if state.masks([0], [-1])[0][each // 32] >> each % 32 & 1)
        assert state.take(token)
        forced += model.tokenizer.decode([token])
    assert not allows(think.start + "123")
    if "<|start|>" in model.tokenizer.get_added_vocab():  # or else the marker's last tokens join the header's first
        thought = think.start + "12" + think.end
        call = STYLES[name].written([Call("now", {})])
        assert allows(thought + think.answer + "a") == ("tool_choice" not in fields)
        assert name == "gemma4" or not allows(thought + think.start)
        assert name == "gemma4" or allows(thought + call) == ("tools" not in fields)


@special
@pytest.mark.parametrize(
    ("name", "expected"),
    [("harmony", "low low low medium high high high"), ("muse_glimmer", "low low low medium high xhigh xhigh")],
)
def test_an_effort_becomes_one_that_the_model_knows(model, name, expected):
    for effort, shown in zip(LEVELS, expected.split(), strict=True):
        request = chat_choices(model, ChatBody(messages=[HI], reasoning_effort=effort))[0].job.request
        assert f"Effort: {shown}<" in model.tokenizer.decode(request.tokens)
        assert request.params.thinking_token_budget == (0 if effort == "none" else None)
    with pytest.raises(TreedraftError, match="reasoning_effort must be one of"):
        prompt_of(model, [HI], reasoning_effort="<|start|>")


@special
@pytest.mark.parametrize("name", FAMILIES)
def test_the_other_routes_give_blocks_and_count_the_thought(model, name):
    rain, pieces = {"name": "rain"}, (THOUGHTS[name], PREAMBLES[name], spelled(name, 0), STYLES[name].stops[-1])
    responses = Responses({"input": "Hi", "tools": [rain | {"type": "function", "parameters": CITY}]})
    messages = Messages({"messages": [HI], "max_tokens": 500, "tools": [rain | {"input_schema": CITY}]})
    replies = []
    for asked in responses, messages:
        choices = asked.choices(model)
        write(model, choices[0], "".join(pieces))
        replies.append(asked.writer(model, choices).whole(usage(choices, 1)))
    assert [each["type"] for each in replies[0]["output"]] == ["reasoning", "message", "function_call"]
    thought, text, call = replies[1]["content"]
    assert (thought["thinking"], text["text"], call["input"]) == ("Hm.", "Wait.", json.loads(ZURICH))
    count = len(model.tokenizer.encode(THINK_TAGS[name].start + "Hm."))
    assert replies[0]["usage"]["output_tokens_details"] == {"reasoning_tokens": count}
    assert replies[1]["usage"]["output_tokens_details"] == {"thinking_tokens": count}


@special
@pytest.mark.parametrize("name", ["gemma4"])
def test_gemma_goes_on_in_its_turn_after_results(model, name):
    message = answered(model, spelled(name, 0, 1))[1]
    turn = [HI, message, {"role": "tool", "content": "Dry."}, {"role": "tool", "content": "Noon."}]
    tokens, message = answered(model, "So.<channel|>Dry at noon.", turn)
    assert (message["reasoning"], message["content"]) == ("So.", "Dry at noon.")
    assert '<|tool_response>now<|"|>Noon.<|"|><|channel>thought\nSo.' in model.tokenizer.decode(tokens)
    assert answered(model, "Dry.", turn, reasoning_effort="none")[1]["content"] == "Dry."


@special
@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_was_cut_short_does_not_parse_and_can_be_sent_back(model, name):
    message = answered(model, spelled(name, 0).partition("rich")[0])[1]
    assert calls_in(message) == [("rain", '{"city": "Zü')]
    text = model.tokenizer.decode(prompt_of(model, [HI, message, *results_for(message)]))
    assert spelled(name, 0).partition("rain")[0] + "rain" in text.partition("Hi")[2]


@special
@pytest.mark.parametrize("name", FAMILIES)
def test_the_engine_closes_a_thought_and_then_follows_a_schema(folder, name):  # noqa: F811
    think, settings = THINK_TAGS[name], {"chat_template": TEMPLATES[name], "enable_thinking": True}
    tools = [{"name": "rain", "parameters": CITY | {"additionalProperties": False}, "strict": True}]
    begun = [HI, {"role": "assistant", "reasoning": "So"}]
    params = SamplingParams(json_schema=tools[0]["parameters"], thinking_token_budget=3, max_tokens=99, seed=0)
    with make_llm(folder.name, draft="ngram", tree="chain:3", load_format="dummy") as llm:
        [reply] = llm.chat(begun, params, chat_template_kwargs=settings | {"continue_final_message": True})
    assert reply.finish_reason == "stop"
    assert json.loads(parsed([reply.text], None, "open", think=think).content) == json.loads(ZURICH)


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (
            '{a:<|"|>x"\\\n{,}<|"|>,b c:[1,-2.5e3,{d:null}],e:true}',
            {"a": 'x"\\\n{,}', "b c": [1, -2500, {"d": None}], "e": True},
        ),
        ('{ a: None, <|"|>x:y<|"|>: "5", "b": Bern city, 7:[],}', {"a": None, "x:y": "5", "b": "Bern city", "7": []}),
    ],
)
def test_gemmas_arguments_become_json(text, arguments):
    [call] = read("gemma4", f"<|tool_call>call:f{text}<tool_call|>").tool_calls
    assert json.loads(call.arguments) == arguments


@pytest.mark.parametrize("name", ["gemma4"])
def test_gemmas_keys_are_enforced_in_its_templates_order(model, name):
    def tools(*names):
        schema = {"properties": {each: {"type": "string"} for each in names}, "required": [*names]}
        return [{"name": "f", "parameters": schema, "strict": True}]

    call = '<|tool_call>call:f{a:<|"|><|"|>,B:<|"|>"<<|"|>,c d:[]}<tool_call|>'
    assert calls_in(answered(model, call, tools=tools("B", "a"))[1]) == [("f", '{"a": "", "B": "\\"<", "c d": []}')]
    with pytest.raises(TreedraftError, match="'x:y' cannot stand without quotes"):
        prompt_of(model, [HI], tools=tools("x:y"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}",
            Message("", "", (ToolCall(0, "f", "{}"),)),
        ),
        ("<|channel|>analysis to=python code<|message|>1 + 1", Message("", "", (ToolCall(0, "python", "1 + 1"),))),
        ("<|channel|>commentary to=functions.f<|channel|>commentary{}", Message("", "", (ToolCall(0, "f", "{}"),))),
        (
            f"<|channel|>analysis<|message|>A{NEXT}<|channel|>analysis<|message|>B{NEXT}<|channel|>fin",
            Message("A\n\nB"),
        ),
        (
            f"<|channel|>commentary<|message|>A{NEXT}<|channel|>final <|constrain|>json<|message|>B",
            Message("", "A\n\nB"),
        ),
        ("<|channel|>final<|message|>Write <|end|> or <|start|>.", Message("", "Write <|end|> or <|start|>.")),
        ("<|channel|>finalYes.", Message("", "Yes.")),
        ("No header.", Message("", "No header.")),
    ],
)
def test_harmonys_headers(text, expected):
    assert read("harmony", text) == expected


@special
@pytest.mark.parametrize("name", ["harmony"])
@pytest.mark.parametrize("result", ['{"a": "b\\n"}\n', '"Dry."', "\\u003c|end|>", '"<|end|>', {"a": 1}])
def test_harmonys_results_are_shown_as_they_are(model, name, result):
    message = answered(model, spelled(name, 0))[1]
    tokens = prompt_of(model, [HI, message, {"role": "tool", "content": result}])
    text = result if isinstance(result, str) else json.dumps(result)
    assert model.tokenizer.decode(tokens).endswith(f"commentary<|message|>{text}{NEXT}")
    assert tokens.count(model.tokenizer.convert_tokens_to_ids("<|end|>")) == 3


def test_muses_values_are_typed_by_the_schema_and_keep_their_space():
    values = {"s": " 5\n", "t": "5", "n": "5", "o": '["</atem:parameter>"]'}
    types = {"s": "string", "t": "string", "n": "integer", "o": "array"}
    function = {"name": "f", "parameters": {"properties": {key: {"type": each} for key, each in types.items()}}}
    body = "".join(f'<atem:parameter name="{key}">{each}</atem:parameter>' for key, each in values.items())
    block = f'<atem:function_calls><atem:invoke name="f.f">{body}</atem:invoke></atem:function_calls>'
    [call] = read("muse_glimmer", f" to=f.f<|message|>{block}", [function]).tool_calls
    assert (call.name, json.loads(call.arguments)) == ("f", values | {"n": 5, "o": ["</atem:parameter>"]})
    assert read("muse_glimmer", f" to=user<|message|>{block}", [function]) == Message("", block)


@pytest.mark.parametrize("name", ADDRESSED)
def test_one_parser_reads_both_thoughts_and_calls(name):
    assert detect_style("{{ tools }}", name) == detect_style(TEMPLATES[name], name, name)
    assert detect_style(TEMPLATES[name], "none") == (None, True, THINK_TAGS[name])
    for parsers in ("hermes", "auto"), ("auto", "none"), (name, "think"):
        with pytest.raises(TreedraftError, match="reads both reasoning and calls"):
            detect_style(TEMPLATES[name], *parsers)
