"""The round's own steps on plain tensors, on a CPU or a CUDA GPU, with no model loaded.

Inputs may be int32 or int64, or of any float dtype, and are never changed. Results are int32 or float32. Only shapes,
dtypes and devices are checked, so on a GPU nothing here waits for the device, and a CUDA graph can capture it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.common import checks
from treedraft.common.constants import MAX_CANDIDATES, MAX_DEPTH, MAX_NODES
from treedraft.errors import TreedraftError
from treedraft.kernels.tables import BudgetRule, Candidates, Trees

__all__ = ["Acceptance", "Tree", "accept", "build_tree", "schedule_verify_lens"]

_LARGEST = 2**31 - 1  # no token has this id
_MAX_BATCH_NODES = 2**23  # that `split_budget` can tell apart


class Tree(NamedTuple):
    """A tree for each request, [requests, nodes] unless noted: the root, drafts from best to worst, unused nodes."""

    tokens: Tensor  # -1 for unused nodes, and for roots that were not given
    parents: Tensor  # an earlier node; -1 for roots and unused nodes
    positions: Tensor  # prefix length + depth; unused nodes have the root's
    mask: Tensor  # [requests, nodes, nodes] bool: [r, i, j] is whether j is i or an ancestor of it
    first_child: Tensor  # -1 if there is none
    next_sibling: Tensor  # -1 likewise
    survivals: Tensor  # the product of the chances on the node's path; 0 for unused nodes
    counts: Tensor  # [requests] nodes in use, with the root


class Acceptance(NamedTuple):
    """The path that each request's draws take through its tree."""

    nodes: Tensor  # [requests, nodes] root first; -1 past the path's end
    tokens: Tensor  # [requests, nodes] the draws on the path: the accepted drafts, then the next root; -1 likewise
    counts: Tensor  # [requests] nodes on the path, which is also tokens gained


def build_tree(
    tokens: Tensor,
    parents: Tensor,
    chances: Tensor,
    num_nodes: int,
    *,
    root_tokens: Tensor | None = None,
    prefix_lens: Tensor | None = None,
    budget: int | Tensor | None = None,
) -> Tree:
    """Each request's root and its `num_nodes - 1` candidates of the highest survival.

    tokens, parents and chances are [requests, candidates]. A parent is an earlier candidate, or -1 for the root. A
    chance is that of being accepted if the parent is, and is clamped to [0, 1] with NaN as 0. A candidate with a
    negative token, a bad parent or a depth above 31 is dropped, along with its descendants.

    root_tokens and prefix_lens are [requests]. With a `budget`, only that many drafts of the whole batch are kept.
    Ties go to the shallower node, then the earlier request, then the earlier candidate.
    """
    num_requests, count = _table_shape("tokens", tokens, "candidates", MAX_CANDIDATES)
    num_nodes, device = checks.integer("num_nodes", num_nodes, 1, MAX_NODES), tokens.device
    _check_tensor("chances", chances, tokens.shape, device, floating=True)
    candidates = Candidates(
        _integers("tokens", tokens, tokens.shape, device),
        _integers("parents", parents, tokens.shape, device),
        chances.detach().float().contiguous(),
    )
    trees = Trees.roots(num_requests, num_nodes, device)
    if num_requests and count:
        with torch.cuda.device_of(tokens):
            kernels.rank_candidates(candidates, trees, min(count, MAX_DEPTH), num_nodes, _LARGEST)
    counts = (trees.survivals >= 0).sum(1).int() if budget is None else _allot(trees, budget, BudgetRule())

    index = torch.arange(num_nodes, dtype=torch.int32, device=device)
    used = index < counts[:, None]
    tokens, parents, positions = trees.tokens.where(used, -1), trees.parents.where(used, -1), trees.depths * used
    if root_tokens is not None:
        tokens[:, 0] = _integers("root_tokens", root_tokens, counts.shape, device)
    if prefix_lens is not None:
        positions += _integers("prefix_lens", prefix_lens, counts.shape, device)[:, None]
    is_later_draft = (index > index[:, None]) & used[:, None]
    return Tree(
        tokens=tokens,
        parents=parents,
        positions=positions,
        mask=_ancestor_mask(parents, index),
        first_child=_first(parents[:, None] == index[:, None], index),
        next_sibling=_first((parents[:, None] == parents[..., None]) & is_later_draft, index),
        survivals=trees.survivals.where(used, 0),
        counts=counts,
    )


def accept(tree: Tree, draws: Tensor) -> Acceptance:
    """From each root, follows the first child that holds the drawn token, until there is none.

    draws [requests, nodes] holds the token that the target draws after each node. Only those on the path matter.
    """
    if not isinstance(tree, Tree):
        checks.refuse("tree", tree, "the result of build_tree")
    shape = num_requests, num_nodes = _table_shape("tree.tokens", tree.tokens, "nodes", MAX_NODES)
    device = tree.tokens.device
    tokens = _integers("tree.tokens", tree.tokens, shape, device)
    parents = _integers("tree.parents", tree.parents, shape, device)
    draws = _integers("draws", draws, shape, device)
    if not draws.numel():
        return Acceptance(tokens, draws, draws.new_zeros(num_requests))

    starts = torch.arange(0, draws.numel() + 1, num_nodes, dtype=torch.int32, device=device)
    rows_above = torch.where(parents < 0, -1, parents + starts[:-1, None])
    with torch.cuda.device_of(draws):
        path, counts = kernels.accept(tokens.view(-1), rows_above.view(-1), starts, draws.view(-1))
    nodes = torch.nn.functional.pad(path, (0, num_nodes - path.shape[1]))  # or cut, if the tree is the narrower
    on_path = torch.arange(num_nodes, device=device) < counts[:, None]
    return Acceptance(nodes.where(on_path, -1), draws.gather(1, nodes.long()).where(on_path, -1), counts)


def schedule_verify_lens(
    confidence: Tensor,
    budget: int | Tensor,
    *,
    min_verify_len: int = 1,
    max_verify_len: int | None = None,
    survival_eps: float = 1e-6,
) -> Tensor:
    """How many nodes of each chain to verify, with its root, [requests]. `confidence` is chances [requests, depth].

    Each request enters its first `max_verify_len` drafts (by default depth + 1, so all). Of those with a survival of
    at least `survival_eps`, the `budget` highest of the batch win; ties go to the shallower, then the earlier request.
    A request with w winners verifies `min_verify_len + w` nodes: at least 1, at most `max_verify_len` and depth + 1.
    """
    num_requests, depth = _table_shape("confidence", confidence, "drafts", MAX_NODES - 1)
    device = confidence.device
    _check_tensor("confidence", confidence, confidence.shape, device, floating=True)
    max_len = depth + 1 if max_verify_len is None else checks.integer("max_verify_len", max_verify_len, 1)
    min_len = checks.integer("min_verify_len", min_verify_len, 0, max_len)
    rule = BudgetRule(
        min(min_len, MAX_NODES), min(max_len, MAX_NODES), checks.number("survival_eps", survival_eps, 0, 1)
    )

    chances = torch.ones(num_requests, depth + 1, dtype=torch.float32, device=device)
    chances[:, 1:] = confidence.detach()
    survivals = chances.nan_to_num_(0.0).clamp_(0, 1).cumprod(1)
    depths = torch.arange(depth + 1, dtype=torch.int32, device=device).repeat(num_requests, 1)
    # A chain is already in order, and allotting reads neither tokens nor parents.
    return _allot(Trees(depths, depths, depths, survivals, chances), budget, rule)


def _allot(trees: Trees, budget: int | Tensor, rule: BudgetRule) -> Tensor:
    """Nodes for each request."""
    (num_requests, width), device = trees.tokens.shape, trees.tokens.device
    if num_requests * width > _MAX_BATCH_NODES:
        raise TreedraftError(
            f"A budget covers at most {_MAX_BATCH_NODES} nodes, not {num_requests} trees of {width}. Split the batch."
        )
    if isinstance(budget, Tensor):
        budget = _integers("budget", budget, (1,) if budget.ndim else (), device).view(1)
    else:
        budget = trees.tokens.new_full((1,), min(checks.integer("budget", budget, 0), _LARGEST))
    max_nodes = budget.new_full((num_requests,), width)
    with torch.cuda.device_of(max_nodes):
        return kernels.split_budget(trees, max_nodes, budget, rule).diff() if num_requests else max_nodes


def _ancestor_mask(parents: Tensor, index: Tensor) -> Tensor:
    mask = (index == index[:, None]).repeat(len(parents), 1, 1)
    above = torch.where(parents < 0, index, parents).long()
    for _ in range(min(len(index) - 1, MAX_DEPTH).bit_length()):  # each step doubles how far up the mask reaches
        mask |= mask.gather(1, above[..., None].expand_as(mask))
        above = above.gather(1, above)
    return mask


def _first(related: Tensor, index: Tensor) -> Tensor:
    """For each node, the first that it is related to, or -1."""
    first = index.where(related, len(index)).amin(2)
    return first.where(first < len(index), -1)


def _table_shape(name: str, value: object, columns: str, most: int) -> tuple[int, int]:
    """Of the argument that the others must match."""
    if not isinstance(value, Tensor):
        checks.refuse(name, value, "a tensor")
    if value.ndim != 2:
        raise TreedraftError(f"{name} must have the shape [requests, {columns}], not {list(value.shape)}.")
    if value.shape[1] > most:
        raise TreedraftError(f"{name} must have at most {most} {columns} for a request, not {value.shape[1]}.")
    if value.device.type not in ("cpu", "cuda"):
        raise TreedraftError(f"{name} must be on a CPU or a CUDA GPU, not on {value.device}.")
    return value.shape[0], value.shape[1]


def _check_tensor(name: str, value: object, shape: tuple[int, ...], device: torch.device, floating: bool) -> None:
    if not isinstance(value, Tensor):
        checks.refuse(name, value, "a tensor")
    if not (value.is_floating_point() if floating else value.dtype in (torch.int32, torch.int64)):
        checks.refuse(f"The dtype of {name}", value.dtype, "floating-point" if floating else "int32 or int64")
    if value.shape != shape:
        raise TreedraftError(f"{name} must have the shape {list(shape)}, not {list(value.shape)}.")
    if value.device != device:
        raise TreedraftError(f"{name} must be on {device} with the other tensors, not on {value.device}.")


def _integers(name: str, value: Tensor, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """A contiguous int32 tensor. Values that do not fit are clamped, or they might wrap around to good ones."""
    _check_tensor(name, value, shape, device, floating=False)
    return (value if value.dtype == torch.int32 else value.clamp(-_LARGEST, _LARGEST).int()).contiguous()
