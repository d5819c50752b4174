from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from treedraft.completion import FinishReason, Logprobs, Speculation
from treedraft.engine.grammar import GrammarState, Vocabulary
from treedraft.params import SamplingParams

_NO_TOKEN = "No token could be drawn: the model's logits are NaN. If dtype is float16, try bfloat16 or float32."


@dataclass(eq=False)
class Allocation:
    """A request's hold on a slot and pages, from admission until it finishes or is preempted.

    The device knows the true length. The host knows that it is at least `length`, and at most `longest`.
    """

    slot: int
    pages: list[int]
    shared: int  # leading tokens found in the prefix cache, whose pages it must not write
    length: int
    prefill_end: int
    unread: int = 0  # most tokens that rounds in flight may add
    num_published: int = 0  # pages offered to the prefix cache
    num_listed: int = 0  # pages in the device's table
    num_unchanged: int = 0  # of those, the leading ones that it still holds
    drafted: int = 0  # tokens that a draft model has certainly read
    is_drafting: bool = False  # whether its latest round proposed
    cursor: GrammarState | None = None  # the request's

    @property
    def longest(self) -> int:
        return self.length + self.unread


@dataclass(eq=False)
class Request:
    """One sample of one prompt."""

    tokens: list[int]  # the prompt, then the output so far
    num_prompt: int
    end: int  # most tokens in all
    params: SamplingParams
    seed: int
    stop_ids: frozenset[int]
    on_token: Callable[[int], bool] | None = None  # hears each output token but a stop token; True ends the request
    prediction: Sequence[int] = ()
    grammar: str | None = None  # from `text.grammars`
    group: int = 0  # equal for the samples of one call or HTTP request; groups share the slots fairly

    finish_reason: FinishReason | None = None
    error: str | None = None  # why it was aborted, if its grammar or the model failed
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs | None] = field(default_factory=lambda: [None])
    cached_tokens: int = 0
    speculation: Speculation = field(default_factory=Speculation)
    drafts_by_depth: bytes = b""  # of its latest round, as in `RequestStep`
    page_keys: list[bytes] = field(default_factory=list)
    allocation: Allocation | None = None
    cursor: GrammarState | None = None  # in its grammar, after the tokens that the host has read; outlasts a preemption

    @property
    def num_output(self) -> int:
        return len(self.tokens) - self.num_prompt

    @property
    def has_model_fault(self) -> bool:
        """Whether `error` is no fault of the request's."""
        return self.error == _NO_TOKEN

    def compile_grammar(self, vocabulary: Vocabulary) -> GrammarState | None:
        """Can take seconds, without the GIL, so another thread may do it before the engine is given the request."""
        if self.cursor is None and self.grammar is not None:
            self.cursor = GrammarState(vocabulary, self.grammar, self.tokens[self.num_prompt :], self.stop_ids)
        return self.cursor

    def append(self, token: int, logprobs: Logprobs | None) -> None:
        """Takes one output token. Every way in which a request ends by itself is decided here."""
        cursor = self.cursor
        if token < 0 and not (cursor and cursor.error):
            self.finish_reason, self.error = "abort", _NO_TOKEN
        elif cursor and not cursor.take(token):
            self.finish_reason, self.error = "abort", cursor.error
        else:
            self.tokens.append(token)
            if logprobs is not None:
                self.logprobs.append(logprobs)
            if token in self.stop_ids or (self.on_token is not None and self.on_token(token)):
                self.finish_reason = "stop"
            elif len(self.tokens) == self.end:
                self.finish_reason = "length"
        if self.finish_reason:
            self.cursor = None  # it can hold megabytes, and a finished request may be kept for long
