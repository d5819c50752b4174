from dataclasses import dataclass

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.drafters.base import Context, Drafter
from treedraft.drafters.growth import grow
from treedraft.drafters.shape import Shape
from treedraft.drafters.vocabulary import load_vocabulary
from treedraft.kernels.rows import root_rows
from treedraft.kernels.tables import Candidates, Rows
from treedraft.models.checkpoint import Checkpoint
from treedraft.models.config import ModelConfig
from treedraft.models.layers import Layer, Stack


@dataclass(frozen=True)
class Eagle3Config:
    layers: ModelConfig
    taps: tuple[int, ...]
    draft_vocab_size: int


class Eagle3(Drafter):
    """One layer that reads each token beside a state for the token before it.

    For committed text that state comes from the target's features; within a tree it is the parent's output. The row
    is stored at its token's position, so position 0 has none, and a page depends on no token after it.
    """

    def __init__(self, context: Context, checkpoint: Checkpoint, config: Eagle3Config) -> None:
        size = config.layers.hidden_size
        self._context, self._eps, self.taps = context, config.layers.eps, config.taps
        self._fc = checkpoint.linear({"fc": size}, len(config.taps) * context.target.config.hidden_size)
        layer = Layer.load(
            checkpoint, "midlayer", config.layers, input_size=2 * size, input_norm=False, separate_kv=True
        )
        self._stack = Stack([layer], config.layers, context.sequences.pages, first_key=1)
        self._token_norm = checkpoint.norm("midlayer.input_layernorm", size)
        self._state_norm = checkpoint.norm("midlayer.hidden_norm", size)
        self._norm = checkpoint.norm("norm", size)
        self._vocabulary = load_vocabulary(checkpoint, context.target, size, config.draft_vocab_size)
        checkpoint.finish()
        self.stacks = [self._stack]
        self._states = self._norm.new_zeros(len(context.sequences.lengths), size)  # of each slot's last committed token

    def ingest(self, rows: Rows, features: Tensor, slots: Tensor, last_rows: Tensor) -> None:
        states = kernels.linear(features, self._fc)
        before = torch.where(rows.parents[:, None] < 0, self._states[rows.slots], states[rows.parents])
        self._stack.store(rows, self._attention_input(rows, before))
        self._states[slots] = states[last_rows]

    def propose(self, slots: Tensor, shape: Shape, num_fresh: int) -> Candidates:
        states = self._states

        def logits_of(rows: Rows, depth: int) -> Tensor:
            nonlocal states
            before = states.index_select(0, rows.parents if depth else slots)
            states = self._stack.run(rows, before, self._attention_input(rows, before))
            return kernels.linear(kernels.rms_norm(states, self._norm, self._eps), self._vocabulary.head, float32=True)

        return grow(
            self._context, root_rows(self._context.sequences, slots), shape, logits_of, self._vocabulary.target_ids
        )

    def _attention_input(self, rows: Rows, states: Tensor) -> Tensor:
        tokens = kernels.rms_norm(self._vocabulary.embed(rows.tokens), self._token_norm, self._eps)
        return torch.cat([tokens, kernels.rms_norm(states, self._state_norm, self._eps)], 1)
