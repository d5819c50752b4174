from collections.abc import Sequence

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.packing import make_weight
from treedraft.kernels.tables import Rows
from treedraft.models.checkpoint import Checkpoint
from treedraft.models.config import ModelConfig
from treedraft.models.layers import Embedding, Layer, Stack


class Decoder:
    """A Llama, Mistral, Qwen2 or Qwen3 language model."""

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig, page_table: Tensor) -> None:
        self.config = config
        # Some tools save a tied pair under the head's name alone.
        is_renamed = config.tied_head and not checkpoint.has("model.embed_tokens.weight", usually=True)
        name = "lm_head" if is_renamed and checkpoint.has("lm_head.weight", usually=False) else "model.embed_tokens"
        self.embed = Embedding(
            checkpoint.take(f"{name}.weight", config.vocab_size, config.hidden_size), checkpoint.dtype
        )
        layers = [Layer.load(checkpoint, f"model.layers.{index}", config) for index in range(config.num_layers)]
        self.stack = Stack(layers, config, page_table)
        self._norm = checkpoint.norm("model.norm", config.hidden_size)
        head = self.embed.table
        if not config.tied_head or checkpoint.has("lm_head.weight", usually=False):
            stored = checkpoint.take("lm_head.weight", *head.shape)
            head = head if torch.equal(stored, head) else stored.clone()
        self.head = make_weight(head, None, checkpoint.dtype)
        checkpoint.finish()

    def forward(self, rows: Rows, taps: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        """The last residual stream [N, size], and the streams after each count of layers in `taps`."""
        streams = self.stack.forward(rows, self.embed(rows.tokens), keep=taps)
        return streams[self.config.num_layers], [streams[tap] for tap in taps]

    def normalise(self, hidden: Tensor) -> Tensor:
        return kernels.rms_norm(hidden, self._norm, self.config.eps)

    def logits(self, hidden: Tensor) -> Tensor:
        return kernels.linear(self.normalise(hidden), self.head, float32=True)
