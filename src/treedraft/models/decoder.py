import re
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.tables import Rows
from treedraft.layers.linear import Embedding, Projection
from treedraft.layers.stack import Stack
from treedraft.models.config import ModelConfig
from treedraft.weights.checkpoint import Checkpoint
from treedraft.weights.matrix import Matrix
from treedraft.weights.tensor_files import RUNNABLE

_DECODER_TENSOR = re.compile(
    r"(lm_head|mtp\..+|model\.(embed_tokens|norm|rotary_emb|layers\.(?P<layer>\d+)\..+))"
    r"\.(weight|bias|e_score_correction_bias|inv_freq|A_log|dt_bias|gate_up_proj|down_proj)(_scale_inv)?"
)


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
        load = config.architecture.layer
        layers = [load(checkpoint, layer_name(index), spec) for index, spec in enumerate(config.specs)]
        self.stack = Stack(layers, page_table, checkpoint.dtype)
        self._norm = checkpoint.norm("model.norm", config.hidden_size, config.norm_offset)
        head = self.embed.table
        if not config.tied_head or checkpoint.has("lm_head.weight", usually=False):
            stored = checkpoint.take("lm_head.weight", checkpoint.shard(config.vocab_size), config.hidden_size)
            head = head if torch.equal(stored, head) else stored.clone()
        self.head = Projection(checkpoint.weight(Matrix(head)), self.ranks)
        mtp_layers = tuple(f"{layer_name(config.num_layers + index)}." for index in range(config.num_mtp_layers))
        checkpoint.finish(lambda name: name.startswith((*mtp_layers, "mtp.")))

    def forward(self, rows: Rows, taps: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        """The last residual stream [N, size], and the streams after each count of layers in `taps`."""
        streams = self.stack.forward(rows, self.embed(rows.tokens), keep=taps)
        return streams[self.config.num_layers], [streams[tap] for tap in taps]

    def normalise(self, hidden: Tensor) -> Tensor:
        return kernels.rms_norm(hidden, self._norm, self.config.eps)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(self.normalise(hidden), float32=True)


def mismatch(config: ModelConfig, names: Collection[str]) -> str | None:
    """Why a `Decoder` would not load tensors with these names."""
    layers = set()
    for name in names:
        match = _DECODER_TENSOR.fullmatch(name)
        layer = int(match["layer"]) if match and match["layer"] else 0
        is_stray_scale = name.endswith("_scale_inv") and not config.is_fp8
        if not match or is_stray_scale or layer >= config.num_layers + config.num_mtp_layers:
            return (
                f"has tensors that its config does not account for: {name}. "
                f"It may be quantised, or a variant that is not supported. {RUNNABLE}"
            )
        layers.add(layer)
    if absent := set(range(config.num_layers)) - layers:
        return f"lacks the tensors model.layers.{min(absent)}.*. Check that its weights match its config.json."
    return None
