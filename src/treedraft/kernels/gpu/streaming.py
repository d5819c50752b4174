"""Products with 16-bit weights on Hopper, in Gluon. The bits are those of `linear.py`.

Memory should never stand idle: one warp fills shared memory with weights before the inputs exist, and lets the next
kernel start just before it asks for its last ones. The other warps multiply. A *turn* is one step along K of one tile.
"""

from typing import NamedTuple

from torch import Tensor

from treedraft.kernels.gpu import common
from treedraft.kernels.gpu.common import Block, Pointer, Scalar
from treedraft.kernels.gpu.gate import activated
from treedraft.kernels.gpu.gluon import TensorDescriptor, async_load, barrier, gl, hopper, jit, swizzled
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import await_inputs, let_next_start
from treedraft.kernels.gpu.product import Tiling, exact_options, place
from treedraft.kernels.tables import Activation, Weight

_LEAD = gl.constexpr(8)  # turns before the last fetch, at which the next kernel may start


class _Outputs(NamedTuple):
    bias: Tensor | None
    residual: Tensor | None
    out: Tensor
    out_stride: int


class _Ring(NamedTuple):
    inputs: gl.shared_memory_descriptor  # [stages, rows, depth]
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
    inputs = TensorDescriptor.from_tensor(x, [tiling.rows, tiling.depth], swizzled(2))
    num_tiles = -(-len(weight.matrix) // tiling.columns) * -(-len(x) // tiling.rows)
    programs = -(-num_tiles // -(-num_tiles // common.processors(x.device)))  # so that all take about as many tiles
    sums_each = tiling.rows * tiling.columns // (32 * tiling.warps)  # spare registers let the next kernel move in
    _stream[(programs,)](
        *(inputs, matrix, _Outputs(weight.bias, residual, out, out.stride(0)), len(x), out.shape[1], depth),
        *(gated, tiling.stages, tiling.swapped),
        num_warps=tiling.warps,
        maxnreg=64 if sums_each <= 16 else 96 if sums_each <= 32 else 168,
        **exact_options(x.device),
    )


@Kernel
@jit(do_not_specialize=["num_rows"])
def _stream(
    x: hopper.tma.tensor_descriptor,
    matrix: hopper.tma.tensor_descriptor,
    outputs: _Outputs,
    num_rows: Scalar,
    num_outputs: Scalar,
    depth: Scalar,
    A: gl.constexpr,
    STAGES: gl.constexpr,
    SWAPPED: gl.constexpr,
) -> None:
    DEPTH: gl.constexpr = x.block_shape[1]
    ring = _Ring(
        gl.allocate_shared_memory(x.dtype, [STAGES, x.block_shape[0], DEPTH], x.layout),
        gl.allocate_shared_memory(
            x.dtype, [STAGES, matrix.block_shape[0], matrix.block_shape[1], DEPTH], matrix.layout
        ),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], hopper.mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], hopper.mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        hopper.mbarrier.init(ring.filled.index(stage), 1)
        hopper.mbarrier.init(ring.emptied.index(stage), 1)
    hopper.fence_async_shared()
    steps = gl.cdiv(depth, DEPTH)
    gl.warp_specialize(
        [
            (_multiply, (ring, outputs, num_rows, num_outputs, steps, A, SWAPPED)),
            (_fetch, (ring, x, matrix, num_rows, num_outputs, steps)),
        ],
        [1],
        [40],
    )


@jit
def _count_tiles(ring: _Ring, num_rows: Scalar, num_outputs: Scalar) -> Scalar:
    return gl.cdiv(num_rows, ring.inputs.shape[1]) * gl.cdiv(num_outputs, ring.weights.shape[2])


@jit
def _place(ring: _Ring, tile: Scalar, num_rows: Scalar, num_outputs: Scalar) -> tuple[Scalar, Scalar]:
    """Its first row and output."""
    row, column = place(tile, gl.cdiv(num_rows, ring.inputs.shape[1]), gl.cdiv(num_outputs, ring.weights.shape[2]))
    return row * ring.inputs.shape[1], column * ring.weights.shape[2]


@jit
def _shifted(ring: _Ring, row: Scalar, num_rows: Scalar) -> Scalar:
    """The last tile starts early, and so reads no row that is not there."""
    return gl.maximum(gl.minimum(row, num_rows - ring.inputs.shape[1]), 0)


@jit
def _fetch(
    ring: _Ring,
    x: hopper.tma.tensor_descriptor,
    matrix: hopper.tma.tensor_descriptor,
    num_rows: Scalar,
    num_outputs: Scalar,
    steps: Scalar,
) -> None:
    STAGES: gl.constexpr = ring.inputs.shape[0]
    DEPTH: gl.constexpr = x.block_shape[1]
    BYTES: gl.constexpr = x.block_type.nbytes + matrix.block_type.nbytes
    num_tiles = _count_tiles(ring, num_rows, num_outputs)
    row, output = _place(ring, gl.program_id(0), num_rows, num_outputs)
    for step in gl.static_range(STAGES):
        hopper.mbarrier.expect(ring.filled.index(step), BYTES)
        async_load(matrix, [0, output, step * DEPTH], ring.filled.index(step), ring.weights.index(step))
    await_inputs()
    for step in gl.static_range(STAGES):
        async_load(x, [_shifted(ring, row, num_rows), step * DEPTH], ring.filled.index(step), ring.inputs.index(step))
    left, stage, lap = gl.cdiv(num_tiles - gl.program_id(0), gl.num_programs(0)) * steps - STAGES, 0, 0
    for tile in range(gl.program_id(0), num_tiles, gl.num_programs(0)):
        row, output = _place(ring, tile, num_rows, num_outputs)
        row = _shifted(ring, row, num_rows)
        for done in range(gl.where(tile == gl.program_id(0), STAGES * DEPTH, 0), steps * DEPTH, DEPTH):
            if left <= _LEAD:
                let_next_start()
            hopper.mbarrier.wait(ring.emptied.index(stage), lap)
            hopper.mbarrier.expect(ring.filled.index(stage), BYTES)
            async_load(matrix, [0, output, done], ring.filled.index(stage), ring.weights.index(stage))
            async_load(x, [row, done], ring.filled.index(stage), ring.inputs.index(stage))
            stage, lap = _next(stage, lap, STAGES)
            left -= 1
    let_next_start()


@jit
def _next(stage: Scalar, lap: Scalar, STAGES: gl.constexpr) -> tuple[Scalar, Scalar]:
    is_last = stage == STAGES - 1
    return gl.where(is_last, 0, stage + 1), gl.where(is_last, lap ^ 1, lap)


@jit
def _multiply(
    ring: _Ring,
    outputs: _Outputs,
    num_rows: Scalar,
    num_outputs: Scalar,
    steps: Scalar,
    A: gl.constexpr,
    SWAPPED: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = ring.inputs.shape[1]
    OUTPUTS: gl.constexpr = ring.weights.shape[2]
    COLUMNS: gl.constexpr = ring.weights.shape[1] * OUTPUTS
    WARPS: gl.constexpr = gl.num_warps()
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, ROWS if SWAPPED else COLUMNS, 16])
    PAIRS: gl.constexpr = gl.BlockedLayout([1, 2, 2], [2, 16, 1], [WARPS, 1, 1], [2, 1, 0])
    CELLS: gl.constexpr = (
        gl.SliceLayout(2, PAIRS) if SWAPPED else gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, OUTPUTS, 16])
    )
    IS_SMALL: gl.constexpr = ROWS * OUTPUTS <= 64 * 32 * WARPS
    stage, lap = 0, 0
    await_inputs()
    for tile in range(gl.program_id(0), _count_tiles(ring, num_rows, num_outputs), gl.num_programs(0)):
        row, output = _place(ring, tile, num_rows, num_outputs)
        rows = _shifted(ring, row, num_rows) + gl.arange(0, ROWS, gl.SliceLayout(1, CELLS))[:, None]
        columns = output + gl.arange(0, OUTPUTS, gl.SliceLayout(0, CELLS))[None, :]
        cells, inside = (
            rows.to(gl.int64) * outputs.out_stride + columns,
            (rows >= row) & (rows < num_rows) & (columns < num_outputs),
        )
        if outputs.residual is not None and IS_SMALL:
            added = gl.load(outputs.residual + cells, inside, 0.0)
        sums = hopper.warpgroup_mma_init(gl.full([COLUMNS, ROWS] if SWAPPED else [ROWS, COLUMNS], 0, gl.float32, SUMS))
        for step in range(steps):
            hopper.mbarrier.wait(ring.filled.index(stage), lap)
            x, weights = ring.inputs.index(stage), ring.weights.index(stage).reshape([COLUMNS, ring.inputs.shape[2]])
            if SWAPPED:
                sums = hopper.warpgroup_mma(weights, x.permute((1, 0)), sums, is_async=True)
            else:
                sums = hopper.warpgroup_mma(x, weights.permute((1, 0)), sums, is_async=True)
            sums = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, [sums]))
            barrier()
            hopper.mbarrier.arrive(_emptied_before(ring, stage), pred=step > 0)
            stage, lap = _next(stage, lap, ring.inputs.shape[0])
        y = hopper.warpgroup_mma_wait(0, [sums])
        barrier()
        hopper.mbarrier.arrive(_emptied_before(ring, stage))
        if SWAPPED:
            y = y.permute(1, 0)
        if A is None:
            result = _biased(gl.convert_layout(y, CELLS), outputs.bias, columns, num_outputs, 0)
        else:
            pairs = y.reshape(ROWS, 2, OUTPUTS).permute(0, 2, 1)
            gates, ups = (gl.convert_layout(pairs, PAIRS) if SWAPPED else pairs).split()
            gates = _biased(gl.convert_layout(gates, CELLS), outputs.bias, columns, num_outputs, 0)
            result = activated(gates, _biased(gl.convert_layout(ups, CELLS), outputs.bias, columns, num_outputs, 1), A)
        if outputs.residual is not None:
            result += (added if IS_SMALL else gl.load(outputs.residual + cells, inside, 0.0)).to(gl.float32)
        gl.store(outputs.out + cells, result, inside)


@jit
def _emptied_before(ring: _Ring, stage: Scalar) -> gl.shared_memory_descriptor:
    return ring.emptied.index(gl.where(stage == 0, ring.inputs.shape[0], stage) - 1)


@jit
def _biased(y: Block, bias: Pointer, columns: Block, num_outputs: Scalar, HALF: gl.constexpr) -> Block:
    if bias is not None:
        y += gl.load(bias + HALF * num_outputs + columns, columns < num_outputs, 0.0).to(gl.float32)
    return y
