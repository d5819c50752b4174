"""From Hopper on, a kernel may start while the one before it runs, and read weights while it waits for its inputs.

A kernel that is launched with `overlapping` options must call `await_inputs` in at least one program. Until a program
has, it may write nothing, and may read only what is certainly complete, such as weights, rows and page tables.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from treedraft.kernels.gpu.common import Block, Pointer, Scalar

_PREFETCH_BYTES = 3 * 2**20  # of a product's weights; more holds up the kernel that is still running
_LINE = tl.constexpr(128)


@functools.cache
def is_hopper_or_later(device: torch.device) -> bool:
    return bool(cuda_capability_geq(9))


@functools.cache
def is_hopper(device: torch.device) -> bool:
    """Later GPUs have other instructions for their tensor cores."""
    return is_hopper_or_later(device) and not cuda_capability_geq(10)


def overlapping(device: torch.device) -> dict[str, bool]:
    return {"launch_pdl": True} if is_hopper_or_later(device) else {}


def bytes_ahead(matrix: torch.Tensor, num_rows: int) -> int:
    """What to prefetch of each row, if a kernel reads so many."""
    return min(_PREFETCH_BYTES // num_rows, matrix.shape[1] * matrix.itemsize)


@triton.jit
def let_next_start() -> None:
    if cuda_capability_geq(9):
        gdc_launch_dependents()


@triton.jit
def await_inputs() -> None:
    if cuda_capability_geq(9):
        gdc_wait()


@triton.jit
def await_then_let_start() -> None:
    """Opens a kernel that reads nothing early. All that came before it is then complete for the kernels after it."""
    await_inputs()
    let_next_start()


@triton.jit
def prefetch(table: Pointer, rows: Block, stride: Scalar, num_bytes: Scalar) -> None:
    """Asks for the first bytes of these rows to be brought into the L2 cache."""
    if cuda_capability_geq(9):
        starts = (table + rows.to(tl.int64) * stride).to(tl.pointer_type(tl.int8))
        for done in range(0, num_bytes, 4 * _LINE):
            lines = starts[:, None] + tl.minimum(done + tl.arange(0, 4) * _LINE, num_bytes - 1)[None, :]
            touch(lines, "L2")


@triton.jit
def touch(pointers: Block, CACHE: tl.constexpr) -> None:
    """Asks for these places to be brought into the "L1" or "L2" cache."""
    if cuda_capability_geq(8):
        TEXT: tl.constexpr = "prefetch.global." + CACHE + " [$1]; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(TEXT, "=r,l", [pointers], tl.int32, is_pure=False, pack=1)
