"""Gated DeltaNet, a recurrent layer in attention's place. Ranks share the heads, and each returns its part."""

from dataclasses import dataclass

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.common.constants import CONV_TAPS
from treedraft.kernels.tables import DeltaSpec, DeltaWeights, States
from treedraft.layers.base import ForwardBatch
from treedraft.weights.checkpoint import Checkpoint, Shard
from treedraft.weights.matrix import Matrix


@dataclass(frozen=True)
class GatedDeltaSpec(DeltaSpec):
    def load(self, checkpoint: Checkpoint, module: str, hidden: int, eps: float) -> "GatedDelta":
        return GatedDelta(checkpoint, module, self, hidden, eps)

    def matrices(self, hidden: int) -> dict[str, tuple[int, int]]:
        values = self.value_heads * self.size
        outputs = {"qkv": self.channels, "z": values, "b": self.value_heads, "a": self.value_heads}
        return {f"in_proj_{name}": (count, hidden) for name, count in outputs.items()} | {"out_proj": (hidden, values)}

    def sharded_sizes(self, num_ranks: int) -> dict[str, int]:
        return {"linear_num_key_heads": self.key_heads}

    def state_bytes(self, itemsize: int) -> int:
        return 4 * self.value_heads * self.size**2 + CONV_TAPS * self.channels * itemsize


class GatedDelta:
    def __init__(self, checkpoint: Checkpoint, module: str, spec: GatedDeltaSpec, hidden: int, eps: float) -> None:
        keys, values = checkpoint.shard(spec.key_heads, spec.size), checkpoint.shard(spec.value_heads, spec.size)
        heads = checkpoint.shard(spec.value_heads)
        self.cache_spec = DeltaSpec(keys.length // spec.size, heads.length, spec.size)
        channels = [
            Shard(spec.channels, index * keys.size + each.start, index * keys.size + each.stop)
            for index, each in enumerate([keys, keys, values])
        ]
        matrices = [checkpoint.matrix(f"{module}.in_proj_qkv", each, hidden) for each in channels]
        matrices.append(checkpoint.matrix(f"{module}.in_proj_z", values, hidden))
        whole = [checkpoint.matrix(f"{module}.in_proj_{name}", heads.size, hidden) for name in "ba"]
        gates = [Matrix(matrix.widened()[heads.part]) for matrix in whole]
        # The gates have too few rows to be worth packing, so only beside plain matrices do they share a product.
        is_plain = all(matrix.is_plain for matrix in matrices + whole)
        self._gates = None if is_plain else checkpoint.weight(gates)
        self._inputs = checkpoint.weight(matrices + gates if is_plain else matrices)
        taps = torch.cat([checkpoint.take(f"{module}.conv1d.weight", each, 1, CONV_TAPS) for each in channels])
        self._weights = DeltaWeights(
            taps[:, 0].flip(1).T.float().contiguous(),
            -checkpoint.take(f"{module}.A_log", heads).float().exp(),
            checkpoint.take(f"{module}.dt_bias", heads).float().clone(),
            checkpoint.norm(f"{module}.norm", spec.size).float(),
            eps,
        )
        self._output = checkpoint.linear({f"{module}.out_proj": hidden}, values)

    def __call__(self, x: Tensor, batch: ForwardBatch, cache: States, residual: Tensor | None) -> Tensor:
        projected, count = kernels.linear(x, self._inputs), 2 * self.cache_spec.value_heads
        if self._gates:
            logits = kernels.linear(x, self._gates)
        else:
            projected, logits = projected[:, :-count], projected[:, -count:]
        recur = batch.once(self.cache_spec, lambda: kernels.prepare_gated_delta(batch.rows, self.cache_spec))
        values = batch.onward(recur(projected, logits, self._weights, cache))
        return kernels.linear(values, self._output, residual=residual)
