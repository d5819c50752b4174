"""A model's files, in a folder or on the Hugging Face hub."""

import json
import os
from pathlib import Path
from typing import Any

import httpx
import huggingface_hub
from huggingface_hub import errors as hub_errors

from treedraft import checks
from treedraft.errors import TreedraftError


class Source:
    def __init__(self, name: str | os.PathLike[str]) -> None:
        if not isinstance(name, str | os.PathLike):
            checks.refuse("A model", name, "a hub name or a folder")
        self.name = os.fspath(name)
        path = Path(os.path.expanduser(name))
        self._folder = path if self.name and os.path.isdir(path) else None
        if os.path.isfile(path):
            raise TreedraftError(f"{self.name} is a file. Give the folder that holds config.json and the weights.")

    def find(self, filename: str) -> Path | None:
        """The file on disk, downloaded if need be, or None if the model has no such file."""
        if self._folder is not None:
            return self._folder / filename if (self._folder / filename).is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, filename))
        except hub_errors.EntryNotFoundError as error:
            if isinstance(error, hub_errors.LocalEntryNotFoundError) and filename == "config.json":
                raise self._unavailable("the hub did not serve it, and it is not in the local cache") from error
            return None
        except hub_errors.HFValidationError as error:
            raise TreedraftError(f"{self.name!r} is neither a folder nor a hub name. Check the path.") from error
        except hub_errors.GatedRepoError as error:
            raise self._unavailable("it is gated: accept its terms on the hub and run `hf auth login`") from error
        except hub_errors.RepositoryNotFoundError as error:
            raise self._unavailable("the hub has no such model, or it is private") from error
        except (OSError, httpx.HTTPError) as error:
            raise self._unavailable(f"downloading {filename} failed ({str(error).splitlines()[0]})") from error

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
        from transformers import AutoTokenizer, PreTrainedConfig  # slow to import

        try:
            # Given a config, transformers does not parse config.json, which overrides may be there to repair.
            config = PreTrainedConfig()
            config.model_type = self.read_config().get("model_type", "")
            return AutoTokenizer.from_pretrained(self._folder or self.name, config=config, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises plain Exceptions
            raise TreedraftError(
                f"The tokenizer of {self.name} cannot be loaded ({error}). Download it again."
            ) from error

    def _unavailable(self, reason: str) -> TreedraftError:
        return TreedraftError(f"{self.name} is not a folder, and {reason}. Check the name and your connection.")
