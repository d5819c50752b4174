"""Muse Glimmer: Gemma's four norms, gated attention, and no RoPE in the layers that have no window."""

from dataclasses import replace
from typing import ClassVar

from treedraft.common import checks
from treedraft.layers.attention import GQASpec
from treedraft.layers.rope import rope_settings
from treedraft.layers.sandwich import SandwichSpec
from treedraft.models.config import ModelConfig
from treedraft.models.keys import Raw, is_on, positive
from treedraft.models.llama import Llama, gqa, windows_of, with_layer_types

_PERIOD = 4  # counted back from the last layer


class MuseGlimmer(Llama):
    model_type = "muse_glimmer_text"
    reads_mlp_bias = False
    defaults: ClassVar[Raw] = {
        **{"max_position_embeddings": 131072, "head_dim": 128, "num_key_value_heads": 2, "sliding_window": 2048},
        **{"rms_norm_eps": 1e-5, "post_norm_eps": 1e-8, "qk_scale_factor": 3.87},
        **{"final_logit_softcapping": 20.0, "output_multiplier": 26**-0.5},
    }

    def parse(self, raw: Raw) -> ModelConfig:
        config = super().parse(raw := {**self.defaults, **raw})
        checks.choice("hidden_activation", raw.get("hidden_activation", "silu"), ("silu", "swish"))
        first, count, theta = config.specs[0].attention, config.num_layers, rope_settings(raw).get("rope_theta", 10000)
        assert isinstance(first, GQASpec)
        thetas = raw.get("layer_rope_theta") or [
            theta if (count - 1 - layer) % _PERIOD else 0 for layer in range(count)
        ]
        if not isinstance(thetas, list) or len(thetas) != count or any(each not in (0, theta) for each in thetas):
            checks.refuse("layer_rope_theta", thetas, f"a list of {count} entries, each 0 or rope_theta ({theta})")
        still, post_eps = first.rope.stilled(), positive(raw, "post_norm_eps")
        specs = (
            SandwichSpec.of(spec if turns else spec.with_attention(rope=still), norm_offset=1, post_eps=post_eps)
            for spec, turns in zip(config.specs, thetas, strict=True)
        )
        return replace(
            config,
            specs=tuple(specs),
            embedding_norm=True,
            logit_scale=positive(raw, "output_multiplier"),
            logit_cap=positive(raw, "final_logit_softcapping"),
        )

    def attention(self, raw: Raw) -> GQASpec:
        """Only a GGUF file has weights for the norms of queries and keys."""
        spec = replace(gqa(raw), qk_norm=True, qk_gains=is_on(raw, "qk_norm_weights"), output_gate=True)
        return replace(spec, scale=positive(raw, "qk_scale_factor") * spec.head_size**-0.5)

    def windows(self, raw: Raw, num_layers: int) -> list[int | None]:
        return windows_of(with_layer_types(raw, num_layers, _PERIOD, -num_layers), num_layers)
