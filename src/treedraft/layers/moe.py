"""A mixture of experts. Ranks share each expert's inner dimension, and each returns its part of the output."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.kernels import dispatch
from treedraft.kernels.tables import SWIGLU, Activation, Experts, Routing, Weight
from treedraft.layers.base import ForwardBatch
from treedraft.layers.mlp import MLPSpec, gate_and_up
from treedraft.weights.checkpoint import Checkpoint, Shard
from treedraft.weights.matrix import Matrix, Pile, join, stack

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MoESpec:
    routing: Routing
    inner_size: int
    shared_name: str = "shared_experts"
    router_name: str = "gate"
    scales_name: str | None = None  # of a factor for each expert's weight
    bias: bool = False  # of the router and of every expert
    activation: Activation = SWIGLU

    def load(self, checkpoint: Checkpoint, module: str, hidden: int) -> "MoE":
        return MoE(checkpoint, module, self, hidden)

    def matrices(self, hidden: int) -> dict[str, tuple[int, int]]:
        """Of the routed experts, only the first's."""
        widths = {"experts.0": self.inner_size, self.shared_name: self.routing.shared * self.inner_size}
        mlps = {owner: MLPSpec(width).matrices(hidden) for owner, width in widths.items() if width}
        experts = {f"{owner}.{name}": sides for owner, mlp in mlps.items() for name, sides in mlp.items()}
        return experts | {self.router_name: (self.routing.routed, hidden)}

    def share_used(self, num_rows: int) -> float:
        """Of the routed experts, if they are equally likely."""
        return 1 - (1 - self.routing.chosen / self.routing.routed) ** num_rows

    def sharded_sizes(self) -> dict[str, int]:
        return {"moe_intermediate_size": self.inner_size}


class MoE:
    def __init__(self, checkpoint: Checkpoint, module: str, spec: MoESpec, hidden: int) -> None:
        routing, (size, start, stop) = spec.routing, checkpoint.inner(spec.inner_size)
        experts = [(f"{module}.experts.{index}", Shard(size, start, stop)) for index in range(routing.routed)]
        # The shared experts are stored as one wide MLP, which is the sum of its slices.
        experts += [
            (f"{module}.{spec.shared_name}", Shard(routing.shared * size, index * size + start, index * size + stop))
            for index in range(routing.shared)
        ]
        routers = {f"{module}.{spec.router_name}": routing.routed}
        if routing.gates:
            routers[f"{module}.{spec.shared_name}_gate"] = 1
        router = torch.cat([checkpoint.matrix(name, count, hidden).widened() for name, count in routers.items()])

        def of_each(name: str, is_there: object) -> Tensor | None:
            return checkpoint.take(f"{module}.{name}", routing.routed).float().clone() if is_there else None

        router_bias = of_each("gate.e_score_correction_bias", not routing.softmax)
        more = of_each(f"{spec.router_name}.bias", spec.bias), of_each(f"{spec.scales_name}", spec.scales_name)
        stored = (
            (
                checkpoint.stacked(gate_and_up(name, inner), hidden, spec.bias),
                checkpoint.stacked({f"{name}.down_proj": hidden}, inner, spec.bias),
            )
            for name, inner in experts
        )
        if dispatch.uses_triton(router):
            runs = list(_runs(stored, len(experts), checkpoint.dtype, module))
        else:
            runs = [([join(each, checkpoint.dtype, bias) for each, bias in expert], 1) for expert in stored]
        (gate_ups, downs), counts = zip(*(pair for pair, _ in runs), strict=True), [count for _, count in runs]
        router = router.to(checkpoint.dtype)
        self._experts = Experts(router, router_bias, gate_ups, downs, counts, routing, spec.activation, *more)

    def __call__(
        self, x: Tensor, batch: ForwardBatch, residual: Tensor | None, routed_by: Tensor | None = None
    ) -> Tensor:
        return kernels.mix_experts(x, self._experts, batch.view.starts, residual, routed_by)


def _runs(
    experts: Iterable[Sequence[tuple[list[Matrix], Tensor | None]]], count: int, dtype: torch.dtype, module: str
) -> Iterator[tuple[list[Weight], int]]:
    """Gate and up, down, and the count, of each run of neighbours that one launch can take."""

    def finished() -> tuple[list[Weight], int]:
        length, weights = piles[0].count, []
        for parts in zip(*biases, strict=True):
            bias = None if parts[0] is None else torch.cat(parts).to(dtype)
            weights.append(piles.pop(0).stacked().weight(dtype)._replace(bias=bias))
            torch.cuda.empty_cache()  # or the next weight would settle in this pile's block, and waste the rest of it
        biases.clear()
        return weights, length

    piles: list[Pile] = []
    biases: list[tuple[Tensor | None, ...]] = []
    num_widened = 0
    for index, stored in enumerate(experts):
        expert, its_biases = zip(*stored, strict=True)
        pair = [stack(matrices) for matrices in expert]
        pair = [matrix if matrix.order is None else Matrix(matrix.widened()) for matrix in pair]
        num_widened += any(
            ours.is_plain and not all(each.is_plain for each in theirs)
            for ours, theirs in zip(pair, expert, strict=True)
        )
        if piles and not all(map(Pile.takes, piles, pair)):
            yield finished()
        piles = piles or [Pile(matrix, (count - index) * matrix.shape[0], dtype) for matrix in pair]
        for side, matrix in enumerate(pair):  # a name for the pile would keep it past `finished`
            piles[side].add(matrix)
        biases.append(its_biases)
    yield finished()
    if num_widened:
        logger.warning(
            "%d experts of %s are widened to 16 bits: they have act-order, or mix formats.", num_widened, module
        )
