"""A reply ends where plain decoding would end it, wherever that falls in an accepted run."""

from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from harness import (
    COPYING,
    SMALL,
    STORY,
    WORDS,
    acceptance,
    assert_idle,
    assert_speculated,
    both_modes,
    drain,
    greedy,
    plain,
    small_oracle,
    with_overlap,
)
from support import assert_same

END_OF_TEXT, END_OF_TURN = 508, 510


@pytest.fixture(scope="module")
def llm():
    """In float32, so that the replies are the same text on every device."""
    with small_oracle("chain:7", max_requests=16, dtype="float32") as llm:
        yield llm


@pytest.fixture(scope="module")
def decode():
    tokenizer = AutoTokenizer.from_pretrained(SMALL)
    return lambda tokens: tokenizer.decode(tokens, skip_special_tokens=True)


def stream_each(llm, prompt, params):
    completions = drain([llm.stream(prompt, one) for one in params])
    assert_speculated(completions)
    assert_idle(llm)
    return completions


def cut(whole, count, text, reason="stop"):
    return replace(
        whole, token_ids=whole.token_ids[:count], logprobs=whole.logprobs[:count], text=text, finish_reason=reason
    )


@both_modes
def test_each_token_in_turn_as_the_stop_token(llm, decode, overlap):
    params = greedy(40, logprobs=1, presence_penalty=2, repetition_penalty=5)  # so that few tokens come twice
    [whole] = plain([STORY], params, SMALL, "float32")
    tokens = whole.token_ids
    stopping = [replace(params, stop_token_ids=[token]) for token in tokens]
    completions = stream_each(with_overlap(llm, overlap), STORY, stopping)
    places = [tokens.index(token) for token in tokens]
    assert {place % 8 for place in places} == set(range(8))
    assert_same(completions, [cut(whole, place + 1, decode(tokens[:place])) for place in places])
    assert [one.speculation.accepted for one in completions] == [place - place // 8 for place in places]


@both_modes
def test_stop_strings_at_every_offset(llm, decode, overlap):
    params = greedy(18, logprobs=1)
    [whole] = plain([COPYING], params, SMALL, "float32")
    text, prefixes = whole.text, [decode(whole.token_ids[:count]) for count in range(19)]
    singles = [[text[start : start + width]] for start in range(len(text)) for width in (1, 6)]
    nested = [[text[start + 1 : start + 2], text[start : start + 3]] for start in range(0, len(text) - 3, 2)]
    expected = []
    for stops in singles + nested:
        count = next(count for count, prefix in enumerate(prefixes) if any(stop in prefix for stop in stops))
        start = min(prefixes[count].index(stop) for stop in stops if stop in prefixes[count])
        expected.append(cut(whole, count, text[:start]))
    stopping = [replace(params, stop=stops) for stops in singles + nested]
    assert_same(stream_each(with_overlap(llm, overlap), COPYING, stopping), expected)
    assert any(len(one.text) < len(prefixes[9]) and len(one.token_ids) > 9 for one in expected), "none spans two runs"


@both_modes
def test_a_stop_on_the_last_allowed_token_is_a_stop(llm, overlap):
    [whole] = plain([STORY], greedy(12), SMALL, "float32")
    last = max(whole.token_ids.index(token) for token in whole.token_ids)
    params = [
        greedy(last + 1, stop_token_ids=[whole.token_ids[last]]),
        greedy(last, stop_token_ids=[whole.token_ids[last]]),
        greedy(12, stop=whole.text),
        greedy(12, stop=whole.text + "!"),
    ]
    completions = stream_each(with_overlap(llm, overlap), STORY, params)
    assert [one.finish_reason for one in completions] == ["stop", "length", "stop", "length"]
    assert [one.text for one in completions[2:]] == ["", whole.text]


@pytest.mark.parametrize("eos", [END_OF_TEXT, END_OF_TURN])
def test_each_eos_id_ends_a_reply_unless_ignored(llm, eos):
    params = greedy(12, logit_bias={eos: 100}, ignore_eos=False)
    stopped, ignored, named = stream_each(
        llm, STORY, [params, replace(params, ignore_eos=True), replace(params, ignore_eos=True, stop_token_ids=[eos])]
    )
    assert [(one.token_ids, one.text, one.finish_reason) for one in (stopped, ignored, named)] == [
        ([eos], "", "stop"),
        ([eos] * 12, "", "length"),
        ([eos], "", "stop"),
    ]


@both_modes
@pytest.mark.parametrize("stop", [END_OF_TURN, 65])
def test_min_tokens_ends_at_every_depth_of_a_tree(llm, stop, overlap):
    eager = greedy(12, logit_bias={stop: 100}, stop_token_ids=[65], ignore_eos=False)
    params = [replace(eager, min_tokens=count) for count in range(13)]
    completions = stream_each(with_overlap(llm, overlap), STORY, params)
    assert [one.token_ids.index(stop) for one in completions[:12]] == list(range(12))
    assert completions[12].finish_reason == "length"
    assert_same(completions, plain([STORY] * 13, params, SMALL, "float32"))


def test_max_tokens_inside_a_character(llm, decode):
    [whole] = plain([WORDS], greedy(48, logprobs=0), SMALL, "float32")
    expected = [cut(whole, count, decode(whole.token_ids[:count]), "length") for count in range(1, 49)]
    assert any(one.text.endswith("\ufffd") for one in expected)
    assert {len(character.encode()) for character in whole.text} >= {1, 3, 4}
    completions = stream_each(llm, WORDS, [greedy(count, logprobs=0) for count in range(1, 49)])
    assert_same(completions, expected)
    assert acceptance(completions)[-1] == [7] * 6
