"""Tokenizers give the ids of their own files, whatever class their configs name."""

import json
import sys

import pytest
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from random_models import SMALL, copy_model, edit_json
from support import reference
from treedraft import TreedraftError
from treedraft.weights.repo import ModelRepo

TEXT = " Count  12345, don't STOP: cafe\u0301 你好 🙂\r\n\n<|im_end|> end "
SAVED = Tokenizer.from_file(str(SMALL / "tokenizer.json"))


def load(folder, **settings):
    edit_json(folder / "tokenizer_config.json", **settings)
    return ModelRepo(folder).load_tokenizer()


@pytest.mark.parametrize("named", ["PreTrainedTokenizerFast", "LlamaTokenizerFast", "Qwen2Tokenizer", "Own", None])
@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3"])
def test_tokenizer_json_is_followed(tmp_path, model_type, named):
    (copy_model(tmp_path, model_type=model_type) / "tekken.json").write_text("for mistral-common, and never opened")
    tokenizer = load(tmp_path, tokenizer_class=named, legacy=True)
    assert tokenizer.encode(TEXT) == SAVED.encode(TEXT).ids
    assert tokenizer.decode(tokenizer.encode(TEXT)) == SAVED.decode(SAVED.encode(TEXT).ids, skip_special_tokens=False)
    assert len(tokenizer) == SAVED.get_vocab_size()


@pytest.mark.parametrize("in_config", [False, True, None])
@pytest.mark.parametrize("in_file", [False, True])
def test_one_bos_where_the_files_ask(tmp_path, in_file, in_config):
    saved = Tokenizer.from_str(SAVED.to_str())
    if in_file:
        saved.post_processor = TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 508)])
    saved.save(str(copy_model(tmp_path) / "tokenizer.json"))
    tokenizer = load(tmp_path, bos_token="<|endoftext|>", add_bos_token=in_config, tokenizer_class="LlamaTokenizer")
    assert tokenizer.encode("Hi") == [508] * (in_file if in_config is None else in_config) + SAVED.encode("Hi").ids


def test_a_trainers_truncation_and_padding_are_dropped(tmp_path):
    saved = Tokenizer.from_str(SAVED.to_str())
    saved.enable_truncation(4)
    saved.enable_padding(length=99)
    saved.save(str(copy_model(tmp_path) / "tokenizer.json"))
    assert load(tmp_path).backend_tokenizer.encode(TEXT).ids == SAVED.encode(TEXT).ids


def test_vocab_and_merges_alone(tmp_path):
    (copy_model(tmp_path) / "tokenizer.json").unlink()
    SAVED.model.save(str(tmp_path))
    text = "The cat saw a fox, and ran."
    assert load(tmp_path, tokenizer_class="GPT2Tokenizer").encode(text) == SAVED.encode(text).ids


LLAMA = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}


@pytest.mark.parametrize(
    "training",
    [LLAMA, LLAMA | {"add_dummy_prefix": False}, {"model_type": "bpe"}, {"model_type": "unigram"}],
    ids=["llama", "yi", "normalised", "unigram"],
)
def test_tokenizer_model_alone_gives_the_ids_of_sentencepiece(tmp_path, training):
    sentencepiece = pytest.importorskip("sentencepiece")
    texts = [case["text"] for case in reference("qwen3")["cases"]]
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=file,
            **{"vocab_size": 400, "hard_vocab_limit": False, "byte_fallback": True, "minloglevel": 2, **training},
        )
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral"}))
    ours, theirs = ModelRepo(tmp_path).load_tokenizer(), sentencepiece.SentencePieceProcessor(file.name)
    assert ours.eos_token_id == theirs.eos_id()
    for text in [*texts, "", " the", "the   cat  ", "café 你好 🙂\n\tﬁn"]:
        assert ours.encode(text) == theirs.encode(text, add_bos=True)
        assert ours.decode(theirs.encode(text)) == theirs.decode(theirs.encode(text))


def test_a_missing_sentencepiece_is_named(tmp_path, monkeypatch):
    (copy_model(tmp_path) / "tokenizer.json").rename(tmp_path / "tokenizer.model")
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    monkeypatch.delitem(sys.modules, "treedraft.weights.sentence_pieces", raising=False)
    with pytest.raises(TreedraftError, match=r"tokenizer\.model .* needs sentencepiece and protobuf"):
        ModelRepo(tmp_path).load_tokenizer()
