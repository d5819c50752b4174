from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch

from treedraft.common import checks
from treedraft.distributed.group import ALONE, TPGroup
from treedraft.errors import TreedraftError
from treedraft.models.config import ModelConfig
from treedraft.models.decoder import mismatch
from treedraft.models.keys import check_switched_on, with_overrides
from treedraft.models.registry import parse_decoder
from treedraft.models.vocabulary import Vocabulary
from treedraft.options import Name
from treedraft.params import SamplingParams
from treedraft.weights.checkpoint import Checkpoint, RandomCheckpoint, StoredCheckpoint
from treedraft.weights.formats.registry import declared_format
from treedraft.weights.repo import ModelRepo
from treedraft.weights.tensor_files import RUNNABLE, check_index, stored_names, stored_tensors
from treedraft.weights.tokenizer import pieces_of

_DEFAULTS = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")}
_DEFAULTS["max_new_tokens"] = "max_tokens"


@dataclass
class ModelFiles:
    """A model whose config has been read, and whose weights have not."""

    repo: ModelRepo
    raw: dict[str, Any]  # config.json, with overrides
    random_weights: bool
    overrides: Mapping[str, Any] = field(default_factory=dict)
    tokenizer_name: Name | None = None  # of the model or folder whose tokenizer replaces its own

    @staticmethod
    def open(
        repo: ModelRepo, overrides: Mapping[str, Any] | None, random_weights: bool, tokenizer: Name | None = None
    ) -> "ModelFiles":
        raw = with_overrides(repo.read_config(), overrides, "config_overrides")
        return ModelFiles(repo, raw, random_weights, overrides or {}, tokenizer)

    @property
    def name(self) -> str:
        return self.repo.name

    @cached_property
    def config(self) -> ModelConfig:
        """Of a whole language model."""
        config = parse_decoder(self.raw, self.name)
        check_switched_on(config, self.overrides, self.name)
        self.check_not_modelopt()
        if not self.random_weights:
            check_index(self.repo, partial(mismatch, config))
        return config

    def check_not_modelopt(self) -> None:
        """NVIDIA's FP8 and FP4 builds declare their quantisation in a file of its own."""
        settings = (self.repo.read_json("hf_quant_config.json") or {}).get("quantization")
        if isinstance(settings, dict) and (method := settings.get("quant_algo")):
            raise TreedraftError(
                f"{self.name} is quantised with ModelOpt's {method}, says its hf_quant_config.json. {RUNNABLE}"
            )

    @cached_property
    def tokenizer(self) -> Any | None:
        if self.tokenizer_name is None:
            return self.repo.load_tokenizer()
        return self.repo.load_other_tokenizer(self.tokenizer_name)

    def pieces(self) -> dict[int, str]:
        """Of its tokenizer, if it has one. A GGUF file lists them, even if its way to split text is not known."""
        if self.repo.gguf and (listed := self.repo.gguf.tokenizer.pieces()):
            return listed
        return {} if self.tokenizer is None else pieces_of(self.tokenizer)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self.config.vocab_size, self.eos_token_ids)

    def checkpoint(
        self, device: torch.device, dtype: torch.dtype, stored_dtype: torch.dtype, ranks: TPGroup = ALONE
    ) -> Checkpoint:
        if self.random_weights:
            return RandomCheckpoint(self.name, device, dtype, stored_dtype, ranks, declared_format(self.raw))
        return StoredCheckpoint(self.name, stored_tensors(self.repo), device, dtype, ranks, declared_format(self.raw))

    def tensor_names(self) -> list[str] | None:
        return None if self.random_weights else stored_names(self.repo)

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """Every end-of-sequence id that the config, the generation config or the tokenizer names, unless overridden."""
        generation = self.repo.read_json("generation_config.json") or {}
        named = [self.raw.get("eos_token_id"), generation.get("eos_token_id")]
        named.append(None if self.tokenizer is None else self.tokenizer.eos_token_id)
        if "eos_token_id" in self.overrides:
            del named[1:]
        ids = [
            token for entry in named if entry is not None for token in (entry if isinstance(entry, list) else [entry])
        ]
        ids = [checks.integer(f"eos_token_id of {self.name}", token, -1) for token in ids]
        return frozenset(token for token in ids if 0 <= token < self.config.vocab_size)

    @cached_property
    def sampling_defaults(self) -> dict[str, Any]:
        """`SamplingParams` fields from generation_config.json. Like vLLM, this leaves out `do_sample`."""
        config = self.repo.read_json("generation_config.json") or {}
        defaults = {ours: config[theirs] for theirs, ours in _DEFAULTS.items() if config.get(theirs) is not None}
        try:
            SamplingParams(**defaults)
        except TreedraftError as error:
            raise TreedraftError(f"In the generation_config.json of {self.name}, {error}") from None
        return defaults
