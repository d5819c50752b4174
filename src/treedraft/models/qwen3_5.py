"""Qwen3.5, 3.6 and 3.8: Gated DeltaNet in most layers, gated attention in the rest, and an MTP layer."""

from dataclasses import replace
from typing import ClassVar

from treedraft.common import checks
from treedraft.common.constants import CONV_TAPS
from treedraft.kernels.tables import Routing
from treedraft.layers.gated_attention import GatedGQASpec
from treedraft.layers.gated_delta import GatedDeltaSpec
from treedraft.layers.mlp import MLPSpec
from treedraft.layers.moe import MoESpec
from treedraft.models.config import ModelConfig, MtpNames
from treedraft.models.keys import MAX_LAYERS, Raw, is_on, size_of
from treedraft.models.llama import Llama, head_counts, rope_of

_KINDS = "full_attention", "linear_attention"
_MTP = MtpNames("mtp", "layers.0", "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")


class Qwen3_5(Llama):
    model_type = "qwen3_5_text"
    reads_mlp_bias = False
    defaults: ClassVar[Raw] = {
        **{"max_position_embeddings": 32768, "head_dim": 256, "num_key_value_heads": 4},
        **{"linear_num_key_heads": 16, "linear_num_value_heads": 32},
        **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    }

    def parse(self, raw: Raw) -> ModelConfig:
        config = super().parse(raw := {**self.defaults, **raw})
        full = replace(config.specs[0], norm_offset=1)
        linear = replace(full, attention=_gated_delta(raw))
        specs = tuple(full if kind == _KINDS[0] else linear for kind in _layer_types(raw, config.num_layers))
        count = checks.integer("mtp_num_hidden_layers", raw.get("mtp_num_hidden_layers", 1) or 0, 0, MAX_LAYERS)
        return replace(config, specs=specs, norm_offset=1, mtp_specs=(full,) * count, mtp_names=_MTP)

    def attention(self, raw: Raw) -> GatedGQASpec:
        for key, followed in ("attention_bias", False), ("attn_output_gate", True):
            if raw.get(key) is not None and is_on(raw, key) != followed:
                checks.refuse(key, raw[key], str(followed).lower())
        heads, kv_heads, size = head_counts(raw)
        rope = rope_of(raw, size, 0.25)
        return GatedGQASpec(num_heads=heads, num_kv_heads=kv_heads, head_size=size, rope=rope, qk_norm=True)


class Qwen3_5Moe(Qwen3_5):
    model_type = "qwen3_5_moe_text"
    defaults: ClassVar[Raw] = {**Qwen3_5.defaults, "num_key_value_heads": 2, "shared_expert_intermediate_size": 512}

    def mlp(self, raw: Raw, layer: int) -> MLPSpec | MoESpec:
        routed, size = size_of(raw, "num_experts"), size_of(raw, "moe_intermediate_size")
        chosen = checks.integer("num_experts_per_tok", raw.get("num_experts_per_tok"), 1, routed)
        if (shared := size_of(raw, "shared_expert_intermediate_size")) % size:
            checks.refuse("shared_expert_intermediate_size", shared, f"a multiple of moe_intermediate_size ({size})")
        return MoESpec(Routing(routed, chosen, True, shared=shared // size, gates=1), size, "shared_expert")


def _gated_delta(raw: Raw) -> GatedDeltaSpec:
    key_heads, value_heads = size_of(raw, "linear_num_key_heads"), size_of(raw, "linear_num_value_heads")
    if value_heads % key_heads:
        checks.refuse("linear_num_key_heads", key_heads, f"a divisor of linear_num_value_heads ({value_heads})")
    if (size := size_of(raw, "linear_key_head_dim")) not in (32, 64, 128, 256):
        checks.refuse("linear_key_head_dim", size, "32, 64, 128 or 256")
    for key, followed in ("linear_value_head_dim", size), ("linear_conv_kernel_dim", CONV_TAPS):
        if size_of(raw, key, followed) != followed:
            checks.refuse(key, raw[key], str(followed))
    checks.choice("output_gate_type", raw.get("output_gate_type") or "silu", ("silu", "swish"))
    return GatedDeltaSpec(key_heads, value_heads, size)


def _layer_types(raw: Raw, count: int) -> list[str]:
    if (kinds := raw.get("layer_types")) is None:
        interval = size_of(raw, "full_attention_interval", 4)
        kinds = [_KINDS[bool((layer + 1) % interval)] for layer in range(count)]
    if not isinstance(kinds, list) or len(kinds) != count or _KINDS[0] not in kinds:
        checks.refuse("layer_types", kinds, f"a list of {count} entries, of which at least one is {_KINDS[0]}")
    return [checks.choice("A layer type", kind, _KINDS) for kind in kinds]
