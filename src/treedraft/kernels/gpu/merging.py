import torch
import triton
import triton.language as tl
from torch import Tensor

from treedraft import kernels
from treedraft.common import constants
from treedraft.kernels.gpu.common import Pointer, Scalar, block_size
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import await_then_let_start, overlapping
from treedraft.kernels.gpu.scores import mix
from treedraft.kernels.tables import Merged, Trees

_CURVE_DEPTHS, _CURVE_SIZE = tl.constexpr(constants.CURVE_DEPTHS), tl.constexpr(constants.CURVE_SIZE)
_CURVE_SLOPES, _KNEE, _SUREST = (
    tl.constexpr(constants.CURVE_SLOPES),
    tl.constexpr(constants.KNEE),
    tl.constexpr(constants.SUREST),
)
_AT_ONCE = tl.constexpr(16)  # nodes that all others are compared with; divides the trees' width


@kernels.merge_trees.register("gpu")
def merge_trees(
    drafter_trees: Trees, active: Tensor, calibration: Tensor | None, temperature_bins: Tensor, num_drafters: int
) -> Tensor:
    stride, width = len(drafter_trees.tokens) // num_drafters, drafter_trees.tokens.shape[1]
    assert width % _AT_ONCE.value == 0
    cells, block = (
        active.new_empty(len(Merged._fields), len(active), num_drafters * width),
        block_size(num_drafters * width),
    )
    names = active.new_empty(len(active), block, dtype=torch.int64)
    _merge_trees[(len(active),)](
        drafter_trees,
        stride,
        active,
        calibration,
        temperature_bins,
        names,
        Merged.of(cells),
        num_drafters,
        width,
        block,
        num_warps=max(block // 64, 4),
        **overlapping(active.device),
    )
    return cells


@Kernel
@triton.jit(do_not_specialize=["stride"])
def _merge_trees(
    drafter_trees: Trees,
    stride: Scalar,
    active: Pointer,
    calibration: Pointer,
    temperature_bins: Pointer,
    names: Pointer,
    merged: Merged,
    SOURCES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_then_let_start()
    request, index = tl.program_id(0), tl.arange(0, BLOCK)
    mask, source = tl.load(active + request), index // WIDTH
    cells = (source * stride + request) * WIDTH + index % WIDTH
    tokens = tl.load(drafter_trees.tokens + cells, (source < SOURCES) & ((mask >> source) & 1 != 0), -1)
    live = tokens >= 0
    parents = source * WIDTH + tl.load(drafter_trees.parents + cells, live, 0)
    depths = tl.load(drafter_trees.depths + cells, live, 0)

    # A node is named by a hash of its path's tokens. A collision could only make a poorer tree.
    hashes = tl.zeros((BLOCK,), tl.uint64)
    for depth in range(1, tl.max(depths) + 1):
        hashes = tl.where(depths == depth, mix(tl.gather(hashes, parents, 0), tokens), hashes)
    own_names = hashes.to(tl.int64, bitcast=True)
    names += request * BLOCK
    tl.store(names + index, own_names)
    tl.debug_barrier()

    firsts, sources, raw = index, tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.float32)
    for other in range(SOURCES):
        bit = 1 << other
        if mask & bit != 0:
            best = tl.zeros((BLOCK,), tl.float32)
            for start in range(0, WIDTH, _AT_ONCE):
                nodes = start + tl.arange(0, _AT_ONCE)[None, :]
                same = live[:, None] & (own_names[:, None] == tl.load(names + other * WIDTH + nodes))
                chances = tl.load(drafter_trees.chances + (other * stride + request) * WIDTH + nodes)
                first = tl.min(tl.where(same, other * WIDTH + nodes, BLOCK), 1)
                firsts, sources = tl.minimum(firsts, first), tl.where(first < BLOCK, sources | bit, sources)
                best = tl.maximum(best, tl.max(tl.where(same, chances, 0.0), 1))
            raw += best * (1 - raw)

    calibrated = raw
    if calibration is not None:
        curve = calibration + ((tl.load(temperature_bins + request) << SOURCES) + sources) * _CURVE_SIZE
        bounded = tl.minimum(tl.maximum(raw, _SUREST), 1 - _SUREST)
        odds = tl.log(bounded / (1 - bounded))
        shift = tl.load(curve + (_CURVE_SLOPES - 1) + tl.minimum(tl.maximum(depths, 1), _CURVE_DEPTHS))
        sloped = tl.load(curve) * tl.minimum(odds, 0.0) + tl.load(curve + 1) * tl.minimum(tl.maximum(odds, 0.0), _KNEE)
        calibrated = tl.sigmoid(sloped + tl.load(curve + 2) * tl.maximum(odds - _KNEE, 0.0) + shift)

    kept, out, inside = live & (firsts == index), request * SOURCES * WIDTH + index, source < SOURCES
    tl.store(merged.tokens + out, tl.where(kept, tokens, -1), inside)
    tl.store(merged.parents + out, tl.where(kept, tl.where(depths > 1, tl.gather(firsts, parents, 0), -1), 0), inside)
    tl.store(merged.chances + out, tl.where(kept, calibrated, 0.0), inside)
    tl.store(merged.raw_chances + out, tl.where(kept, raw, 0.0), inside)
    tl.store(merged.depths + out, tl.where(kept, depths, 0), inside)
    tl.store(merged.sources + out, tl.where(kept, sources, 0), inside)
