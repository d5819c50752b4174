"""The keywords of vLLM's `LLM`, `generate` and `chat`. Each is taken, or answered with what does its work here."""

import logging
from collections.abc import Mapping
from typing import Any, TypeVar

from treedraft.common import checks

logger = logging.getLogger(__name__)

T = TypeVar("T")

_OF_TEMPLATES = "chat_template", "add_generation_prompt", "continue_final_message"
_RENAMED = {
    "tensor_parallel_size": "tensor_parallel",
    "gpu_memory_utilization": "memory_fraction",
    "max_num_seqs": "max_requests",
    "max_num_batched_tokens": "max_batch_tokens",
    "enable_prefix_caching": "prefix_cache",
    "hf_overrides": "config_overrides",
}
_NEEDLESS = (  # whatever their values, they change neither the output nor what can be called
    *("trust_remote_code", "enable_sleep_mode", "disable_log_stats", "enable_chunked_prefill", "swap_space"),
    *("disable_custom_all_reduce", "distributed_executor_backend", "compilation_config", "async_scheduling"),
    *("block_size", "max_seq_len_to_capture", "max_logprobs", "use_tqdm_on_load"),
)
_DEFAULTS = {  # taken only at the value that asks for nothing
    **{"pipeline_parallel_size": 1, "data_parallel_size": 1, "cpu_offload_gb": 0, "tokenizer_mode": "auto"},
    **{"skip_tokenizer_init": False, "enable_lora": False, "logprobs_mode": "raw_logprobs", "runner": "auto"},
    **{"task": "generate", "chat_template_content_format": "auto"},
}
_ANSWERS = {
    "speculative_config": 'Name the drafter as draft, and any fixed depth as tree="chain:K".',
    "speculative_model": "Use draft.",
    "num_speculative_tokens": 'Use tree="chain:K", or leave the depth to the planner.',
    "pipeline_parallel_size": "Use tensor_parallel.",
    "data_parallel_size": "Start an LLM for each GPU, with device.",
    "logprobs_mode": "It is a field of SamplingParams.",
    "override_generation_config": "Pass SamplingParams, or a folder as generation_config.",
    "kv_cache_memory_bytes": "Use kv_cache_tokens.",
    "num_gpu_blocks_override": "Use kv_cache_tokens.",
    "cpu_offload_gb": "Weights stay on the device: use quantization or tensor_parallel.",
    "tokenizer_revision": "The tokenizer comes from revision, or from the folder given as tokenizer.",
    "hf_token": "Set HF_TOKEN, or run `hf auth login`.",
    "worker_extension_cls": "Weights are replaced with update_weights.",
    "prompt_token_ids": "Give the ids as the prompts.",
    "priority": "It is a field of SamplingParams.",
    "guided_options_request": "Use json_schema or regex in SamplingParams.",
    "tokenization_kwargs": "Tokenise with llm.tokenizer, and give the ids.",
    **dict.fromkeys(
        ("enable_lora", "max_lora_rank", "max_loras", "lora_request"), "One adapter is merged by LLM(lora=)."
    ),
    **dict.fromkeys(("rope_scaling", "rope_theta"), "Put it in config_overrides."),
}


def as_options(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Under our names. Those that are not vLLM's, or have no counterpart, stay as they are."""
    if needless := [name for name in keywords if name in _NEEDLESS]:
        logger.info("Not needed here: %s.", ", ".join(needless))
    options: dict[str, Any] = {}
    for name, value in keywords.items():
        ours = _RENAMED.get(name, name)
        if name == "enforce_eager":
            if not checks.flag(name, value):
                continue
            ours, value = "cuda_graphs", False
        if name in needless or asks_nothing(name, value) or (ours != name and value is None):
            continue
        if ours != name and ours in keywords:
            raise TypeError(f"{name} is vLLM's name for {ours}, and both are given. Leave one out.")
        options[ours] = value
    return options


def asks_nothing(name: str, value: Any) -> bool:
    return (value is None and name in _ANSWERS) or (name in _DEFAULTS and value == _DEFAULTS[name])


def answer(name: str) -> str | None:
    return _ANSWERS.get(name)


def template_kwargs_of(given: Mapping[str, Any] | None, keywords: dict[str, Any]) -> Mapping[str, Any] | None:
    """With those of `chat`'s keywords that are for the template, which it takes out."""
    named = {name: value for name in _OF_TEMPLATES if (value := keywords.pop(name, None)) is not None}
    return {**named, **(given or {})} if named and isinstance(given, Mapping | None) else given


def params_of(method: str, params: T, keywords: dict[str, Any]) -> T:
    """Under either name. Any other keyword that asks for something is refused."""
    if params is not None and "sampling_params" in keywords:
        raise TypeError("sampling_params is vLLM's name for params, and both are given. Leave one out.")
    params = keywords.pop("sampling_params", params)
    if others := [name for name, value in keywords.items() if not asks_nothing(name, value)]:
        raise TypeError(" ".join(f"{method} has no keyword {name!r}. {answer(name) or ''}".strip() for name in others))
    return params


def prompt_of(prompt: Any) -> Any:
    """vLLM's prompts may be mappings."""
    if not isinstance(prompt, Mapping):
        return prompt
    if not prompt or prompt.keys() - {"prompt", "prompt_token_ids"}:
        checks.refuse("The keys of a prompt", list(prompt), '"prompt" or "prompt_token_ids" (for messages, use chat)')
    return prompt.get("prompt_token_ids", prompt.get("prompt"))
