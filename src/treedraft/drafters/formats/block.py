from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from treedraft import checks
from treedraft.drafters.block import BlockConfig
from treedraft.drafters.formats.common import check_made_for, default_taps, draft_vocab_size, section, taps
from treedraft.drafters.markov import KINDS, HeadsConfig
from treedraft.errors import TreedraftError
from treedraft.limits import MAX_DEPTH
from treedraft.models.config import architecture_of, is_on, parse_layers
from treedraft.models.geometry import ModelConfig


def block(raw: Mapping[str, Any], target: ModelConfig) -> BlockConfig:
    """DFlash and DSpark in the layouts of Z Lab, DeepSpec, SpecForge and speculators."""
    if "selector_rank" in raw or "conv_kernel_size" in raw:
        raise TreedraftError("it is DFlash 2, which is not supported. Use a DFlash or DSpark drafter.")
    if (projector := raw.get("projector_type")) not in (None, "dspark"):
        raise TreedraftError(f"its projector_type {projector!r} is not supported. Use a DFlash or DSpark drafter.")
    if architecture_of(raw) == "DSparkDraftModel" and projector is None and "speculators_model_type" not in raw:
        raise TreedraftError("it is the DSpark drafter of DeepSeek-V4, which is not supported. Use another drafter.")

    raw = {**_defaults(raw), **raw}
    if isinstance(raw.get("layer_types"), list):
        raw["use_sliding_window"] = "sliding_attention" in raw["layer_types"]
    layers = parse_layers(raw, "qwen3")  # whatever the target is
    check_made_for(target, layers, raw)
    size = checks.integer("block_size", raw.get("block_size"), 2, MAX_DEPTH)
    config = BlockConfig(
        layers=layers,
        draft_vocab_size=draft_vocab_size(raw, target),
        taps=_taps(raw, target, layers.num_layers),
        size=size,
        mask_token=checks.integer("mask_token_id", raw.get("mask_token_id"), 0, target.vocab_size - 1),
        anchor_first=architecture_of(raw) != "DFlashDraftModel" or projector == "dspark",
        ahead=tuple(_ahead(raw, window, size) for window in layers.windows),
        window_from_anchor=False,
        heads=_heads(raw),
        embedding_scale=_factor(raw, "input_embedding_scale") or 1.0,
        logit_scale=_factor(raw, "output_multiplier") or 1.0,
        logit_cap=_factor(raw, "final_logit_softcapping"),
    )
    return _as_speculators(config, raw) if "speculators_model_type" in raw else config


def _defaults(raw: Mapping[str, Any]) -> dict[str, Any]:
    """What each producer assumes for keys that a config leaves out."""
    if raw.get("speculators_model_type") == "dspark":
        return {
            "block_size": 8,
            "markov_rank": 256,
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        }
    if "speculators_model_type" in raw:
        return {"block_size": 8}
    if raw.get("projector_type") == "dspark":  # SpecForge builds the head if its loss has a weight
        return {"enable_confidence_head": _factor(raw, "confidence_head_alpha") is not None}
    return {"block_size": 16} if architecture_of(raw) == "DFlashDraftModel" else {}


def _ahead(raw: Mapping[str, Any], window: int | None, size: int) -> int:
    """Sliding layers are causal unless the config says otherwise, and their window then reaches both ways."""
    is_causal = window is not None if raw.get("is_causal") is None else is_on(raw, "is_causal")
    return 0 if is_causal else (window or size) - 1


def _as_speculators(config: BlockConfig, raw: Mapping[str, Any]) -> BlockConfig:
    anchor_first = is_on(raw, "sample_from_anchor")
    if raw.get("sample_from_anchor") is None:  # its readers disagree on the default, and the suggested depth settles it
        methods = section(raw, "speculators_config").get("proposal_methods")
        depth = (
            methods[0].get("speculative_tokens")
            if isinstance(methods, list) and methods and isinstance(methods[0], dict)
            else None
        )
        anchor_first = depth == config.size or (depth != config.size - 1 and raw["speculators_model_type"] == "dspark")
    windows = config.layers.windows
    return replace(
        config,
        layers=replace(config.layers, windows=tuple(window and window + 1 for window in windows)),  # and the root
        anchor_first=anchor_first,
        ahead=tuple(0 if window and not is_on(raw, "sliding_window_non_causal") else config.size for window in windows),
        window_from_anchor=True,
    )


def _taps(raw: Mapping[str, Any], target: ModelConfig, num_layers: int) -> tuple[int, ...]:
    if "speculators_model_type" in raw:
        ids = raw.get("aux_hidden_state_layer_ids")
        return (
            default_taps(target) if ids is None else taps(target, "aux_hidden_state_layer_ids", ids, after_layer=False)
        )
    ids = raw.get("target_layer_ids")
    if ids is None and num_layers == 1:
        ids = [target.num_layers // 2]
    elif ids is None:
        ids = [round(1 + index * (target.num_layers - 4) / (num_layers - 1)) for index in range(num_layers)]
    return taps(target, "target_layer_ids", ids, after_layer=True)


def _heads(raw: Mapping[str, Any]) -> HeadsConfig:
    rank = checks.integer("markov_rank", raw.get("markov_rank") or 0, 0)
    return HeadsConfig(
        rank=rank,
        kind=checks.choice("markov_head_type", raw.get("markov_head_type") or "vanilla", KINDS),
        confidence=is_on(raw, "enable_confidence_head"),
        confidence_reads_token=rank > 0 and is_on(raw, "confidence_head_with_markov"),
    )


def _factor(raw: Mapping[str, Any], key: str) -> float | None:
    """None if the key is absent or 0, either of which turns it off."""
    return None if raw.get(key) is None else checks.number(key, raw[key], 0, 1e6) or None
