"""Constants and small device functions that several kernels use."""

import functools
from typing import TypeAlias

import torch
import triton
import triton.language as tl

from treedraft.common import constants
from treedraft.kernels.tables import Sequences

Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor

PAGE_SIZE = tl.constexpr(constants.PAGE_SIZE)
MAX_PATH = tl.constexpr(constants.MAX_PATH)
MAX_GRID = 65535  # programs along the second or third axis of a launch
NO_KEY = tl.constexpr(-(2**63) + 1)  # below every sort key
_LAST_INDEX = tl.constexpr(2**31 - 1)


@functools.cache
def shared_memory(device: torch.device) -> int:
    """Bytes that one program may use."""
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


@functools.cache
def processors(device: torch.device) -> int:
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["multiprocessor_count"]


def block_size(count: int, least: int = 2) -> int:
    return max(least, 1 << (count - 1).bit_length())


@triton.jit
def address_of(sequences: Sequences, slot: Scalar, place: Block, mask: Block) -> Block:
    page = tl.load(sequences.pages + slot * (sequences.width // PAGE_SIZE) + place // PAGE_SIZE, mask, 0)
    return page * PAGE_SIZE + place % PAGE_SIZE


@triton.jit
def sort_key(score: Block, index: Block) -> Block:
    """An int64 that orders by float32 score and then by the lower index, so that one maximum finds both."""
    bits = tl.where(score == 0, 0.0, score).to(tl.int32, bitcast=True)
    return (tl.where(bits < 0, bits ^ _LAST_INDEX, bits).to(tl.int64) << 32) | (index ^ _LAST_INDEX).to(tl.int64)


@triton.jit
def key_score(key: Block) -> Block:
    bits = (key >> 32).to(tl.int32)
    return tl.where(bits < 0, bits ^ _LAST_INDEX, bits).to(tl.float32, bitcast=True)


@triton.jit
def key_index(key: Block) -> Block:
    return (~key & _LAST_INDEX).to(tl.int32)


@triton.jit
def midpoint(low: Scalar, high: Scalar) -> Scalar:
    """Halfway between two keys, rounded up, without overflow."""
    return (low >> 1) + (high >> 1) + ((low | high) & 1)
