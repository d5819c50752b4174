"""A PEFT LoRA adapter, merged into its base model's tensors as they load."""

import hashlib
import json
import math
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treedraft.common import checks
from treedraft.errors import TreedraftError
from treedraft.weights.damage import check_tensor
from treedraft.weights.formats.base import mapping_of
from treedraft.weights.hub import ADAPTER_CONFIG, WEIGHT_FILES
from treedraft.weights.repo import ModelRepo
from treedraft.weights.stored import Part, StoredTensor
from treedraft.weights.tensor_files import of_text, open_tensors

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_FILES = "adapter_model.safetensors", "adapter_model.bin"
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:(?P<linear>[AB])\.weight|embedding_(?P<embedding>[AB]))")
# Variants have flags or configs of their own. These few matter only to training.
_VARIANT = re.compile(r"use_.+|.+_config|alora_.+|layer_replication|lora_bias|target_parameters|trainable_token_.+")
_HARMLESS = "use_rslora", "eva_config", "megatron_config", "runtime_config"
_KEEP_THE_BASE = True, False, None, "gaussian", "eva", "orthogonal", "nora"  # of `init_lora_weights`
_WEIGHTS_AT_ONCE = 2**22


class _Update(NamedTuple):
    """scale * B @ A, or for an embedding its transpose."""

    a: StoredTensor
    b: StoredTensor
    scale: float
    is_embedding: bool

    @property
    def shape(self) -> tuple[int, int]:
        return (self.a.shape[1], self.b.shape[0]) if self.is_embedding else (self.b.shape[0], self.a.shape[1])


def is_adapter(repo: ModelRepo) -> bool:
    """A merged model may have kept its adapter's config."""
    names = [name + ending for name in WEIGHT_FILES for ending in (".index.json", "")]
    return bool(repo.find(ADAPTER_CONFIG)) and not any(map(repo.find, names))


class Adapter:
    def __init__(self, repo: ModelRepo) -> None:
        self.repo, self.name = repo, repo.name
        if (settings := repo.read_json(ADAPTER_CONFIG)) is None:
            raise TreedraftError(f"{self.name} has no {ADAPTER_CONFIG}. Give a LoRA adapter as PEFT saves it.")
        self._settings = settings
        try:
            _check(settings)
            if (path := next(filter(None, map(repo.find, _FILES)), None)) is None:
                raise repo.missing("its weights", f"it has no {_FILES[0]}.")
            self._tensors = {name.removeprefix("base_model.model."): each for name, each in open_tensors(path).items()}
            self._updates = of_text(self._pairs())
        except TreedraftError as error:
            raise TreedraftError(f"The adapter {self.name} cannot be used: {error}") from None
        # Whole tensors: `modules_to_save`, biases, and as `base_layer` an embedding that was resized.
        whole = (name for name in self._tensors if not _FACTOR.fullmatch(name) and ".original_module." not in name)
        self._saved = of_text({name.replace(".modules_to_save.", "."): self._tensors[name] for name in whole})

    def base_name(self) -> str:
        if not isinstance(name := self._settings.get("base_model_name_or_path"), str) or not name:
            raise TreedraftError(f"The adapter {self.name} names no base model. Give that, with lora={self.name!r}.")
        if (revision := self._settings.get("revision")) not in (None, "main"):
            raise TreedraftError(
                f"The adapter {self.name} needs the revision {revision!r} of {name}. "
                f"Download that, and give its folder as the model, with lora={self.name!r}."
            )
        return name

    def config(self, raw: Mapping[str, Any]) -> dict[str, Any]:
        """The base's, with the vocabulary that it was trained with, and untied if it changes either side."""
        changed = self._updates | {_own_name(name): each for name, each in self._saved.items()}
        if not (sides := [changed[name] for name in (EMBEDDING, HEAD) if name in changed]):
            return dict(raw)
        return {**raw, "tie_word_embeddings": False, "vocab_size": next(iter(sides[0].shape), None)}

    def check(self, names: Collection[str], base: str) -> None:
        """Refuses an adapter of tensors that the base lacks."""
        for name in sorted({*self._updates, *map(_own_name, self._saved)} - {*names, EMBEDDING, HEAD}):
            raise TreedraftError(f"The adapter {self.name} changes {name}, which {base} lacks. Use its own base model.")

    def tensors(self, base: Mapping[str, StoredTensor], is_tied: bool) -> dict[str, StoredTensor]:
        """The base's, less those that it replaces. What replaces a tied `base_layer` is both sides' tensor."""
        saved = {_own_name(name): each for name, each in self._saved.items()}
        tied = [each for name, each in self._saved.items() if name != _own_name(name) in (EMBEDDING, HEAD)]
        tied += [base[name] for name in (EMBEDDING, HEAD) if name in base]
        is_parted = is_tied and tied and {EMBEDDING, HEAD} & {*saved, *self._updates}
        tensors = {**base, **(dict.fromkeys((EMBEDDING, HEAD), tied[0]) if is_parted else {}), **saved}
        for name, update in self._updates.items():
            if name not in tensors or tensors[name].shape != update.shape:
                raise TreedraftError(
                    f"The adapter {self.name} takes {name} to have the shape {list(update.shape)}, "
                    "which it has not. Use the base model that it was trained on."
                )
        return tensors

    def merged(self, name: str, base: Tensor, part: Part, dtype: torch.dtype) -> Tensor:
        """That part of a tensor. Where the arithmetic allows, a 16-bit one becomes float16, which loses less."""
        if (update := self._updates.get(name)) is None:
            return base
        a, b = (self._loaded(name, each, base.device) for each in (update.a, update.b))
        left, right = (a.T, b.T) if update.is_embedding else (b, a)
        rows, columns = part or (slice(None), slice(None))
        held = dtype if dtype.itemsize == 2 or base.itemsize == 4 else torch.float16
        merged, step = torch.empty_like(base, dtype=held), -(-_WEIGHTS_AT_ONCE // base.shape[1])
        for target, source, factor in zip(merged.split(step), base.split(step), left[rows].split(step), strict=True):
            target.copy_(torch.addmm(source.float(), factor, right[:, columns], alpha=update.scale))
        return merged

    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps({name: each.scale for name, each in sorted(self._updates.items())}).encode())
        for name, tensor in sorted(self._tensors.items()):
            digest.update(name.encode() + tensor.read(()).contiguous().view(-1).view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()[:16]

    def _loaded(self, name: str, factor: StoredTensor, device: torch.device) -> Tensor:
        loaded = (stored := factor.read(())).to(device)
        check_tensor(stored, loaded, name, self.name)
        return loaded.float()

    def _pairs(self) -> dict[str, _Update]:
        factors: dict[tuple[str, bool], dict[str, StoredTensor]] = {}
        for name, tensor in self._tensors.items():
            if match := _FACTOR.fullmatch(name):
                pair = factors.setdefault((match["module"], bool(match["embedding"])), {})
                pair[match["linear"] or match["embedding"]] = tensor
        updates = {}
        for (module, is_embedding), pair in factors.items():
            if [len(each.shape) for each in pair.values()] != [2, 2] or pair["A"].shape[0] != pair["B"].shape[1]:
                raise TreedraftError(f"the factors A and B of {module} are no pair. Download it again.")
            updates[f"{module}.weight"] = _Update(
                pair["A"], pair["B"], self._scale(module, pair["A"].shape[0]), is_embedding
            )
        if not self._tensors:
            raise TreedraftError("it holds no tensors. Save it again.")
        return updates

    def _scale(self, module: str, rank: int) -> float:
        """The tensors show the rank, so `rank_pattern` is not needed."""
        alphas = mapping_of(self._settings, "alpha_pattern")
        try:
            key = next((key for key in alphas if re.fullmatch(rf"(.*\.)?({key})", module)), None)
        except re.error:
            checks.refuse("alpha_pattern", alphas, "a JSON object whose keys are regular expressions")
        alpha = checks.number(
            "lora_alpha", self._settings.get("lora_alpha", 8) if key is None else alphas[key], -1e30, 1e30
        )
        rank = checks.integer(f"The rank of {module}", rank, 1)
        return alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)


def _check(settings: Mapping[str, Any]) -> None:
    checks.choice("peft_type", settings.get("peft_type"), ("LORA",))
    checks.choice("task_type", settings.get("task_type") or "CAUSAL_LM", ("CAUSAL_LM",))
    for key, value in settings.items():
        if value and _VARIANT.fullmatch(key) and key not in _HARMLESS:
            raise TreedraftError(f"its {key} is not supported. Merge it with PEFT's merge_and_unload, and load that.")
    if (start := settings.get("init_lora_weights")) not in _KEEP_THE_BASE:
        raise TreedraftError(
            f"its init_lora_weights, {start!r}, changes the base model too. Convert it to a plain LoRA, or merge it."
        )


def _own_name(name: str) -> str:
    return name.replace(".base_layer.", ".")
