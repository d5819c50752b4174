"""A model's tensors. Loading is strict: each must be present, have the expected shape, and be used."""

import logging
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from treedraft.common.constants import SCALE_GRAIN
from treedraft.distributed.group import ALONE, TPGroup
from treedraft.errors import TreedraftError
from treedraft.kernels.packing import in_8_bits
from treedraft.kernels.tables import Weight
from treedraft.weights.damage import check_tensor, damaged
from treedraft.weights.matrix import Matrix, stack
from treedraft.weights.repo import ModelRepo
from treedraft.weights.tensor_files import Part, stored_tensors

progress = logging.getLogger("treedraft.progress")

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_FLOATS, _INTEGERS, _FP8 = tuple(DTYPES.values()), (torch.int32, torch.int64, torch.bool), torch.float8_e4m3fn
_SCALES = "weight_scale_inv"  # despite its name, a factor
_QUANTISED = re.compile(r"\.(self_attn|mlp|linear_attn)\.(?!in_proj_[ab]\.)")  # as in published checkpoints


class Shard(NamedTuple):
    """What this rank holds of one side of a matrix."""

    size: int  # of the whole side
    start: int
    stop: int

    @staticmethod
    def of(side: "Shard | int") -> "Shard":
        return side if isinstance(side, Shard) else Shard(side, 0, side)

    @property
    def length(self) -> int:
        return self.stop - self.start


def check_shared(key: str, size: int, num_ranks: int, unit: int = 1) -> None:
    if size % (num_ranks * unit):
        shares = "equally" if unit == 1 else f"in multiples of {unit}, as FP8 needs,"
        raise TreedraftError(
            f"{key} is {size}, which cannot be shared {shares} among {num_ranks} ranks. Change tensor_parallel."
        )


class Checkpoint(ABC):
    """Hands out this rank's tensors on `device`, for arithmetic in `dtype`."""

    is_rounded = False
    """Whether its large matrices are held in 8 bits, as a drafter's may be."""

    def __init__(
        self, name: str, device: torch.device, dtype: torch.dtype, ranks: TPGroup, fp8_block: tuple[int, int] | None
    ) -> None:
        self.name, self.device, self.dtype, self.ranks, self._fp8_block = name, device, dtype, ranks, fp8_block

    @abstractmethod
    def has(self, name: str, *, usually: bool) -> bool:
        """Whether an optional tensor is there; random weights answer `usually`."""

    @abstractmethod
    def finish(self, is_spare: Callable[[str], bool] = lambda name: False) -> None:
        """Refuses any tensor that was not taken, unless it is spare."""

    @abstractmethod
    def _read(self, name: str, shape: tuple[int, ...], part: Part, dtypes: tuple[torch.dtype, ...]) -> Tensor: ...

    def shard(self, count: int, unit: int = 1) -> Shard:
        """Of so many units, such as heads. If there are fewer than ranks, neighbouring ranks hold the same one."""
        first = self.ranks.index * count // self.ranks.count
        return Shard(count * unit, first * unit, (first + max(count // self.ranks.count, 1)) * unit)

    def take(self, name: str, *sides: Shard | int, floating: bool = True) -> Tensor:
        """The tensor in its stored type."""
        return self._take(name, sides, _FLOATS if floating else _INTEGERS)

    def norm(self, module: str, size: int, offset: float = 0) -> Tensor:
        """With an offset it is in float32, since 16 bits would lose most of a small weight beside it."""
        weight = self.take(f"{module}.weight", size)
        if not offset and not weight.any():  # with one, zeros are what training starts from
            raise damaged(f"{module}.weight", self.name, "is all zeros")
        return weight.float() + offset if offset else weight.to(self.dtype, copy=True)

    def matrix(self, module: str, outputs: Shard | int, inputs: Shard | int) -> Matrix:
        values = self._take(f"{module}.weight", (outputs, inputs), (*_FLOATS, _FP8) if self._fp8_block else _FLOATS)
        if values.dtype != _FP8 or self._fp8_block is None:
            return Matrix(values)
        sides = list(zip((Shard.of(outputs), Shard.of(inputs)), self._fp8_block, strict=True))
        if any(bound % SCALE_GRAIN for side, _ in sides for bound in side):
            raise TreedraftError(
                f"The FP8 matrix {module} of {self.name} has a side that is no multiple of {SCALE_GRAIN}. "
                "Use a 16-bit checkpoint."
            )
        scales = self.take(f"{module}.{_SCALES}", *(-(-side.size // block) for side, block in sides)).float()
        rows, columns = (
            torch.arange(side.start, side.stop, SCALE_GRAIN, device=self.device) // block for side, block in sides
        )
        return Matrix(values, scales[rows[:, None], columns])

    def stacked(
        self, modules: Mapping[str, Shard | int], inputs: Shard | int, bias: bool = False
    ) -> tuple[Matrix, Tensor | None]:
        """Matrix and bias of linear layers, given with their outputs, that share an input and so run as one."""
        matrix = stack([self.matrix(module, outputs, inputs) for module, outputs in modules.items()])
        biases = [self.take(f"{module}.bias", outputs) for module, outputs in modules.items() if bias]
        # Where ranks share the inputs their results are summed, and must gain the bias only once.
        return matrix, torch.cat(biases) if bias and Shard.of(inputs).start == 0 else None

    def linear(self, modules: Mapping[str, Shard | int], inputs: Shard | int, bias: bool = False) -> Weight:
        return self.weight(*self.stacked(modules, inputs, bias))

    def weight(self, matrix: Matrix, bias: Tensor | None = None) -> Weight:
        weight = matrix.weight(self.dtype, bias)
        return in_8_bits(weight) if self.is_rounded else weight

    def _take(self, name: str, sides: tuple[Shard | int, ...], dtypes: tuple[torch.dtype, ...]) -> Tensor:
        shards = [Shard.of(side) for side in sides]
        is_whole = all(shard.length == shard.size for shard in shards)
        part = () if is_whole else tuple(slice(shard.start, shard.stop) for shard in shards)
        return self._read(name, tuple(shard.size for shard in shards), part, dtypes)


class StoredCheckpoint(Checkpoint):
    def __init__(
        self,
        repo: ModelRepo,
        device: torch.device,
        dtype: torch.dtype,
        ranks: TPGroup = ALONE,
        fp8_block: tuple[int, int] | None = None,
    ) -> None:
        super().__init__(repo.name, device, dtype, ranks, fp8_block)
        self._tensors = stored_tensors(repo)
        self._unused, self._percent = set(self._tensors), 0

    def has(self, name: str, *, usually: bool) -> bool:
        return name in self._tensors

    def finish(self, is_spare: Callable[[str], bool] = lambda name: False) -> None:
        if unused := sorted(name for name in self._unused if not (is_spare(name) or name.endswith("emb.inv_freq"))):
            names = ", ".join(unused[:3]) + (f" and {len(unused) - 3} more" if len(unused) > 3 else "")
            raise TreedraftError(
                f"{self.name} has tensors that its config does not account for: {names}. "
                "It may be a variant that is not supported; check that the weights and config.json belong together."
            )

    def _read(self, name: str, shape: tuple[int, ...], part: Part, dtypes: tuple[torch.dtype, ...]) -> Tensor:
        if name not in self._tensors:
            raise TreedraftError(f"{self.name} lacks the tensor {name}. Check that its weights match its config.json.")
        if (stored := self._tensors[name]).shape != shape:
            raise TreedraftError(
                f"The tensor {name} of {self.name} has the shape {list(stored.shape)}, but its config implies "
                f"{list(shape)}. Check that the weights and config.json belong together."
            )
        tensor = stored.read(part)
        if tensor.dtype not in dtypes:
            raise TreedraftError(
                f"The tensor {name} of {self.name} is {tensor.dtype}. "
                "Use an unquantised checkpoint, or one whose config declares block-scaled FP8."
            )
        self._unused.discard(name)
        if (percent := 100 - 100 * len(self._unused) // len(self._tensors)) > self._percent:
            self._percent = percent
            progress.info("Loading %s: %d%%", self.name, percent)
        loaded = tensor.to(self.device).contiguous()
        check_tensor(tensor, loaded, name, self.name)
        return loaded


class RandomCheckpoint(Checkpoint):
    """Weights from N(0, 0.02), seeded by name; norms of 1; integer tensors of 0."""

    _FP8_SPREAD = 32.0  # of FP8 values, which their scales bring down to about 0.02

    def __init__(
        self,
        name: str,
        device: torch.device,
        dtype: torch.dtype,
        stored_dtype: torch.dtype,
        ranks: TPGroup = ALONE,
        fp8_block: tuple[int, int] | None = None,
    ) -> None:
        super().__init__(name, device, dtype, ranks, fp8_block)
        self._stored_dtype = stored_dtype

    def has(self, name: str, *, usually: bool) -> bool:
        return usually

    def finish(self, is_spare: Callable[[str], bool] = lambda name: False) -> None:
        """Nothing can be left over."""

    def norm(self, module: str, size: int, offset: float = 0) -> Tensor:
        return torch.ones(size, dtype=torch.float32 if offset else self.dtype, device=self.device)

    def _read(self, name: str, shape: tuple[int, ...], part: Part, dtypes: tuple[torch.dtype, ...]) -> Tensor:
        if dtypes == _INTEGERS:
            return torch.zeros(shape, dtype=torch.int64, device=self.device)[part]
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        tensor = torch.empty(shape, dtype=self._stored_dtype, device=self.device)
        if name.endswith(_SCALES):
            return tensor.uniform_(0.018, 0.022, generator=generator)[part] / self._FP8_SPREAD
        if _FP8 in dtypes and _QUANTISED.search(name):
            return tensor.normal_(0, self._FP8_SPREAD, generator=generator)[part].to(_FP8)
        tensor.normal_(0, 0.02, generator=generator)
        return tensor[part].clone() if part else tensor
