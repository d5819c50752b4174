from collections.abc import Sequence

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.tables import Rows
from treedraft.layers.linear import Embedding, Projection
from treedraft.layers.stack import Layer, Stack
from treedraft.models.config import ModelConfig
from treedraft.weights.checkpoint import Checkpoint
from treedraft.weights.matrix import Matrix


def layer_name(index: int) -> str:
    return f"model.layers.{index}"


class Decoder:
    """A language model, or this rank's share of one."""

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig, page_table: Tensor) -> None:
        self.config, self.ranks = config, checkpoint.ranks
        # Some tools save a tied pair under the head's name alone.
        is_renamed = config.tied_head and not checkpoint.has("model.embed_tokens.weight", usually=True)
        name = "lm_head" if is_renamed and checkpoint.has("lm_head.weight", usually=False) else "model.embed_tokens"
        self.embed = Embedding.load(checkpoint, name, config.vocab_size, config.hidden_size)
        layers = [Layer(checkpoint, layer_name(index), config, index) for index in range(config.num_layers)]
        self.stack = Stack(layers, config, page_table)
        self._norm = checkpoint.norm("model.norm", config.hidden_size)
        head = self.embed.table
        if not config.tied_head or checkpoint.has("lm_head.weight", usually=False):
            stored = checkpoint.take("lm_head.weight", checkpoint.shard(config.vocab_size), config.hidden_size)
            head = head if torch.equal(stored, head) else stored.clone()
        self.head = Projection(checkpoint.weight(Matrix(head)), self.ranks)
        mtp_layers = tuple(f"{layer_name(config.num_layers + index)}." for index in range(config.num_mtp_layers))
        checkpoint.finish(lambda name: name.startswith(mtp_layers))

    def forward(self, rows: Rows, taps: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        """The last residual stream [N, size], and the streams after each count of layers in `taps`."""
        streams = self.stack.forward(rows, self.embed(rows.tokens), keep=taps)
        return streams[self.config.num_layers], [streams[tap] for tap in taps]

    def normalise(self, hidden: Tensor) -> Tensor:
        return kernels.rms_norm(hidden, self._norm, self.config.eps)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(self.normalise(hidden), float32=True)
