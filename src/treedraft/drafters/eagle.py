"""EAGLE: one layer that reads each token beside a state for the token before it.

For committed text that state comes from the target's features; within a tree it is the parent's output. A row is
stored at its token's position, so position 0 has none, and a page depends on no token after it.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.drafters.base import Context, Drafter, grow
from treedraft.drafters.ops import Ops, ServingOps
from treedraft.drafters.shape import TreeShape
from treedraft.drafters.vocabulary import load_vocabulary
from treedraft.kernels.rows import root_rows
from treedraft.kernels.tables import Candidates, Rows
from treedraft.layers.base import ForwardBatch
from treedraft.layers.linear import Projection
from treedraft.layers.llama import LlamaLayer
from treedraft.layers.stack import Stack
from treedraft.models.config import ModelConfig
from treedraft.weights.checkpoint import Checkpoint

_INPUT_NORMS = "input_layernorm", "hidden_norm"  # of a token, and of the state before it


@dataclass(frozen=True)
class EagleConfig:
    layers: ModelConfig
    draft_vocab_size: int
    taps: tuple[int, ...] = ()  # none for the target's last state, after its norm
    # The rest is for EAGLE-3.
    norm_before_fc: bool = False  # over all taps together
    fc_norm: bool = False  # over each tap
    norm_before_residual: bool = False
    norm_output: bool = False


class Eagle(Drafter):
    stops_early = True

    def __init__(self, context: Context, checkpoint: Checkpoint, config: EagleConfig, prefix: str, *names: str) -> None:
        """`prefix` names its layer, and `names` its embedding and head, if they are not the usual ones."""
        size, target = config.layers.hidden_size, context.target
        self._context, self._config = context, config
        [spec] = config.layers.with_attention(first_key=1, separate_kv=True).specs
        self._layer = LlamaLayer(checkpoint, prefix, spec, input_norm=False)
        self._stack = Stack([self._layer], context.sequences.pages, context.dtype)
        self._vocabulary = load_vocabulary(checkpoint, target, size, config.draft_vocab_size, *names)
        num_slots = len(context.sequences.lengths)
        self._states = torch.zeros(num_slots, size, dtype=context.dtype, device=context.device)  # of their last tokens
        self.taps, self.stacks = config.taps or (target.config.num_layers,), [self._stack]

    def _states_of(self, features: Tensor) -> Tensor:
        return features

    @abstractmethod
    def _inputs(self, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """The residual stream, and attention's input."""

    @abstractmethod
    def _outputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The state for the children, and the head's input."""

    def ingest(self, rows: Rows, features: Tensor, slots: Tensor, last_rows: Tensor) -> None:
        states = self._states_of(features if self._config.taps else self._context.target.normalise(features))
        in_pass = kernels.take_rows(states, rows.parents.clamp(min=0))
        before = torch.where(rows.parents.unsqueeze(1) < 0, kernels.take_rows(self._states, rows.slots), in_pass)
        self._layer.store(self._inputs(rows.tokens, before)[1], *self._batch_and_cache(rows))
        self._states.index_copy_(0, slots.long(), kernels.take_rows(states, last_rows))

    def propose(self, slots: Tensor, shape: TreeShape, num_fresh: int) -> Candidates:
        states = self._states

        def logits_of(rows: Rows, depth: int) -> Tensor:
            nonlocal states
            stream, x = self._inputs(rows.tokens, kernels.take_rows(states, rows.parents if depth else slots))
            states, hidden = self._outputs(self._layer(stream, *self._batch_and_cache(rows), x))
            return self._vocabulary.head(hidden, float32=True)

        roots = root_rows(self._context.sequences, slots)
        return grow(self._context, roots, shape, logits_of, self._vocabulary.target_ids)

    def _batch_and_cache(self, rows: Rows) -> tuple[ForwardBatch, Tensor]:
        return ForwardBatch(rows, self._context.sequences.pages), self._stack.cache.by_layer[0]

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return kernels.rms_norm(x, weight, self._config.layers.eps)


class Eagle1(Eagle):
    """EAGLE-1 and 2, which have the same weights. Biases are known by their tensors: the configs are unreliable."""

    def __init__(self, context: Context, checkpoint: Checkpoint, config: EagleConfig) -> None:
        size = config.layers.hidden_size
        self._fc = Projection.load(checkpoint, "fc", size, 2 * size, checkpoint.has("fc.bias", usually=False))
        layers = config.layers.with_attention(qkv_bias=checkpoint.has("layers.0.self_attn.q_proj.bias", usually=False))
        super().__init__(context, checkpoint, replace(config, layers=layers), "layers.0")

    def _inputs(self, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        x = self._fc(kernels.join_columns((self._vocabulary.embed(tokens), states)))
        return x, x

    def _outputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return hidden, hidden


class Eagle3Network:
    """All of EAGLE-3 but its layer and its vocabulary."""

    def __init__(self, ops: Ops, config: EagleConfig, tap_size: int) -> None:
        size, eps, num_taps = config.layers.hidden_size, config.layers.eps, len(config.taps)
        self.config = replace(config, layers=config.layers.with_attention(input_size=2 * size))
        self._fc = ops.linear("fc", size, num_taps * tap_size) if num_taps else None
        self._taps_norm = ops.norm("input_norm", num_taps * tap_size, eps) if config.norm_before_fc else None
        names = [f"fc_norm.{tap}" for tap in range(num_taps)]
        if ops.has("aux_norm_low"):
            names = ["aux_norm_low", "aux_norm_mid", "aux_norm_high"]
        self._tap_norms = ops.norms(names, tap_size, eps) if config.fc_norm and names else None

        self.layer_name = "layers.0" if ops.has("layers.0.hidden_norm") else "midlayer"
        self._input_norms = ops.norms([f"{self.layer_name}.{name}" for name in _INPUT_NORMS], size, eps)
        self._output_norm = ops.norm("norm", size, eps)

    def states_of(self, features: Tensor) -> Tensor:
        if self._taps_norm is not None:
            features = self._taps_norm(features)
        if self._tap_norms is not None:
            features = self._tap_norms(features.chunk(len(self.config.taps), 1))
        return features if self._fc is None else self._fc(features)

    def inputs(self, embedded: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        x = self._input_norms((embedded, states))
        return x[:, embedded.shape[1] :].contiguous() if self.config.norm_before_residual else states, x

    def outputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._output_norm(hidden)
        return normed if self.config.norm_output else hidden, normed


class Eagle3(Eagle):
    def __init__(self, context: Context, checkpoint: Checkpoint, config: EagleConfig) -> None:
        self._network = Eagle3Network(ServingOps(checkpoint), config, context.target.config.hidden_size)
        super().__init__(context, checkpoint, self._network.config, self._network.layer_name)

    def _states_of(self, features: Tensor) -> Tensor:
        return self._network.states_of(features)

    def _inputs(self, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        return self._network.inputs(self._vocabulary.embed(tokens), states)

    def _outputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return self._network.outputs(hidden)
