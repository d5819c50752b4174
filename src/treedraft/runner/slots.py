"""The device's tables. A request keeps one row of each while it runs, so no state is ever kept in batch order."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from treedraft.engine.pages import pages_for
from treedraft.engine.request import Request
from treedraft.engine.scheduler import ScheduledRequest
from treedraft.kernels.reference.ngram import LONGEST_MATCH
from treedraft.kernels.tables import IN_PROMPT, IS_STOP, ONE_OUTPUT, Predictions, Sampling, Sequences
from treedraft.kernels.transfer import upload
from treedraft.limits import MAX_CHILDREN, MAX_PATH, MAX_ROUND_ROWS, PAGE_SIZE, SCRATCH_PAGE
from treedraft.runner.relay import Relaying, relayed

_GREEDY_BELOW = 1e-5  # lower temperatures would overflow the scores


class Slots(Relaying):
    def __init__(self, max_requests: int, max_model_len: int, vocab_size: int, device: torch.device) -> None:
        self.device = device
        count = (max_requests // 4 + 1) * 4  # with the scratch slot, and so that each field starts 16-byte aligned
        width = (pages_for(max_model_len + MAX_PATH * MAX_CHILDREN) + 1) * PAGE_SIZE  # drafts go past the last token
        self._integers = torch.zeros(9, count, dtype=torch.int32, device=device)
        self._floats = torch.zeros(6, count, device=device)
        lengths, ends, top_k, first_stop, logprobs, adjusted, constrained, predicted, shifts = self._integers
        temperature, top_p, log_min_p, presence, frequency, repetition = self._floats
        self.sequences = Sequences(
            lengths.new_zeros(count, width), lengths.new_zeros(count, width // PAGE_SIZE), lengths, ends, width
        )
        self.predictions = Predictions(lengths.new_empty(count, width), predicted, shifts)
        self.sampling = Sampling(
            lengths.new_zeros(count, dtype=torch.int64),
            *(temperature, top_p, log_min_p, presence, frequency, repetition),
            *(top_k, first_stop, logprobs, adjusted, constrained),
            marks=lengths.new_empty(count, vocab_size),
            bias=temperature.new_empty(count, vocab_size),
            allowed=lengths.new_empty(max(MAX_ROUND_ROWS, max_requests), -(-vocab_size // 32)),
            vocab_size=vocab_size,
        )

    def admit(self, seat: ScheduledRequest) -> None:
        """Writes everything about a request that the device needs, over whatever the slot held."""
        request, allocation = seat
        params, slot = request.params, allocation.slot
        penalties = params.presence_penalty, params.frequency_penalty, params.repetition_penalty
        is_adjusted = bool(params.logit_bias or params.min_tokens or penalties != (0, 0, 1))
        lead = request.tokens[: request.num_prompt][-LONGEST_MATCH:]
        predicted = [*lead, *request.prediction] if request.prediction else []
        integers = (
            len(request.tokens) - 1,  # so that prefill's last row is a root like any other
            request.end,
            params.top_k if 0 < params.top_k < self.sampling.vocab_size else 0,
            min(request.num_prompt + params.min_tokens, request.end),
            -1 if params.logprobs is None else params.logprobs,
            is_adjusted,
            request.grammar is not None,
            len(predicted),
            request.num_prompt - len(lead),
        )
        temperature = params.temperature if params.temperature >= _GREEDY_BELOW else 0
        floats = temperature, params.top_p, math.log(params.min_p) if params.min_p else -math.inf, *penalties
        self._write_request(slot, integers, floats, request.seed, request.tokens, predicted)
        self.list_pages(seat)
        if is_adjusted:
            self._write_adjustments(slot, _marks(request), params.logit_bias)

    def list_pages(self, seat: ScheduledRequest) -> None:
        """Brings the slot's page table up to date."""
        allocation = seat.allocation
        first, count = allocation.num_unchanged, len(allocation.pages)
        if changed := allocation.pages[first:] + [SCRATCH_PAGE] * (allocation.num_listed - count):
            self._write_pages(allocation.slot, first, changed)
        allocation.num_listed = allocation.num_unchanged = count

    def constrain_roots(self, seats: Sequence[ScheduledRequest]) -> None:
        """Writes the grammars' masks for a pass that samples one row for each seat."""
        self.constrain(seats, range(len(seats) + 1), [[-1]] * len(seats), [[-1]] * len(seats))

    def constrain(
        self,
        seats: Sequence[ScheduledRequest],
        starts: Sequence[int],
        tokens: list[list[int]],
        parents: list[list[int]],
    ) -> int | None:
        """Writes the grammars' masks for trees whose rows begin at `starts`.

        If a seat's grammar gives up on drafts, writes nothing and returns that seat's index.
        """
        by_row: dict[int, np.ndarray] = {}
        for index, (_, allocation) in enumerate(seats):
            if allocation.cursor is not None:
                masks = allocation.cursor.masks(tokens[index][: starts[index + 1] - starts[index]], parents[index])
                if masks is None:
                    return index
                by_row |= {starts[index] + node: mask for node, mask in masks.items()}
        if by_row:
            words = np.stack(list(by_row.values())).view(np.int32)
            self.sampling.allowed[upload(list(by_row), self.device)] = upload(words, self.device)
        return None

    @relayed
    def _write_request(
        self,
        slot: int,
        integers: Sequence[int],
        floats: Sequence[float],
        seed: int,
        tokens: Sequence[int],
        predicted: Sequence[int],
    ) -> None:
        self._integers[:, slot] = upload(integers, self.device)
        self._floats[:, slot] = upload(floats, self.device, torch.float32)
        self.sampling.seeds[slot].fill_((seed + 2**63) % 2**64 - 2**63)
        self.sequences.tokens[slot, : len(tokens)] = upload(tokens, self.device)
        self.sequences.pages[slot].fill_(SCRATCH_PAGE)
        if predicted:
            self.predictions.tokens[slot, : len(predicted)] = upload(predicted, self.device)

    @relayed
    def _write_pages(self, slot: int, first: int, pages: Sequence[int]) -> None:
        self.sequences.pages[slot, first : first + len(pages)] = upload(pages, self.device)

    @relayed
    def _write_adjustments(self, slot: int, marks: Mapping[int, int], bias: Mapping[int, float] | None) -> None:
        for table, entries in (self.sampling.marks, marks), (self.sampling.bias, bias):
            row = table[slot].zero_()
            if entries:
                row[upload(list(entries), self.device)] = upload(list(entries.values()), self.device, table.dtype)


def _marks(request: Request) -> dict[int, int]:
    marks = dict.fromkeys(request.tokens[: request.num_prompt], IN_PROMPT)
    for token in request.stop_ids:
        marks[token] = marks.get(token, 0) | IS_STOP
    for token in request.tokens[request.num_prompt :]:
        marks[token] = marks.get(token, 0) + ONE_OUTPUT
    return marks
