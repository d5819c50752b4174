from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from treedraft.common import checks
from treedraft.drafters.eagle import EagleConfig
from treedraft.drafters.formats.common import (
    check_made_for,
    default_taps,
    draft_vocab_size,
    named_taps,
    whole_head_rope,
)
from treedraft.models.config import ModelConfig
from treedraft.models.keys import is_on
from treedraft.models.llama import Llama

_TRAINED_CONTEXT = 2048  # acceptance collapses on text much longer than a drafter was trained on


def eagle1(raw: Mapping[str, Any], target: ModelConfig) -> EagleConfig:
    return EagleConfig(_layer(raw, target), target.vocab_size)


def eagle3(
    raw: Mapping[str, Any], target: ModelConfig, tensor_names: Callable[[], Collection[str] | None]
) -> EagleConfig:
    """The original layout and those of SpecForge, AngelSlim, ModelOpt, speculators and DeepSpec."""
    layers = _layer(raw, target)
    if raw.get("use_aux_hidden_state") is False:
        checks.integer("Without taps, hidden_size", layers.hidden_size, target.hidden_size, target.hidden_size)
        counts: tuple[int, ...] = ()
    else:
        counts = named_taps(target, raw) or default_taps(target)
    config = EagleConfig(
        layers=layers,
        draft_vocab_size=draft_vocab_size(raw, target),
        taps=counts,
        norm_before_fc=is_on(raw, "norm_before_fc"),
        fc_norm=is_on(raw, "fc_norm") or is_on(raw, "use_aux_norm"),
        norm_before_residual=is_on(raw, "norm_before_residual"),
        norm_output=is_on(raw, "norm_output"),
    )
    if "ttt_length" in raw and "target_layer_ids" in raw:  # DeepSpec
        qk_norm = True
    elif "speculators_model_type" in raw:
        qk_norm = checks.choice("The model_type of its layer", raw.get("model_type"), ("llama", "qwen3")) == "qwen3"
    else:  # whatever model_type says
        qk_norm = any(name.endswith("q_norm.weight") for name in tensor_names() or ())
    return replace(config, layers=layers.with_attention(qk_norm=qk_norm))


def _layer(raw: Mapping[str, Any], target: ModelConfig) -> ModelConfig:
    """The drafter's own geometry and RoPE, which need not be the target's."""
    layers = Llama().parse(whole_head_rope(raw))
    if layers.num_layers != 1:
        checks.refuse("num_hidden_layers", layers.num_layers, "1 (EAGLE drafters of several layers are not supported)")
    check_made_for(target, layers, raw)
    has_window = raw.get("sliding_window") and raw.get("use_sliding_window", True)
    if isinstance(raw.get("layer_types"), list):
        has_window = raw.get("sliding_window") and "sliding_attention" in raw["layer_types"]
    if has_window:
        return layers.with_window(checks.integer("sliding_window", raw["sliding_window"], 1))
    return layers.with_window(min(_TRAINED_CONTEXT, layers.max_positions))
