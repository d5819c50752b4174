from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.gpu.common import MAX_PATH, Pointer, Scalar, address_of, block_size
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import await_then_let_start, overlapping
from treedraft.kernels.tables import Rows, Sequences


@kernels.chain_rows.register("gpu")
def chain_rows(sequences: Sequences, slots: Tensor, firsts: Tensor | None, width: int) -> Rows:
    rows = Rows.blank(len(slots) * width, sequences.lengths.new_empty(len(slots) + 1), is_zeroed=False)
    _chain_rows[len(slots), width](sequences, slots, firsts, rows, num_warps=1, **overlapping(slots.device))
    return rows


@kernels.take_rows.register("gpu")
def take_rows(table: Tensor, indices: Tensor) -> Tensor:
    return _copied((table,), indices.contiguous(), None, 0.0)


@kernels.join_columns.register("gpu")
def join_columns(parts: tuple[Tensor, ...], gains: Sequence[Tensor] = (), eps: float = 0.0) -> Tensor:
    return _copied(parts, None, tuple(gains) or None, eps)


def _copied(parts: tuple[Tensor, ...], indices: Tensor | None, gains: tuple[Tensor, ...] | None, eps: float) -> Tensor:
    num_rows, size = len(parts[0] if indices is None else indices), parts[0].shape[1]
    out, block = parts[0].new_empty(num_rows, len(parts) * size), block_size(size)
    _copy_rows[num_rows, len(parts)](
        *(tuple(part.contiguous() for part in parts), indices, gains, eps, out, size, block),
        num_warps=min(max(block // 512, 1), 16),
        **overlapping(out.device),
    )
    return out


@Kernel
@triton.jit(do_not_specialize_on_alignment=["slots", "firsts"])
def _chain_rows(sequences: Sequences, slots: Pointer, firsts: Pointer, rows: Rows) -> None:
    await_then_let_start()
    request, depth, steps = tl.program_id(0), tl.program_id(1), tl.arange(0, MAX_PATH)
    row, slot, bounds = request * tl.num_programs(1) + depth, tl.load(slots + request), request + tl.arange(0, 2)
    first = tl.load(sequences.lengths + slot if firsts is None else firsts + request)
    token = tl.load(sequences.tokens + slot * sequences.width + first + depth)
    address = address_of(sequences, slot, first + depth, True)
    store_row(rows, row, token, slot, first, depth, address, tl.where(depth > 0, row - 1, -1), True)
    tl.store(rows.paths + row * MAX_PATH + steps, steps)
    tl.store(rows.starts + bounds, bounds * tl.num_programs(1))


@triton.jit
def store_row(
    rows: Rows,
    row: Scalar,
    token: Scalar,
    slot: Scalar,
    prefix: Scalar,
    depth: Scalar,
    address: Scalar,
    parent: Scalar,
    mask: Scalar,
) -> None:
    """All but its path. It may be a block of rows."""
    tl.store(rows.tokens + row, token, mask)
    tl.store(rows.slots + row, slot, mask)
    tl.store(rows.prefixes + row, prefix, mask)
    tl.store(rows.depths + row, depth, mask)
    tl.store(rows.positions + row, prefix + depth, mask)
    tl.store(rows.addresses + row, address, mask)
    tl.store(rows.parents + row, parent, mask)


@Kernel
@triton.jit(do_not_specialize_on_alignment=["indices"])
def _copy_rows(
    parts: tl.tuple,
    indices: Pointer,
    gains: tl.tuple,
    eps: Scalar,
    out: Pointer,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_then_let_start()  # an embedding opens a pass, whose later kernels read its rows before they wait
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    source, inside = row if indices is None else tl.load(indices + row).to(tl.int64), columns < SIZE
    for part in tl.static_range(len(parts)):
        if tl.program_id(1) == part:
            x = tl.load(parts[part] + source * SIZE + columns, inside, 0.0)
            if gains is not None:
                x, gain = x.to(tl.float32), tl.load(gains[part] + columns, inside, 0.0).to(tl.float32)
                x = x * tl.rsqrt(tl.sum(x * x) / SIZE + eps) * gain
            tl.store(out + (row * len(parts) + part) * SIZE + columns, x, inside)
