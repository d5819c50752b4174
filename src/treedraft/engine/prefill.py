"""Passes over prompts, which run between rounds."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from treedraft import kernels
from treedraft.engine.outcome import Outcome, Scores
from treedraft.engine.round import Round
from treedraft.engine.scheduler import Chunk, Seat
from treedraft.engine.slots import Slots
from treedraft.kernels.rows import Run, root_rows, run_rows
from treedraft.kernels.transfer import upload
from treedraft.models.decoder import Decoder

_SCORED_AT_ONCE = 256  # bounds the scratch for the logits of prompts


class PromptScores(NamedTuple):
    """Logprobs on their way to the host, for a request's prompt from position `first` on."""

    seat: Seat
    first: int
    scores: Scores


class Prefill:
    def __init__(self, target: Decoder, slots: Slots, round_: Round) -> None:
        self._target, self._slots, self._round = target, slots, round_

    def launch(self, chunks: Sequence[Chunk]) -> tuple[Outcome | None, list[PromptScores]]:
        """Returns the outcome of the chunks that draw a token, and any prompt logprobs."""
        for chunk in chunks:
            if chunk.is_first:
                self._slots.admit(chunk.seat)
        runs = [Run(seat.residence.slot, start, stop, seat.residence.shared) for seat, start, stop, _ in chunks]
        hidden = self.read(runs)
        pieces = hidden.split([run.stop - run.start for run in runs])
        scores = [
            entry for chunk, piece in zip(chunks, pieces, strict=True) for entry in self._score_prompt(chunk, piece)
        ]
        ends = accumulate(len(piece) for piece in pieces)
        drawing = [(run.slot, end - 1) for run, end, chunk in zip(runs, ends, chunks, strict=True) if chunk.draws_token]
        self._slots.constrain_roots([chunk.seat for chunk in chunks if chunk.draws_token])
        return self.draw(hidden, drawing) if drawing else None, scores

    def read(self, runs: Sequence[Run]) -> Tensor:
        """Fills the caches for these runs, and returns the target's last hidden states."""
        rows = run_rows(self._slots.sequences, runs)
        hidden, streams = self._target.forward(rows, self._round.drafting.taps)
        self._round.drafting.ingest(rows, streams, rows.slots[rows.starts[:-1]], rows.starts[1:] - 1)
        return hidden

    def draw(self, hidden: Tensor, drawing: Sequence[tuple[int, int]]) -> Outcome:
        """The first token of each slot, given with the row of its prompt's last token."""
        slots, last_rows = (upload(column, self._slots.device) for column in zip(*drawing, strict=True))
        return self._round.conclude(hidden[last_rows], root_rows(self._slots.sequences, slots))[2]

    def _score_prompt(self, chunk: Chunk, hidden: Tensor) -> list[PromptScores]:
        request, wanted = chunk.seat.request, chunk.seat.request.params.prompt_logprobs
        if wanted is None or request.num_output > 0:
            return []
        following = request.tokens[chunk.start + 1 : chunk.stop + 1]
        entries = []
        for done in range(0, len(following), _SCORED_AT_ONCE):
            tokens = upload(following[done : done + _SCORED_AT_ONCE], self._slots.device)
            logits = self._target.logits(hidden[done : done + len(tokens)])
            scores = Scores(*kernels.top_logprobs(logits, tokens, tokens.new_full(tokens.shape, wanted)))
            entries.append(PromptScores(chunk.seat, chunk.start + 1 + done, scores.downloaded()))
        return entries
