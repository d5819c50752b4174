"""A model's tokenizer, as it was saved.

`AutoTokenizer` would rebuild it after the class that its config names, which is often wrong, and chooses differently
with each release and with the packages that are installed.
"""

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from treedraft.errors import TreedraftError

if TYPE_CHECKING:
    from treedraft.weights.repo import ModelRepo

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")  # the first that a model has is read
_TEMPLATE, _NAMED_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", _TEMPLATE)
# What the classes that configs name assume for a role that they leave out
_ASSUMED = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2Tokenizer": {"eos_token": "<|endoftext|>"},
}


class Tokenizer(Protocol):
    """What is used of transformers' class."""

    chat_template: str | Mapping[str, str] | None
    eos_token_id: int | None
    all_special_ids: list[int]
    added_tokens_decoder: Mapping[int, Any]  # to `tokenizers.AddedToken`
    backend_tokenizer: Any  # a `tokenizers.Tokenizer`

    def __call__(self, text: str, **options: bool) -> Mapping[str, list[int]]: ...
    def encode(self, text: str, **options: bool) -> list[int]: ...
    def decode(self, tokens: Sequence[int], /, **options: bool) -> str: ...
    def convert_ids_to_tokens(self, token: int, /) -> str | None: ...
    def get_vocab(self) -> dict[str, int]: ...
    def get_added_vocab(self) -> dict[str, int]: ...
    def get_chat_template(self, chat_template: str | None, tools: list[Any] | None) -> str: ...
    def apply_chat_template(self, conversation: list[dict[str, Any]], **options: Any) -> str: ...


def load_tokenizer(repo: "ModelRepo") -> Tokenizer | None:
    vocabulary = next(filter(None, map(repo.find, _VOCABULARIES)), None)
    if vocabulary is None:
        return None
    texts = _texts(repo, vocabulary.name)
    settings = repo.read_json("tokenizer_config.json") or {}
    try:
        # transformers sees only these files, and in UTF-8: it misreads UTF-16 and byte-order marks.
        with tempfile.TemporaryDirectory() as copy:
            Path(copy, _NAMED_TEMPLATES).mkdir()
            for name in texts:
                content = (repo.folder / name).read_bytes()
                Path(copy, name).write_bytes(content.decode(json.detect_encoding(content)).encode())
            return _load(copy, vocabulary, settings, repo.read_json("config.json") or {})
    except ModuleNotFoundError as error:
        raise TreedraftError(
            f"Reading {vocabulary.name} of {repo.name} needs sentencepiece and protobuf ({error}). Install them."
        ) from error
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise TreedraftError(
            f"The tokenizer of {repo.name} cannot be loaded from {vocabulary.name} ({error}). Download it again."
        ) from error


def pieces_of(tokenizer: Tokenizer) -> dict[int, str]:
    """By id, without the added tokens, which differ within a family of models."""
    added = tokenizer.get_added_vocab()
    return {token: piece for piece, token in tokenizer.get_vocab().items() if piece not in added}


def first_difference(ours: Mapping[int, str], theirs: Mapping[int, str]) -> str | None:
    """Between two tokenizers' pieces."""
    token = min((token for token, piece in ours.items() if theirs.get(token, piece) != piece), default=None)
    return None if token is None else f"id {token} is {ours[token]!r} in one and {theirs[token]!r} in the other"


def _texts(repo: "ModelRepo", vocabulary: str) -> list[str]:
    """The names of the tokenizer's text files, which are then on disk."""
    if not (repo.folder / _TEMPLATE).is_file() and repo.find(_TEMPLATE):  # listed only with the first download
        repo.fetch_all(_NAMED_TEMPLATES)
    own = {"tokenizer.json": [vocabulary], "vocab.json": [vocabulary, "merges.txt"]}.get(vocabulary, [])
    named = [f"{_NAMED_TEMPLATES}/{path.name}" for path in (repo.folder / _NAMED_TEMPLATES).glob("*.jinja")]
    return [*filter(repo.find, (*own, *_SETTINGS)), *named]


def _load(folder: str, vocabulary: Path, settings: Mapping[str, Any], config: Mapping[str, Any]) -> Any:
    import transformers  # slow to import

    named = str(settings.get("tokenizer_class") or config.get("tokenizer_class") or config.get("model_type"))
    kind, adds_bos = transformers.TokenizersBackend, settings.get("add_bos_token")
    if vocabulary.name == "tokenizer.model":
        from treedraft.weights.sentence_pieces import ModelProto, convert

        convert(ModelProto.FromString(vocabulary.read_bytes()), settings).save(f"{folder}/tokenizer.json")
        named, adds_bos = "LlamaTokenizer", adds_bos is not False
    elif vocabulary.name == "vocab.json":  # which does not say how text is split
        kind = transformers.Qwen2Tokenizer if named.lower().startswith("qwen") else transformers.GPT2Tokenizer
    tokenizer = kind.from_pretrained(folder)
    for role, token in _ASSUMED.get(named.removesuffix("Fast"), {}).items():
        if role not in settings and getattr(tokenizer, role) is None and token in tokenizer.get_added_vocab():
            setattr(tokenizer, role, token)
    # transformers 5 drops the setting. Before it, only Llama's class let it take a first token away.
    has_bos = tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
    if (adds_bos and not has_bos) or (adds_bos is False and has_bos and named.startswith("Llama")):
        tokenizer.add_bos_token = adds_bos
    tokenizer.backend_tokenizer.no_truncation()  # trainers leave theirs in tokenizer.json
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer
