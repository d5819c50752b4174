import torch
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.cpu.library import floats, int32s, integers, library, words
from treedraft.kernels.cpu.sampling import position_words
from treedraft.kernels.cpu.selection import empty_rows
from treedraft.kernels.tables import Candidates, Frontier, Rows, Sampling, Sequences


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
    (num_rows, stride), (requests, num_candidates) = logits.shape, candidates.tokens.shape
    size, maps = min(stride, sampling.vocab_size), None if vocab_map is None else int32s(vocab_map)
    scores, num_maps = floats(logits), 1 if maps is None else maps.numel() // size
    sizes = num_rows, stride, size, num_maps, requests, num_candidates, first, count
    own = words(scores, maps, frontier.candidates, *candidates, *sizes)
    if library().add_children(position_words(frontier.rows, sequences, sampling) + own):
        raise MemoryError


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
