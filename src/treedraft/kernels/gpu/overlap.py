"""From Hopper on, a kernel may start while the one before it runs, and read weights while it waits for its inputs.

A kernel that is launched with `overlapping` options must call `await_inputs` in every program, before it touches
anything that an earlier kernel reads or writes.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from treedraft.kernels.gpu.common import Block, Scalar


@functools.cache
def is_hopper_or_later(device: torch.device) -> bool:
    return bool(cuda_capability_geq(9))


def overlapping(device: torch.device) -> dict[str, bool]:
    return {"launch_pdl": True} if is_hopper_or_later(device) else {}


@triton.jit
def await_inputs() -> None:
    if cuda_capability_geq(9):
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(starts: Block, num_bytes: Scalar) -> None:
    """Asks for so many bytes from each pointer to be brought into the L2 cache. Both are multiples of 16."""
    if cuda_capability_geq(9):
        instruction: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(instruction, "=r,l,r", [starts, num_bytes], tl.int32, is_pure=False, pack=1)
