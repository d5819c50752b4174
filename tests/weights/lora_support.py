"""Adapters of llama-small, which has a tied head. Run with peft installed, this writes tests/data/formats/lora.json.

That holds the config and the tensors' shapes that PEFT saved for each, and its logprobs once those have `values`.
"""

import json
import tempfile
import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from format_support import FORMATS
from random_models import SMALL, load_oracle, oracle_logprobs

PROMPT = [5, 300, 41, 7, 511, 90]
CASES = {
    "plain": {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj", "down_proj"]},
    "patterns": {
        **{"r": 4, "lora_alpha": 3, "use_rslora": True, "target_modules": ["k_proj", "up_proj", "o_proj"]},
        **{"rank_pattern": {"k_proj": 2}, "alpha_pattern": {r"layers\.1\..*up_proj": 9, "proj": 1}},
    },
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head"]},
    "both-tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "saved": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "model.norm"]},
    "saved-tied": {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "resized": {"target_modules": ["q_proj"]},
}


def values(name, shape):
    """Tied modules get the same ones."""
    if "lm_head.lora" in name:
        return values(f"lora_embedding_{'B' if 'lora_A' in name else 'A'}", shape[::-1]).T.contiguous()
    seed = zlib.crc32(name.encode()) if "layers" in name else sum(shape)
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / 8 + ("norm" in name)


def save_adapter(folder, config, shapes, **changes):
    folder.mkdir(exist_ok=True)
    config = config | {"base_model_name_or_path": str(SMALL)} | changes
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file({name: values(name, shape) for name, shape in shapes.items()}, folder / "adapter_model.safetensors")
    return folder


def _record(case, folder):
    import peft

    def base():
        model = load_oracle(SMALL)
        model.resize_token_embeddings(600 if case == "resized" else None)
        return model

    peft.get_peft_model(base(), peft.LoraConfig(task_type="CAUSAL_LM", **CASES[case])).save_pretrained(folder)
    config = json.loads((folder / "adapter_config.json").read_text()) | {"base_model_name_or_path": None}
    shapes = {name: list(each.shape) for name, each in load_file(folder / "adapter_model.safetensors").items()}
    model = peft.PeftModel.from_pretrained(base(), save_adapter(folder, config, shapes))
    logprobs = oracle_logprobs(model, PROMPT[:-1])[range(len(PROMPT) - 1), PROMPT[1:]]
    return {"config": config, "shapes": shapes, "logprobs": logprobs.tolist()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        lines = [f'"{case}": {json.dumps(_record(case, Path(scratch, case)))}' for case in CASES]
    (FORMATS / "lora.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
