"""From GGUF's metadata to config.json and generation_config.json."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

from gguf import ExpertGatingFuncType, GGMLQuantizationType

from treedraft.common import checks
from treedraft.errors import TreedraftError
from treedraft.weights.gguf.header import Header

logger = logging.getLogger(__name__)

Config = dict[str, Any]

_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {
    k: k for k in ("top_k", "top_p", "min_p")
}
_YARN = {
    **{"original_context_length": "original_max_position_embeddings", "yarn_attn_factor": "attention_factor"},
    **{"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_truncate": "truncate"},
}
# Settings that change the formula in ways that no layer follows, with the values at which they do not
_FIXED = {
    **{"attention.causal": True, "pooling_type": 0, "attention.temperature_scale": 0, "attention.rope_pattern": None},
    **{"rope.scaling.attn_factor": 1, "rope.scaling.yarn_ext_factor": 1},
}
# Settings that follow from others, or that text does not need
_IMPLIED = ("vocab_size", "attention.value_length", "rope.dimension_sections", "rope.scaling.finetuned")


class _Settings:
    """The metadata under the architecture's name. It notes what has been read."""

    def __init__(self, header: Header, architecture: str) -> None:
        self._prefix, self.entries = f"{architecture}.", header.entries
        mine = {key: value for key, value in header.metadata.items() if key.startswith(self._prefix)}
        self._values = {key.removeprefix(self._prefix): value for key, value in mine.items()}
        self.unread = self._values.keys() - _IMPLIED

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        return self._values.get(key, default)

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        return checks.integer(self._prefix + key, self.get(key, default), least)

    def number(self, key: str, default: float | None = None) -> float:
        return checks.number(self._prefix + key, self.get(key, default), 0, 1e30)

    def expect(self, key: str, value: Any) -> None:
        if self.get(key, value) != value:
            checks.refuse(self._prefix + key, self.get(key), "absent" if value is None else str(value))

    def has_tensor(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.entries)


def model_config(header: Header, rope_divisors: list[float] | None, name: str) -> Config:
    architecture = header.metadata.get("general.architecture")
    if (kind := header.metadata.get("general.type", "model")) != "model":
        raise TreedraftError(f"{name} is a GGUF file of the type {kind!r}. Give the language model's file.")
    if not isinstance(architecture, str) or architecture not in _FAMILIES:
        raise TreedraftError(
            f"{name} has the GGUF architecture {architecture!r}, which is not supported. Use {', '.join(_FAMILIES)}."
        )
    if any(key.startswith("prism.hadamard.") for key in header.metadata):
        raise TreedraftError(
            f"{name} has weights under a Hadamard transform, which is not supported. Use another file."
        )
    settings, (class_name, own_keys) = _Settings(header, architecture), _FAMILIES[architecture]
    try:
        config = {"architectures": [f"{class_name}ForCausalLM"], **_common(settings, rope_divisors)}
        config |= own_keys(settings, config)
    except TreedraftError as error:
        raise TreedraftError(f"The metadata of {name} cannot be used: {error}") from None
    if unknown := [key for key in sorted(settings.unread) if settings.get(key)]:
        logger.warning("%s has settings that are not known, and so not followed: %r.", name, unknown)
    return config


def sampling_defaults(header: Header) -> Config:
    given = {ours: header.metadata.get(f"general.sampling.{theirs}") for theirs, ours in _SAMPLING.items()}
    return {key: value for key, value in given.items() if value is not None}


def _common(settings: _Settings, rope_divisors: list[float] | None) -> Config:
    for key, value in _FIXED.items():
        settings.expect(key, value)
    if not (embedding := settings.entries.get("token_embd.weight")):
        raise TreedraftError("it has no tensor token_embd.weight. Give a file that holds a whole language model.")
    hidden, heads = settings.size("embedding_length"), settings.size("attention.head_count")
    return {
        "vocab_size": embedding.shape[0],
        "hidden_size": hidden,
        "intermediate_size": settings.get("feed_forward_length"),
        "num_hidden_layers": settings.size("block_count") - _num_mtp_layers(settings),
        "num_attention_heads": heads,
        "num_key_value_heads": settings.size("attention.head_count_kv", heads),
        "head_dim": settings.size("attention.key_length", hidden // heads),
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": settings.size("context_length"),
        "rope_parameters": _rope(settings, rope_divisors),
        "tie_word_embeddings": "output.weight" not in settings.entries,
        "dtype": _dtype(settings),
    }


def _num_mtp_layers(settings: _Settings) -> int:
    return settings.size("nextn_predict_layers", 0, least=0)


def _dtype(settings: _Settings) -> str:
    """Of most of its weights. Quantised models nearly all come from bfloat16, and some overflow float16."""
    sizes: Counter[GGMLQuantizationType] = Counter()
    for entry in settings.entries.values():
        sizes[entry.kind] += entry.num_rows * entry.shape[-1]
    return {"F32": "float32", "F16": "float16"}.get(sizes.most_common(1)[0][0].name, "bfloat16")


def _rope(settings: _Settings, divisors: list[float] | None) -> Config:
    rope: Config = {"rope_theta": settings.number("rope.freq_base", 10000.0)}
    factor = settings.number("rope.scaling.factor", settings.get("rope.scale_linear", 0)) or 1
    kind = checks.choice("rope.scaling.type", settings.get("rope.scaling.type", "linear"), ("none", "linear", "yarn"))
    yarn = {ours: settings.get(f"rope.scaling.{theirs}") for theirs, ours in _YARN.items()}
    if strength := round(10 * settings.number("rope.scaling.yarn_log_multiplier", 0), 6):
        yarn |= {"mscale": strength, "mscale_all_dim": strength}  # equal in DeepSeek's models, and not both stored
    if kind == "none" or factor == 1:
        return rope | ({"rope_type": "divided", "divisors": divisors} if divisors else {"rope_type": "default"})
    if divisors:
        raise TreedraftError(f"it has both rope_freqs and {kind} scaling, which is not supported.")
    given = {key: value for key, value in yarn.items() if value is not None and kind == "yarn"}
    return rope | {"rope_type": kind, "factor": factor} | given


def _dense(settings: _Settings, config: Config) -> Config:
    settings.expect("rope.dimension_count", config["head_dim"])
    return {"attention_bias": settings.has_tensor(".attn_output.bias")}


def _llama(settings: _Settings, config: Config) -> Config:
    settings.expect("expert_count", 0)  # Mixtral has this architecture's name too
    return _dense(settings, config) | {"mlp_bias": settings.has_tensor(".ffn_down.bias")}


def _experts(settings: _Settings, count_key: str = "num_experts") -> Config:
    return {
        count_key: settings.size("expert_count"),
        "num_experts_per_tok": settings.size("expert_used_count"),
        "moe_intermediate_size": settings.size("expert_feed_forward_length"),
    }


def _qwen3_moe(settings: _Settings, config: Config) -> Config:
    return _dense(settings, config) | _experts(settings) | {"norm_topk_prob": True}  # which no file records


def _qwen3_5(settings: _Settings, config: Config) -> Config:
    count, value_heads = config["num_hidden_layers"], settings.size("ssm.time_step_rank")
    share = settings.size("rope.dimension_count") / config["head_dim"]
    keys = {
        "rope_parameters": config["rope_parameters"] | {"partial_rotary_factor": share},
        "mtp_num_hidden_layers": _num_mtp_layers(settings),
        "full_attention_interval": settings.size("full_attention_interval", 4),
        "linear_conv_kernel_dim": settings.size("ssm.conv_kernel"),
        "linear_num_key_heads": settings.size("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": settings.size("ssm.state_size"),
        "linear_value_head_dim": settings.size("ssm.inner_size") // value_heads,
    }
    if isinstance(recurrent := settings.get("attention.recurrent_layers"), list):
        keys["layer_types"] = ["linear_attention" if each else "full_attention" for each in recurrent[:count]]
    return keys


def _qwen3_5_moe(settings: _Settings, config: Config) -> Config:
    shared = {"shared_expert_intermediate_size": settings.size("expert_shared_feed_forward_length")}
    return _qwen3_5(settings, config) | _experts(settings) | shared


def _deepseek(settings: _Settings, config: Config) -> Config:
    # Files from before llama.cpp absorbed the projections give the heads' own sizes under the usual keys.
    key_size = settings.size("attention.key_length_mla", config["head_dim"])
    rope_dim, has_bias = settings.size("rope.dimension_count"), settings.has_tensor(".exp_probs_b.bias")
    gating = settings.get("expert_gating_func") or ExpertGatingFuncType["SIGMOID" if has_bias else "SOFTMAX"]
    if gating != ExpertGatingFuncType.SIGMOID:
        raise TreedraftError("its experts are not routed by a sigmoid. Of this architecture only DeepSeek-V3's runs.")
    groups = settings.size("expert_group_count", 0, least=0) or 1
    return _experts(settings, "n_routed_experts") | {
        "head_dim": rope_dim,
        "num_key_value_heads": config["num_attention_heads"],
        "num_nextn_predict_layers": _num_mtp_layers(settings),
        "q_lora_rank": settings.size("attention.q_lora_rank", 0, least=0) or None,
        "kv_lora_rank": settings.size("attention.kv_lora_rank"),
        "qk_nope_head_dim": key_size - rope_dim,
        "qk_rope_head_dim": rope_dim,
        "v_head_dim": settings.size("attention.value_length_mla", settings.get("attention.value_length")),
        "first_k_dense_replace": settings.size("leading_dense_block_count", 0, least=0),
        "n_shared_experts": settings.size("expert_shared_count", 0, least=0),
        "n_group": groups,
        "topk_group": settings.size("expert_group_used_count", 0, least=0) or groups,
        "norm_topk_prob": settings.get("expert_weights_norm", False),
        "routed_scaling_factor": settings.number("expert_weights_scale", 0) or 1.0,
    }


_FAMILIES: dict[str, tuple[str, Callable[[_Settings, Config], Config]]] = {
    "llama": ("Llama", _llama),
    "qwen2": ("Qwen2", _dense),
    "qwen3": ("Qwen3", _dense),
    "qwen3moe": ("Qwen3Moe", _qwen3_moe),
    "qwen35": ("Qwen3_5", _qwen3_5),
    "qwen35moe": ("Qwen3_5Moe", _qwen3_5_moe),
    "deepseek2": ("DeepseekV3", _deepseek),
}
