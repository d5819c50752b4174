"""The architectures, under the names that config.json gives them."""

from treedraft.errors import TreedraftError
from treedraft.models import deepseek_v3, llama, qwen3_5, qwen3_moe
from treedraft.models.config import Architecture, ModelConfig
from treedraft.models.keys import Raw, architecture_of, check_not_next_n

ARCHITECTURES: dict[str, Architecture] = {
    "LlamaForCausalLM": llama.Llama(),
    "MistralForCausalLM": llama.Mistral(),
    "Qwen2ForCausalLM": llama.Qwen2(),
    "Qwen3ForCausalLM": llama.Qwen3(),
    "Qwen3MoeForCausalLM": qwen3_moe.Qwen3Moe(),
    **dict.fromkeys(["Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM"], qwen3_5.Qwen3_5()),
    **dict.fromkeys(["Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"], qwen3_5.Qwen3_5Moe()),
    "DeepseekV3ForCausalLM": deepseek_v3.DeepseekV3(),
}


def parse_decoder(raw: Raw, name: str) -> ModelConfig:
    """The config of a whole language model."""
    check_not_next_n(raw, name)
    known = ARCHITECTURES if architecture_of(raw) else {each.model_type: each for each in ARCHITECTURES.values()}
    if (found := architecture_of(raw) or str(raw.get("model_type"))) not in known:
        raise TreedraftError(
            f"{name} has the architecture {found}, which is not supported. Use {', '.join(ARCHITECTURES)}. "
            "If it is a drafter, give it as draft."
        )
    try:
        return known[found].parse(raw)
    except TreedraftError as error:
        raise TreedraftError(f"The config of {name} cannot be used: {error}") from None
