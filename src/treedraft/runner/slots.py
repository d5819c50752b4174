"""The device's tables. A request keeps one row of each while it runs, so no state is ever kept in batch order."""

import math
from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np
import torch

from treedraft import kernels
from treedraft.common.constants import (
    MAX_CHILDREN,
    MAX_PATH,
    MAX_ROUND_ROWS,
    PAGE_SIZE,
    SCRATCH_PAGE,
    SCRATCH_SLOT,
    pages_for,
)
from treedraft.kernels.reference.ngram import LONGEST_MATCH
from treedraft.kernels.tables import IN_PROMPT, IS_STOP, ONE_OUTPUT, Predictions, Rows, Sampling, Sequences
from treedraft.kernels.transfer import upload
from treedraft.params import PROCESSED, SamplingParams
from treedraft.runner.records import Decode, NewRequest, PageEdit

_GREEDY_BELOW = 1e-5  # lower temperatures would overflow the scores


class Slots:
    def __init__(self, max_requests: int, max_model_len: int, vocab_size: int, device: torch.device) -> None:
        self.max_requests, self.device = max_requests, device
        count = (max_requests // 4 + 1) * 4  # with the scratch slot, and so that each column starts 16-byte aligned
        num_pages = pages_for(max_model_len + MAX_PATH * MAX_CHILDREN) + 1  # drafts go past the last token
        width = num_pages * PAGE_SIZE
        integers, floats = _settings(NewRequest(SCRATCH_SLOT, [0], 1, 1, SamplingParams()), vocab_size)
        self._integers = torch.zeros(len(integers), count, dtype=torch.int32, device=device)
        self._floats = torch.zeros(len(floats), count, device=device)
        self._longs = torch.zeros(2, count, dtype=torch.int64, device=device)
        seeds, self.scopes = self._longs
        columns = dict(zip(integers | floats, (*self._integers, *self._floats), strict=True))
        lengths, ends, predicted, shifts = map(columns.pop, ("lengths", "ends", "predicted", "shifts"))
        self.sequences = Sequences(
            lengths.new_zeros(count, width), lengths.new_zeros(count, num_pages), lengths, ends, width
        )
        self.predictions = Predictions(lengths.new_empty(count, width), predicted, shifts)
        self.sampling = Sampling(
            **columns,
            seeds=seeds,
            marks=lengths.new_empty(count, vocab_size),
            bias=self._floats.new_empty(count, vocab_size),
            allowed=lengths.new_empty(MAX_ROUND_ROWS, -(-vocab_size // 32)),
            vocab_size=vocab_size,
        )
        self._processes_prompt = [False] * count

    def admit(self, requests: Sequence[NewRequest]) -> None:
        """Writes everything about them that the device needs, over whatever their slots held."""
        if not requests:
            return
        integers, floats = zip(*(_settings(each, self.sampling.vocab_size) for each in requests), strict=True)
        rows = [
            (each.slot, (each.seed + 2**63) % 2**64 - 2**63, each.scope, *row.values())
            for each, row in zip(requests, integers, strict=True)
        ]
        device, cells = self.device, upload(list(zip(*rows, strict=True)), self.device, torch.int64)
        slots = cells[0]
        self._longs.index_copy_(1, slots, cells[1:3])
        self._integers.index_copy_(1, slots, cells[3:].int())
        self._floats.index_copy_(1, slots, upload([list(row.values()) for row in floats], device, torch.float32).T)
        for each in requests:
            self._processes_prompt[each.slot] = each.params.prompt_logprobs_mode == PROCESSED
        self.sequences.pages.index_fill_(0, slots, SCRATCH_PAGE)
        _write(self.sequences.tokens, [(each.slot, 0, each.tokens) for each in requests])
        predicting = [each for each in requests if each.prediction]
        _write(self.predictions.tokens, [(each.slot, 0, [*_lead(each), *each.prediction]) for each in predicting])
        for request in compress(requests, (row["adjusted"] for row in integers)):
            for table, entries in (
                (self.sampling.marks, _marks(request)),
                (self.sampling.bias, request.params.logit_bias),
            ):
                row = table[request.slot].zero_()
                if entries:
                    row[upload(list(entries), device)] = upload(list(entries.values()), device, table.dtype)

    def list_pages(self, edits: Sequence[PageEdit], window_table: torch.Tensor | None = None) -> None:
        _write(self.sequences.pages, [(edit.slot, edit.first, edit.pages) for edit in edits if edit.pages])
        if window_table is not None:
            runs = [(edit.slot, *(edit.window or (edit.first, edit.pages))) for edit in edits]
            _write(window_table, [run for run in runs if run[2]])

    def constrain(self, masks: Mapping[int, np.ndarray]) -> None:
        """Writes grammars' masks, by the row of the coming pass."""
        if masks:
            words = np.stack(list(masks.values())).view(np.int32)
            self.sampling.allowed[upload(list(masks), self.device)] = upload(words, self.device)

    def process_prompt_logits(self, logits: torch.Tensor, slot: int) -> None:
        """Applies temperature and filters if the request asks, by the kernel that does so for output."""
        if self._processes_prompt[slot]:
            zeros = torch.zeros_like(self.sampling.processed)
            rows = Rows.blank(len(logits), zeros)
            rows.slots.fill_(slot)
            rows.parents.fill_(-1)
            sampling = self.sampling._replace(processed=zeros + 1, adjusted=zeros, constrained=zeros)
            kernels.process_logits(logits, torch.full_like(rows.tokens, -1), rows, self.sequences, sampling)


class Inputs:
    """A round's `Decode` records and its budget. Graphs read this buffer; one copy fills it."""

    def __init__(self, max_requests: int, device: torch.device) -> None:
        self._cells = torch.zeros(len(Decode._fields) + 1, -(-max_requests // 4) * 4, dtype=torch.int32, device=device)
        self.slots, self.drafter_bits, self.temperature_bins, self.capacities, self.max_nodes, budgets = self._cells
        self.budget = budgets[:1]

    def write(self, decodes: Sequence[Decode], budget: int) -> None:
        if decodes:
            self._cells[:, : len(decodes)] = upload([(*each, budget) for each in decodes], self._cells.device).T


def _write(table: torch.Tensor, runs: Sequence[tuple[int, int, Sequence[int]]]) -> None:
    """Each run is a row, its first column, and the values. One copy takes them all, since launches are slow."""
    if runs:
        places = [np.arange(len(values)) + (row * table.shape[1] + first) for row, first, values in runs]
        cells = upload(np.concatenate(places + [values for *_, values in runs]), table.device, torch.int64).view(2, -1)
        table.view(-1).index_copy_(0, cells[0], cells[1].to(table.dtype))


def _settings(request: NewRequest, vocab_size: int) -> tuple[dict[str, int], dict[str, float]]:
    """A request's cell in each column of `Sequences`, `Predictions` and `Sampling`."""
    params, lead = request.params, len(_lead(request))
    penalties = params.presence_penalty, params.frequency_penalty, params.repetition_penalty
    integers = {
        "lengths": len(request.tokens) - 1,  # the last token is the first root
        "ends": request.end,
        "predicted": lead + len(request.prediction) if request.prediction else 0,
        "shifts": request.num_prompt - lead,
        "top_k": params.top_k if 0 < params.top_k < vocab_size else 0,
        "first_stop": min(request.num_prompt + params.min_tokens, request.end),
        "logprobs": -1 if params.logprobs is None else params.logprobs,
        "processed": params.logprobs is not None and params.logprobs_mode == PROCESSED,
        "adjusted": bool(params.logit_bias or params.min_tokens or penalties != (0, 0, 1)),
        "constrained": request.has_grammar,
    }
    floats = {
        "temperature": params.temperature if params.temperature >= _GREEDY_BELOW else 0,
        "top_p": params.top_p,
        "log_min_p": math.log(params.min_p) if params.min_p else -math.inf,
    }
    return integers, floats | dict(zip(("presence", "frequency", "repetition"), penalties, strict=True))


def _lead(request: NewRequest) -> Sequence[int]:
    """The end of the prompt, by which the start of a prediction is found."""
    return request.tokens[max(request.num_prompt - LONGEST_MATCH, 0) : request.num_prompt]


def _marks(request: NewRequest) -> dict[int, int]:
    marks = dict.fromkeys(request.tokens[: request.num_prompt], IN_PROMPT)
    for token in request.stop_ids:
        marks[token] = marks.get(token, 0) | IS_STOP
    for token in request.tokens[request.num_prompt :]:
        marks[token] = marks.get(token, 0) + ONE_OUTPUT
    return marks
