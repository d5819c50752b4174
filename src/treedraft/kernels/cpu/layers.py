import ctypes
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treedraft.kernels.cpu.library import address, library
from treedraft.kernels.cpu.linear import CWeight
from treedraft.kernels.tables import Weight

_MOST_WORK = 256  # rows times layers in one call, since Ctrl-C waits for it to return


class DenseWeights(NamedTuple):
    """Of a layer with GQA and an MLP."""

    matrices: tuple[Weight, ...]  # packed: QKV, attention's output, gate and up, down
    norms: tuple[Tensor | None, ...]  # before attention, before the MLP, and any of queries and of keys


class _Layer(ctypes.Structure):
    """As `Layer` in layers.c."""

    _fields_ = (("matrices", CWeight * 4), ("norms", ctypes.c_void_p * 4))


class DenseLayers:
    """Runs several layers in each call of C."""

    def __init__(self, layers: Sequence[DenseWeights], eps: float) -> None:
        weights = [tuple(map(CWeight, layer.matrices)) for layer in layers]
        structs = [_Layer(each, tuple(map(address, layer.norms))) for each, layer in zip(weights, layers, strict=True)]
        self._layers, self._alive, self._eps = (_Layer * len(layers))(*structs), (layers, weights), eps
        self._size = structs[0].matrices[0].inputs

    def __call__(
        self,
        hidden: Tensor,
        caches: Sequence[Tensor],
        breaks: Sequence[int],
        rotation_of: Callable[[int], Any],
        passes: Sequence[Any],
        keep: Sequence[int],
        onward: int,
    ) -> dict[int, Tensor]:
        """As `Stack.forward`. A layer's rotation is from `prepare_rope`, and its pass from `prepare_attention`.

        Between `breaks`, layers have one rotation, and their caches follow each other in memory. Only the first
        `onward` rows go on from the last layer's attention.
        """
        rows, count = len(hidden), len(self._layers)
        assert (hidden.dtype, hidden.shape) == (torch.float32, (rows, self._size))
        pointers, kept = (ctypes.c_void_p * count)(*map(ctypes.addressof, passes)), (ctypes.c_void_p * count)()
        hidden = hidden.clone(memory_format=torch.contiguous_format)
        streams = {index: torch.empty_like(hidden) for index in keep if index < count}
        for index, stream in streams.items():
            kept[index] = stream.data_ptr()
        by_layer, at_once = (self._layers, pointers, kept), max(_MOST_WORK // max(rows, 1), 1)
        for first, stop in pairwise(sorted({*range(0, count, at_once), *breaks, count})):
            arrays = (ctypes.byref(array, first * ctypes.sizeof(array._type_)) for array in by_layer)
            cache, rotation = caches[first], rotation_of(first)
            tensors = map(address, (cache, rotation.turns, rotation.addresses, hidden))
            sizes = stop - first, rows, onward if stop == count else rows, cache.shape[1]
            if library().run_layers(*arrays, *tensors, *sizes, self._eps):
                raise MemoryError
        return streams | {count: hidden if onward == rows else hidden[:onward]}
