from itertools import accumulate

import torch
from torch import Tensor

from treedraft.kernels.dispatch import operation
from treedraft.kernels.reference.selection import by_survival
from treedraft.kernels.tables import BudgetRule, Trees


@operation
def split_budget(trees: Trees, max_nodes: Tensor, budget: Tensor, rule: BudgetRule) -> Tensor:
    """Shares `budget` [1] drafts out over the batch, and returns each request's first row, [B + 1].

    The highest survivals of at least `rule.min_survival` win; ties go to the shallower node, then the earlier
    request. No request has more than `max_nodes` [B] nodes, which is 0 for padding.
    """
    if int(budget) == 0 and rule.min_len <= 1:  # a plain round, which is spared the sorting
        return max_nodes.new_tensor([0, *accumulate(most > 0 for most in max_nodes.tolist())])
    nodes = torch.arange(trees.tokens.shape[1], device=max_nodes.device)
    fits = (nodes < max_nodes[:, None]) & (trees.survivals >= 0)
    entered = fits & (nodes > 0) & (nodes <= rule.max_len) & (trees.survivals >= rule.min_survival)
    order = by_survival(trees.survivals.where(entered, -1).view(1, -1), trees.depths.view(1, -1))
    winners = entered & (order.argsort(1).view_as(entered) < budget)
    counts = (rule.min_len + winners.sum(1)).clamp(1, rule.max_len).minimum(fits.sum(1))
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
