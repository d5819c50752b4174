import triton
import triton.language as tl
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.gpu.common import (
    MAX_PATH,
    Block,
    Pointer,
    Scalar,
    address_of,
    block_size,
    key_index,
    key_score,
    sort_key,
)
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import await_then_let_start, overlapping
from treedraft.kernels.gpu.rows import store_row
from treedraft.kernels.tables import Candidates, Rows, Sequences, Trees

_INDICES = tl.constexpr(2**23)  # the range of a draft key's lowest field


@kernels.rank_candidates.register("gpu")
def rank_candidates(candidates: Candidates, trees: Trees, max_depth: int, max_nodes: int, vocab_size: int) -> None:
    (num_requests, count), width = candidates.tokens.shape, trees.tokens.shape[1]
    block = block_size(max(count + 1, width), 64)
    _rank_candidates[(num_requests,)](
        *(candidates, trees, count, width, max_depth, max_nodes, vocab_size, block, block_size(width)),
        num_warps=min(max(block // 128, 4), 16),
        **overlapping(trees.tokens.device),
    )


@kernels.flatten_trees.register("gpu")
def flatten_trees(trees: Trees, starts: Tensor, slots: Tensor, sequences: Sequences, num_rows: int) -> Rows:
    rows, width = Rows.blank(num_rows, starts), trees.tokens.shape[1]
    _flatten_trees[(len(slots),)](
        trees, slots, sequences, rows, width, block_size(width), num_warps=2, **overlapping(slots.device)
    )
    return rows


@triton.jit
def _clamped(chances: Block) -> Block:
    return tl.where(chances > 0, tl.minimum(chances, 1.0), 0.0)


@triton.jit
def _draft_key(survival: Block, depth: Block, index: Block) -> Block:
    """A positive int64 that orders by survival, then the shallower, then the earlier."""
    return sort_key(survival, depth * _INDICES + index)


@Kernel
@triton.jit(do_not_specialize=["count", "width", "max_depth", "max_nodes", "vocab_size"])
def _rank_candidates(
    candidates: Candidates,
    trees: Trees,
    count: Scalar,
    width: Scalar,
    max_depth: Scalar,
    max_nodes: Scalar,
    vocab_size: Scalar,
    BLOCK: tl.constexpr,
    NODES: tl.constexpr,
) -> None:
    await_then_let_start()
    request = tl.program_id(0)
    index = tl.arange(0, BLOCK)  # 0 is the root
    before, live = request * count - 1, (index > 0) & (index <= count)
    tokens = tl.load(candidates.tokens + before + index, live, -1)
    parents = tl.load(candidates.parents + before + index, live, -1) + 1
    chances = _clamped(tl.load(candidates.chances + before + index, live, 0.0))
    sound = (tokens >= 0) & (tokens < vocab_size) & (parents >= 0) & (parents < index)
    parents = tl.where(sound, parents, 0)
    survivals, depths = tl.where(index == 0, 1.0, -1.0), tl.zeros((BLOCK,), tl.int32)
    for depth in range(1, max_depth + 1):
        inherited = tl.gather(survivals, parents, 0)
        reached = sound & (inherited >= 0) & (survivals < 0)
        survivals, depths = tl.where(reached, inherited * chances, survivals), tl.where(reached, depth, depths)

    best = tl.topk(tl.where(survivals >= 0, _draft_key(survivals, depths, index), 0), NODES)
    nodes = tl.arange(0, NODES)
    used = (best > 0) & (nodes < max_nodes)
    drafts, sources = used & (nodes > 0), key_index(best) % _INDICES
    above = tl.load(candidates.parents + before + sources, drafts, -2) + 1
    cells, inside = request * width + nodes, nodes < width
    tl.store(trees.tokens + cells, tl.load(candidates.tokens + before + sources, drafts, -1), inside)
    tl.store(trees.parents + cells, tl.max(tl.where(above[:, None] == sources[None, :], nodes[None, :], -1), 1), inside)
    tl.store(trees.depths + cells, tl.where(used, key_index(best) // _INDICES, 0), inside)
    tl.store(trees.survivals + cells, tl.where(used, key_score(best), -1.0), inside)
    tl.store(trees.chances + cells, _clamped(tl.load(candidates.chances + before + sources, drafts, 0.0)), inside)


@Kernel
@triton.jit(do_not_specialize=["width"])
def _flatten_trees(
    trees: Trees, slots: Pointer, sequences: Sequences, rows: Rows, width: Scalar, NODES: tl.constexpr
) -> None:
    await_then_let_start()
    request, nodes = tl.program_id(0), tl.arange(0, NODES)
    start, slot = tl.load(rows.starts + request), tl.load(slots + request)
    live = nodes < tl.load(rows.starts + request + 1) - start
    prefix, row, tree = tl.load(sequences.lengths + slot), start + nodes, request * width
    text = sequences.tokens + slot * sequences.width + prefix
    tokens = tl.where(nodes == 0, tl.load(text), tl.load(trees.tokens + tree + nodes, live, 0))
    parents, depths = tl.load(trees.parents + tree + nodes, live, 0), tl.load(trees.depths + tree + nodes, live, 0)
    addresses = address_of(sequences, slot, prefix + nodes, live)
    tl.store(text + nodes, tokens, live & (nodes > 0))
    store_row(rows, row, tokens, slot, prefix, depths, addresses, tl.where(parents < 0, -1, start + parents), live)
    ancestors = nodes
    for up in range(tl.max(depths)):
        tl.store(rows.paths + row * MAX_PATH + depths - up, ancestors, up < depths)
        ancestors = tl.gather(parents, tl.maximum(ancestors, 0), 0)
