"""Writes tests/data/gguf with llama.cpp's own converter.

PYTHONPATH=src:tests:LLAMA_CPP:LLAMA_CPP/gguf-py python tests/weights/make_gguf_data.py
"""

import json
import tempfile
from pathlib import Path

import gguf
import torch
from conversion import get_model_class
from gguf_support import CONVERTED, PROMPT, checksum
from safetensors.torch import load_file

import random_models as models

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 1}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# With three value heads to a key head, the converter's order is not its own inverse.
HYBRID = models.HYBRID | {"num_hidden_layers": 2, "head_dim": 32, "linear_num_value_heads": 6, "num_attention_heads": 2}
HYBRID |= {"layer_types": ["linear_attention", "full_attention"], "num_key_value_heads": 1}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
TRAINED = {"original_max_position_embeddings": 64}
MODELS = {
    "llama": {"rope_scaling": LLAMA3 | TRAINED, "rope_theta": 500.0, "attention_bias": True, "mlp_bias": True},
    "mistral-fused": {
        "family": "Mistral",
        "sliding_window": None,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    },
    "qwen2": {"family": "Qwen2", "head_dim": 8, "tie_word_embeddings": True, "rope_scaling": YARN | TRAINED},
    "qwen3": {"family": "Qwen3", "rope_theta": 1e6},
    "qwen3moe": {"family": "Qwen3Moe", "norm_topk_prob": True, **EXPERTS},
    "qwen35": HYBRID | {"mtp_num_hidden_layers": 1},
    "qwen35moe-fused": HYBRID | EXPERTS | {"family": "Qwen3_5Moe", "shared_expert_intermediate_size": 64},
    "deepseek2": {
        **models.DEEPSEEK,
        **{"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "n_shared_experts": 1},
        **{
            "q_lora_rank": 32,
            "kv_lora_rank": 32,
            "v_head_dim": 16,
            "n_routed_experts": 4,
            "n_group": 2,
            "topk_group": 1,
        },
        **{"num_experts_per_tok": 2, "norm_topk_prob": True, "routed_scaling_factor": 2.5, "scoring_func": "sigmoid"},
        "rope_scaling": YARN | TRAINED | {"mscale": 0.707, "mscale_all_dim": 0.707},
    },
}


def make_exact(tensors):
    """Q8_0 holds multiples of a power of two exactly if each block, along rows or columns, has 127 of it."""
    for name, tensor in tensors.items():
        if tensor.ndim == 2:
            rows, columns = (torch.arange(side) for side in tensor.shape)
            codes = (tensor * 256).round().clamp(-127, 127)
            tensors[name] = codes.masked_fill((rows[:, None] + columns) % 32 == 0, 127) / 256


def convert(name, folder):
    settings = SIZES | MODELS[name]
    models.save_random_model(folder, **settings)
    if has_mtp := "mtp_num_hidden_layers" in settings:
        models.add_mtp_layer(folder, models.load_oracle(folder))
    models.edit_tensors(folder, make_exact)
    kind = get_model_class(json.loads((folder / "config.json").read_text())["architectures"][0])
    kind.no_mtp, kind.set_vocab = not has_mtp, kind._set_vocab_none
    fusing = dict.fromkeys(("fuse_qkv", "fuse_gate_up_exps"), name.endswith("-fused"))
    kind(folder, gguf.LlamaFileType.MOSTLY_Q8_0, CONVERTED / f"{name}.gguf", model_name=name, **fusing).write()
    logprobs = models.oracle_logprobs(models.load_oracle(folder), PROMPT[:-1])
    return {
        "logprobs": [round(float(row[token]), 5) for row, token in zip(logprobs, PROMPT[1:], strict=True)],
        "checksums": {key: round(checksum(each), 4) for key, each in load_file(folder / "model.safetensors").items()},
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        lines = [f'"{name}": {json.dumps(convert(name, Path(scratch, name)))}' for name in MODELS]
    (CONVERTED / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
