import torch
import triton
import triton.language as tl
from torch import Tensor

from treedraft import kernels
from treedraft.common.constants import MAX_NODES
from treedraft.kernels.gpu.common import MAX_PATH, Pointer, Scalar, block_size
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import await_then_let_start, overlapping
from treedraft.kernels.gpu.scores import ONE_OUTPUT
from treedraft.kernels.tables import Accepted, Committed, Rows, Sampling, Sequences

_MAX_NODES = tl.constexpr(MAX_NODES)
_REPORT = tl.constexpr(2 + 3 * MAX_PATH.value)


@kernels.accept.register("gpu")
def accept(tokens: Tensor, parents: Tensor, starts: Tensor, draws: Tensor) -> Accepted:
    accepted = Accepted(tokens.new_empty(len(starts) - 1, MAX_PATH.value), tokens.new_empty(len(starts) - 1))
    _accept[(len(starts) - 1,)](tokens, parents, starts, draws, accepted, num_warps=1, **overlapping(draws.device))
    return accepted


@kernels.commit.register("gpu")
def commit(draws: Tensor, accepted: Accepted, rows: Rows, sequences: Sequences, sampling: Sampling) -> Committed:
    report = draws.new_empty(len(accepted.counts), _REPORT.value)
    committed = Committed(report, *map(torch.empty_like, (draws, draws, accepted.counts)))
    _commit[(len(report),)](
        draws, len(draws), accepted, rows, sequences, sampling, committed, num_warps=4, **overlapping(draws.device)
    )
    return committed


@kernels.compact_kv.register("gpu")
def compact_kv(cache: Tensor, accepted: Accepted, rows: Rows) -> None:
    layers, heads, num_addresses, width = cache.shape
    _compact_kv[len(accepted.counts), layers](
        cache, heads, num_addresses, accepted, rows, width, block_size(width), **overlapping(cache.device)
    )


@Kernel
@triton.jit
def _accept(tokens: Pointer, parents: Pointer, starts: Pointer, draws: Pointer, accepted: Accepted) -> None:
    await_then_let_start()
    request, nodes, steps = tl.program_id(0), tl.arange(0, _MAX_NODES), tl.arange(0, MAX_PATH)
    start = tl.load(starts + request)
    size = tl.load(starts + request + 1) - start
    above = tl.load(parents + start + nodes, nodes < size, -1) - start
    is_draft = (above >= 0) & (above < nodes)
    hit = is_draft & (tl.load(tokens + start + nodes, is_draft, 0) == tl.load(draws + start + above, is_draft, 0))
    path, count = tl.zeros((MAX_PATH,), tl.int32), 0
    node = tl.where(size > 0, 0, _MAX_NODES)
    while (node < _MAX_NODES) & (count < MAX_PATH):
        path = tl.where(steps == count, node, path)
        count += 1
        node = tl.min(tl.where(hit & (above == node), nodes, _MAX_NODES))
    tl.store(accepted.nodes + request * MAX_PATH + steps, path)
    tl.store(accepted.counts + request, count)


@Kernel
@triton.jit(do_not_specialize=["num_rows"])
def _commit(
    draws: Pointer,
    num_rows: Scalar,
    accepted: Accepted,
    rows: Rows,
    sequences: Sequences,
    sampling: Sampling,
    committed: Committed,
) -> None:
    await_then_let_start()
    request, steps = tl.program_id(0), tl.arange(0, MAX_PATH)
    start, count = tl.load(rows.starts + request), tl.load(accepted.counts + request)
    slot, prefix = tl.load(rows.slots + start, count > 0, 0), tl.load(rows.prefixes + start, count > 0, 0)
    on_path = steps < count
    path = tl.where(on_path, start + tl.load(accepted.nodes + request * MAX_PATH + steps), 0)
    drawn = tl.load(draws + path, on_path, 0)
    gained = tl.maximum(drawn, 0)

    tl.store(sequences.tokens + slot * sequences.width + prefix + 1 + steps, gained, on_path)
    tl.store(sequences.lengths + slot, tl.minimum(prefix + count, tl.load(sequences.ends + slot) - 1), count > 0)
    if tl.load(sampling.adjusted + slot) != 0:
        tl.atomic_add(sampling.marks + slot * sampling.vocab_size + gained, ONE_OUTPUT, on_path)

    size, nodes = tl.load(rows.starts + request + 1) - start, tl.arange(0, _MAX_NODES)
    stop = tl.where(request == tl.num_programs(0) - 1, num_rows, start + size)  # the last takes the padding too
    for first in range(start, stop, _MAX_NODES):
        tl.store(committed.addresses + first + nodes, 0, first + nodes < stop)
        tl.store(committed.logprobs_wanted + first + nodes, -1, first + nodes < stop)
    tl.debug_barrier()
    tl.store(committed.addresses + path, tl.load(rows.addresses + start + steps, on_path), on_path)
    tl.store(committed.logprobs_wanted + path, tl.load(sampling.logprobs + slot), on_path)
    tl.store(committed.last_rows + request, tl.max(path))
    report = committed.report + request * _REPORT
    tl.store(report, count)
    tl.store(report + 1, size)
    tl.store(report + 2 + steps, drawn)
    tl.store(report + 2 + MAX_PATH + steps, path)
    depths = tl.load(rows.depths + start + nodes, nodes < size, -1)
    tl.store(report + 2 + 2 * MAX_PATH + steps, tl.sum((depths[None, :] == steps[:, None]).to(tl.int32), 1))


@Kernel
@triton.jit(do_not_specialize=["heads"])
def _compact_kv(
    cache: Pointer,
    heads: Scalar,
    num_addresses: Scalar,
    accepted: Accepted,
    rows: Rows,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_then_let_start()
    request, layer = tl.program_id(0), tl.program_id(1)
    count = tl.load(accepted.counts + request)
    if count < 2:
        return
    steps, columns = tl.arange(0, MAX_PATH)[:, None], tl.arange(0, BLOCK)[None, :]
    nodes = tl.load(accepted.nodes + request * MAX_PATH + steps)
    moved = (steps < count) & (nodes != steps)
    addresses = rows.addresses + tl.load(rows.starts + request)
    sources, targets = tl.load(addresses + nodes, moved, 0), tl.load(addresses + steps, moved, 0)
    inside = moved & (columns < WIDTH)
    for head in range(heads):
        first = (layer * heads + head).to(tl.int64) * num_addresses
        cells = tl.load(cache + (first + sources) * WIDTH + columns, inside)
        tl.debug_barrier()  # one node's target may be another's source
        tl.store(cache + (first + targets) * WIDTH + columns, cells, inside)
