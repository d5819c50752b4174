"""Rewrites the tiny drafters as other layouts and variants."""

import json
import zlib
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from support import DATA

_BLOCK_KEYS = ("mask_token_id", "target_layer_ids")
_HEAD_KEYS = ("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov")
_DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")


def noise(name, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


class Saved(NamedTuple):
    """A checkpoint in memory. Every change returns a new one."""

    config: dict
    tensors: dict

    @staticmethod
    def read(name):
        folder = DATA / name
        pickled = folder / "pytorch_model.bin"
        tensors = torch.load(pickled) if pickled.exists() else load_file(folder / "model.safetensors")
        return Saved(json.loads((folder / "config.json").read_text()), tensors)

    def set(self, **keys):
        return self._replace(config=self.config | keys)

    def unset(self, *keys):
        return self._replace(config={key: value for key, value in self.config.items() if key not in keys})

    def nest(self, section, *keys):
        moved = {key: self.config[key] for key in keys if key in self.config}
        return self.unset(*keys).set(**{section: moved})

    def put(self, tensors):
        return self._replace(tensors=self.tensors | tensors)

    def drop(self, *prefixes):
        return self._replace(
            tensors={name: each for name, each in self.tensors.items() if not name.startswith(prefixes)}
        )

    def rename(self, old, new):
        return self._replace(tensors={name.replace(old, new): each for name, each in self.tensors.items()})

    def random(self, shapes):
        """With random tensors of these shapes, which keep activations at about their size."""
        return self.put({name: noise(name, *shape) / shape[-1] ** 0.5 for name, shape in shapes.items()})

    def with_random_norms(self):
        """Norms that are all near 1 could be swapped unnoticed."""
        norms = [name for name in self.tensors if "norm" in name]
        return self.put({name: 1 + noise(name, *self.tensors[name].shape) / 4 for name in norms})

    def write(self, folder, filename="model.safetensors", shards=1):
        save = torch.save if filename.endswith(".bin") else save_file
        places = {
            name: f"{index % shards}-{filename}" if shards > 1 else filename for index, name in enumerate(self.tensors)
        }
        for place in set(places.values()):
            save({name: each for name, each in self.tensors.items() if places[name] == place}, folder / place)
        if shards > 1:
            (folder / f"{filename}.index.json").write_text(json.dumps({"weight_map": places}))
        (folder / "config.json").write_text(json.dumps(self.config))
        return folder


def as_specforge(saved):
    """Of DeepSpec's DSpark."""
    saved = saved.set(architectures=["DSparkDraftModel"], projector_type="dspark").drop("embed_tokens", "lm_head")
    return saved.nest("dflash_config", "projector_type", *_BLOCK_KEYS, *_HEAD_KEYS)


def as_speculators(saved, kind, depth=None, **keys):
    """Of any other block drafter. `depth` is the one that the config suggests."""
    flat = saved.unset("dflash_config", "auto_map", "architectures").config | saved.config.get("dflash_config", {})
    ours = {key: flat.pop(key) for key in ("block_size", *_BLOCK_KEYS, *_HEAD_KEYS, *_DFLASH2_KEYS) if key in flat}
    config = ours | {
        "architectures": ["DSparkDraftModel" if kind == "dspark" else "DFlashDraftModel"],
        "speculators_model_type": kind,
        "speculators_config": {"proposal_methods": [{"speculative_tokens": depth}] if depth else []},
        "transformer_layer_config": flat,
        "aux_hidden_state_layer_ids": [index + 1 for index in ours["target_layer_ids"]],
        "draft_vocab_size": 512,
    }
    return Saved(config | keys, saved.tensors).unset("target_layer_ids").drop("embed_tokens", "lm_head")


def with_convolutions(saved, taps=2, group_size=16):
    modules = [f"layers.{layer}.{part}_conv" for layer in range(2) for part in ("attention", "mlp")]
    saved = saved.random(
        {f"{module}.kernel_projection.weight": [2 * taps * 128 // group_size, 128] for module in modules}
    )
    bases = {f"{module}.base_kernel": noise(module, 2, taps, 128) / 2 for module in modules}
    return saved.put(bases).set(conv_kernel_size=taps, conv_group_size=group_size)


def with_selector(saved, top_k=16, rank=32):
    names = [f"candidate_selector.{part}_codebook" for part in ("predecessor", "successor")]
    saved = saved.put({name: noise(name, 512, rank) / 2 for name in names}).set(
        selector_rank=rank, selector_top_k=top_k
    )
    return saved.random({"candidate_selector.hidden_projection.weight": [rank, 128]})


def with_reduced_vocabulary(saved):
    """With the 288 draft ids of the tiny EAGLE-3."""
    maps = {name: Saved.read("eagle3").tensors[name] for name in ("d2t", "t2d")}
    whole = {"lm_head.weight": Saved.read("qwen3").tensors["lm_head.weight"]}
    whole |= {name: each for name, each in saved.tensors.items() if "markov_w2" in name}
    return saved.set(draft_vocab_size=288).put(maps | {name: each[maps["t2d"]] for name, each in whole.items()})
