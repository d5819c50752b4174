"""Gluon, in which the kernels for Hopper are written, under the same names in every release of Triton."""

import functools

from triton.experimental.gluon import jit
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

__all__ = ["TensorDescriptor", "async_load", "barrier", "gl", "hopper", "jit", "swizzled"]

async_load = getattr(hopper.tma, "async_load", None) or hopper.tma.async_copy_global_to_shared
barrier = getattr(gl, "barrier", None) or gl.thread_barrier


@functools.cache
def swizzled(rank: int) -> gl.NVMMASharedLayout:
    """How TMA leaves a block of 16-bit numbers for the tensor cores."""
    return gl.NVMMASharedLayout(128, 16, rank)
