from typing import ClassVar

from treedraft.common import checks
from treedraft.kernels.tables import Routing
from treedraft.layers.mlp import MLPSpec
from treedraft.layers.moe import MoESpec
from treedraft.models.keys import Raw, is_on, size_of
from treedraft.models.llama import Qwen3


class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"
    defaults: ClassVar[Raw] = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "sliding_window": 4096}

    def mlp(self, raw: Raw, layer: int) -> MLPSpec | MoESpec:
        if not isinstance(dense := raw.get("mlp_only_layers") or [], list):
            checks.refuse("mlp_only_layers", dense, "a list of layer ids")
        if layer in dense or (layer + 1) % size_of(raw, "decoder_sparse_step", 1):
            return super().mlp(raw, layer)
        routed = size_of(raw, "num_experts", raw.get("num_local_experts"))
        chosen = checks.integer("num_experts_per_tok", raw.get("num_experts_per_tok"), 1, routed)
        return MoESpec(Routing(routed, chosen, is_on(raw, "norm_topk_prob")), size_of(raw, "moe_intermediate_size"))

    def windows(self, raw: Raw, num_layers: int) -> list[int | None]:
        return super().windows({**raw, "max_window_layers": 0}, num_layers)
