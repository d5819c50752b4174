"""Passes over prompts, which run between rounds."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from treedraft import kernels
from treedraft.engine.scheduler import Chunk, ScheduledRequest
from treedraft.kernels.rows import Segment, root_rows, segment_rows
from treedraft.kernels.transfer import upload
from treedraft.models.decoder import Decoder
from treedraft.runner.output import Scores, StepOutput
from treedraft.runner.relay import Relaying, relayed
from treedraft.runner.round import Round
from treedraft.runner.slots import Slots

_SCORED_AT_ONCE = 256  # bounds the scratch for the logits of prompts


class PromptScores(NamedTuple):
    """Logprobs on their way to the host, for a request's prompt from position `first` on."""

    seat: ScheduledRequest
    first: int
    scores: Scores


class _Scoring(NamedTuple):
    """Rows of a pass, from `row` on, whose logprobs are wanted for the tokens that follow them."""

    row: int
    following: list[int]
    wanted: int


class Prefill(Relaying):
    def __init__(self, target: Decoder, slots: Slots, round_: Round) -> None:
        self._target, self._slots, self._round = target, slots, round_

    def launch(self, chunks: Sequence[Chunk]) -> tuple[StepOutput | None, list[PromptScores]]:
        """Returns the outcome of the chunks that draw a token, and any prompt logprobs."""
        runs, drawing, scorings, places, row = [], [], [], [], 0
        for chunk in chunks:
            seat, start, stop, is_first = chunk
            if is_first:
                self._slots.admit(seat)
            runs.append(Segment(seat.allocation.slot, start, stop, seat.allocation.shared))
            for scoring in _scorings(chunk, row):
                scorings.append(scoring)
                places.append((seat, start + 1 + scoring.row - row))
            row += stop - start
            if chunk.draws_token:
                drawing.append((seat.allocation.slot, row - 1))
        self._slots.constrain_roots([chunk.seat for chunk in chunks if chunk.draws_token])
        outcome, scores = self._run(runs, scorings, drawing)
        return outcome, [PromptScores(*place, each.downloaded()) for place, each in zip(places, scores, strict=True)]

    @relayed
    def _run(
        self, runs: Sequence[Segment], scorings: Sequence[_Scoring], drawing: Sequence[tuple[int, int]]
    ) -> tuple[StepOutput | None, list[Scores]]:
        hidden = self.read(runs)
        scores = [self._score(hidden, scoring) for scoring in scorings]
        return self.draw(hidden, drawing) if drawing else None, scores

    def read(self, runs: Sequence[Segment]) -> Tensor:
        """Fills the caches for these runs, and returns the target's last hidden states."""
        rows = segment_rows(self._slots.sequences, runs)
        hidden, streams = self._target.forward(rows, self._round.drafting.taps)
        self._round.drafting.ingest(rows, streams, rows.slots[rows.starts[:-1]], rows.starts[1:] - 1)
        return hidden

    def draw(self, hidden: Tensor, drawing: Sequence[tuple[int, int]]) -> StepOutput:
        """The first token of each slot, given with the row of its prompt's last token."""
        slots, last_rows = (upload(column, self._slots.device) for column in zip(*drawing, strict=True))
        return self._round.conclude(hidden[last_rows], root_rows(self._slots.sequences, slots))[2]

    def _score(self, hidden: Tensor, scoring: _Scoring) -> Scores:
        tokens = upload(scoring.following, self._slots.device)
        logits = self._target.logits(hidden[scoring.row : scoring.row + len(tokens)])
        return Scores(*kernels.top_logprobs(logits, tokens, tokens.new_full(tokens.shape, scoring.wanted)))


def _scorings(chunk: Chunk, first_row: int) -> list[_Scoring]:
    request, wanted = chunk.seat.request, chunk.seat.request.params.prompt_logprobs
    if wanted is None or request.num_output > 0:
        return []
    following = request.tokens[chunk.start + 1 : chunk.stop + 1]
    return [
        _Scoring(first_row + done, following[done : done + _SCORED_AT_ONCE], wanted)
        for done in range(0, len(following), _SCORED_AT_ONCE)
    ]
