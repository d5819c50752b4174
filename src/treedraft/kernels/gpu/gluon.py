"""Gluon, in which the kernels for Hopper are written, under the same names in every release of Triton."""

import functools

from triton.experimental.gluon import jit
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

__all__ = [
    "TensorDescriptor",
    "async_copy",
    "async_load",
    "barrier",
    "copy_to_shared",
    "gl",
    "hopper",
    "jit",
    "new_barriers",
    "next_stage",
    "swizzled",
]

async_load = getattr(hopper.tma, "async_load", None) or hopper.tma.async_copy_global_to_shared
copy_to_shared = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared  # without TMA
barrier = getattr(gl, "barrier", None) or gl.thread_barrier


@functools.cache
def swizzled(rank: int) -> gl.NVMMASharedLayout:
    """How TMA leaves a block of 16-bit numbers for the tensor cores."""
    return gl.NVMMASharedLayout(128, 16, rank)


@jit
def next_stage(stage: gl.tensor, lap: gl.tensor, STAGES: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Of a ring in shared memory. A lap's parity is the phase of its barriers."""
    is_last = stage == STAGES - 1
    return gl.where(is_last, 0, stage + 1), gl.where(is_last, lap ^ 1, lap)


@jit
def new_barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], hopper.mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        hopper.mbarrier.init(barriers.index(stage), ARRIVALS)
    return barriers
