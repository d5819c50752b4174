import torch
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.cpu.library import floats, int32s, integers, library, words
from treedraft.kernels.cpu.selection import empty_rows
from treedraft.kernels.reference.scores import adjusted_scores, with_noise
from treedraft.kernels.tables import Candidates, Frontier, Rows, Sampling, Sequences


def _are_plain(rows: Rows, *settings: Tensor) -> bool:
    """Whether no row's slot has any of these."""
    slots = rows.slots.tolist()
    return not any(values[slot] for values in map(Tensor.tolist, settings) for slot in slots)


@kernels.sample.register("cpu")
def sample(logits: Tensor, rows: Rows, sequences: Sequences, sampling: Sampling) -> Tensor:
    if not _are_plain(rows, sampling.temperature, sampling.adjusted, sampling.constrained):
        return kernels.sample.reference(logits, rows, sequences, sampling)
    scores, draws = floats(logits), integers(logits.shape[0])
    library().draw_greedily(words(scores, draws, *scores.shape))
    return draws


@kernels.add_children.register("cpu")
def add_children(
    logits: Tensor,
    vocab_map: Tensor | None,
    frontier: Frontier,
    sequences: Sequences,
    sampling: Sampling,
    candidates: Candidates,
    first: int,
    count: int,
) -> None:
    rows, (num_rows, stride), (requests, num_candidates) = frontier.rows, logits.shape, candidates.tokens.shape
    size, maps = min(stride, sampling.vocab_size), None if vocab_map is None else int32s(vocab_map)
    if not _are_plain(rows, sampling.temperature, sampling.adjusted):
        by_row = []
        for row in range(num_rows):
            ids = slice(size) if maps is None else maps.expand(requests, -1)[row * requests // num_rows]
            scores = adjusted_scores(logits[row, :size], ids, row, rows, sequences, sampling)
            by_row.append(with_noise(scores, ids, row, rows, sampling))
        logits, stride = torch.stack(by_row), size
    scores, num_maps = floats(logits), 1 if maps is None else maps.numel() // size
    sizes = num_rows, stride, size, num_maps, requests, num_candidates, first, count
    library().add_children(words(scores, maps, frontier.candidates, *candidates, *sizes))


@kernels.next_frontier.register("cpu")
def next_frontier(
    frontier: Frontier,
    candidates: Candidates,
    sequences: Sequences,
    first: int,
    count: int,
    chosen: int | Tensor,
    offset: int,
) -> Frontier:
    requests, num_candidates = candidates.tokens.shape
    width = frontier.candidates.shape[0] // requests
    picks, each = (None, min(chosen, width * count)) if isinstance(chosen, int) else (chosen, len(chosen))
    size = requests * each
    below = Frontier(empty_rows(size, integers(requests + 1)), integers(size), torch.empty(size, dtype=torch.float32))
    tables = *frontier.rows[:9], *frontier[1:], *below.rows[:9], *below[1:], *candidates, *sequences, picks
    library().next_frontier(words(*tables, requests, width, each, num_candidates, first, count, offset))
    return below


@kernels.chain_rows.register("cpu")
def chain_rows(sequences: Sequences, slots: Tensor, firsts: Tensor | None, width: int) -> Rows:
    slots, firsts = int32s(slots), None if firsts is None else int32s(firsts)
    (requests,) = slots.shape
    rows = empty_rows(requests * width, integers(requests + 1))
    library().chain_rows(words(*sequences, slots, firsts, *rows[:9], requests, width))
    return rows
