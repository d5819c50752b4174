"""The recurrence of Gated DeltaNet.

A warp keeps a few rows of one head's state in registers, as *slices* of 32 keys, and takes all of a request's tokens
through them. Multiplies and adds are fused only where they are written so, and sums are pairwise, so that a token has
the same bits in a prompt, as a root, as a node and in a commit.

A tree is taken in one *walk*, depth first, which starts again from the root's state when it runs out of children. Its
steps are known beforehand and no record is written, so each step's loads are under way during the step before. To that
end a GPU repeats an ancestor's whole step, where the reference replays its stored update.
"""

from typing import TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from treedraft.common import constants
from treedraft.kernels.gpu.common import MAX_PATH, PAGE_SIZE, Block, Pointer, Scalar
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import await_inputs, let_next_start, touch
from treedraft.kernels.tables import Rows, States

SNAPSHOT_AT, SLICE = tl.constexpr(constants.SNAPSHOT_AT), tl.constexpr(32)
_MAX_NODES = tl.constexpr(constants.MAX_NODES)
_AHEAD = tl.constexpr(12)  # tokens between the prefetch of a prompt's record and its use
_FROM_ROOT, _IS_KEPT, _ONE_ROW = map(tl.constexpr, (1, 2, 4))  # a step of a walk is two flags and a row

Slices: TypeAlias = tl.tuple  # of blocks
Token: TypeAlias = tl.tuple  # query and key as slices, the value, the decay and beta


def plan_walks(rows: Rows) -> Tensor:
    """At each root's row [N, MAX_PATH], the number of steps in its tree's walk, and then those steps."""
    assert rows.paths is not None
    walks = torch.empty_like(rows.paths)
    _plan_walks[(len(rows.starts) - 1,)](rows, walks, num_warps=1)
    return walks


@Kernel
@triton.jit
def _plan_walks(rows: Rows, walks: Pointer) -> None:
    """A node's childless children come first, since their states need not be kept."""
    start = tl.load(rows.starts + tl.program_id(0))
    size = tl.load(rows.starts + tl.program_id(0) + 1) - start
    if size == 0:
        return
    nodes, levels, walk = tl.arange(0, _MAX_NODES), tl.arange(0, MAX_PATH), walks + start * MAX_PATH
    depths = tl.load(rows.depths + start + nodes, nodes < size, 0)
    parents = tl.load(rows.paths + (start + nodes) * MAX_PATH + depths - 1, depths > 0, -1)
    is_left, order, count, at = depths > 0, nodes, 0, 0
    num_left = tl.sum(is_left.to(tl.int32))  # none in a tree of padding
    for child in range(1, num_left + 1):
        order = tl.where(nodes == tl.sum(tl.where(nodes == child, parents, 0)), nodes + _MAX_NODES, order)
    for _ in range(num_left):
        first = tl.min(tl.where(is_left & (parents == at), order, 2 * _MAX_NODES))
        if first == 2 * _MAX_NODES:  # the earliest node that is left has had all of its ancestors visited
            earliest = tl.min(tl.where(is_left, nodes, _MAX_NODES))
            depth = tl.load(rows.depths + start + earliest)
            path = tl.load(rows.paths + (start + earliest) * MAX_PATH + levels)
            steps = (start + path) * _ONE_ROW + _IS_KEPT + (levels == 1) * _FROM_ROOT
            tl.store(walk + count + levels, steps, (levels > 0) & (levels < depth))
            count, at = count + depth - 1, tl.sum(tl.where(levels == depth - 1, path, 0))
            first = tl.min(tl.where(is_left & (parents == at), order, 2 * _MAX_NODES))
        node, is_kept, count = first % _MAX_NODES, first // _MAX_NODES, count + 1
        tl.store(walk + count, (start + node) * _ONE_ROW + is_kept * _IS_KEPT + (at == 0) * _FROM_ROOT)
        is_left, at = is_left & (nodes != node), tl.where(is_kept > 0, node, at)
    tl.store(walk, count)


@Kernel
@triton.jit(do_not_specialize=["num_pages"])
def recur(
    states: States, num_pages: Scalar, rows: Rows, walks: Pointer, sums: Pointer, S: tl.constexpr, VALUES: tl.constexpr
) -> None:
    """For so many rows of one head's state. It takes prompts if there are no `walks`."""
    let_next_start()
    head, request = tl.program_id(1), tl.program_id(2)
    start, stop = tl.load(rows.starts + request), tl.load(rows.starts + request + 1)
    is_idle = start == stop
    if walks is None:  # attention may have cut a prompt into pages, and the first then takes them all
        first, last = tl.load(rows.starts), tl.load(rows.starts + tl.num_programs(2))
        is_idle |= follows(rows, start, 1, first, last)
        while (is_idle == 0) & follows(rows, stop, 1, first, last):
            request += 1
            stop = tl.load(rows.starts + request + 1)
    if is_idle:
        await_inputs()
        return
    values, keys = lanes(tl.program_id(0) * VALUES, VALUES)
    cells, position = (head * S.size + values) * S.size + keys, tl.load(rows.positions + start)
    stored = matrix_of(states, tl.load(states.indices + tl.load(rows.slots + start)), S)
    touch(stored + (head * S.size + tl.program_id(0) * VALUES) * S.size + tl.arange(0, VALUES * S.size // 8) * 8, "L2")
    snapshot = snapshot_of(states, num_pages, rows, start, 1)
    await_inputs()
    state, token = load_slices(stored + cells, S, position == 0), token_at(states.records, start, head, keys, values, S)

    if walks is None:
        done, places = start, _places_in_record(head, VALUES, S)
        for row in range(start + 1, start + _AHEAD):
            _fetch(states.records, row, stop, places, S)
        while done < stop:  # up to each place that may need a snapshot
            until = tl.minimum(done + 1 + (SNAPSHOT_AT + PAGE_SIZE - position % PAGE_SIZE) % PAGE_SIZE, stop)
            snapshot = snapshot_of(states, num_pages, rows, until - 1, 1)
            for row in tl.range(done, until, loop_unroll_factor=2):
                _fetch(states.records, row + _AHEAD, stop, places, S)
                this, token = token, token_at(states.records, tl.minimum(row + 1, stop - 1), head, keys, values, S)
                state = _step(state, this, sums, row, head, values, S)
            if snapshot > 0:
                store_slices(matrix_of(states, snapshot, S) + cells, state, S)
            position, done = position + until - done, until
        store_slices(stored + cells, state, S)
    else:
        count = tl.load(walks + start * MAX_PATH)
        state = _step(state, token, sums, start, head, values, S)
        if snapshot > 0:
            store_slices(matrix_of(states, snapshot, S) + cells, state, S)
        store_slices(stored + cells, state, S)
        if count > 0:
            _walk(state, states.records, walks + start * MAX_PATH, count, sums, head, keys, values, S)


@triton.jit
def _walk(
    root: Slices,
    records: Pointer,
    walk: Pointer,
    count: Scalar,
    sums: Pointer,
    head: Scalar,
    keys: Block,
    values: Block,
    S: tl.constexpr,
) -> None:
    step, following = tl.load(walk + 1), tl.load(walk + tl.minimum(2, count))
    state, token = root, token_at(records, step // _ONE_ROW, head, keys, values, S)
    for index in tl.range(count, loop_unroll_factor=2):
        this, token = token, token_at(records, following // _ONE_ROW, head, keys, values, S)
        later = tl.load(walk + tl.minimum(index + 3, count))
        after = _step(state, this, sums, step // _ONE_ROW, head, values, S)
        if following & _FROM_ROOT:
            state = root
        elif step & _IS_KEPT:
            state = after
        step, following = following, later


@triton.jit
def lanes(first: Scalar, COUNT: tl.constexpr) -> tuple[Block, Block]:
    """The rows [lanes, 1] and keys [lanes, 4] of a slice of so many rows. A lane is what one thread holds.

    As [rows, 32], Triton would pass the state through shared memory at every token.
    """
    each = tl.arange(0, COUNT * 8)[:, None]
    return first + each // 8, each % 8 * 4 + tl.arange(0, 4)[None, :]


@triton.jit
def follows(rows: Rows, row: Scalar, steps: Scalar, first: Scalar, stop: Scalar) -> Scalar:
    """Whether a prompt's row holds the token so many places after that of another row."""
    both = (row - steps >= first) & (row < stop)
    is_same = tl.load(rows.slots + row, both, 0) == tl.load(rows.slots + row - steps, both, 0)
    gap = tl.load(rows.positions + row, both, 0) - tl.load(rows.positions + row - steps, both, 0)
    return is_same & (gap == steps)


@triton.jit
def snapshot_of(states: States, num_pages: Scalar, rows: Rows, row: Scalar, count: Scalar) -> Scalar:
    """The snapshot that needs this row, if it is one of the last `count` that the snapshot reads."""
    position = tl.load(rows.positions + row)
    ahead = SNAPSHOT_AT - position % PAGE_SIZE
    is_near = (ahead >= 0) & (ahead < count)
    slot = tl.load(rows.slots + row, is_near, 0)
    return tl.load(states.snapshots + slot * num_pages + position // PAGE_SIZE, is_near, 0)


@triton.jit
def matrix_of(states: States, index: Scalar, S: tl.constexpr) -> Pointer:
    return states.matrices + index.to(tl.int64) * (S.value_heads * S.size * S.size)


@triton.jit
def load_slices(first: Block, S: tl.constexpr, is_blank: Scalar = False) -> Slices:
    slices = ()  # type: Slices
    for index in tl.static_range(tl.constexpr(S.slices)):
        slices += (tl.where(is_blank, 0.0, tl.load(first + index * SLICE)),)
    return slices


@triton.jit
def store_slices(first: Block, slices: Slices, S: tl.constexpr) -> None:
    for index in tl.static_range(tl.constexpr(S.slices)):
        tl.store(first + index * SLICE, slices[index])


@triton.jit
def token_at(records: Pointer, row: Scalar, head: Scalar, keys: Block, values: Block, S: tl.constexpr) -> Token:
    record = records + tl.cast(row, tl.int64) * S.record_size
    query, gates = record + head // (S.value_heads // S.key_heads) * S.size + keys, record + S.channels + head
    value = tl.load(record + (2 * S.key_heads + head) * S.size + values)
    keyed = load_slices(query, S), load_slices(query + S.key_heads * S.size, S)
    return keyed[0], keyed[1], value, tl.load(gates), tl.load(gates + S.value_heads)


@triton.jit
def _places_in_record(head: Scalar, VALUES: tl.constexpr, S: tl.constexpr) -> Block:
    """For each of a program's threads, one of the 32-byte sectors that the program reads."""
    SECTORS: tl.constexpr = S.size // 8
    threads = tl.arange(0, VALUES * 8)
    keyed = (head // (S.value_heads // S.key_heads) + threads // SECTORS * S.key_heads) * S.size + threads % SECTORS * 8
    value = (2 * S.key_heads + head) * S.size + tl.program_id(0) * VALUES + threads * 8 % VALUES
    gate = S.channels + head + threads % 2 * S.value_heads
    return tl.where(threads < 2 * SECTORS, keyed, tl.where(threads < 3 * SECTORS, value, gate))


@triton.jit
def _fetch(records: Pointer, row: Scalar, stop: Scalar, places: Block, S: tl.constexpr) -> None:
    """A prompt's records have left the caches by now, and nothing else hides memory's latency."""
    touch(records + tl.cast(tl.minimum(row, stop - 1), tl.int64) * S.record_size + places, "L1")


@triton.jit
def _step(
    state: Slices, token: Token, sums: Pointer, row: Scalar, head: Scalar, values: Block, S: tl.constexpr
) -> Slices:
    """Stores the token's output, and returns the next state."""
    state = advanced(state, token, S)
    tl.store(sums + (tl.cast(row, tl.int64) * S.value_heads + head) * S.size + values, _times(state, token[0], S))
    return state


@triton.jit
def advanced(state: Slices, token: Token, S: tl.constexpr) -> Slices:
    _, key, value, decay, beta = token
    update = beta * (value - decay * _times(state, key, S))
    slices = ()  # type: Slices
    for index in tl.static_range(tl.constexpr(S.slices)):
        slices += (tl.fma(key[index], update, state[index] * decay),)
    return slices


@triton.jit
def _times(state: Slices, vector: Slices, S: tl.constexpr) -> Block:
    """Each row's product with a vector, [lanes, 1]. A sum of two has one result, whichever threads hold them."""
    x = state[0] * vector[0]
    for index in tl.static_range(1, tl.constexpr(S.slices)):
        x = tl.fma(state[index], vector[index], x)
    ROWS: tl.constexpr = x.shape[0] // 8
    x = tl.sum(tl.sum(x.reshape(ROWS, 2, 2, 2, 2, 2), 5), 4)
    for axis in tl.static_range(3, 0, -1):
        x = tl.sum(x, axis, keep_dims=True)
    return x.broadcast_to(ROWS, 2, 2, 2).reshape(ROWS * 8, 1)
