"""Products with 16-bit weights on Hopper, in Gluon. The bits are those of `linear.py`.

Memory should never stand idle: one warp fills shared memory with weights before the inputs exist, and lets the next
kernel start just before it asks for its last ones. The other warps multiply. A *turn* is one step along K of one tile.

Blocks have sides that are powers of two, so a tile of 160 or 192 rows has two *pieces*.
"""

from typing import NamedTuple

from torch import Tensor

from treedraft.kernels.gpu import common
from treedraft.kernels.gpu.common import Block, Pointer, Scalar
from treedraft.kernels.gpu.gate import activated
from treedraft.kernels.gpu.gluon import (
    TensorDescriptor,
    async_load,
    barrier,
    gl,
    hopper,
    jit,
    new_barriers,
    next_stage,
    swizzled,
)
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import await_inputs, let_next_start
from treedraft.kernels.gpu.product import Tiling, exact_options, place
from treedraft.kernels.tables import Activation, Weight

_LEAD = gl.constexpr(8)  # turns before the last fetch, at which the next kernel may start


class _Outputs(NamedTuple):
    bias: Pointer
    residual: Pointer
    out: Pointer
    out_stride: Scalar
    num_rows: Scalar
    num_outputs: Scalar


class _Ring(NamedTuple):
    inputs: gl.tuple  # [stages, rows, depth] for each piece
    weights: gl.shared_memory_descriptor  # [stages, 2 if gated or else 1, outputs, depth]
    filled: gl.shared_memory_descriptor  # [stages] barriers
    emptied: gl.shared_memory_descriptor


def launch(
    out: Tensor, x: Tensor, weight: Weight, residual: Tensor | None, gated: Activation | None, tiling: Tiling
) -> None:
    """K must have at least as many steps as there are stages."""
    assert isinstance(weight.matrix, Tensor)
    halves, depth = 2 if gated else 1, x.shape[1]
    block = [halves, tiling.columns // halves, tiling.depth]
    matrix = TensorDescriptor.from_tensor(weight.matrix.view(halves, -1, depth), block, swizzled(3))
    inputs = [TensorDescriptor.from_tensor(x, [rows, tiling.depth], swizzled(2)) for rows in tiling.pieces]
    num_tiles = -(-len(weight.matrix) // tiling.columns) * -(-len(x) // tiling.rows)
    programs = -(-num_tiles // -(-num_tiles // common.processors(x.device)))  # so that all take about as many tiles
    sums_each = tiling.rows * tiling.columns // (32 * tiling.warps)  # spare registers let the next kernel move in
    _stream[(programs,)](
        *[*inputs, None][:2],
        *(matrix, weight.bias, residual, out, out.stride(0), len(x), out.shape[1], depth),
        *(gated, tiling.rows, tiling.stages, tiling.swapped),
        num_warps=tiling.warps,
        maxnreg=64 if sums_each <= 16 else 96 if sums_each <= 32 else 168,
        **exact_options(x.device),
    )


@Kernel
@jit(do_not_specialize=["num_rows"])
def _stream(
    x: hopper.tma.tensor_descriptor,
    second_piece: hopper.tma.tensor_descriptor | None,
    matrix: hopper.tma.tensor_descriptor,
    bias: Pointer,
    residual: Pointer,
    out: Pointer,
    out_stride: Scalar,
    num_rows: Scalar,
    num_outputs: Scalar,
    depth: Scalar,
    A: gl.constexpr,
    ROWS: gl.constexpr,
    STAGES: gl.constexpr,
    SWAPPED: gl.constexpr,
) -> None:
    DEPTH: gl.constexpr = x.block_shape[1]
    xs = (x,) if second_piece is None else (x, second_piece)
    inputs: gl.tuple = ()
    for piece in gl.static_range(len(xs)):
        inputs += (gl.allocate_shared_memory(x.dtype, [STAGES, xs[piece].block_shape[0], DEPTH], x.layout),)
    ring = _Ring(
        inputs,
        gl.allocate_shared_memory(
            x.dtype, [STAGES, matrix.block_shape[0], matrix.block_shape[1], DEPTH], matrix.layout
        ),
        new_barriers(STAGES, 1),
        new_barriers(STAGES, 1),
    )
    hopper.fence_async_shared()
    steps = gl.cdiv(depth, DEPTH)
    gl.warp_specialize(
        [
            (
                _multiply,
                (ring, _Outputs(bias, residual, out, out_stride, num_rows, num_outputs), steps, A, ROWS, SWAPPED),
            ),
            (_fetch, (ring, xs, matrix, num_rows, num_outputs, steps, ROWS)),
        ],
        [1],
        [40],
    )


@jit
def _count_tiles(ring: _Ring, num_rows: Scalar, num_outputs: Scalar, ROWS: gl.constexpr) -> Scalar:
    return gl.cdiv(num_rows, ROWS) * gl.cdiv(num_outputs, ring.weights.shape[2])


@jit
def _place(
    ring: _Ring, tile: Scalar, num_rows: Scalar, num_outputs: Scalar, ROWS: gl.constexpr
) -> tuple[gl.tuple, Scalar]:
    """Each piece's first row, and the first output."""
    row, column = place(tile, gl.cdiv(num_rows, ROWS), gl.cdiv(num_outputs, ring.weights.shape[2]))
    return (row * ROWS, row * ROWS + ring.inputs[0].shape[1]), column * ring.weights.shape[2]


@jit
def _shifted(row: Scalar, count: gl.constexpr, num_rows: Scalar) -> Scalar:
    """The last pieces start early, and so read no row that is not there."""
    return gl.maximum(gl.minimum(row, num_rows - count), 0)


@jit
def _fetch(
    ring: _Ring,
    xs: gl.tuple,
    matrix: hopper.tma.tensor_descriptor,
    num_rows: Scalar,
    num_outputs: Scalar,
    steps: Scalar,
    ROWS: gl.constexpr,
) -> None:
    STAGES: gl.constexpr = ring.weights.shape[0]
    DEPTH: gl.constexpr = ring.weights.shape[3]
    BYTES: gl.constexpr = 2 * ROWS * DEPTH + matrix.block_type.nbytes
    num_tiles = _count_tiles(ring, num_rows, num_outputs, ROWS)
    rows, output = _place(ring, gl.program_id(0), num_rows, num_outputs, ROWS)
    for step in gl.static_range(STAGES):
        hopper.mbarrier.expect(ring.filled.index(step), BYTES)
        async_load(matrix, [0, output, step * DEPTH], ring.filled.index(step), ring.weights.index(step))
    await_inputs()
    for step in gl.static_range(STAGES):
        _fetch_inputs(ring, xs, rows, num_rows, step * DEPTH, step)
    left, stage, lap = gl.cdiv(num_tiles - gl.program_id(0), gl.num_programs(0)) * steps - STAGES, 0, 0
    for tile in range(gl.program_id(0), num_tiles, gl.num_programs(0)):
        rows, output = _place(ring, tile, num_rows, num_outputs, ROWS)
        for done in range(gl.where(tile == gl.program_id(0), STAGES * DEPTH, 0), steps * DEPTH, DEPTH):
            if left <= _LEAD:
                let_next_start()
            hopper.mbarrier.wait(ring.emptied.index(stage), lap)
            hopper.mbarrier.expect(ring.filled.index(stage), BYTES)
            async_load(matrix, [0, output, done], ring.filled.index(stage), ring.weights.index(stage))
            _fetch_inputs(ring, xs, rows, num_rows, done, stage)
            stage, lap = next_stage(stage, lap, STAGES)
            left -= 1
    let_next_start()


@jit
def _fetch_inputs(ring: _Ring, xs: gl.tuple, rows: gl.tuple, num_rows: Scalar, done: Scalar, stage: Scalar) -> None:
    for piece in gl.static_range(len(xs)):
        row = _shifted(rows[piece], ring.inputs[piece].shape[1], num_rows)
        async_load(xs[piece], [row, done], ring.filled.index(stage), ring.inputs[piece].index(stage))


@jit
def _multiply(
    ring: _Ring,
    outputs: _Outputs,
    steps: Scalar,
    A: gl.constexpr,
    ROWS: gl.constexpr,
    SWAPPED: gl.constexpr,
) -> None:
    PIECES: gl.constexpr = len(ring.inputs)
    OUTPUTS: gl.constexpr = ring.weights.shape[2]
    COLUMNS: gl.constexpr = ring.weights.shape[1] * OUTPUTS
    IS_SMALL: gl.constexpr = 64 * 32 * gl.num_warps() >= ROWS * OUTPUTS  # then the residual has room to come early
    num_rows, num_outputs = outputs.num_rows, outputs.num_outputs
    stage, lap = 0, 0
    await_inputs()
    for tile in range(gl.program_id(0), _count_tiles(ring, num_rows, num_outputs, ROWS), gl.num_programs(0)):
        rows, output = _place(ring, tile, num_rows, num_outputs, ROWS)
        sums: gl.tuple = ()
        added: gl.tuple = ()
        for piece in gl.static_range(PIECES):
            sums += (hopper.warpgroup_mma_init(_zeros(ring.inputs[piece].shape[1], COLUMNS, SWAPPED)),)
            if outputs.residual is not None and IS_SMALL:
                early, wanted = _cells(outputs, rows[piece], output, ring.inputs[piece].shape[1], OUTPUTS, None)
                added += (gl.load(outputs.residual + early, wanted, 0.0),)
        for step in range(steps):
            hopper.mbarrier.wait(ring.filled.index(stage), lap)
            weights = ring.weights.index(stage).reshape([COLUMNS, ring.weights.shape[3]])
            sums = _add_step(ring, weights, stage, sums, SWAPPED)
            barrier()
            hopper.mbarrier.arrive(_emptied_before(ring, stage), pred=step > 0)
            stage, lap = next_stage(stage, lap, ring.weights.shape[0])
        ys = _awaited(0, sums)
        barrier()
        hopper.mbarrier.arrive(_emptied_before(ring, stage))
        for piece in gl.static_range(PIECES):
            y = _activated(ys[piece].permute(1, 0) if SWAPPED else ys[piece], outputs, output, A, SWAPPED)
            _store(y, added[piece] if len(added) else None, outputs, rows[piece], output)


@jit
def _zeros(ROWS: gl.constexpr, COLUMNS: gl.constexpr, SWAPPED: gl.constexpr) -> Block:
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, ROWS if SWAPPED else COLUMNS, 16])
    return gl.full([COLUMNS, ROWS] if SWAPPED else [ROWS, COLUMNS], 0, gl.float32, SUMS)


@jit
def _add_step(
    ring: _Ring, weights: gl.shared_memory_descriptor, stage: Scalar, sums: gl.tuple, SWAPPED: gl.constexpr
) -> gl.tuple:
    """Starts on this step, and waits for the one before."""
    running: gl.tuple = ()
    for piece in gl.static_range(len(sums)):
        x = ring.inputs[piece].index(stage)
        if SWAPPED:
            running += (hopper.warpgroup_mma(weights, x.permute((1, 0)), sums[piece], is_async=True),)
        else:
            running += (hopper.warpgroup_mma(x, weights.permute((1, 0)), sums[piece], is_async=True),)
    running, sums = _awaited(len(sums), running), ()
    for piece in gl.static_range(len(running)):
        sums += (hopper.warpgroup_mma_init(running[piece]),)
    return sums


@jit
def _awaited(PENDING: gl.constexpr, sums: gl.tuple) -> gl.tuple:
    if len(sums) == 1:
        return (hopper.warpgroup_mma_wait(PENDING, [sums[0]]),)
    else:
        return hopper.warpgroup_mma_wait(PENDING, [sums[0], sums[1]])


@jit
def _emptied_before(ring: _Ring, stage: Scalar) -> gl.shared_memory_descriptor:
    return ring.emptied.index(gl.where(stage == 0, ring.weights.shape[0], stage) - 1)


@jit
def _store(y: Block, added: Block | None, outputs: _Outputs, row: Scalar, output: Scalar) -> None:
    """Float32 fills whole sectors as it lies, and would not fit through shared memory."""
    dtype: gl.constexpr = outputs.out.dtype.element_ty
    LAYOUT: gl.constexpr = y.type.layout if dtype == gl.float32 else None
    cells, inside = _cells(outputs, row, output, y.shape[0], y.shape[1], LAYOUT)
    if outputs.residual is not None:
        more = gl.load(outputs.residual + cells, inside, 0.0) if added is None else added
        y += gl.convert_layout(more, y.type.layout).to(gl.float32)
    gl.store(outputs.out + cells, gl.convert_layout(y.to(dtype), cells.type.layout), inside)


@jit
def _cells(
    outputs: _Outputs, row: Scalar, output: Scalar, ROWS: gl.constexpr, OUTPUTS: gl.constexpr, LAYOUT: gl.constexpr
) -> tuple[Block, Block]:
    """Of a piece's results, and which of them to write. With no layout, a thread has up to 8 neighbours."""
    EACH: gl.constexpr = min(8, ROWS * OUTPUTS // (32 * gl.num_warps()))
    LANES: gl.constexpr = min(OUTPUTS // EACH, 8)
    IN_ROWS: gl.constexpr = gl.BlockedLayout([1, EACH], [32 // LANES, LANES], [gl.num_warps(), 1], [1, 0])
    CELLS: gl.constexpr = IN_ROWS if LAYOUT is None else LAYOUT
    rows = _shifted(row, ROWS, outputs.num_rows) + gl.arange(0, ROWS, gl.SliceLayout(1, CELLS))[:, None]
    columns = output + gl.arange(0, OUTPUTS, gl.SliceLayout(0, CELLS))[None, :]
    inside = (rows >= row) & (rows < outputs.num_rows) & (columns < outputs.num_outputs)
    return rows.to(gl.int64) * outputs.out_stride + columns, inside


@jit
def _activated(y: Block, outputs: _Outputs, output: Scalar, A: gl.constexpr, SWAPPED: gl.constexpr) -> Block:
    if A is None:
        y = _biased(y, outputs, output, 0)
    else:
        pairs = y.reshape(y.shape[0], 2, y.shape[1] // 2).permute(0, 2, 1)
        if SWAPPED and pairs.shape[1] < 16 * gl.num_warps():  # gates and ups are in different warps
            pairs = gl.convert_layout(pairs, gl.BlockedLayout([1, 2, 2], [2, 16, 1], [gl.num_warps(), 1, 1], [2, 1, 0]))
        gates, ups = pairs.split()
        y = activated(_biased(gates, outputs, output, 0), _biased(ups, outputs, output, 1), A)
    return y


@jit
def _biased(y: Block, outputs: _Outputs, output: Scalar, HALF: gl.constexpr) -> Block:
    if outputs.bias is not None:
        columns = output + gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout))[None, :]
        y += gl.load(outputs.bias + HALF * outputs.num_outputs + columns, columns < outputs.num_outputs, 0.0).to(
            gl.float32
        )
    return y
