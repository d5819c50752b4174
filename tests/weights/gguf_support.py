"""GGUF files of the test models. The files in tests/data/gguf show that llama.cpp's converter writes them alike."""

import json
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from safetensors.torch import load_file

from support import DATA

CONVERTED = DATA / "gguf"
PROMPT = [(7 * place * place + 3 * place) % 61 for place in range(40)]


def checksum(tensor):
    """It changes when values trade places."""
    return float(tensor.flatten().double() @ torch.arange(tensor.numel()).double().square().sin())


def random_blocks(kind, outputs, inputs, seed=0):
    """Random bytes, from which blocks of huge or undefined weights have been weeded out."""
    size, num_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(seed).integers(0, 256, (1024, num_bytes), np.uint8)
    with np.errstate(all="ignore"):
        blocks = blocks[np.abs(gguf.dequantize(blocks, kind)).max(1) < 1000]
    return blocks[np.arange(outputs * inputs // size) % len(blocks)].reshape(outputs, -1)


def mixture(name):
    """As in published files, matrices that run as one differ in type. Routed experts' do not, and so stay packed."""
    return Kind.Q5_0 if re.search("attn_v|ffn_up(?!_exps)|ssm_(alpha|beta)", name) else Kind.Q8_0


def write(path, metadata, tensors, **splitting):
    """Each tensor is a type, and its rows' bytes."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **splitting)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (kind, rows) in tensors.items():
        writer.add_tensor(name, rows.view(np.uint8), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read(path):
    reader = gguf.GGUFReader(path)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return metadata, {tensor.name: (tensor.tensor_type, np.array(tensor.data)) for tensor in reader.tensors}


def edited(path, source="llama", metadata=(), tensors=(), **splitting):
    """A converted file with other settings or tensors. None takes one out."""
    own_metadata, own_tensors = read(CONVERTED / f"{source}.gguf")
    kept = {name: each for name, each in (own_tensors | dict(tensors)).items() if each is not None}
    return write(path, own_metadata | dict(metadata), kept, **splitting)


def tokenizer_metadata(folder, size=512):
    saved = json.loads((folder / "tokenizer.json").read_text())
    kinds = {
        each["id"]: gguf.TokenType.CONTROL if each["special"] else gguf.TokenType.USER_DEFINED
        for each in saved["added_tokens"]
    }
    ids = saved["model"]["vocab"] | {each["content"]: each["id"] for each in saved["added_tokens"]}
    padding = range(len(ids), size)
    return {
        **{"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "qwen2", "tokenizer.ggml.eos_token_id": 510},
        "tokenizer.ggml.tokens": [*sorted(ids, key=ids.get), *(f"[PAD{token}]" for token in padding)],
        "tokenizer.ggml.token_type": [int(kinds.get(token, 1)) for token in range(len(ids))] + [5] * len(padding),
        "tokenizer.ggml.merges": [
            each if isinstance(each, str) else " ".join(each) for each in saved["model"]["merges"]
        ],
        "tokenizer.chat_template": json.loads((folder / "tokenizer_config.json").read_text())["chat_template"],
    }


def convert(folder, path, kind_of=mixture, metadata=(), **splitting):
    """One of the trained models in tests/data."""
    config = json.loads((folder / "config.json").read_text())
    architecture = {"qwen3_5_text": "qwen35", "deepseek_v3": "deepseek2"}.get(
        config["model_type"], config["model_type"]
    )
    settings = {f"{architecture}.{key}": value for key, value in _settings(config).items()}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], settings[f"{architecture}.block_count"])
    tensors = {}
    for name, tensor in _altered(load_file(folder / "model.safetensors"), config):
        name = name.replace("dt_bias", "dt_proj.bias").replace("correction_bias", "correction.bias")
        name = _stored_name(names, name)
        is_matrix = tensor.ndim > 1 and tensor.shape[-1] % 32 == 0 and "ffn_gate_inp" not in name
        kind = kind_of(name) if is_matrix else Kind.F32
        tensors[name] = kind, gguf.quantize(tensor.contiguous().numpy(), kind)
    settings |= {"general.architecture": architecture, **tokenizer_metadata(folder, config["vocab_size"])}
    return write(path, settings | dict(metadata), tensors, **splitting)


def _stored_name(names, name):
    if match := re.fullmatch(r"model\.layers\.(\d+)\.(eh_proj|[eh]norm|embed_tokens|shared_head\.\w+)\.weight", name):
        return f"blk.{match[1]}.nextn.{match[2].replace('.', '_')}.weight"
    return names.get_name(name, (".weight", ".bias"))


def _settings(config):
    get, rope = config.get, config.get("rope_parameters") or config
    num_mtp = get("mtp_num_hidden_layers") or get("num_nextn_predict_layers", 0)
    settings = {
        **{"block_count": get("num_hidden_layers") + num_mtp, "nextn_predict_layers": num_mtp or None},
        **{"context_length": get("max_position_embeddings"), "embedding_length": get("hidden_size")},
        **{"feed_forward_length": get("intermediate_size"), "rope.freq_base": float(rope["rope_theta"])},
        **{"attention.head_count": get("num_attention_heads"), "attention.head_count_kv": get("num_key_value_heads")},
        **{"attention.key_length": get("head_dim"), "attention.layer_norm_rms_epsilon": get("rms_norm_eps")},
    }
    if "linear_key_head_dim" in config:
        size, heads = get("linear_key_head_dim"), get("linear_num_value_heads")
        settings |= {"ssm.conv_kernel": 4, "ssm.state_size": size, "ssm.inner_size": size * heads}
        settings |= {"ssm.group_count": get("linear_num_key_heads"), "ssm.time_step_rank": heads}
        settings |= {"rope.dimension_count": get("head_dim") // 4, "full_attention_interval": 2}
    if "kv_lora_rank" in config:
        settings |= {f"attention.{key}": get(key) for key in ("q_lora_rank", "kv_lora_rank")}
        settings |= {"attention.key_length": 48, "attention.value_length": 32, "rope.dimension_count": 16}
        settings |= {
            "leading_dense_block_count": 1,
            "expert_count": 8,
            "expert_used_count": 2,
            "expert_shared_count": 1,
        }
        settings |= {"expert_group_count": 2, "expert_group_used_count": 1, "expert_feed_forward_length": 32}
        settings |= {"expert_weights_scale": 2.5, "expert_weights_norm": True, "rope.scaling.type": "yarn"}
        settings |= {"rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 512}
        settings |= {"rope.scaling.yarn_log_multiplier": 0.1}
    return settings


def _altered(tensors, config):
    """As llama.cpp has them. MLA's expansion stays whole, as in its older files."""
    mtp = {"layers.0": "", "fc": ".eh_proj", "pre_fc_norm_embedding": ".enorm", "pre_fc_norm_hidden": ".hnorm"}
    for name, tensor in tensors.items():
        tensor = tensor.float()
        if match := re.match(rf"mtp\.({'|'.join(mtp)}|norm)", name):
            own = mtp.get(match[1], ".shared_head.norm")
            name = f"model.layers.{config['num_hidden_layers']}{own}{name[match.end() :]}"
        if ".experts.0." in name:
            experts = [
                tensors[name.replace("experts.0", f"experts.{index}")] for index in range(config["n_routed_experts"])
            ]
            name, tensor = name.replace("experts.0", "experts"), torch.stack(experts).float()
        elif ".experts." in name:
            continue
        if config["model_type"] == "llama" and re.search("[qk]_proj", name):
            tensor = tensor.unflatten(0, (-1, 2, config["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
        elif re.search(r"linear_attn\.(?!norm)", name):
            tensor = _in_turns(name, tensor, config)
        elif "linear_key_head_dim" in config and name.endswith("norm.weight") and "linear_attn" not in name:
            tensor = tensor + 1
        yield name, tensor


def _in_turns(name, tensor, config):
    keys, heads, size = (config[f"linear_{key}"] for key in ("num_key_heads", "num_value_heads", "value_head_dim"))
    tensor = -tensor.exp() if "A_log" in name else tensor.T if "out_proj" in name else tensor.squeeze()
    first = max(len(tensor) - heads * size, 0)
    values = tensor[first:].unflatten(0, (keys, heads // keys, -1)).transpose(0, 1).flatten(0, 2)
    tensor = torch.cat([tensor[:first], values])
    return tensor.T if "out_proj" in name else tensor
