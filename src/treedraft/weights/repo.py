"""A model's files, in a folder or on the Hugging Face hub."""

import json
import os
from pathlib import Path
from typing import Any

from treedraft.common import checks
from treedraft.errors import TreedraftError
from treedraft.weights.hub import Pinned, Snapshot, pin
from treedraft.weights.tokenizer import Tokenizer, load_tokenizer


class ModelRepo:
    def __init__(self, name: str | os.PathLike[str]) -> None:
        if not isinstance(name, str | os.PathLike):
            checks.refuse("A model", name, "a hub name or a folder")
        self.name = pin(os.fspath(name))
        self.commit = self.name.commit if isinstance(self.name, Pinned) else None
        self._snapshot = Snapshot(self.name) if isinstance(self.name, Pinned) else None
        self.folder = self._snapshot.folder if self._snapshot else Path(os.path.expanduser(self.name))
        if self.folder.is_file():
            raise TreedraftError(f"{self.name} is a file. Give the folder that holds config.json and the weights.")

    def find(self, filename: str) -> Path | None:
        """The file on disk, downloaded if need be, or None if the model has no such file."""
        if self._snapshot:
            return self._snapshot.find(filename)
        return self.folder / filename if (self.folder / filename).is_file() else None

    def fetch_all(self, directory: str) -> None:
        if self._snapshot:
            self._snapshot.fetch_all(directory)

    def missing(self, what: str, message: str) -> TreedraftError:
        """The error for a file that was not found: `message`, unless the hub may have it and could not be asked."""
        return self._snapshot.not_cached(what) if self._snapshot and self._snapshot.outage else TreedraftError(message)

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

    def load_tokenizer(self) -> Tokenizer | None:
        """The model's transformers tokenizer, or None if it has none."""
        return load_tokenizer(self)
