"""From what happened in a run to the figures that are reported. One that the run gave no data for is NaN."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from treedraft.completion import Completion, Speculation

if TYPE_CHECKING:
    from treedraft.engine.observer import RoundTrace


class TimedReply(NamedTuple):
    token_ids: list[int]
    arrivals: list[float]  # of each token, in seconds since its wave began


@dataclass
class Wave:
    """Requests that were started together. It is *decoding* from the moment when each has its first token."""

    replies: list[TimedReply]
    # Of our own engine only:
    completions: list[Completion] = field(default_factory=list)
    rounds: list["RoundTrace"] = field(default_factory=list)  # while decoding

    @property
    def prefill_seconds(self) -> float:
        return max(reply.arrivals[0] for reply in self.replies)

    @property
    def seconds(self) -> float:
        return max(reply.arrivals[-1] for reply in self.replies)


def ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan


def tokens_per_round(completions: Sequence[Completion]) -> float:
    return Speculation.total(completions).tokens_per_round


@dataclass(frozen=True)
class Speed:
    """What a user sees of any engine."""

    tokens: int
    tokens_per_second_per_user: float  # while decoding
    tokens_per_second: float  # of all requests, while decoding
    tokens_per_second_with_prefill: float
    first_token_seconds: float  # the median
    prefill_seconds: float  # of a wave, on average

    @staticmethod
    def of(waves: Sequence[Wave]) -> "Speed":
        decoded, waited = 0, 0.0
        for wave in waves:
            start = wave.prefill_seconds
            decoded += sum(arrival > start for reply in wave.replies for arrival in reply.arrivals)
            waited += sum(max(reply.arrivals[-1] - start, 0) for reply in wave.replies)
        replies = [reply for wave in waves for reply in wave.replies]
        tokens = sum(len(reply.token_ids) for reply in replies)
        return Speed(
            tokens,
            ratio(decoded, waited),
            ratio(decoded, _decode_seconds(waves)),
            ratio(tokens, sum(wave.seconds for wave in waves)),
            statistics.median(reply.arrivals[0] for reply in replies),
            statistics.fmean(wave.prefill_seconds for wave in waves),
        )


@dataclass(frozen=True)
class Phases:
    """The mean round while decoding. The four parts add up to `round_seconds`."""

    round_seconds: float
    catch_up_seconds: float  # a draft model reading text
    draft_seconds: float  # with selecting
    verify_seconds: float  # with sampling, accepting and committing
    other_seconds: float  # between rounds: the host's work on a CPU, idleness on a GPU
    rows: float  # of the target's pass, with padding

    @staticmethod
    def of(waves: Sequence[Wave]) -> "Phases":
        timings = [trace.timing for wave in waves for trace in wave.rounds]
        whole, count = _decode_seconds(waves), len(timings)
        parts = [
            sum(timing.catch_up_seconds for timing in timings),
            sum(timing.draft_seconds for timing in timings),
            sum(timing.verify_seconds for timing in timings),
        ]
        other = max(whole - sum(parts), 0)  # the host's clock and a GPU's can differ by a hair
        totals = whole, *parts, other, sum(timing.num_rows for timing in timings)
        return Phases(*(ratio(total, count) for total in totals))


@dataclass(frozen=True)
class Difference:
    """The first token at which a reply left plain decoding's."""

    request: int  # from 0, as is the position in the reply
    position: int
    plain_token: int
    speculative_token: int


def differences(plain: Sequence[Wave], speculative: Sequence[Wave]) -> list[Difference]:
    outputs = [[reply.token_ids for wave in run for reply in wave.replies] for run in (plain, speculative)]
    found = []
    for request, replies in enumerate(zip(*outputs, strict=True)):
        # The tokens alone decide where a reply ends, so neither is a prefix of the other.
        for position, (expected, actual) in enumerate(zip(*replies, strict=False)):
            if expected != actual:
                found.append(Difference(request, position, expected, actual))
                break
    return found


def was_disturbed(plain: Phases, speculative: Phases) -> bool:
    """A round with as many rows does all of a plain step's work, so it is clearly cheaper only if the pace changed."""
    return speculative.rows >= plain.rows and speculative.round_seconds < 0.9 * plain.round_seconds


def _decode_seconds(waves: Sequence[Wave]) -> float:
    return sum(wave.seconds - wave.prefill_seconds for wave in waves)
