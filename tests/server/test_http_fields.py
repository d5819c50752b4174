"""vLLM's, SGLang's and llama.cpp's fields give over HTTP what their parameters give in Python."""

import pytest
from http_support import CITY, HI, NO_THOUGHT, TEXT, TOOLS, chat, chat_chunks, complete, complete_chunks, joined

from treedraft import SamplingParams
from treedraft.protocols.chat import Chat
from treedraft.protocols.completions import Completions
from treedraft.protocols.model import ServedModel

GBNF = 'root ::= ("the cat" | "a fox") " saw " [a-z ]{20}'
COMMON = {"max_tokens": 32, "seed": 3, "n": 2, "logprobs": 2}
EOS = 508


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"guided_json": CITY}, {"json_schema": CITY}),
        ({"guided_regex": "[a-z ]+"}, {"regex": "[a-z ]+"}),
        ({"guided_choice": [" the cat saw a red fox"]}, {"choice": [" the cat saw a red fox"]}),
        *(({name: GBNF}, {"grammar": GBNF}) for name in ("guided_grammar", "ebnf", "grammar")),
        ({"structured_outputs": {"grammar": "start: /[a-z ]+/"}}, {"regex": "[a-z ]+"}),
        ({"no_stop_trim": True, "stop": "."}, {"include_stop_str_in_output": True, "stop": "."}),
        ({"bad_words": ["the", "a"], "priority": 3}, None),
        ({"allowed_token_ids": list(range(200, 500))}, None),
        ({"truncate_prompt_tokens": 3}, None),
        ({"logprobs_mode": "processed_logprobs", "temperature": 0.6, "top_k": 3}, None),
    ],
    ids=lambda given: "+".join(given or ()),
)
def test_a_field_is_its_parameter(client, llm, fields, settings):
    prompt = f"<think></think>{TEXT}"
    expected = llm.generate(prompt, SamplingParams(**COMMON, **settings or fields))
    choices = complete(client, prompt, **COMMON, **fields, return_tokens_as_token_ids=True).choices
    for choice, wanted in zip(choices, expected, strict=True):
        assert (choice.text, choice.stop_reason) == (wanted.text, wanted.stop_reason)
        assert choice.logprobs.tokens == [f"token_id:{token}" for token in wanted.token_ids]
        assert choice.logprobs.token_logprobs == [next(iter(entry.values())) for entry in wanted.logprobs]
    assert sum(choice.speculation["accepted"] for choice in choices) > 0
    assert [each.logprobs for each in expected] != [
        each.logprobs for each in llm.generate(prompt, SamplingParams(**COMMON))
    ]


def test_a_budget_ends_the_reasoning_and_a_choice_follows(client, llm):
    messages = [*HI, {"role": "assistant", "content": "<think>The cat"}]
    fields = {"thinking_token_budget": 6, "temperature": 0, "continue_final_message": True, "guided_choice": ["Yes"]}
    [choice] = chat(client, messages, **fields, return_token_ids=True).choices
    assert choice.message.reasoning == llm._encoder.tokenizer.decode(choice.token_ids[:6]).rstrip()
    assert (choice.message.content, choice.finish_reason) == ("Yes", "stop")
    assert choice.speculation["accepted"] > 0
    assert joined(chat_chunks(client, messages, **fields), "reasoning") == choice.message.reasoning


def test_special_tokens_take_room_in_the_text(client):
    fields = {"skip_special_tokens": False, "ignore_eos": True, "logit_bias": {EOS: 100}, "max_tokens": 2}
    [choice] = complete(client, **fields, logprobs=0).choices
    assert (choice.text, choice.logprobs.text_offset) == ("<|endoftext|>" * 2, [0, 13])
    assert "".join(chunk.choices[0].text for chunk in complete_chunks(client, **fields)) == choice.text


def test_a_prompt_over_the_context_is_truncated(client):
    long = "The cat saw a red fox. " * 400
    reply = complete(client, long, truncate_prompt_tokens=9, max_tokens=0, echo=True)
    assert (reply.usage.prompt_tokens, long.endswith(reply.choices[0].text)) == (9, True)
    assert len(reply.choices[0].text) < 50
    reply = chat(client, [{"role": "user", "content": long}], truncate_prompt_tokens=-1, max_tokens=4, **NO_THOUGHT)
    assert reply.usage.prompt_tokens == 960 - 4


def test_a_request_belongs_to_its_key(llm):
    model = ServedModel(llm._files, {})
    model.attach(100)
    for index in range(2):
        asked = Completions({"prompt": TEXT, "priority": -5})
        asked.body.sent_with(index)
        [request] = [choice.job.request for choice in asked.choices(model)]
        assert (request.client, request.params.priority) == (index, -5)


@pytest.mark.parametrize(("tool_choice", "num_calls"), [("required", 1), ("auto", 0)])
def test_only_a_call_that_is_enforced_is_sure_to_end_a_thought(llm, tool_choice, num_calls):
    model = ServedModel(llm._files, {})
    model.attach(900)
    [choice] = Chat({"messages": HI, "tools": TOOLS, "tool_choice": tool_choice}).choices(model)
    text = '<think>So<tool_call>\n{"name": "weather", "arguments": {"city": "</think> b"}}\n</tool_call>'
    for token in model.tokenizer.encode(text):
        choice.job.detokenizer.add(token)
    choice.job.request.finish_reason = "stop"
    assert len(choice.take()["message"].get("tool_calls", ())) == num_calls
