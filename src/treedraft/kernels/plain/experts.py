import torch
from torch import Tensor

from treedraft.kernels.dispatch import operation
from treedraft.kernels.plain.linear import linear, widened
from treedraft.kernels.tables import Experts, Weight


@operation
def mix_experts(x: Tensor, experts: Experts, starts: Tensor, residual: Tensor | None) -> Tensor:
    """The weighted sum of each row's experts over x [N, size], plus a residual. Padding rows use no expert."""
    routing, live = experts.routing, x[: int(starts[-1])]
    chosen, weights = route(live, experts)
    parts = x.new_zeros(len(x), chosen.shape[1], x.shape[1])
    for expert in chosen.unique().tolist():
        rows, turns = (chosen == expert).nonzero().T
        gate_up, down = (_one(each, expert, routing.routed + routing.shared, x.dtype) for each in experts[2:4])
        y = linear(linear(x[rows], gate_up, gated=True), down)
        parts[rows, turns] = (y * weights[rows, turns, None]).to(x.dtype)
    return parts.sum(1) if residual is None else parts.sum(1) + residual


def route(x: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Each row's experts, best first and then the shared ones, and their weights. Ties go to the lowest index."""
    routing, logits = experts.routing, x.float() @ experts.router.float().T
    scores = logits.softmax(1) if routing.softmax else logits.sigmoid()
    ranked = scores if experts.preferences is None else scores + experts.preferences
    if routing.kept_groups < routing.groups:
        grouped = ranked.unflatten(1, (routing.groups, -1))
        dropped = grouped.topk(2).values.sum(2).argsort(dim=1, descending=True, stable=True)[:, routing.kept_groups :]
        ranked = grouped.scatter(1, dropped[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    chosen = ranked.argsort(dim=1, descending=True, stable=True)[:, : routing.chosen]
    weights = scores.gather(1, chosen)
    if routing.normalised:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    shared = torch.arange(routing.routed, routing.routed + routing.shared, device=x.device).expand(len(x), -1)
    return torch.cat([chosen, shared], 1), torch.cat([weights * routing.scale, torch.ones_like(shared)], 1)


def _one(weights: Weight | list[Weight], expert: int, count: int, dtype: torch.dtype) -> Weight:
    if isinstance(weights, list):
        return weights[expert]
    assert isinstance(weights.matrix, Tensor)
    matrix = weights.matrix if weights.scales is None else widened(weights.matrix, weights.scales, weights.block)
    return Weight(matrix.chunk(count)[expert].to(dtype))
