"""DeepSeek-V3: MLA, an MoE with grouped routing and shared experts, and MTP layers."""

from dataclasses import replace
from typing import ClassVar

from treedraft.common import checks
from treedraft.kernels.tables import Routing
from treedraft.layers.mla import MLASpec
from treedraft.layers.mlp import MLPSpec
from treedraft.layers.moe import MoESpec
from treedraft.layers.rope import latent_gain, rope_settings
from treedraft.models.config import ModelConfig, MtpNames, layer_name
from treedraft.models.keys import MAX_LAYERS, Raw, is_on, size_of
from treedraft.models.llama import Llama, rope_of


class DeepseekV3(Llama):
    model_type = "deepseek_v3"
    reads_mlp_bias = False
    defaults: ClassVar[Raw] = {
        **{"max_position_embeddings": 4096, "q_lora_rank": 1536, "rope_interleave": True, "norm_topk_prob": True},
        **{"n_shared_experts": 1, "first_k_dense_replace": 3, "routed_scaling_factor": 2.5},
        **{"n_group": 8, "topk_group": 4},
    }

    def parse(self, raw: Raw) -> ModelConfig:
        config = super().parse(raw := {**self.defaults, **raw})
        count = raw.get("num_nextn_predict_layers", raw.get("num_mtp_layers", 1)) or 0
        layers = range(checks.integer("num_nextn_predict_layers", count, 0, MAX_LAYERS))
        specs = (replace(config.specs[0], mlp=self.mlp(raw, config.num_layers + layer)) for layer in layers)
        names = MtpNames(layer_name(config.num_layers), "", "eh_proj", "enorm", "hnorm", "shared_head.norm")
        return replace(config, mtp_specs=tuple(specs), mtp_names=names)

    def attention(self, raw: Raw) -> MLASpec:
        rank, rope_dim = size_of(raw, "kv_lora_rank"), size_of(raw, "qk_rope_head_dim")
        nope_dim = size_of(raw, "qk_nope_head_dim")
        if rank > 128 and rank % 128:
            checks.refuse("kv_lora_rank", rank, "at most 128, or a multiple of that")
        if rope_dim % 2 or rope_dim > 128:
            checks.refuse("qk_rope_head_dim", rope_dim, "even and at most 128")
        return MLASpec(
            num_heads=size_of(raw, "num_attention_heads"),
            rope=rope_of(raw, rope_dim),
            qkv_bias=is_on(raw, "attention_bias"),
            output_bias=is_on(raw, "attention_bias"),
            query_rank=None if raw["q_lora_rank"] is None else size_of(raw, "q_lora_rank"),
            rank=rank,
            nope_dim=nope_dim,
            rope_dim=rope_dim,
            value_size=size_of(raw, "v_head_dim"),
            interleaved=is_on(raw, "rope_interleave"),
            scale=(nope_dim + rope_dim) ** -0.5 * latent_gain(rope_settings(raw)) ** 2,
        )

    def mlp(self, raw: Raw, layer: int) -> MLPSpec | MoESpec:
        if layer < checks.integer("first_k_dense_replace", raw["first_k_dense_replace"], 0):
            return super().mlp(raw, layer)
        checks.choice("scoring_func", raw.get("scoring_func", "sigmoid"), ("sigmoid",))
        checks.choice("topk_method", raw.get("topk_method", "noaux_tc"), ("noaux_tc",))
        checks.integer("moe_layer_freq", raw.get("moe_layer_freq", 1), 1, 1)
        routed, groups = size_of(raw, "n_routed_experts"), size_of(raw, "n_group", 1)
        if routed % groups or routed < 2 * groups:
            checks.refuse("n_group", groups, f"a divisor of n_routed_experts ({routed}) that leaves two in a group")
        kept_groups = checks.integer("topk_group", raw["topk_group"] or groups, 1, groups)
        routing = Routing(
            routed,
            checks.integer("num_experts_per_tok", raw.get("num_experts_per_tok"), 1, routed // groups * kept_groups),
            is_on(raw, "norm_topk_prob"),
            softmax=False,
            shared=checks.integer("n_shared_experts", raw["n_shared_experts"] or 0, 0),
            groups=groups,
            kept_groups=kept_groups,
            scale=checks.number("routed_scaling_factor", raw["routed_scaling_factor"], 0, 1e30),
        )
        return MoESpec(routing, size_of(raw, "moe_intermediate_size"))
