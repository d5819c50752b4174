import re
from collections.abc import Collection, Sequence
from functools import partial

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.packing import in_8_bits, make_weight
from treedraft.kernels.tables import Rows, Weight
from treedraft.layers.layer_inputs import LayerInputs
from treedraft.layers.linear import Embedding, Projection, capped
from treedraft.layers.stack import Stack
from treedraft.models.config import ModelConfig, layer_name
from treedraft.models.footprint import Footprint, embedding_name
from treedraft.weights.checkpoint import Checkpoint
from treedraft.weights.formats.base import SPARE, Format
from treedraft.weights.matrix import are_equal
from treedraft.weights.tensor_files import RUNNABLE

_DECODER_TENSOR = re.compile(
    r"(lm_head|mtp\..+|model\.(embed_tokens\w*|per_layer_\w+|norm|rotary_emb|layers\.(?P<layer>\d+)(\..+)?))"
    r"\.((?P<fused>gate_up_proj|down_proj)(?=_|$))?(?P<last>\w*)"
)
_PLAIN = (
    *("weight", "bias", "weight_bias", "e_score_correction_bias", "inv_freq", "A_log", "dt_bias"),
    *("sinks", "layer_scalar", "scale", "per_expert_scale"),
)


class Decoder:
    """A language model, or this rank's share of one."""

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig, page_table: Tensor) -> None:
        self.config, self.ranks, self.manifest = config, checkpoint.ranks, checkpoint.manifest
        self.embed, self.head = _embedding_and_head(checkpoint, config)  # the largest, while there is most room
        sizes = config.vocab_size, config.hidden_size, config.num_layers, config.layer_input_size
        self._inputs = checkpoint.part(lambda each: LayerInputs(each, *sizes, config.eps)) if sizes[-1] else None
        self._scale = torch.tensor(config.embedding_scale, dtype=checkpoint.dtype).item()  # rounded, as in training
        self._ones = torch.ones(config.hidden_size, device=checkpoint.device) if config.embedding_norm else None
        load = config.architecture.layer
        layers = [
            checkpoint.part(partial(load, prefix=layer_name(index), spec=spec))
            for index, spec in enumerate(config.specs)
        ]
        self.stack = Stack(layers, page_table, checkpoint.dtype)
        self._norm = checkpoint.part(lambda each: each.norm("model.norm", config.hidden_size, config.norm_offset))
        mtp_layers = tuple(f"{layer_name(config.num_layers + index)}." for index in range(config.num_mtp_layers))
        checkpoint.finish(lambda name: name.startswith((*mtp_layers, "mtp.", *config.spare)))
        self.footprint = Footprint(checkpoint, config)

    def forward(
        self, rows: Rows, taps: Sequence[int] = (), in_windows: Rows | None = None, read: Rows | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """The last residual stream [N, size], and the streams after each count of layers in `taps`.

        The last may hold only the first rows, if only those will be `read`.
        """
        hidden = self.embedded(rows.tokens)
        inputs = self._inputs(rows.tokens, hidden) if self._inputs else ()
        streams = self.stack.forward(rows, hidden, taps, inputs, in_windows, read)
        scale = self.config.stream_scale
        return streams[self.config.num_layers], [streams[tap] if scale == 1 else streams[tap] * scale for tap in taps]

    def embedded(self, tokens: Tensor) -> Tensor:
        """As the first layer gets them."""
        hidden = self.embed(tokens)
        if self._ones is not None:
            hidden = kernels.rms_norm(hidden, self._ones, self.config.eps)
        return hidden if self._scale == 1 else hidden * self._scale

    def normalise(self, hidden: Tensor) -> Tensor:
        return kernels.rms_norm(hidden, self._norm, self.config.eps)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.capped(self.head(self.normalise(hidden), float32=True))

    def capped(self, logits: Tensor) -> Tensor:
        return capped(logits, self.config.logit_scale, self.config.logit_cap)


def _embedding_and_head(checkpoint: Checkpoint, config: ModelConfig) -> tuple[Embedding, Projection]:
    """If they are tied they share their memory, unless a CPU packs the head in panels."""
    name, size, rows = embedding_name(checkpoint, config), config.hidden_size, checkpoint.shard(config.vocab_size)
    embed = checkpoint.part(partial(Embedding.load, module=name, vocab_size=config.vocab_size, size=size))

    def is_copy() -> bool:
        matrix = checkpoint.matrix("lm_head", rows, size)
        return are_equal(Embedding(matrix, checkpoint.dtype).table, embed.table)

    def own_head(checkpoint: Checkpoint) -> Projection:
        return Projection(checkpoint.linear({"lm_head": rows}, size), checkpoint.ranks)

    def tied_head(checkpoint: Checkpoint) -> Projection:
        if isinstance(embed.table, Weight):
            return Projection(embed.table, checkpoint.ranks)
        weight = make_weight(embed.table, None, checkpoint.dtype)
        return Projection(in_8_bits(weight) if checkpoint.is_rounded else weight, checkpoint.ranks)

    if not config.tied_head or (checkpoint.has_matrix("lm_head", usually=False) and not is_copy()):
        return embed, checkpoint.part(own_head)
    other = "model.embed_tokens" if name == "lm_head" else "lm_head"
    checkpoint.manifest.ties += zip(checkpoint.names_of(name), checkpoint.names_of(other), strict=True)
    return embed, checkpoint.part(tied_head)


def mismatch(config: ModelConfig, declared: Format | None, names: Collection[str]) -> str | None:
    """Why a `Decoder` would not load tensors with these names."""
    layers, known = set(), (*_PLAIN, *declared.tensors, *SPARE) if declared else _PLAIN
    for name in names:
        match = _DECODER_TENSOR.fullmatch(name)
        layer = int(match["layer"]) if match and match["layer"] else 0
        is_known = match and ("weight" if match["fused"] else "") + match["last"] in known
        if not is_known or layer >= config.num_layers + config.num_mtp_layers:
            return (
                f"has tensors that its config does not account for: {name}. "
                f"It may be quantised, or a variant that is not supported. {RUNNABLE}"
            )
        layers.add(layer)
    if absent := set(range(config.num_layers)) - layers:
        return f"lacks the tensors model.layers.{min(absent)}.*. Check that its weights match its config.json."
    return None
