"""Gemma 3's text layers. Every norm multiplies by `1 + w`, and the layers with a window have a RoPE of their own."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from treedraft.common import checks
from treedraft.kernels.tables import GEGLU
from treedraft.layers.attention import GQASpec
from treedraft.layers.mlp import MLPSpec
from treedraft.layers.rope import LAYER_TYPES, rope_settings
from treedraft.layers.sandwich import SandwichSpec
from treedraft.models.config import ModelConfig
from treedraft.models.keys import Raw, check_off, positive, size_of
from treedraft.models.llama import Llama, gqa, windows_of, with_layer_types


class Gemma3(Llama):
    model_type = "gemma3_text"
    overflows_float16 = True
    defaults: ClassVar[Raw] = {
        **{"max_position_embeddings": 131072, "sliding_window": 4096, "vocab_size": 262208, "head_dim": 256},
        **{"num_attention_heads": 8, "num_key_value_heads": 4, "query_pre_attn_scalar": 256},
        **{"tie_word_embeddings": True, "rope_local_base_freq": 1e4, "sliding_window_pattern": 6},
    }

    def parse(self, raw: Raw) -> ModelConfig:
        config = super().parse(raw := {**self.defaults, **raw})
        checks.choice("hidden_activation", raw.get("hidden_activation", "gelu_pytorch_tanh"), ("gelu_pytorch_tanh",))
        check_off(raw, "attn_logit_softcapping", "use_bidirectional_attention")
        cap = raw.get("final_logit_softcapping") and positive(raw, "final_logit_softcapping")
        return replace(config, norm_offset=1, embedding_scale=config.hidden_size**0.5, logit_cap=cap)

    def specs(self, raw: Raw, hidden: int, eps: float, count: int) -> Iterator[SandwichSpec]:
        windows = windows_of(with_layer_types(raw, count, size_of(raw, "sliding_window_pattern")), count)
        by_window = {window: self.attention(raw, window) for window in set(windows)}
        mlp = MLPSpec(size_of(raw, "intermediate_size"), activation=GEGLU)
        return (SandwichSpec(hidden, eps, by_window[window], mlp, norm_offset=1, post_eps=eps) for window in windows)

    def attention(self, raw: Raw, window: int | None = None) -> GQASpec:
        """RoPE settings that name no type of layer are of those with no window."""
        settings = rope_settings(raw)
        full, sliding = (settings.pop(kind, {}) for kind in LAYER_TYPES)
        full, sliding = {"rope_theta": 1e6} | full | settings, {"rope_theta": raw["rope_local_base_freq"]} | sliding
        spec = replace(gqa({**raw, "rope_parameters": sliding if window else full}), qk_norm=True, norm_offset=1)
        return replace(spec, window=window, scale=positive(raw, "query_pre_attn_scalar") ** -0.5)
