import ctypes
import math

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.cpu.library import address, floats, is_available, library
from treedraft.kernels.reference.sampling import sample as defined_sample
from treedraft.kernels.reference.scores import adjusted_scores, with_noise
from treedraft.kernels.tables import Candidates, Frontier, Rows, Sampling, Sequences, Trees

_MOST_CANDIDATES = 4096  # C keeps a request's on its stack
_TYPES = [torch.int32, torch.int32, torch.float32, torch.int32, torch.int32, torch.int32, torch.float32, torch.float32]


def _are_plain(rows: Rows, sampling: Sampling) -> list[bool]:
    """Whether each row's scores are its logits."""
    adjusted, temperatures = sampling.adjusted.tolist(), sampling.temperature.tolist()
    return [not (adjusted[slot] or temperatures[slot]) for slot in rows.slots.tolist()]


@kernels.sample.register("cpu")
def sample(logits: Tensor, rows: Rows, sequences: Sequences, sampling: Sampling) -> Tensor:
    constrained = sampling.constrained.tolist()
    if all(_are_plain(rows, sampling)) and not any(constrained[slot] for slot in rows.slots.tolist()):
        values = logits.numpy()
        draws = values.argmax(1).tolist()
        if all(math.isfinite(values[row, token]) for row, token in enumerate(draws)):  # a NaN would have won
            return rows.tokens.new_tensor(draws)
    return defined_sample.reference(logits, rows, sequences, sampling)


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
    rows, width = frontier.rows, len(logits) // len(candidates.tokens)
    tokens, parents, chances = (table.numpy() for table in candidates)
    for row, (is_plain, parent) in enumerate(
        zip(_are_plain(rows, sampling), frontier.candidates.tolist(), strict=True)
    ):
        request, start = row // width, first + row % width * count
        scores, cells = logits[row, : sampling.vocab_size], (request, slice(start, start + count))
        ids = slice(len(scores)) if vocab_map is None else vocab_map.expand(len(tokens), -1)[request]
        if not is_plain:
            scores = with_noise(adjusted_scores(scores, ids, row, rows, sequences, sampling), ids, row, rows, sampling)
        scores, best, shares = floats(scores), (ctypes.c_int32 * count)(), (ctypes.c_float * count)()
        library().best_tokens(address(scores), best, shares, len(scores), count)
        tokens[cells] = best[:] if isinstance(ids, slice) else [int(ids[at]) if at >= 0 else -1 for at in best]
        parents[cells], chances[cells] = parent, shares[:]


def _can_rank(candidates: Candidates, trees: Trees, *limits: int) -> bool:
    is_usual = [table.dtype for table in (*candidates, *trees)] == _TYPES and all(map(Tensor.is_contiguous, trees))
    return is_usual and candidates.tokens.shape[1] <= _MOST_CANDIDATES and is_available()


@kernels.rank_candidates.register("cpu", when=_can_rank)
def rank_candidates(candidates: Candidates, trees: Trees, max_depth: int, max_nodes: int, vocab_size: int) -> None:
    tables, (requests, width) = [*map(Tensor.contiguous, candidates), *trees], trees.tokens.shape
    count = candidates.tokens.shape[1]
    assert all(table.shape == (requests, count) for table in candidates)
    pointers = (ctypes.c_void_p * len(tables))(*map(Tensor.data_ptr, tables))
    library().rank_candidates(pointers, requests, count, width, max_depth, max_nodes, vocab_size)
