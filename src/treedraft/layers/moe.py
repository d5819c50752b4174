"""A mixture of experts. Ranks share each expert's inner dimension, and each returns its part of the output."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.kernels import dispatch
from treedraft.kernels.tables import Experts, Routing, Weight
from treedraft.layers.base import ForwardBatch
from treedraft.layers.mlp import gate_and_up
from treedraft.weights.checkpoint import Checkpoint, Shard
from treedraft.weights.matrix import Matrix, stack_alike


@dataclass(frozen=True)
class MoESpec:
    routing: Routing
    inner_size: int
    shared_name: str = "shared_experts"

    def load(self, checkpoint: Checkpoint, module: str, hidden: int) -> "MoE":
        return MoE(checkpoint, module, self, hidden)

    def num_weights(self, hidden: int, num_rows: int | None) -> tuple[float, int]:
        """As `MLPSpec`'s, if experts are equally likely. The router is never quantised."""
        routing = self.routing
        unused = 0 if num_rows is None else (1 - routing.chosen / routing.routed) ** num_rows
        return 3 * (routing.routed * (1 - unused) + routing.shared) * self.inner_size * hidden, routing.routed * hidden

    def sharded_sizes(self) -> dict[str, int]:
        return {"moe_intermediate_size": self.inner_size}


class MoE:
    def __init__(self, checkpoint: Checkpoint, module: str, spec: MoESpec, hidden: int) -> None:
        routing, (size, start, stop) = spec.routing, checkpoint.shard(spec.inner_size)
        experts = [(f"{module}.experts.{index}", Shard(size, start, stop)) for index in range(routing.routed)]
        # The shared experts are stored as one wide MLP, which is the sum of its slices.
        experts += [
            (f"{module}.{spec.shared_name}", Shard(routing.shared * size, index * size + start, index * size + stop))
            for index in range(routing.shared)
        ]
        gates = [checkpoint.take(f"{module}.{spec.shared_name}_gate.weight", 1, hidden) for _ in range(routing.gates)]
        router = torch.cat([checkpoint.take(f"{module}.gate.weight", routing.routed, hidden), *gates]).to(
            checkpoint.dtype
        )

        def weights(matrices: Iterable[Matrix]) -> list[Weight]:
            if dispatch.uses_triton(router):
                return [stack_alike(matrices, len(experts)).weight(checkpoint.dtype)]
            return [matrix.weight(checkpoint.dtype) for matrix in matrices]

        router_bias = None
        if not routing.softmax:
            router_bias = checkpoint.take(f"{module}.gate.e_score_correction_bias", routing.routed).float().clone()
        self._experts = Experts(
            router,
            router_bias,
            weights(checkpoint.stacked(gate_and_up(name, inner), hidden)[0] for name, inner in experts),
            weights(checkpoint.stacked({f"{name}.down_proj": hidden}, inner)[0] for name, inner in experts),
            [len(experts)] if dispatch.uses_triton(router) else [1] * len(experts),
            routing,
        )

    def __call__(self, x: Tensor, batch: ForwardBatch, residual: Tensor | None) -> Tensor:
        return kernels.mix_experts(x, self._experts, batch.rows.starts, residual)
