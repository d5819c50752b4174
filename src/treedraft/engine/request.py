import itertools
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from treedraft.common.constants import PAGE_SIZE
from treedraft.completion import FinishReason, Logprobs, Speculation
from treedraft.engine.bans import NO_BANS, Bans
from treedraft.engine.grammar import GrammarState, Vocabulary
from treedraft.engine.snapshots import HeldStates
from treedraft.engine.windows import HeldWindow
from treedraft.params import SamplingParams

_NO_TOKEN = "No token could be drawn: the model's logits are NaN. If dtype is float16, try bfloat16 or float32."
_ids = itertools.count()


@dataclass(eq=False)
class Allocation:
    """A request's hold on a slot and pages, from admission until it finishes or is preempted.

    The device knows the true KV length. The host knows that it is at least `length`, and at most `longest`.
    """

    slot: int
    pages: list[int]
    num_cached: int  # leading tokens found in the prefix cache, whose pages it must not write
    length: int
    scope: int = 0  # 62 bits; drafters may use one request's text for another only if this is the same
    is_decoding: bool = False  # whether all of its prefill has been launched
    num_in_flight: int = 0  # most tokens that unread steps may add
    num_published: int = 0  # pages offered to the prefix cache
    num_listed: int = 0  # pages in the device's table; 0 until the device has heard of the request
    num_unchanged: int = 0  # of those, the leading ones that it still holds
    draft_kv_len: int = 0  # tokens that a draft model has certainly read
    is_drafting: bool = False  # whether a draft model proposed in its latest round
    grammar_state: GrammarState | None = None  # the request's
    states: HeldStates | None = None  # if the model has recurrent layers
    window: HeldWindow | None = None  # if it has layers with a window

    @property
    def longest(self) -> int:
        return self.length + self.num_in_flight

    @property
    def capacity(self) -> int:
        """Tokens that it has pages for."""
        return (min(len(self.pages), len(self.window.pages)) if self.window else len(self.pages)) * PAGE_SIZE


class PrefillResult(NamedTuple):
    cached_tokens: int
    prompt_logprobs: list[Logprobs | None]
    queue_seconds: float


class RequestUpdate(NamedTuple):
    """What a step did for one request."""

    request_id: int
    tokens: Sequence[int]  # the engine gives tuples, for the reason in `RequestStep`
    logprobs: Sequence[Logprobs]
    drafted: int
    drafts_by_depth: bytes  # as in `RequestStep`
    accepted: int
    prefill: PrefillResult | None  # comes with the first token, which does not count as a round
    finish_reason: FinishReason | None = None
    error: str | None = None


@dataclass(eq=False)
class Request:
    """One sample of one prompt."""

    tokens: list[int]  # the prompt, then the output so far
    num_prompt: int
    end: int  # most tokens in all
    params: SamplingParams
    seed: int
    stop_ids: frozenset[int]
    on_token: Callable[[int], bool] | None = None  # hears each token of the text; True ends the request
    prediction: Sequence[int] = ()
    grammar: str | None = None  # from `text.grammars`
    bans: Bans | None = None
    group: int = 0  # equal for the samples of one call or HTTP request; groups share the slots fairly
    client: Hashable = None  # as do API keys; a priority counts only within one
    bulk: int = 0  # if not 0, the call or file that it is part of, for which only the time of the whole counts

    id: int = field(default_factory=_ids.__next__, init=False)
    created_at: float = field(default_factory=time.monotonic, init=False)
    queue_seconds: float = 0.0  # until it was admitted
    finish_reason: FinishReason | None = None
    error: str | None = None  # why it was aborted, if its grammar or the model failed
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs | None] = field(default_factory=lambda: [None])
    cached_tokens: int = 0
    speculation: Speculation = field(default_factory=Speculation)
    page_keys: list[bytes] = field(default_factory=list)
    allocation: Allocation | None = None
    grammar_state: GrammarState | None = None  # after the tokens that the host has read; outlasts a preemption

    @property
    def num_output(self) -> int:
        return len(self.tokens) - self.num_prompt

    @property
    def has_model_fault(self) -> bool:
        """Whether `error` is no fault of the request's."""
        return self.error == _NO_TOKEN

    def compile_grammar(self, vocabulary: Vocabulary) -> GrammarState | None:
        """Can take seconds, without the GIL, so another thread may do it before the engine is given the request."""
        if self.grammar_state is None and (self.grammar is not None or self.bans is not None):
            output = self.tokens[self.num_prompt :]
            self.grammar_state = GrammarState(vocabulary, self.grammar, output, self.stop_ids, self.bans or NO_BANS)
        return self.grammar_state

    def apply(self, update: RequestUpdate) -> RequestUpdate:
        """Takes tokens until the request ends, and returns as much of the update as was used.

        The server's copy of a request takes the engine's updates in the same way, and may end sooner, at a stop string.
        """
        before = len(self.tokens)
        for token, logprobs in itertools.zip_longest(update.tokens, update.logprobs):
            self._append(token, logprobs)
            if self.finish_reason:
                break
        else:
            self.finish_reason, self.error = update.finish_reason, update.error
        if self.finish_reason:
            self.grammar_state, count = None, len(self.tokens) - before  # a grammar can hold megabytes
            update = update._replace(
                tokens=update.tokens[:count],
                logprobs=update.logprobs[:count],
                accepted=min(update.accepted, count),
                finish_reason=self.finish_reason,
                error=self.error,
            )
        if update.prefill:
            self.cached_tokens, self.prompt_logprobs, self.queue_seconds = update.prefill
        else:
            self.speculation.delivered += len(update.tokens)
            self.speculation.drafted += update.drafted
            self.speculation.accepted_per_round.append(update.accepted)
        return update

    def _append(self, token: int, logprobs: Logprobs | None) -> None:
        """Every way in which a request ends by itself is decided here."""
        grammar_state = self.grammar_state
        if token < 0 and not (grammar_state and grammar_state.error):
            self.finish_reason, self.error = "abort", _NO_TOKEN
        elif grammar_state and not grammar_state.take(token):
            self.finish_reason, self.error = "abort", grammar_state.error
        else:
            self.tokens.append(token)
            if logprobs is not None:
                self.logprobs.append(logprobs)
            is_text = token not in self.stop_ids or self.params.include_stop_str_in_output
            if (is_text and self.on_token is not None and self.on_token(token)) or token in self.stop_ids:
                self.finish_reason = "stop"
            elif len(self.tokens) == self.end:
                self.finish_reason = "length"
