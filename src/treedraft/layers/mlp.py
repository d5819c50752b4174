"""A layer's MLP or mixture of experts. Ranks share the inner dimension, and each returns its part of the output."""

from collections.abc import Iterable

from torch import Tensor

from treedraft import kernels
from treedraft.kernels import dispatch
from treedraft.kernels.tables import Experts, Rows, Weight
from treedraft.models.config import ExpertsConfig, ModelConfig
from treedraft.weights.checkpoint import Checkpoint, Shard
from treedraft.weights.matrix import Matrix, stack_alike


class MLP:
    def __init__(self, checkpoint: Checkpoint, module: str, config: ModelConfig) -> None:
        hidden, inner = config.hidden_size, checkpoint.shard(config.intermediate_size)
        self.gate_up = checkpoint.linear(_gate_and_up(module, inner), hidden, config.mlp_bias)
        self.down = checkpoint.linear({f"{module}.down_proj": hidden}, inner, config.mlp_bias)

    def __call__(self, x: Tensor, rows: Rows, residual: Tensor | None) -> Tensor:
        return kernels.linear(kernels.linear(x, self.gate_up, gated=True), self.down, residual=residual)


class MoE:
    def __init__(self, checkpoint: Checkpoint, module: str, hidden: int, config: ExpertsConfig) -> None:
        routing, (size, start, stop) = config.routing, checkpoint.shard(config.inner_size)
        experts = [(f"{module}.experts.{index}", Shard(size, start, stop)) for index in range(routing.routed)]
        # The shared experts are stored as one wide MLP, which is the sum of its slices.
        experts += [
            (f"{module}.shared_experts", Shard(routing.shared * size, index * size + start, index * size + stop))
            for index in range(routing.shared)
        ]
        router = checkpoint.take(f"{module}.gate.weight", routing.routed, hidden).to(checkpoint.dtype, copy=True)

        def weights(matrices: Iterable[Matrix]) -> Weight | list[Weight]:
            if dispatch.uses_triton(router):
                return stack_alike(matrices, len(experts)).weight(checkpoint.dtype)
            return [matrix.weight(checkpoint.dtype) for matrix in matrices]

        router_bias = None
        if not routing.softmax:
            router_bias = checkpoint.take(f"{module}.gate.e_score_correction_bias", routing.routed).float().clone()
        self._experts = Experts(
            router,
            router_bias,
            weights(checkpoint.stacked(_gate_and_up(name, inner), hidden)[0] for name, inner in experts),
            weights(checkpoint.stacked({f"{name}.down_proj": hidden}, inner)[0] for name, inner in experts),
            routing,
        )

    def __call__(self, x: Tensor, rows: Rows, residual: Tensor | None) -> Tensor:
        return kernels.mix_experts(x, self._experts, rows.starts, residual)


def _gate_and_up(module: str, inner: Shard) -> dict[str, Shard]:
    return {f"{module}.gate_proj": inner, f"{module}.up_proj": inner}
