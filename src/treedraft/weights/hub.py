"""One commit of a model on the Hugging Face hub, read through its cache. This does not import PyTorch."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import httpx  # whichever fork this release uses

from treedraft.errors import TreedraftError

logger = logging.getLogger(__name__)

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # or shards, which NAME.index.json lists

_PATIENCE = 3  # seconds for the hub to answer, when the cache could do without it
_FAILURES = (OSError, httpx.HTTPError, RuntimeError)  # the last from the Xet downloader
_DECISIVE = ("generation_config.json", "tokenizer_config.json")  # a model would run without them, but differently


class Pinned(str):
    """A hub name that carries its commit, so that every process that is handed it reads the same files."""

    commit: str
    outage: str | None  # why the hub did not answer, if the commit came from the cache


def pin(name: str) -> str:
    """A hub name at its newest commit, or at the cached one while the hub fails. A path is left as it is."""
    if isinstance(name, Pinned) or os.path.exists(os.path.expanduser(name)):
        return name
    pinned = Pinned(name)
    with _explained(name, "config.json"):
        cached = _cached_commit(name)
        pinned.outage = _outage(name, "config.json") if cached else None
        if cached and pinned.outage:
            pinned.commit = cached
            level = logging.INFO if constants.HF_HUB_OFFLINE else logging.WARNING
            logger.log(level, "Using the cached commit %.8s of %s: %s.", cached, name, pinned.outage)
        else:
            pinned.commit = Path(huggingface_hub.hf_hub_download(name, "config.json")).parent.name
    return pinned


class Snapshot:
    """Asks the hub only about files of which the cache knows nothing."""

    def __init__(self, name: Pinned) -> None:
        self._name, self._commit, self.outage = str(name), name.commit, name.outage
        self.folder = _repository(name) / "snapshots" / name.commit
        self._has_weights = _has_weights(self.folder)

    def find(self, filename: str) -> Path | None:
        with _explained(self._name, filename):
            if known := huggingface_hub.try_to_load_from_cache(self._name, filename, revision=self._commit):
                return Path(known) if isinstance(known, str) else None
            if self._has_weights and not self.outage:
                self.outage = _outage(self._name, filename, self._commit)
            if not self.outage:
                with _unless_absent():
                    return Path(huggingface_hub.hf_hub_download(self._name, filename, revision=self._commit))
                return None
        # Only a download of the whole repository brings .gitattributes, and that leaves no record of absent files.
        if filename in _DECISIVE and not (self.folder / ".gitattributes").exists():
            raise self.not_cached(filename)
        return None

    def fetch_all(self, directory: str) -> None:
        """The files of a directory, if there is one."""
        if not self.outage:
            with _explained(self._name, directory), _unless_absent():
                for entry in huggingface_hub.list_repo_tree(self._name, directory, revision=self._commit):
                    self.find(entry.path)

    def not_cached(self, what: str) -> TreedraftError:
        return TreedraftError(f"The cached copy of {self._name} lacks {what}, and {self.outage}. Try again later.")


def _repository(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")


def _cached_commit(name: str) -> str | None:
    """The one last seen on the main branch, unless its download was cut short and an earlier one is whole."""
    config = huggingface_hub.try_to_load_from_cache(name, "config.json")
    if not isinstance(config, str):
        return None
    latest = Path(config).parent
    others = sorted(latest.parent.glob("*/config.json"), key=lambda path: -path.lstat().st_mtime)
    return next(filter(_has_weights, [latest, *(path.parent for path in others)]), latest).name


def _has_weights(folder: Path) -> bool:
    for filename in WEIGHT_FILES:
        if (folder / filename).is_file():
            return True
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # loading reports a broken index
            shards = json.loads((folder / f"{filename}.index.json").read_bytes())["weight_map"].values()
            return all((folder / shard).is_file() for shard in set(shards))
    return False


def _outage(name: str, filename: str, commit: str | None = None) -> str | None:
    """Why the hub does not answer, if it does not. A download would try again for minutes before it said so."""
    try:
        url = huggingface_hub.hf_hub_url(name, filename, revision=commit)
        with _unless_absent() if commit else nullcontext():
            huggingface_hub.get_hf_file_metadata(url, timeout=_PATIENCE)
    except _FAILURES as error:
        return f"the hub failed ({_reason(error)})"
    return None


@contextmanager
def _unless_absent() -> Iterator[None]:
    """Passes over the answer that a commit has no such file, which mirrors give as a bare 404."""
    try:
        yield
    except _FAILURES as error:
        cause = _cause(error)
        is_404 = isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404
        if not is_404 or isinstance(cause, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
            raise


@contextmanager
def _explained(name: str, filename: str) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError as error:
        raise TreedraftError(f"{name!r} is neither a folder nor a hub name. Check the path.") from error
    except errors.RemoteEntryNotFoundError as error:
        raise TreedraftError(f"{name} has no {filename}. Give a model in the Hugging Face layout.") from error
    except _FAILURES as error:
        problem, remedy = f"downloading {filename} failed", "Check the name and your connection."
        if isinstance(error, errors.GatedRepoError):
            problem, remedy = "it is gated", "Accept its terms on the hub and run `hf auth login`."
        elif isinstance(error, errors.RepositoryNotFoundError):
            problem = "the hub has no such model, or it is private"
        raise TreedraftError(f"{name} is not a folder, and {problem} ({_reason(error)}). {remedy}") from error


def _cause(error: BaseException) -> BaseException:
    """The library reports most refusals as a file that is not cached."""
    return (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error


def _reason(error: BaseException) -> str:
    """The hub's own words, on one line."""
    error = _cause(error)
    if isinstance(error, errors.HfHubHTTPError):
        words = error.server_message or error.response.reason_phrase
        return " ".join(f"HTTP {error.response.status_code}: {words}".split())
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    return str(error).strip().partition("\n")[0] or type(error).__name__
