"""Multi-token prediction: an EAGLE that a model ships as one more layer of its own kind, reused at every depth."""

import logging
from dataclasses import replace

from torch import Tensor

from treedraft import kernels
from treedraft.drafters.base import Context
from treedraft.drafters.eagle import Eagle, EagleConfig
from treedraft.errors import TreedraftError
from treedraft.layers.linear import Projection
from treedraft.models.config import ModelConfig
from treedraft.models.files import ModelFiles
from treedraft.weights.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

_INSTEAD = 'use draft="ngram" or a separate drafter'


def mtp_prefix(target: ModelConfig) -> str:
    assert target.mtp_names
    return f"{target.mtp_names.prefix}."


def why_no_mtp(target: ModelFiles) -> str | None:
    config = target.config
    if not (config.num_mtp_layers and config.mtp_names):
        return f'draft="mtp" needs a model with an MTP layer, and {target.name} has none: {_INSTEAD}.'
    names = target.tensor_names()
    if names is not None and not any(name.startswith(f"{mtp_prefix(config)}{config.mtp_names.fc}.") for name in names):
        return (
            f"The config of {target.name} promises an MTP layer, but its files lack {mtp_prefix(config)}*, as "
            f"fine-tunes and quantised copies often do. Get a copy that has it, or {_INSTEAD}."
        )
    return None


def mtp_config(target: ModelFiles) -> EagleConfig:
    config = target.config
    if reason := why_no_mtp(target):
        raise TreedraftError(reason)
    if config.num_mtp_layers > 1:
        logger.info("%s has %d MTP layers. The first drafts at every depth.", target.name, config.num_mtp_layers)
    return EagleConfig(replace(config, specs=config.mtp_specs[:1]), config.vocab_size)


class Mtp(Eagle):
    def __init__(self, context: Context, checkpoint: Checkpoint, config: EagleConfig) -> None:
        target = context.target.config
        size, prefix, names = target.hidden_size, mtp_prefix(target), target.mtp_names
        assert names
        layer = f"{prefix}{names.layer}".rstrip(".")
        self._fc = Projection.load(checkpoint, prefix + names.fc, size, 2 * size)
        self._token_norm, self._state_norm, self._output_norm, self._input_norm = (
            checkpoint.norm(module, size, target.norm_offset)
            for module in (
                prefix + names.token_norm,
                prefix + names.state_norm,
                prefix + names.output_norm,
                f"{layer}.input_layernorm",
            )
        )
        super().__init__(context, checkpoint, config, layer, f"{prefix}embed_tokens", f"{prefix}shared_head.head")

    def _inputs(self, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        parts, gains = (self._vocabulary.embed(tokens), states), (self._token_norm, self._state_norm)
        x = self._fc(kernels.join_columns(parts, gains, self._config.layers.eps))
        return x, self._norm(x, self._input_norm)

    def _outputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._norm(hidden, self._output_norm)
        return normed, normed
