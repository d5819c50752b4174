"""Rewriting another engine's launch line into our own flags."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from treedraft.cli.compat.foreign_flags import (
    ADVICE,
    IDLE,
    LACKING,
    LAYOUT,
    METHODS,
    MISTRAL_FILES,
    RENAMED,
    SLEEP,
    SPEC,
    VALUES,
)
from treedraft.common import checks
from treedraft.drafters.shape import parse_tree
from treedraft.errors import TreedraftError

_MAPPINGS = (SPEC, "--config-overrides", "--draft-config-overrides", "--default-chat-template-kwargs")
_SIZES = ("--max-model-len", "--max-batch-tokens")
_NOT_NEURAL = "ngram", "suffix", "none"
_REPEATED = ("--api-key", "--allowed-host", "--allowed-origin", "--served-model-name")
_UNITS = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


class Given(NamedTuple):
    flag: str  # spelled in full, with any dotted keys
    value: Any  # text; what JSON held; or True for a switch


class Refusals:
    """All that is wrong with a line, so that it can be mended in one go."""

    def __init__(self) -> None:
        self.errors: list[TreedraftError] = []

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except TreedraftError as error:
            self.errors.append(error)


def setting_of(flag: str) -> str:
    """The same for all flags that set one thing."""
    return RENAMED.get(flag, flag).replace("--no-", "--", 1)


class Line:
    """A launch line in our own flags, and notes on what did not carry over as it was."""

    def __init__(self, flags: Iterable[Given], refusals: Refusals) -> None:
        self.notes: list[str] = []
        self._refusals = refusals
        self._settings: dict[str, Given] = {}  # by our name; each remembers the flag that set it
        self._drafts: list[str] = []
        self._repeated: list[Given] = []
        self._idle: list[str] = []
        self._mistral: list[str] = []
        for given in flags:
            with refusals.noting():
                self._add(given)
        method = _text(self._settings["method"].value).lower() if "method" in self._settings else ""
        for resolve in self._resolve_memory, self._resolve_draft_ranks, self._resolve_drafter, self._resolve_suffix:
            with refusals.noting():
                resolve()
        with refusals.noting():
            self._resolve_ceilings(method)
        if idle := [flag for flag in dict.fromkeys(self._idle) if flag not in LAYOUT]:
            self.notes.append(f"Nothing to do here for {', '.join(idle)}.")
        if layout := [flag for flag in dict.fromkeys(self._idle) if flag in LAYOUT]:
            self.notes.append(f"Passing over {', '.join(layout)}: here every rank holds a slice of every layer.")
        if mistral := ", ".join(dict.fromkeys(self._mistral)):
            self.notes.append(f"Passing over {mistral}: the model's Hugging Face files are read, not Mistral's own.")
        if SLEEP.intersection(self._idle) and "--admin-routes" not in self._settings:
            self.notes.append("The engine can always sleep, but the routes for that need --admin-routes.")

    def words(self, *, hide_key: bool = False) -> list[str]:
        words = [f"--draft={name}" for name in self._drafts]
        for name, (_, value) in self._settings.items():
            if name == "MODEL":
                words.insert(0, value)
            elif isinstance(value, bool):
                words.append(name if value else f"--no-{name[2:]}")
            else:
                words.append(f"{name}={_text(value)}")
        words += [f"{name}={'HIDDEN' if hide_key and name == '--api-key' else value}" for name, value in self._repeated]
        return words

    def _add(self, given: Given) -> None:
        flag, value = given
        head, *keys = flag.split(".")
        name, *path = (RENAMED.get(flag) or ".".join([RENAMED.get(head, head), *keys])).split(".")
        if flag in IDLE or head in IDLE:
            self._idle.append(flag)
        elif flag in MISTRAL_FILES and value == "mistral":
            self._mistral.append(flag)
        elif flag == "--config-format":
            if value not in ("auto", "hf"):
                raise _unsupported(given, "another kind of config")
            self._idle.append(flag)
        elif flag in LACKING:
            feature, harmless = LACKING[flag]
            if _text(value).lower() not in harmless:
                raise _unsupported(given, feature)
            self._idle.append(flag)
        elif name == SPEC:
            for each in _keys_of(given, path):
                with self._refusals.noting():
                    if each.flag not in RENAMED and each.flag not in IDLE and each.flag not in LACKING:
                        raise TreedraftError(f"{each.flag} is not supported.")
                    self._add(each)
        elif name in _MAPPINGS:
            value = _parsed(value) if path and not value.startswith("{") else _mapping(given)
            for key in reversed(path):
                value = {key: value}
            self._set(name, Given(flag, value))
        elif path:
            raise TreedraftError(f"{head} takes no dotted keys, as in {flag}.")
        elif name == "--draft":
            self._drafts.append(value)
        elif name in _REPEATED:
            values = _parsed(value) if flag == "--allowed-origins" else None  # vLLM's is a JSON list
            self._repeated += [Given(name, _text(each)) for each in (values if isinstance(values, list) else [value])]
        elif name.startswith("--no-"):
            self._set(f"--{name[5:]}", Given(flag, False))
        elif (name == "--quantization" and value.lower() == "none") or (name in _SIZES and value in ("-1", "auto")):
            self._idle.append(f"{flag} {value}")
        elif name in _SIZES and (size := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", value)):
            self._set(name, Given(flag, int(float(size[1]) * _UNITS[size[2]])))
        else:
            self._set(name, Given(flag, VALUES[name].get(value, value) if name in VALUES else value))

    def _set(self, name: str, given: Given) -> None:
        earlier = self._settings.get(name, given)
        try:
            self._settings[name] = Given(earlier.flag, _merged(earlier.value, given.value))
        except ValueError:
            raise _contradiction(earlier.flag, given.flag) from None

    def _take(self, name: str) -> Given | None:
        if given := self._settings.pop(name, None):
            with self._refusals.noting():
                return Given(given.flag, checks.integer(given.flag, _parsed(given.value), 1))
        return None

    def _resolve_memory(self) -> None:
        if prefill := self._take("prefill"):  # SGLang obeys both this and its chunk size
            chunk = self._take("--max-batch-tokens") or prefill
            self._settings["--max-batch-tokens"] = min(chunk, prefill, key=lambda given: given.value)
        share, tokens = self._settings.get("--memory-fraction"), self._settings.get("--kv-cache-tokens")
        if share and share.flag in RENAMED and tokens and tokens.flag in RENAMED:
            del self._settings["--memory-fraction"]
            self.notes.append(f"{tokens.flag} sizes the cache, so {share.flag} is not used.")
        elif share and share.flag in RENAMED:
            self.notes.append(f"{share.flag} is a share of the memory free at start here, and includes scratch.")

    def _resolve_draft_ranks(self) -> None:
        """vLLM allows 1 or the target's number, which changes only the speed."""
        if given := self._take("draft ranks"):
            target = self._settings.get("--tensor-parallel")
            count = _parsed(target.value) if target else 1
            if given.value not in (1, count):
                raise _unsupported(given, "a drafter on other ranks than the target's")
            if given.value == count:
                self._idle.append(given.flag)
            else:
                self.notes.append(f"The drafter is spread over the target's ranks, so {given.flag} is not used.")

    def _resolve_drafter(self) -> None:
        method, drafter = self._settings.pop("method", None), self._settings.pop("drafter", None)
        if drafter:
            if not isinstance(drafter.value, str):
                checks.refuse(drafter.flag, drafter.value, "a hub name or a folder")
            name = "ngram" if drafter.value == "[ngram]" else drafter.value
            if self._drafts and name not in self._drafts:
                raise _contradiction("--draft", drafter.flag)
            self._drafts = self._drafts or [name]
        if method is None:
            return
        kind = _text(method.value).lower()
        if kind not in METHODS:
            raise TreedraftError(f"{method.flag} {method.value} is not supported. Use one of {', '.join(METHODS)}.")
        alone = METHODS[kind]
        if self._drafts:
            is_neural = bool(set(self._drafts) - {"auto", *_NOT_NEURAL})
            if not (alone in self._drafts if alone in _NOT_NEURAL else is_neural):
                raise _contradiction(method.flag, drafter.flag if drafter else "--draft")
        elif alone:
            self._drafts = [alone]
        else:
            raise TreedraftError(f"{method.flag} {method.value} needs a draft model. Name one with --draft.")

    def _resolve_suffix(self) -> None:
        """If either of vLLM's bounds is 0, it drafts from each request's own text alone."""
        requests, tokens = self._settings.pop("remembered", None), self._settings.get("--suffix-cache-tokens")
        theirs = [given for given in (requests, tokens) if given and given.flag in RENAMED]
        if not all(checks.integer(given.flag, _parsed(given.value), 0) for given in theirs):
            self._settings.pop("--suffix-cache-tokens", None)
            self._drafts = ["ngram" if name == "suffix" else name for name in self._drafts or ["suffix"]]
        elif requests:
            self.notes.append(f"{requests.flag} is not used: --suffix-cache-tokens bounds the memory, in tokens.")

    def _resolve_ceilings(self, method: str) -> None:
        steps, topk, nodes, drafts = map(self._take, ("steps", "topk", "nodes", "drafts"))
        if method in ("dflash", "dspark"):  # one pass drafts the block, and SGLang overrides both
            self._idle += [given.flag for given in (steps, topk) if given]
            steps = topk = None
        if steps and topk and topk.value == 1 and METHODS.get(method) not in ("ngram", "suffix"):
            if nodes and nodes.value != steps.value + 1:
                self.notes.append(f"With top-k 1, {nodes.flag} is {steps.flag} + 1, as in SGLang.")
            nodes = Given(steps.flag, steps.value + 1)
        ceilings = [
            ("--max-draft-depth", steps),
            ("--max-draft-depth", drafts),
            ("--max-draft-topk", topk),
            ("--max-verify-len", nodes),
            ("--max-verify-len", drafts and Given(drafts.flag, drafts.value + 1)),  # they leave out the root
        ]
        tree = self._settings.get("--tree")
        shape = parse_tree(tree.value) if tree else None
        for name, given in ceilings:
            if given and tree and shape:  # nothing is planned, so the shape has only to fit
                sizes = {"--max-draft-depth": shape.depth, "--max-draft-topk": shape.topk}
                if sizes.get(name, shape.nodes) > given.value:
                    raise _contradiction(tree.flag, given.flag)
                self._idle.append(given.flag)
            elif given:
                self._set(name, given)
        if not shape and any(given for _, given in ceilings):
            self.notes.append("Draft depth and size are ceilings: the planner chooses below them. --tree pins a shape.")


def _keys_of(given: Given, path: list[str]) -> Iterator[Given]:
    for key, value in ({".".join(path): given.value} if path else _mapping(given)).items():
        if value is not None:
            yield Given(f"{SPEC}.{key.replace('-', '_')}", value)


def _mapping(given: Given) -> dict[str, Any]:
    mapping = _parsed(given.value)
    if not isinstance(mapping, dict):
        raise TreedraftError(
            f"{given.flag} is not a JSON object. Put keys in double quotes, and the whole in single quotes."
        )
    return mapping


def _merged(old: Any, new: Any) -> Any:
    """Raises `ValueError` where the two disagree."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key, value), value) for key, value in new.items()}
    if old is not new and _parsed(old) != _parsed(new):
        raise ValueError
    return old


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _unsupported(given: Given, feature: str) -> TreedraftError:
    asked = given.flag if given.value is True else f"{given.flag} {_text(given.value)}"
    return TreedraftError(f"{asked} cannot be used: {feature} is not supported. {ADVICE.get(feature, '')}".rstrip())


def _contradiction(first: str, second: str) -> TreedraftError:
    if first == second:
        return TreedraftError(f"{first} is given twice, with different values. Keep one.")
    return TreedraftError(f"{first} and {second} contradict each other. Keep one.")
