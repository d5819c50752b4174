from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treedraft.common import checks
from treedraft.common.constants import MAX_LOGPROBS
from treedraft.errors import TreedraftError

MAX_SAMPLES = 4096


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to continue one prompt. Names and defaults are vLLM's, except that `max_tokens` defaults to the room left.

    Bias and penalties apply first, then temperature, top-k, top-p and min-p. Ties go to the lowest token id.
    """

    max_tokens: int | None = None
    min_tokens: int = 0
    """No stop token is drawn, and no stop string ends the text, within this many tokens."""
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    """0 or -1 keeps every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    """Without one, or with -1, a random seed is drawn and reported in the completion."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    """Unlike the other two penalties, it also counts the prompt."""
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    """Report each output token's logprob, and those of this many likeliest tokens."""
    prompt_logprobs: int | None = None
    n: int = 1
    """Samples for each prompt; sample i uses seed + i."""
    json_schema: Mapping[str, Any] | str | None = None
    """The output is JSON that fits this schema, which may itself be given as JSON."""
    regex: str | None = None
    """The whole output matches this."""
    prediction: str | Sequence[int] | None = None
    """Text, or token ids, that the output is expected to resemble. It changes only the speed."""
    speculate: bool = True
    """False verifies no drafts for this request, not even its prediction."""
    cache_salt: str | None = None
    """Requests share cached prefixes only if their salts are equal."""

    def __post_init__(self) -> None:
        clean: dict[str, Any] = {
            "temperature": checks.number("temperature", self.temperature, 0, 1e6),
            "top_k": checks.integer("top_k", self.top_k, -1),
            "top_p": checks.number("top_p", self.top_p, 0, 1, above=True),
            "min_p": checks.number("min_p", self.min_p, 0, 1),
            "presence_penalty": checks.number("presence_penalty", self.presence_penalty, -2, 2),
            "frequency_penalty": checks.number("frequency_penalty", self.frequency_penalty, -2, 2),
            "repetition_penalty": checks.number("repetition_penalty", self.repetition_penalty, 0, 1e6, above=True),
            "ignore_eos": checks.flag("ignore_eos", self.ignore_eos),
            "n": checks.integer("n", self.n, 1, MAX_SAMPLES),
            "speculate": checks.flag("speculate", self.speculate),
        }
        if self.max_tokens is not None:
            clean["max_tokens"] = checks.integer("max_tokens", self.max_tokens, 1)
        clean["min_tokens"] = checks.integer("min_tokens", self.min_tokens, 0, self.max_tokens or float("inf"))
        if self.seed is not None:
            seed = checks.integer("seed", self.seed, -(2**63), 2**64 - 1)
            clean["seed"] = None if seed == -1 else seed
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is not None:
                clean[name] = checks.integer(name, getattr(self, name), 0, MAX_LOGPROBS)
        if self.logit_bias is not None:
            clean["logit_bias"] = _logit_bias(self.logit_bias)
        if self.stop is not None:
            clean["stop"] = _stop_strings(self.stop)
        if self.stop_token_ids is not None:
            clean["stop_token_ids"] = _stop_token_ids(self.stop_token_ids)
        if not isinstance(self.prediction, str | list | tuple | None):
            checks.refuse("prediction", self.prediction, "a string or a list of token ids")
        if self.cache_salt is not None and not (isinstance(self.cache_salt, str) and self.cache_salt):
            checks.refuse("cache_salt", self.cache_salt, "a non-empty string")
        for name, value in clean.items():
            object.__setattr__(self, name, value)
        self._check_grammar()

    @property
    def has_grammar(self) -> bool:
        return self.json_schema is not None or self.regex is not None

    def _check_grammar(self) -> None:
        if not isinstance(self.json_schema, Mapping | str | None):
            checks.refuse("json_schema", self.json_schema, "a mapping or a string of JSON")
        if self.regex is not None and not (isinstance(self.regex, str) and self.regex):
            checks.refuse("regex", self.regex, "a non-empty string")
        if self.json_schema is not None and self.regex is not None:
            raise TreedraftError("json_schema and regex are both set. Give one of them.")
        if self.has_grammar:
            self.check_beside_grammar("json_schema" if self.regex is None else "regex")

    def check_beside_grammar(self, name: str) -> None:
        """Refuses the settings that forbid stopping: once a grammar is complete, nothing else may be left."""
        for setting in ("ignore_eos", "min_tokens"):
            if getattr(self, setting):
                raise TreedraftError(f"{setting} cannot go with {name}, which decides where output ends. Leave it out.")


def _logit_bias(bias: Any) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        checks.refuse("logit_bias", bias, "a mapping from token ids to numbers")
    clean = {}
    for key, value in bias.items():
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 10 else key  # as JSON spells it
        clean[checks.integer("A logit_bias key", token, 0)] = checks.number(f"logit_bias[{token}]", value, -100, 100)
    return clean


def _stop_strings(stop: Any) -> tuple[str, ...]:
    strings = [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, list | tuple | set) or not all(isinstance(string, str) and string for string in strings):
        checks.refuse("stop", stop, "a non-empty string or a list of them")
    return tuple(strings)


def _stop_token_ids(ids: Any) -> tuple[int, ...]:
    if not isinstance(ids, list | tuple | set):
        checks.refuse("stop_token_ids", ids, "a list of token ids")
    return tuple(checks.integer("A stop token id", token, 0) for token in ids)
