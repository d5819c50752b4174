"""A model's files, in a folder or on the Hugging Face hub."""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import httpx  # whichever fork this release uses

from treedraft import checks
from treedraft.errors import TreedraftError
from treedraft.models.config import ARCHITECTURES, architecture_of

_TOKENIZER_TEXTS = (
    *("added_tokens.json", "chat_template.jinja", "config.json", "merges.txt", "special_tokens_map.json"),
    *("tokenizer.json", "tokenizer_config.json", "vocab.json"),
)

logger = logging.getLogger(__name__)

_NEEDED_IF_PRESENT = ("generation_config.json", "tokenizer.json")


class Source:
    def __init__(self, name: str | os.PathLike[str]) -> None:
        if not isinstance(name, str | os.PathLike):
            checks.refuse("A model", name, "a hub name or a folder")
        self.name = os.fspath(name)
        path = Path(os.path.expanduser(name))
        self._folder = path if self.name and os.path.isdir(path) else None
        self._downloaded: dict[str, Path] = {}  # each question to the hub takes a round trip, and it limits them
        if os.path.isfile(path):
            raise TreedraftError(f"{self.name} is a file. Give the folder that holds config.json and the weights.")

    def find(self, filename: str) -> Path | None:
        """The file on disk, downloaded if need be, or None if the model has no such file."""
        if self._folder is not None:
            return self._folder / filename if (self._folder / filename).is_file() else None
        try:
            if filename not in self._downloaded:
                self._downloaded[filename] = Path(huggingface_hub.hf_hub_download(self.name, filename))
            return self._downloaded[filename]
        except hub_errors.EntryNotFoundError as error:
            is_offline = isinstance(error, hub_errors.LocalEntryNotFoundError)
            if is_offline and filename == "config.json":
                raise self._unavailable("it is neither cached nor served by the hub") from error
            if is_offline and huggingface_hub.try_to_load_from_cache(self.name, filename) is None:  # nor known absent
                level = logging.WARNING if filename in _NEEDED_IF_PRESENT else logging.DEBUG
                logger.log(
                    level, "Going on without %s of %s: it is not cached, nor served by the hub.", filename, self.name
                )
            return None
        except hub_errors.HFValidationError as error:
            raise TreedraftError(f"{self.name!r} is neither a folder nor a hub name. Check the path.") from error
        except hub_errors.GatedRepoError as error:
            raise self._unavailable("it is gated: accept its terms on the hub and run `hf auth login`") from error
        except hub_errors.RepositoryNotFoundError as error:
            raise self._unavailable("the hub has no such model, or it is private") from error
        except (OSError, httpx.HTTPError, RuntimeError) as error:  # the last from the Xet downloader
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            raise self._unavailable(f"downloading {filename} failed ({reason})") from error

    def read_json(self, filename: str) -> dict[str, Any] | None:
        path = self.find(filename)
        if path is None:
            return None
        try:
            content = json.loads(path.read_bytes())  # from bytes, json detects UTF-16 and byte-order marks
        except (ValueError, OSError) as error:
            raise TreedraftError(f"{path} cannot be read as JSON ({error}). Repair it or download it again.") from error
        if not isinstance(content, dict):
            raise TreedraftError(f"{path} must hold a JSON object. Repair it or download it again.")
        return content

    def read_config(self) -> dict[str, Any]:
        config = self.read_json("config.json")
        if config is None:
            raise TreedraftError(f"{self.name} has no config.json. Give a model in the Hugging Face layout.")
        return config

    def load_tokenizer(self) -> Any | None:
        """The model's transformers tokenizer, or None if it has none."""
        if not any(self.find(filename) for filename in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            return None
        from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig  # slow to import

        # Given a config, transformers does not parse config.json, which overrides may be there to repair.
        # It chooses the tokenizer's class by the config's class, the model's name and `tokenizer_class`.
        raw = self.read_config()
        model_type = str(raw.get("model_type"))
        config = CONFIG_MAPPING[model_type]() if model_type in ARCHITECTURES.values() else PreTrainedConfig()
        config.name_or_path, config.tokenizer_class = self.name, raw.get("tokenizer_class")
        try:
            with _in_utf8(self._folder) as folder:
                if architecture_of(raw) == "DeepseekV3ForCausalLM":
                    return self._tokenizer_as_saved(folder or self.name)
                return AutoTokenizer.from_pretrained(folder or self.name, config=config, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises plain Exceptions
            raise TreedraftError(
                f"The tokenizer of {self.name} cannot be loaded ({error}). Download it again."
            ) from error

    def _tokenizer_as_saved(self, location: Path | str) -> Any:
        """DeepSeek names Llama's class for another kind of tokenizer, and Kimi names code of its own."""
        from transformers import TokenizersBackend

        tokenizer = TokenizersBackend.from_pretrained(location)
        if (self.read_json("tokenizer_config.json") or {}).get("add_bos_token"):  # which transformers 5 drops
            tokenizer.add_bos_token = True
        return tokenizer

    def _unavailable(self, reason: str) -> TreedraftError:
        return TreedraftError(f"{self.name} is not a folder, and {reason}. Check the name and your connection.")


@contextmanager
def _in_utf8(folder: Path | None) -> Iterator[Path | None]:
    """The folder, or a copy of its tokenizer without the byte-order marks and UTF-16 that transformers misreads."""
    texts = {name: (folder / name).read_bytes() for name in _TOKENIZER_TEXTS if folder and (folder / name).is_file()}
    if folder is None or all(json.detect_encoding(content) == "utf-8" for content in texts.values()):
        yield folder
        return
    with tempfile.TemporaryDirectory() as copy:
        for name, content in texts.items():
            Path(copy, name).write_bytes(content.decode(json.detect_encoding(content)).encode())
        if (folder / "tokenizer.model").is_file():
            shutil.copy(folder / "tokenizer.model", copy)
        yield Path(copy)
