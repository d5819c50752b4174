"""A Llama and its EAGLE-3 drafter with random weights, in the layouts of the published ones, which all engines read."""

import json
import math
import random
from concurrent.futures import ThreadPoolExecutor

import torch

_CONFIG = {
    "model_type": "llama",
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MOST_VALUES = 2**26  # that are drawn: more than a layer's largest matrix has


class Checkpoint:
    def __init__(self, folder, config):
        self.folder, self.config = folder, config | _CONFIG
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(self.config))
        size, vocab_size, count = (config[key] for key in ("hidden_size", "vocab_size", "num_hidden_layers"))
        self._kv_size = size // config["num_attention_heads"] * config["num_key_value_heads"]
        if draft_size := config.get("draft_vocab_size"):
            rest = {"fc.weight": (size, 3 * size), "norm.weight": (size,), "midlayer.hidden_norm.weight": (size,)}
            head = {"lm_head.weight": (draft_size, size), "d2t": (draft_size,)}
            self._shards = [self._layer("midlayer", 2 * size) | rest | head]
        else:
            embed = {"model.embed_tokens.weight": (vocab_size, size)}
            head = {"model.norm.weight": (size,), "lm_head.weight": (vocab_size, size)}
            self._shards = [embed, head, *(self._layer(f"model.layers.{index}", size) for index in range(count))]
        self.num_bytes = 2 * sum(math.prod(shape) for shard in self._shards for shape in shard.values())
        self.token_bytes = 2 * 2 * count * self._kv_size

    def _layer(self, prefix, input_size):
        size, inner = self.config["hidden_size"], self.config["intermediate_size"]
        shapes = {
            "self_attn.q_proj": (size, input_size),
            "self_attn.k_proj": (self._kv_size, input_size),
            "self_attn.v_proj": (self._kv_size, input_size),
            "self_attn.o_proj": (size, size),
            "mlp.gate_proj": (inner, size),
            "mlp.up_proj": (inner, size),
            "mlp.down_proj": (size, inner),
            "input_layernorm": (size,),
            "post_attention_layernorm": (size,),
        }
        return {f"{prefix}.{name}.weight": shape for name, shape in shapes.items()}

    def write(self):
        """Norms are 1, and matrices N(0, 0.02): a GPU's power, and so its clock, depends on the values.

        Drawing 8 billion would take a minute, so each matrix is cut from one ring of values, at a place of its own.
        """
        count = min(self.num_bytes // 2, _MOST_VALUES) | 1  # odd, so that no two rows are alike
        generator = torch.Generator().manual_seed(self.num_bytes)
        ring = _bytes(torch.empty(count).normal_(0, 0.02, generator=generator).bfloat16())
        total = len(self._shards)
        files = {f"model-{index:05}-of-{total:05}.safetensors": each for index, each in enumerate(self._shards, 1)}
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda name: _write_shard(self.folder / name, files[name], ring), files))
        index = {"metadata": {}, "weight_map": {tensor: name for name, shard in files.items() for tensor in shard}}
        (self.folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _bytes(tensor):
    return memoryview(tensor.view(torch.uint8).numpy())


def _pieces(name, shape, ring):
    if name == "d2t":  # offsets from draft ids to the target's
        yield _bytes(torch.zeros(shape, dtype=torch.int64))
    elif len(shape) == 1:
        yield _bytes(torch.ones(shape, dtype=torch.bfloat16))
    else:
        start, left = 2 * random.Random(name).randrange(len(ring) // 2), 2 * math.prod(shape)
        while left:
            yield (piece := ring[start : start + left])
            start, left = 0, left - len(piece)


def _write_shard(path, shapes, ring):
    """Straight from the ring, where safetensors' own writer would need a copy of each tensor."""
    header, pieces = {"__metadata__": {"format": "pt"}}, []
    for name, shape in shapes.items():
        start = sum(map(len, pieces))
        pieces += _pieces(name, shape, ring)
        offsets = [start, sum(map(len, pieces))]
        header[name] = {"dtype": "I64" if name == "d2t" else "BF16", "shape": shape, "data_offsets": offsets}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.writelines([len(encoded).to_bytes(8, "little"), encoded, *pieces])
