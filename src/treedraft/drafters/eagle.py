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
        before = torch.where(rows.parents[:, None] < 0, self._states[rows.slots], states[rows.parents])
        self._layer.store(self._inputs(rows.tokens, before)[1], *self._batch_and_cache(rows))
        self._states[slots] = states[last_rows]

    def propose(self, slots: Tensor, shape: TreeShape, num_fresh: int) -> Candidates:
        states = self._states

        def logits_of(rows: Rows, depth: int) -> Tensor:
            nonlocal states
            stream, x = self._inputs(rows.tokens, states.index_select(0, rows.parents if depth else slots))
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
        x = self._fc(torch.cat([self._vocabulary.embed(tokens), states], 1))
        return x, x

    def _outputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return hidden, hidden


class Eagle3(Eagle):
    def __init__(self, context: Context, checkpoint: Checkpoint, config: EagleConfig) -> None:
        size, tap_size, num_taps = config.layers.hidden_size, context.target.config.hidden_size, len(config.taps)
        self._fc = Projection.load(checkpoint, "fc", size, num_taps * tap_size) if num_taps else None
        self._taps_norm = checkpoint.norm("input_norm", num_taps * tap_size) if config.norm_before_fc else None
        names = [f"fc_norm.{tap}" for tap in range(num_taps)]
        if checkpoint.has("aux_norm_low.weight", usually=False):
            names = ["aux_norm_low", "aux_norm_mid", "aux_norm_high"]
        self._tap_norms = [checkpoint.norm(name, tap_size) for name in names if config.fc_norm]

        prefix = "layers.0" if checkpoint.has("layers.0.hidden_norm.weight", usually=False) else "midlayer"
        self._token_norm = checkpoint.norm(f"{prefix}.input_layernorm", size)
        self._state_norm = checkpoint.norm(f"{prefix}.hidden_norm", size)
        self._output_norm = checkpoint.norm("norm", size)
        layers = config.layers.with_attention(input_size=2 * size)
        super().__init__(context, checkpoint, replace(config, layers=layers), prefix)

    def _states_of(self, features: Tensor) -> Tensor:
        if self._taps_norm is not None:
            features = self._norm(features, self._taps_norm)
        if self._tap_norms:
            features = torch.cat(list(map(self._norm, features.chunk(len(self._tap_norms), 1), self._tap_norms)), 1)
        return features if self._fc is None else self._fc(features)

    def _inputs(self, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._norm(states, self._state_norm)
        x = torch.cat([self._norm(self._vocabulary.embed(tokens), self._token_norm), normed], 1)
        return normed if self._config.norm_before_residual else states, x

    def _outputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._norm(hidden, self._output_norm)
        return normed if self._config.norm_output else hidden, normed
