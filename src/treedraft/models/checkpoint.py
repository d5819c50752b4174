"""A model's tensors. Loading is strict: each must be present, have the expected shape, and be used."""

import logging
import pickle
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from treedraft.errors import TreedraftError
from treedraft.kernels.packing import make_weight
from treedraft.kernels.tables import Weight
from treedraft.models.config import DTYPES
from treedraft.models.source import Source

progress = logging.getLogger("treedraft.progress")

_LFS_POINTER = b"version https://git-lfs"


class Checkpoint(ABC):
    """Hands out tensors on `device`, for arithmetic in `dtype`."""

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype) -> None:
        self.name, self.device, self.dtype = name, device, dtype

    @abstractmethod
    def has(self, name: str, *, usually: bool) -> bool:
        """Whether an optional tensor is there; random weights answer `usually`."""

    @abstractmethod
    def take(self, name: str, *shape: int, floating: bool = True) -> Tensor:
        """The tensor in its stored type."""

    @abstractmethod
    def finish(self, *spare: str) -> None:
        """Refuses any tensor that was not taken, unless its name ends with one of `spare`."""

    def norm(self, module: str, size: int) -> Tensor:
        return self.take(f"{module}.weight", size).to(self.dtype, copy=True)

    def stacked(self, modules: Mapping[str, int], inputs: int, bias: bool = False) -> tuple[Tensor, Tensor | None]:
        """Matrix and bias of linear layers, given with their output sizes, that share an input and so run as one."""
        matrices = [self.take(f"{module}.weight", size, inputs) for module, size in modules.items()]
        biases = [self.take(f"{module}.bias", size) for module, size in modules.items() if bias]
        return torch.cat(matrices), torch.cat(biases) if bias else None

    def linear(self, modules: Mapping[str, int], inputs: int, bias: bool = False) -> Weight:
        return make_weight(*self.stacked(modules, inputs, bias), self.dtype)


class StoredCheckpoint(Checkpoint):
    def __init__(self, source: Source, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(source.name, device, dtype)
        self._readers = tensor_readers(source)
        self._unused = set(self._readers)

    def has(self, name: str, *, usually: bool) -> bool:
        return name in self._readers

    def take(self, name: str, *shape: int, floating: bool = True) -> Tensor:
        if name not in self._readers:
            raise TreedraftError(f"{self.name} lacks the tensor {name}. Check that its weights match its config.json.")
        tensor = self._readers[name]()
        if tensor.shape != shape:
            raise TreedraftError(
                f"The tensor {name} of {self.name} has the shape {list(tensor.shape)}, but its config implies "
                f"{list(shape)}. Check that the weights and config.json belong together."
            )
        if tensor.dtype not in (DTYPES.values() if floating else (torch.int32, torch.int64, torch.bool)):
            raise TreedraftError(f"The tensor {name} of {self.name} is {tensor.dtype}. Use an unquantised checkpoint.")
        self._unused.discard(name)
        progress.info("Loading %s: %d%%", self.name, 100 - 100 * len(self._unused) // len(self._readers))
        return tensor.to(self.device)

    def finish(self, *spare: str) -> None:
        if unused := sorted(name for name in self._unused if not name.endswith(("rotary_emb.inv_freq", *spare))):
            names = ", ".join(unused[:3]) + (f" and {len(unused) - 3} more" if len(unused) > 3 else "")
            raise TreedraftError(
                f"{self.name} has tensors that its config does not account for: {names}. "
                "It may be a variant that is not supported; check that the weights and config.json belong together."
            )


class RandomCheckpoint(Checkpoint):
    """Weights from N(0, 0.02), seeded by name; norms of 1; integer tensors of 0."""

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype, stored_dtype: torch.dtype) -> None:
        super().__init__(name, device, dtype)
        self._stored_dtype = stored_dtype

    def has(self, name: str, *, usually: bool) -> bool:
        return usually

    def take(self, name: str, *shape: int, floating: bool = True) -> Tensor:
        if not floating:
            return torch.zeros(shape, dtype=torch.int64, device=self.device)
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        return torch.empty(shape, dtype=self._stored_dtype, device=self.device).normal_(0, 0.02, generator=generator)

    def norm(self, module: str, size: int) -> Tensor:
        return torch.ones(size, dtype=self.dtype, device=self.device)

    def finish(self, *spare: str) -> None:
        """Nothing can be left over."""


def tensor_readers(source: Source) -> dict[str, Callable[[], Tensor]]:
    return {name: reader for path in _weight_files(source) for name, reader in _open(path).items()}


def _weight_files(source: Source) -> list[Path]:
    for filename in ("model.safetensors", "pytorch_model.bin"):
        if path := source.find(filename):
            return [path]
        if (index := source.read_json(f"{filename}.index.json")) is not None:
            if not isinstance(index.get("weight_map"), dict):
                raise TreedraftError(f"{filename}.index.json of {source.name} has no weight_map. Download it again.")
            return [_shard(source, shard) for shard in sorted(set(map(str, index["weight_map"].values())))]
    raise TreedraftError(
        f"{source.name} has no model.safetensors, pytorch_model.bin or index of shards. "
        'Download its weights, or use load_format="dummy" for random ones.'
    )


def _shard(source: Source, filename: str) -> Path:
    if path := source.find(filename):
        return path
    raise TreedraftError(f"{source.name} lacks the shard {filename}, which its index names. Download it again.")


def _open(path: Path) -> dict[str, Callable[[], Tensor]]:
    """A reader for each tensor in the file."""
    try:
        with path.open("rb") as start:
            if start.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise TreedraftError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
        if path.suffix == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                return {name: partial(_read, path, name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        return {name: tensor.detach for name, tensor in torch.load(path, "cpu", weights_only=True).items()}
    except pickle.UnpicklingError as error:
        raise TreedraftError(f"{path} holds more than tensors, or is damaged. Use a safetensors copy of it.") from error
    except (safetensors.SafetensorError, OSError, RuntimeError, EOFError, AttributeError, LookupError) as error:
        raise TreedraftError(f"{path} is truncated or damaged ({error}). Download it again.") from error


def _read(path: Path, name: str) -> Tensor:
    # Mapped afresh each time, so the pages that were read do not stay in this process beside their converted copy.
    with safetensors.safe_open(path, "pt") as file:
        return file.get_tensor(name)
