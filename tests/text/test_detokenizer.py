"""Text that arrives token by token equals text decoded at once."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from support import TARGET
from treedraft.text.detokenizer import Detokenizer

MIXED = "Zoë's gâteau 🍰, 森林 and 你好 👋🏽 \ufffd done"


class Pieces:
    """A byte-level tokenizer whose tokens are the bytes themselves."""

    @property
    def backend_tokenizer(self):
        return self

    def decode(self, tokens, **_):
        return b"".join(tokens).decode(errors="replace")


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(TARGET)


@pytest.fixture(scope="module")
def sentencepiece():
    """Decodes as Llama 2 and Mistral do: bytes for rare characters, and no space at the start."""
    names = ["</s>", "▁a", "▁b", "c", *(f"<0x{byte:02X}>" for byte in range(256))]
    inner = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, [], byte_fallback=True))
    inner.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")


def streamed(tokenizer, tokens, prompt=(), stops=(), min_tokens=0):
    """What can be taken after each token until a stop, and then at the end."""
    detokenizer, pieces = Detokenizer(tokenizer, prompt, stops, min_tokens), []
    for token in tokens:
        has_stopped = detokenizer.add(token)
        pieces.append(detokenizer.take())
        if has_stopped:
            break
    detokenizer.finish()
    pieces.append(detokenizer.take())
    assert "".join(pieces) == detokenizer.text
    return pieces


def test_text_cut_at_any_token(tokenizer):
    tokens = tokenizer.encode(MIXED)
    for count in range(len(tokens) + 1):
        assert "".join(streamed(tokenizer, tokens[:count], tokens)) == tokenizer.decode(tokens[:count])


def test_random_tokens_with_invalid_bytes_and_special_tokens(tokenizer):
    for seed in range(100):
        tokens = random.Random(seed).choices([*range(512), 510, 510, 510], k=40)
        assert "".join(streamed(tokenizer, tokens)) == tokenizer.decode(tokens, skip_special_tokens=True)


def test_a_character_is_held_until_it_is_whole():
    assert streamed(Pieces(), [b"a\xe6", b"\xa3", b"\xaeb"]) == ["a", "", "森b", ""]


@pytest.mark.parametrize("width", [1, 3, 6])
def test_a_long_run_of_tokens_that_all_end_inside_a_character(width):
    text = "森林" * 100
    data = text.encode()
    tokens = [data[:1], *(data[start : start + width] for start in range(1, len(data), width))]
    assert "".join(streamed(Pieces(), tokens)) == text


def test_a_character_after_any_number_of_invalid_bytes():
    for count in range(80):
        tokens = [b"\xff"] * count + [bytes([byte]) for byte in "🍰".encode()]
        assert "".join(streamed(Pieces(), tokens)) == "\ufffd" * count + "🍰"


def test_endless_invalid_bytes_are_not_held_back_for_ever():
    assert len("".join(streamed(Pieces(), [b"\xff"] * 200)[:-1])) > 150


@pytest.mark.parametrize(
    ("prompt", "output", "text"),
    [
        ("▁a", "▁b c ▁a", " bc a"),
        ("▁a", "c </s> ▁b", "c b"),
        ("▁a </s>", "▁b", " b"),
        ("▁a", "<0xE6> <0xA3> <0xAE> <0xE6> <0x9E> <0x97> ▁b", "森林 b"),
        ("▁a <0xE6> <0xA3> <0xAE> <0xE6> <0x9E> <0x97>", "▁b", " b"),
        ("▁a <0xE6> <0xA3> <0xAE> <0xE6> <0x9E> <0x97>", "<0xE6> <0xA3> <0xAE>", "森"),
    ],
)
def test_spaces_survive_a_decoder_that_strips_the_first(sentencepiece, prompt, output, text):
    prompt, output = (sentencepiece.convert_tokens_to_ids(names.split()) for names in (prompt, output))
    assert "".join(streamed(sentencepiece, output, prompt)) == text


@pytest.mark.parametrize(
    ("tokens", "stops", "pieces"),
    [
        ("one| two|!", ["tw"], ["one", " ", ""]),
        ("a<|/|b>|c", ["</b>"], ["a", "", "", ""]),
        ("a<|/|i>", ["</b>"], ["a", "", "</i>", ""]),
        ("a<|/", ["</b>"], ["a", "", "</"]),
        ("a|a|a|b", ["aab"], ["", "", "a", "", ""]),
        ("xabcd", ["c", "abcd"], ["x", ""]),
    ],
)
def test_only_what_may_start_a_stop_string_is_held_back(tokens, stops, pieces):
    assert streamed(Pieces(), tokens.encode().split(b"|"), stops=stops) == pieces


def test_a_stop_string_does_not_reach_into_the_prompt():
    assert "".join(streamed(Pieces(), [b"b", b"ab"], prompt=[b"a"], stops=["ab"])) == "b"


def test_a_stop_string_before_an_unfinished_character_ends_the_reply_at_once():
    assert streamed(Pieces(), [b"a.\xe6", b"\xa3\xae"], stops=["."]) == ["a", ""]


@pytest.mark.parametrize(("min_tokens", "text"), [(0, "a"), (1, "a.b"), (2, "a.b.c"), (3, "a.b.c.")])
def test_stop_strings_within_min_tokens_are_passed_over(min_tokens, text):
    assert "".join(streamed(Pieces(), [b"a.", b"b.", b"c."], stops=["."], min_tokens=min_tokens)) == text
