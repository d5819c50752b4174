"""A grammar holds at every tree node, so constrained output equals plain decoding under the same grammar."""

import functools
import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from harness import (
    COPYING,
    COUNTING,
    JSON,
    SMALL,
    STORY,
    assert_idle,
    assert_speculated,
    both_modes,
    drain,
    greedy,
    plain,
    prompt_of,
    sampled,
    small_oracle,
    with_overlap,
)
from random_models import copy_model, remove_tokenizer
from support import DATA, DEAD_END, ENDLESS, assert_same, engine_of, make_llm, request_of, tokens_per_round, watch_steps
from treedraft import SamplingParams, TreedraftError
from treedraft.engine.grammar import GrammarState, with_fallback
from treedraft.models.vocabulary import Vocabulary
from treedraft.text.grammars import Grammars
from treedraft.text.style import reasoning_after
from treedraft.text.tool_formats.registry import FORMATS

HERMES, LLAMA3 = FORMATS["hermes"], FORMATS["llama3"]
EOS_IDS = (508, 510)
PETS = "cat-[0-9]{3}|dog-[a-z]{3}"
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 0, "maximum": 99},
        "likes": {"type": "array", "items": {"$ref": "#/$defs/thing"}, "maxItems": 2},
    },
    "required": ["name", "age", "likes"],
    "additionalProperties": False,
    "$defs": {"thing": {"enum": ["apple", "river", "coin"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "add", "parameters": PERSON}},
    {"type": "function", "function": {"name": "add_none"}},
]
ANN = '{"name": "Ann", "age": 7, "likes": ["coin"]}'


def person(seed, **settings):
    return SamplingParams(**({"json_schema": PERSON, "seed": seed, "max_tokens": 100} | settings))


def assert_person(text):
    value = json.loads(text)
    assert list(value) == ["name", "age", "likes"]
    assert (type(value["name"]), type(value["age"]), type(value["likes"])) == (str, int, list)
    assert len(value["name"]) <= 8
    assert 0 <= value["age"] <= 99
    assert len(value["likes"]) <= 2
    assert set(value["likes"]) <= {"apple", "river", "coin"}


def assert_people(completions):
    for completion in completions:
        assert_person(completion.text)
        assert (completion.finish_reason, completion.error) == ("stop", None)
        assert completion.token_ids[-1] in EOS_IDS


@pytest.fixture(scope="module")
def llm():
    """Its vocabulary is padded past its tokenizer's."""
    with small_oracle("dynamic:3,4,16", max_requests=32) as llm:
        yield llm


@pytest.fixture
def compiled(monkeypatch):
    """Gains each grammar as it is compiled."""
    grammars, matcher = [], Vocabulary.matcher
    monkeypatch.setattr(Vocabulary, "matcher", lambda self, grammar: grammars.append(grammar) or matcher(self, grammar))
    return grammars


@functools.cache
def grammars_with(markers="text"):
    tokenizer = AutoTokenizer.from_pretrained(SMALL)
    if markers != "text":
        tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"], markers == "special")
    return Grammars(Vocabulary(tokenizer, 576, EOS_IDS))


def accepts(grammars, grammar, text):
    """Whether the masks allow each of the text's tokens, and then an end."""
    tokens = [*grammars._vocabulary.tokenizer.encode(text, add_special_tokens=False), EOS_IDS[0]]
    masks = GrammarState(grammars._vocabulary, grammar, [], frozenset(EOS_IDS)).masks(
        [-1, *tokens], range(-1, len(tokens))
    )
    return all(node in masks and masks[node][token // 32] >> token % 32 & 1 for node, token in enumerate(tokens))


def test_a_regex_under_a_wide_tree(llm):
    params = SamplingParams(regex=PETS, seed=0, n=200, temperature=1.5)
    completions = with_overlap(llm, True).generate([STORY[-4:]], params)
    assert all(re.fullmatch(PETS, each.text) and each.finish_reason == "stop" for each in completions)
    assert {each.text[:3] for each in completions} == {"cat", "dog"}
    assert_same(completions, llm.generate([STORY[-4:]], replace(params, speculate=False)))
    assert_same(completions[:8], plain([STORY[-4:]], replace(params, n=8), SMALL))
    assert_speculated(completions)
    assert_idle(llm)


@both_modes
def test_grammars_share_a_batch_with_free_requests_and_every_setting(llm, overlap):
    prompts = [JSON, STORY, JSON, COUNTING, JSON, COPYING]
    params = [
        person(0, temperature=0, logprobs=2),
        sampled(30, seed=1),
        person(2, top_k=5, top_p=0.9, min_p=0.01, frequency_penalty=0.5, json_schema=json.dumps(PERSON)),
        greedy(9),
        person(3, speculate=False),
        person(4, logit_bias={570: 100, 509: 100, 510: 100}),  # padding, a special token, and an early end
    ]
    completions = with_overlap(llm, overlap).generate(prompts, params)
    assert_same(completions, plain(prompts, params, SMALL))
    assert_people([each for each, one in zip(completions, params, strict=True) if one.json_schema])
    assert tokens_per_round(completions[:1]) > 1.5
    assert_idle(llm)


@pytest.mark.parametrize(
    "draft", ["ngram", "llama-small", "eagle1", "eagle3", "dflash-zlab", "dspark-deepspec", "auto"]
)
def test_every_family_of_drafters(draft):
    options = {"draft": "ngram" if draft == "ngram" else DATA / draft, "tree": "dynamic:3,2,6"}
    if draft == "auto":
        options = {"draft": [DATA / "eagle3", "ngram"]}
    prompts, params = [JSON, COPYING], [person(1), SamplingParams(regex="[a-z ]+", temperature=0, max_tokens=16)]
    with make_llm(max_requests=2, **options) as llm:
        completions = with_overlap(llm, True).generate(prompts, params)
    assert_same(completions, plain(prompts, params))
    assert_people(completions[:1])
    assert re.fullmatch("[a-z ]+", completions[1].text)
    assert_speculated(completions)


def test_a_prediction_is_followed_only_while_the_grammar_allows(llm):
    [free] = plain([COUNTING], greedy(16), SMALL)
    start = free.text[: len(free.text) // 2]
    params = SamplingParams(regex=re.escape(start) + "XYZ", temperature=0, prediction=free.token_ids)
    [completion] = llm.generate([COUNTING], params)
    assert (completion.text, completion.finish_reason) == (start + "XYZ", "stop")
    assert_speculated([completion])


@both_modes
def test_preemption_with_half_the_requests_under_a_schema(overlap, compiled):
    prompts = [prompt_of(56, variant) for variant in range(12)]
    params = [person(seed) if seed % 2 else sampled(24, seed) for seed in range(12)]
    with small_oracle(kv_cache_tokens=5 * 64, max_batch_tokens=48) as llm:
        scheduler, preempted = engine_of(with_overlap(llm, overlap)).scheduler, []
        preempt = scheduler.preempt
        scheduler.preempt = lambda request: (preempted.append((request.grammar, request.num_output)), preempt(request))
        completions = drain([llm.stream(*pair) for pair in zip(prompts, params, strict=True)])
        assert_idle(llm)
    assert any(grammar and num_output for grammar, num_output in preempted)
    assert len(compiled) == 1 + 6  # to check it, and for each request
    assert_same(completions, plain(prompts, params, SMALL))
    assert_people(completions[1::2])
    assert_speculated(completions[1::2])


def test_a_slow_grammar_holds_up_no_other_thread(llm, monkeypatch):
    has_begun, may_end, restart = threading.Event(), threading.Event(), GrammarState._restart

    def held_up(state):
        has_begun.set()
        assert may_end.wait(30)  # only a failure takes this long
        restart(state)

    monkeypatch.setattr(GrammarState, "_restart", held_up)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(llm.generate, [JSON], person(0))
        assert has_begun.wait(30)
        assert_same(llm.generate([STORY], greedy(4)), plain([STORY], greedy(4), SMALL))
        may_end.set()
        assert_people(slow.result())


def test_a_long_call_compiles_only_a_little_ahead(llm, compiled, monkeypatch):
    params, counts, step = SamplingParams(regex=PETS, seed=0, n=7), [], engine_of(llm).step
    expected = llm.generate([STORY], params)
    compiled.clear()
    monkeypatch.setattr("treedraft.llm._PORTION", 3)
    monkeypatch.setattr(engine_of(llm), "step", lambda: counts.append(len(compiled)) or step())
    assert_same(llm.generate([STORY], params), expected)
    assert sorted(set(counts)) == [3, 6, 7]


def test_lossy_acceptance_keeps_to_the_grammar():
    params = person(0, n=4, temperature=3)
    with make_llm(draft=SMALL, tree="dynamic:3,2,6", accept_threshold_single=0.0, accept_threshold_acc=0.0) as llm:
        completions = llm.generate([JSON], params)
        exact = llm.generate([JSON], replace(params, speculate=False))
    assert_people(completions)
    assert [each.text for each in completions] != [each.text for each in exact]


def test_logprobs_are_the_raw_models(llm):
    [free] = llm.generate([STORY], greedy(1, logprobs=3))
    [forced] = llm.generate([STORY], SamplingParams(regex="@", logprobs=3))
    assert forced.text == "@"
    token, *likeliest = forced.logprobs[0].items()
    assert dict(likeliest) == free.logprobs[0]
    assert token[1] < -3


@pytest.mark.parametrize("last", [*EOS_IDS, 511, 300])
def test_any_stop_token_may_end_a_complete_text(llm, last):
    params = SamplingParams(regex="[0-9]{2,9}", logit_bias={last: 100}, stop_token_ids=[511, 300], temperature=0)
    [completion] = llm.generate([COUNTING], params)
    assert re.fullmatch("[0-9]{2}", completion.text)
    assert (completion.token_ids[-1], completion.finish_reason) == (last, "stop")


def test_limits_and_stop_strings_still_cut_the_text(llm):
    short, stopped = llm.generate([JSON] * 2, [person(0, max_tokens=1), person(0, stop="age")])
    assert (short.text[0], len(short.token_ids), short.finish_reason) == ("{", 1, "length")
    assert (stopped.text[-1], stopped.finish_reason) == ('"', "stop")


@both_modes
def test_a_grammar_that_fails_while_running_fails_alone(llm, overlap, caplog):
    prompts, params = [JSON, JSON, STORY], [person(0), person(0, json_schema=DEAD_END), sampled(30, seed=1)]
    first, failed, last = with_overlap(llm, overlap).generate(prompts, params)
    assert_same([first, last], plain(prompts[::2], params[::2], SMALL))
    assert (failed.text, failed.finish_reason) == ("[", "abort")
    assert "no text can complete it" in failed.error
    assert f"Completion 1 was aborted. {failed.error}" in caplog.text

    stream = llm.stream(JSON, params[1])
    assert next(stream).startswith("[")
    with pytest.raises(TreedraftError, match="grammar failed"):
        list(stream)
    assert_idle(llm)


def test_a_dead_end_that_only_a_draft_enters_fails_nothing(compiled):
    schema = {
        "type": "array",
        "items": {"anyOf": [{"const": 1}, {"$ref": "#/$defs/bad"}]},
        "minItems": 4,
        "maxItems": 4,
    }
    schema["$defs"] = {"bad": {"type": "object", "properties": {"a": ENDLESS}, "required": ["a"]}, "endless": ENDLESS}
    vocabulary = grammars_with()._vocabulary.tokenizer.get_vocab()
    bias = {token: -100 for text, token in vocabulary.items() if "{" in text}
    prompts = [JSON, COPYING]
    params = [person(0, json_schema=schema, logit_bias=bias, prediction='[{"a": 1}]'), greedy(20)]
    with make_llm(SMALL, tree="chain:8") as llm:
        streams = [llm.stream(*pair) for pair in zip(prompts, params, strict=True)]
        next(streams[0])
        state = request_of(streams[0]).allocation.grammar_state
        completions = [(list(stream), stream.completion)[1] for stream in streams]
    assert not state.takes_drafts
    assert len(compiled) == 2  # to check it and to follow it; compiling again would hold up the round
    assert (json.loads(completions[0].text), completions[0].error) == ([1] * 4, None)
    assert_same(completions, plain(prompts, params, SMALL))


def test_a_draft_that_exhausts_the_lexer_leaves_the_state_whole():
    grammars = grammars_with()
    grammar = grammars.for_params(SamplingParams(regex="y|x(.{0,300}a.{0,300}){1,300}b"))
    state = GrammarState(grammars._vocabulary, grammar, [], frozenset(EOS_IDS))
    drafts = grammars._vocabulary.tokenizer.encode("x" + "ab a ba aaa" * 60, add_special_tokens=False)
    assert state.masks([-1, *drafts], range(-1, len(drafts))) is None
    assert state.take(grammars._vocabulary.tokenizer.convert_tokens_to_ids("y"))
    assert (list(state.masks([-1], [-1])), state.error) == ([0], None)


def test_only_rounds_with_a_grammar_wait_for_the_step_in_flight(llm, monkeypatch):
    engine = engine_of(with_overlap(llm, True))
    rounds = watch_steps(
        llm, monkeypatch, lambda step: (any(each.request.grammar for each in step.batch), engine._in_flight is None)
    )
    llm.generate([STORY] * 2, [SamplingParams(regex=PETS, seed=0), greedy(60)])
    with_grammar = sum(has_grammar for has_grammar, _ in rounds)
    assert set(rounds[:with_grammar]) == {(True, True)}
    assert set(rounds[with_grammar + 1 :]) == {(False, False)}  # the wait between showed that the grammar had ended


def test_a_schema_starts_after_a_reasoning_block(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(copy_model(tmp_path))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(tmp_path)
    start, end = tokenizer.convert_tokens_to_ids(["<think>", "</think>"])
    # The model has never seen the markers, so a bias makes it close the block in time.
    prompt, params = [*JSON, start], person(0, n=4, logit_bias={end: 16}, temperature=2)
    with make_llm(tmp_path, draft=tmp_path, tree="dynamic:3,2,6") as llm:
        completions = llm.generate([prompt], params)
        assert_same(completions, llm.generate([prompt], replace(params, speculate=False)))
    thoughts, answers = zip(*(each.text.split("</think>") for each in completions), strict=True)
    assert any(thoughts)
    for answer in answers:
        assert_person(answer)
    assert_speculated(completions)


@pytest.mark.parametrize("markers", ["text", "added", "special"])
@pytest.mark.parametrize(
    ("text", "modes"),
    [
        (ANN, {"none", "optional"}),
        (f"<think>\nIs 1 < 2? {{é\n</think>\n\n{ANN}", {"optional", "open"}),
        (f"Hm.</think>{ANN}", {"open"}),
        (f"<think>Hm.</think>Sure: {ANN}", set()),
        (f"<think>Hm.</think>More.</think>{ANN}", set()),
        (f"<think>Hm.</think>\n\n\n{ANN}", set()),
        (f"<think>{ANN}", set()),
    ],
)
def test_where_the_constrained_part_starts(markers, text, modes):
    grammars = grammars_with(markers)
    if markers != "text" and text.startswith("<think>"):
        modes = modes - {"open"}  # a thought holds no added tokens
    for mode in ("none", "optional", "open"):
        assert accepts(grammars, grammars.for_params(person(0), reasoning=mode), text) == (mode in modes)


@pytest.mark.parametrize(
    ("template", "prompt", "expected"),
    [
        ("", "Hi", "none"),
        ("", "Hi<think>\n", "open"),
        ("<think></think>", "What does <think> mean?", "optional"),
        ("<think></think>", "Hi<think>\n\n</think>\n\n", "none"),
    ],
)
def test_prompt_and_template_decide_about_reasoning(template, prompt, expected):
    tokenizer = AutoTokenizer.from_pretrained(SMALL, chat_template=template)
    assert reasoning_after(tokenizer.encode(prompt), tokenizer) == expected


@pytest.mark.parametrize("markers", ["text", "added"])
def test_tool_calls(markers):
    grammars = grammars_with(markers)
    add, none, wrong = (
        f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
        for name, arguments in (("add", ANN), ("add_none", "{}"), ("add_none", ANN))
    )
    bare, thoughtful = f'{{"name": "add", "parameters": {ANN}}}', f"<think>Hm.</think>\n\n{add}"
    texts = add, none, wrong, f"{add}\n{none}", f"{add}\n{add}", bare, thoughtful, "Hi", ""
    for settings, expected in [
        ({}, {add, none, f"{add}\n{none}", f"{add}\n{add}"}),
        ({"parallel": False}, {add, none}),
        ({"name": "add"}, {add}),
        ({"name": "add", "reasoning": "optional"}, {add, thoughtful}),
        ({"style": LLAMA3}, {bare}),
    ]:
        grammar = grammars.for_tool_calls(TOOLS, **settings)
        assert {text for text in texts if accepts(grammars, grammar, text)} == expected


@pytest.mark.parametrize("markers", ["text", "added", "special"])
def test_free_text_holds_only_valid_calls_to_strict_tools(markers):
    grammars = grammars_with(markers)
    tools = [
        {"name": "add", "parameters": PERSON, "strict": True},
        {"name": "any", "parameters": {"uniqueItems": True}},  # could not be enforced
    ]
    add, loose, wrong, unknown = (
        f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
        for name, arguments in (("add", ANN), ("any", '{"a": [1]}'), ("add", "{}"), ("sub", "{}"))
    )
    bare, bare_wrong = (f'{{"name": "add", "parameters": {arguments}}}' for arguments in (ANN, "{}"))
    prose, thought = {"", "Is 1 < 2? <tool_ é\n", f"Try {bare_wrong}"}, "<think>Hm.</think>\n\n"
    hermes = prose | {add, loose, f"Sure.\n{add}", bare_wrong}
    llama3 = prose | {bare, f"<|python_tag|>{bare}", f"Sure. <|python_tag|>{bare}"}
    several = {f"{add}\n{loose}", f"{add} And {add} Done."}
    for style, parallel, allowed, refused in [
        (HERMES, True, hermes | several, {wrong, unknown, f"Sure.{wrong}", f"{add}\n{wrong}", "So <tool_call>"}),
        (HERMES, False, hermes, several),
        (LLAMA3, True, llama3, {bare_wrong, f"\n {bare_wrong}", f"So <|python_tag|>{bare_wrong}", ANN}),
    ]:
        for reasoning, start in ("none", ""), ("optional", ""), ("optional", thought), ("open", thought[7:]):
            grammar = grammars.for_strict_tools(tools, style, parallel, reasoning)
            assert {text for text in allowed | refused if accepts(grammars, grammar, start + text)} == allowed


@pytest.mark.parametrize("markers", ["text", "added", "special"])
def test_a_call_may_end_a_thought(markers):
    grammars, tools = grammars_with(markers), [{"name": "add", "parameters": PERSON, "strict": True}]
    hermes = '<tool_call>\n{"name": "add", "arguments": %s}\n</tool_call>'
    for style, call in (HERMES, hermes), (LLAMA3, '<|python_tag|>{"name": "add", "parameters": %s}'):
        for reasoning, thought in ("optional", "<think>Hm. "), ("open", "Hm.\n"), ("open", ""):
            for grammar in (
                grammars.for_tool_calls(tools, style=style, reasoning=reasoning),
                grammars.for_strict_tools(tools, style, True, reasoning),
            ):
                assert accepts(grammars, grammar, thought + call % ANN)
                assert not accepts(grammars, grammar, thought + call % "{}")
                assert not accepts(grammars, grammar, f"{thought}{call % '{}'}</think>{call % ANN}")


@pytest.mark.parametrize("markers", ["text", "added", "special"])
def test_a_grammar_carries_on_from_anywhere_in_a_reply(markers):
    grammars = grammars_with(markers)
    grammar = grammars.for_tool_calls(TOOLS, reasoning="optional")
    reply = f'<think>Hé.</think>\n\n<tool_call>\n{{"name": "add", "arguments": {ANN}}}\n</tool_call>'
    pieces = re.findall("(?s)<.*?>|.", reply)
    for cut in range(len(pieces) + 1):
        continued = grammars.continued(grammar, "".join(pieces[:cut]))
        assert accepts(grammars, continued, "".join(pieces[cut:]))
        assert accepts(grammars, continued, reply) == (cut == 0) or cut < 5  # a thought may spell out its own marker
    grammars.continued(grammar, reply.replace("7", "77777"))  # the tool is not strict
    with pytest.raises(TreedraftError, match=r"does not fit .* from '.*x"):
        grammars.continued(grammar, reply.replace("7", "7xxx"))


def test_a_call_cannot_avoid_its_schema_by_spelling_out_its_marker():
    grammars = grammars_with("added")
    grammar = grammars.for_strict_tools([{"name": "f", "strict": True}], HERMES, True, "none")
    state = GrammarState(grammars._vocabulary, grammar, [], frozenset(EOS_IDS))
    taken = [state.take(token) for token in grammars._vocabulary.tokenizer.convert_tokens_to_ids(list("<tool_call>"))]
    assert taken == [True] * 10 + [False]


def nested(depth, copies=1):
    return functools.reduce(lambda inner, _: {"anyOf": [inner] * copies}, range(depth), {})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"json_schema": {}, "regex": "a"}, "both set"),
        ({"json_schema": {}, "min_tokens": 1}, "min_tokens cannot go with json_schema"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos cannot go with regex"),
        ({"json_schema": 1}, "json_schema must be a mapping"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": "[]"}, "must be a JSON object"),
        ({"json_schema": {"const": {1}}}, "holds a set"),
        ({"json_schema": {"const": "\ud800"}}, "not valid Unicode"),
        ({"json_schema": {"type": "thing"}}, "type must be one or more of .* not .thing."),
        ({"json_schema": {"uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "#"}}, "no text can complete it"),
        ({"json_schema": {"items": {"$ref": "other.json"}}}, "a place in the same schema"),
        ({"json_schema": {"x-guidance": {"lenient": True}}}, "x-guidance"),
        ({"json_schema": nested(50)}, "100 levels"),
        ({"json_schema": "[" * 100_000}, "100 levels"),
        ({"json_schema": nested(40, copies=9)}, "500,000 characters"),
        ({"json_schema": {"title": "a" * 500_000}}, "500,000 characters"),
        ({"json_schema": {"required": list(map(str, range(5001)))}}, "5,000 properties"),
        ({"json_schema": {"properties": {str(index): {} for index in range(501)}}}, "500 optional properties"),
        ({"regex": ""}, "non-empty string"),
        ({"regex": "("}, "unclosed group"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"regex": "\ud800"}, "not valid Unicode"),
        ({"regex": "a" * 20_001}, "20,000 characters"),
    ],
)
def test_a_bad_grammar_is_refused_before_anything_runs(llm, settings, message):
    with pytest.raises(TreedraftError, match=message):
        llm.generate([JSON] * 2, [greedy(4), SamplingParams(**settings)])
    assert_idle(llm)


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([{"name": "f", "parameters": [], "strict": True}], "tool 'f' must be a JSON object"),
        ([{"name": "f", "parameters": {"title": "a" * 300_000}, "strict": True}] * 2, "tools is over the limit"),
    ],
)
def test_bad_tools_are_refused(tools, message):
    with pytest.raises(TreedraftError, match=message):
        grammars_with().for_tool_calls(tools)


@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        ([], '{"a": 1}'),
        ({"title": "a" * 600_000}, '{"a": 1}'),
        ({"type": "string"}, '{"a": 1}'),
        ({"properties": {"a": {"type": "int", "$ref": "other.json"}}}, '{"a": 1}'),
        ({"properties": {"a": {"pattern": "(?<=a)("}}}, '{"a": "b"}'),
        ({"properties": {"a": DEAD_END}, "$defs": DEAD_END["$defs"]}, '{"a": [1]}'),
        ({"properties": {"a": {"$ref": "#"}}, "required": ["a"]}, '{"a": 1}'),
    ],
)
def test_a_tool_that_is_not_strict_never_fails(parameters, arguments):
    grammars, tools = grammars_with(), [{"name": "f", "parameters": parameters}]
    call = f'{{"name": "f", "parameters": {arguments}}}'
    assert accepts(grammars, grammars.for_tool_calls(tools, style=LLAMA3), call)


def test_a_tool_that_is_not_strict_keeps_what_can_be_enforced():
    tags = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    tools = [{"name": "bad", "parameters": []}, {"name": "f", "parameters": {"properties": {"tags": tags}}}]
    grammars = grammars_with()
    grammar, call = grammars.for_tool_calls(tools, style=LLAMA3), '{"name": "f", "parameters": {"tags": %s}}'
    assert [accepts(grammars, grammar, call % each) for each in ('["a", "a"]', "[1]")] == [True, False]


def test_a_grammar_that_fails_goes_on_under_its_looser_form():
    grammars = grammars_with()
    tight, loose = (grammars.for_params(SamplingParams(json_schema=each)) for each in (DEAD_END, {"type": "array"}))
    state = GrammarState(grammars._vocabulary, with_fallback([tight, loose]), [], frozenset(EOS_IDS))
    tokens = grammars._vocabulary.tokenizer.convert_tokens_to_ids(list("[1]"))
    for token in [*tokens, EOS_IDS[0]]:
        assert state.masks([-1], [-1])[0][token // 32] >> token % 32 & 1
        assert state.take(token)


def test_schemas_within_the_limits_compile():
    chain = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(5000)}  # too long for an 8 MiB stack
    grammars = grammars_with()
    for schema in nested(49), {"$ref": "#/$defs/0", "$defs": chain | {"5000": {}}}:
        assert accepts(grammars, grammars.for_params(SamplingParams(json_schema=schema)), "[1]")


def test_a_model_needs_a_tokenizer_and_an_end_token(tmp_path):
    with pytest.raises(TreedraftError, match="no end-of-sequence token"):
        Grammars(Vocabulary(grammars_with()._vocabulary.tokenizer, 576, [])).for_params(person(0))
    model = remove_tokenizer(copy_model(tmp_path))
    with make_llm(model, draft="none", tree="chain:1") as llm, pytest.raises(TreedraftError, match="no tokenizer"):
        llm.generate([JSON], person(0))


def test_a_tokenizer_may_have_more_ids_than_the_model():
    grammars = Grammars(Vocabulary(grammars_with()._vocabulary.tokenizer, 300, [299]))
    state = GrammarState(grammars._vocabulary, grammars.for_params(SamplingParams(regex=".*")), [], frozenset([299]))
    mask = state.masks([-1], [-1])[0]
    assert (len(mask), int(mask[-1]).bit_length()) == (10, 300 % 32)


def test_llguidance_is_not_imported_until_it_is_used():
    check = "import sys, treedraft.engine.request, treedraft.text.grammars; sys.exit('llguidance' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], cwd=DATA.parents[1] / "src", check=False).returncode == 0
