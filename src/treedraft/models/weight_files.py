"""The files that hold a model's tensors."""

import pickle
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import safetensors
import torch
from torch import Tensor

from treedraft.errors import TreedraftError
from treedraft.models.source import Source

_LFS_POINTER = b"version https://git-lfs"

Part = tuple[slice, ...]  # of a tensor; () is all of it


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[Part], Tensor]


def stored_tensors(source: Source) -> dict[str, StoredTensor]:
    return {name: tensor for path in _paths(source) for name, tensor in _open(path).items()}


def _paths(source: Source) -> list[Path]:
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


def _open(path: Path) -> dict[str, StoredTensor]:
    try:
        with path.open("rb") as start:
            if start.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise TreedraftError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
        if path.suffix == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                return {
                    name: StoredTensor(tuple(file.get_slice(name).get_shape()), partial(_read, path, name))
                    for name in file.keys()  # noqa: SIM118 (not a dict)
                }
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {
            name: StoredTensor(tuple(tensor.shape), tensor.detach().__getitem__) for name, tensor in tensors.items()
        }
    except pickle.UnpicklingError as error:
        raise TreedraftError(f"{path} holds more than tensors, or is damaged. Use a safetensors copy of it.") from error
    except (safetensors.SafetensorError, OSError, RuntimeError, EOFError, AttributeError, LookupError) as error:
        raise TreedraftError(f"{path} is truncated or damaged ({error}). Download it again.") from error


def _read(path: Path, name: str, part: Part) -> Tensor:
    # Mapped afresh each time, so the pages that were read do not stay in this process beside their converted copy.
    with safetensors.safe_open(path, "pt") as file:
        return file.get_slice(name)[part] if part else file.get_tensor(name)
