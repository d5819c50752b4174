"""DSpark's two heads. Both read the backbone's output for a position, and the token before that position."""

from dataclasses import dataclass

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.layers.linear import Embedding
from treedraft.weights.checkpoint import Checkpoint

KINDS = ("vanilla", "gated", "rnn")


@dataclass(frozen=True)
class HeadsConfig:
    rank: int  # 0 for no Markov head
    kind: str
    confidence: bool
    confidence_reads_token: bool


class MarkovHead:
    """Corrects a position's logits for the token before it, which the backbone has not seen."""

    def __init__(
        self, checkpoint: Checkpoint, config: HeadsConfig, size: int, vocab_size: int, draft_vocab_size: int
    ) -> None:
        self._kind, rank = config.kind, config.rank
        self.embed = Embedding(checkpoint.take("markov_head.markov_w1.weight", vocab_size, rank), checkpoint.dtype)
        self._to_logits = checkpoint.linear({"markov_head.markov_w2": draft_vocab_size}, rank)
        if config.kind == "gated":
            self._mix = checkpoint.linear({"markov_head.gate_proj": rank}, size + rank, bias=True)
        elif config.kind == "rnn":
            self._mix = checkpoint.linear({"markov_head.joint_proj": 3 * rank}, size + 2 * rank, bias=True)

    def __call__(
        self, logits: Tensor, hidden: Tensor, previous: Tensor, states: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """New logits, and the recurrent kind's states for the children. `previous` is the embedded token."""
        bias = previous
        if self._kind == "gated":
            bias = previous * kernels.linear(torch.cat([hidden, previous], 1), self._mix).sigmoid()
        elif self._kind == "rnn":
            bias, states = self._recur(hidden, previous, states)
        return kernels.linear(bias, self._to_logits, residual=logits, float32=True), states

    def states_after(self, hidden: Tensor, roots: Tensor) -> Tensor | None:
        """The recurrent kind's states after a first row that predicts nothing, which it reads in training too."""
        return self._recur(hidden, self.embed(roots), None)[1] if self._kind == "rnn" else None

    def _recur(self, hidden: Tensor, previous: Tensor, states: Tensor | None) -> tuple[Tensor, Tensor]:
        states = torch.zeros_like(previous) if states is None else states
        keep, update, output = kernels.linear(torch.cat([states, previous, hidden], 1), self._mix).chunk(3, 1)
        return output.tanh(), update.tanh().lerp(states, keep.sigmoid())


class ConfidenceHead:
    """Estimates the chance that a position's best draft is accepted."""

    def __init__(self, checkpoint: Checkpoint, config: HeadsConfig, size: int) -> None:
        self._reads_token = config.confidence_reads_token
        self._weight = checkpoint.linear({"confidence_head.proj": 1}, size + config.rank * self._reads_token, bias=True)

    def __call__(self, hidden: Tensor, previous: Tensor | None) -> Tensor:
        x = torch.cat([hidden, previous], 1) if self._reads_token and previous is not None else hidden
        return kernels.linear(x, self._weight, float32=True).sigmoid()[:, 0]
