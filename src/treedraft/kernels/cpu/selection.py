from torch import Tensor

from treedraft import kernels
from treedraft.common.constants import MAX_CANDIDATES, MAX_PATH
from treedraft.kernels.cpu.library import integers, is_available, library, words
from treedraft.kernels.tables import BudgetRule, Candidates, Merged, Rows, Sequences, Trees


def empty_rows(num_rows: int, starts: Tensor) -> Rows:
    """In fewer calls than `Rows.blank`, since C needs no alignment and a round makes several."""
    tokens, slots, prefixes, depths, positions, addresses, parents = integers(7, num_rows).unbind()
    return Rows(tokens, slots, prefixes, depths, positions, addresses, parents, starts, integers(num_rows, MAX_PATH))


def _can_rank(candidates: Candidates, trees: Trees, *limits: int) -> bool:
    """Candidates may come from anybody's drafter. C keeps a request's on its stack."""
    tokens, parents, chances = candidates
    is_usual = tokens.dtype is parents.dtype is trees.tokens.dtype and chances.dtype is trees.chances.dtype
    return is_usual and tokens.shape[1] <= MAX_CANDIDATES and is_available()


@kernels.rank_candidates.register("cpu", when=_can_rank)
def rank_candidates(candidates: Candidates, trees: Trees, max_depth: int, max_nodes: int, vocab_size: int) -> None:
    tables, (requests, width) = [table.contiguous() for table in candidates], trees.tokens.shape
    count = candidates.tokens.shape[1]
    assert all(table.shape == (requests, count) for table in tables)
    library().rank_candidates(words(*tables, *trees, requests, count, width, max_depth, max_nodes, vocab_size))


@kernels.merge_trees.register("cpu")
def merge_trees(
    drafter_trees: Trees, active: Tensor, calibration: Tensor | None, temperature_bins: Tensor, num_drafters: int
) -> Tensor:
    (count, width), (requests,) = drafter_trees.tokens.shape, active.shape
    cells = integers(len(Merged._fields), requests, num_drafters * width)
    sizes = requests, num_drafters, count // num_drafters, width
    library().merge_trees(words(*drafter_trees, active, temperature_bins, calibration, cells, *sizes))
    return cells


@kernels.split_budget.register("cpu")
def split_budget(trees: Trees, max_nodes: Tensor, budget: Tensor, rule: BudgetRule) -> Tensor:
    requests, width = trees.tokens.shape
    starts = integers(requests + 1)
    fields = words(*trees, max_nodes, starts, requests, width, *budget.tolist(), rule.min_len, rule.max_len)
    if library().split_budget(fields, rule.min_survival):
        raise MemoryError
    return starts


@kernels.flatten_trees.register("cpu")
def flatten_trees(trees: Trees, starts: Tensor, slots: Tensor, sequences: Sequences, num_rows: int) -> Rows:
    rows, bounds = empty_rows(num_rows, starts), starts.tolist()
    assert bounds[-1] <= num_rows
    sizes = len(bounds) - 1, trees.tokens.shape[1], num_rows
    library().flatten_trees(words(*trees, slots, *sequences, *rows[:9], *sizes))
    return rows
