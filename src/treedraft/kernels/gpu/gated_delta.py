"""Gated DeltaNet: the convolution and gates for all rows at once, then the recurrence, then the gated norm.

In the recurrence a warp keeps a few rows of one head's state in registers, as *slices* of 32 keys, and takes all of a
request's tokens through them. Multiplies and adds are fused only where they are written so, and sums are pairwise, so
that a token has the same bits in a prompt, as a root, as a node and in a replay.
"""

from dataclasses import dataclass
from typing import TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from treedraft import kernels
from treedraft.common import constants
from treedraft.kernels.gpu.common import MAX_PATH, PAGE_SIZE, Block, Pointer, Scalar
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import await_inputs, let_next_start, overlapping
from treedraft.kernels.reference import gated_delta as reference
from treedraft.kernels.tables import Accepted, DeltaSpec, DeltaWeights, Rows, States

_TAPS, _SNAPSHOT_AT = tl.constexpr(constants.CONV_TAPS), tl.constexpr(constants.SNAPSHOT_AT)
_L2_EPS = tl.constexpr(reference.L2_EPS)
_SLICE = tl.constexpr(32)
_HEADS = tl.constexpr(4)  # for one program of the kernels before and after the recurrence
_VALUES = 4  # rows of a state for one warp

Slices: TypeAlias = tl.tuple  # of blocks
Token: TypeAlias = tl.tuple  # query and key as slices, the value or update, the decay and beta


@dataclass(frozen=True)
class _Shape:
    """A DeltaSpec as compile-time constants."""

    key_heads: int
    value_heads: int
    size: int
    channels: int
    record_size: int
    slices: int

    @staticmethod
    def of(spec: DeltaSpec) -> "_Shape":
        sizes = spec.key_heads, spec.value_heads, spec.size, spec.channels, spec.record_size
        return _Shape(*sizes, spec.size // _SLICE.value)


@kernels.gated_delta.register("gpu")
def gated_delta(
    projected: Tensor, logits: Tensor, weights: DeltaWeights, states: States, rows: Rows, spec: DeltaSpec
) -> Tensor:
    shape, num_pages = _Shape.of(spec), states.snapshots.shape[1]
    options = {"enable_fp_fusion": False, **overlapping(projected.device)}
    sums = projected.new_empty(len(projected), spec.value_heads * spec.size, dtype=torch.float32)
    for starts, paths in reference.in_turn(rows):
        num_rows, num_requests = len(projected if paths is None else paths), len(starts) - 1
        records = sums.new_empty(num_rows, spec.record_size) if paths is None else states.records
        part = states._replace(records=records), num_pages, rows._replace(starts=starts, paths=paths, parts=None)
        _make_records[num_rows, triton.cdiv(spec.channels // spec.size, _HEADS.value)](
            *part, num_requests, projected, projected.stride(0), logits, logits.stride(0), weights, shape, **options
        )
        if paths is None:
            _keep_tails[(num_rows,)](*part, num_requests, projected, projected.stride(0), shape, **options)
        grid = spec.size // _VALUES, spec.value_heads, num_requests
        _recur[grid](*part, sums, shape, _VALUES, num_warps=1, **options)
    out = torch.empty_like(sums, dtype=projected.dtype)
    _norm_and_gate[len(out), triton.cdiv(spec.value_heads, _HEADS.value)](
        sums, projected, projected.stride(0), weights, rows.starts[-1:], out, shape, **options
    )
    return out


@kernels.commit_states.register("gpu")
def commit_states(states: States, accepted: Accepted, rows: Rows, spec: DeltaSpec) -> None:
    (num_layers, num_states), num_records = states.tails.shape[:2], states.records.shape[1]
    _commit_states[spec.value_heads, num_layers, len(accepted.counts)](
        *(states, states.snapshots.shape[1], rows, num_states, num_records, accepted, _Shape.of(spec)),
        num_warps=8,
        enable_fp_fusion=False,
    )


@Kernel
@triton.jit(do_not_specialize=["num_pages", "num_requests"])
def _make_records(
    states: States,
    num_pages: Scalar,
    rows: Rows,
    num_requests: Scalar,
    projected: Pointer,
    stride: Scalar,
    logits: Pointer,
    logits_stride: Scalar,
    weights: DeltaWeights,
    S: tl.constexpr,
) -> None:
    let_next_start()
    await_inputs()
    row, first, stop = tl.program_id(0).to(tl.int64), tl.load(rows.starts), tl.load(rows.starts + num_requests)
    if (row < first) | (row >= stop):
        return
    heads = tl.program_id(1) * _HEADS + tl.arange(0, _HEADS)[:, None]
    channels = heads * S.size + tl.arange(0, S.size)[None, :]
    inside, position, depth = heads < S.channels // S.size, tl.load(rows.positions + row), tl.load(rows.depths + row)
    index = tl.load(states.indices + tl.load(rows.slots + row))
    own = tl.load(projected + row * stride + channels, inside, 0.0)
    x = own.to(tl.float32) * tl.load(weights.taps + channels, inside, 0.0)
    for back in tl.static_range(1, _TAPS):
        if rows.paths is None:
            is_here, distance = _follows(rows, row, back, first, stop), back
        else:
            is_here, path = back <= depth, rows.paths + row * MAX_PATH + depth
            distance = tl.load(path) - tl.load(path - back, is_here, 0)
        source = tl.where(
            is_here, projected + (row - distance) * stride, _tail_of(states, index, position + _TAPS - back, S)
        )
        earlier = tl.where(back <= position, tl.load(source + channels, inside, 0.0).to(tl.float32), 0.0)
        x = tl.fma(earlier, tl.load(weights.taps + back * S.channels + channels, inside, 0.0), x)
    x *= tl.sigmoid(x)
    scale = tl.rsqrt((tl.sum(x * x, 1, keep_dims=True) + _L2_EPS) * tl.where(heads < S.key_heads, S.size, 1))
    record = states.records + row * S.record_size
    tl.store(record + channels, tl.where(heads < 2 * S.key_heads, x * scale, x), inside)

    is_head = heads < S.value_heads
    b = tl.load(logits + row * logits_stride + heads, is_head, 0.0).to(tl.float32)
    a = tl.load(logits + row * logits_stride + S.value_heads + heads, is_head, 0.0).to(tl.float32)
    a += tl.load(weights.dt_bias + heads, is_head, 0.0)
    small = tl.exp(-tl.abs(a))
    softplus = tl.maximum(a, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    tl.store(record + S.channels + heads, tl.exp(tl.load(weights.rates + heads, is_head, 0.0) * softplus), is_head)
    tl.store(record + S.channels + S.value_heads + heads, tl.sigmoid(b), is_head)
    if rows.paths is not None:
        if depth == 0:  # its place in the tail is the one that no node reads
            _keep_tail(states, num_pages, rows, row, own, channels, inside, True, S)
        else:
            tl.store(states.inputs + row * S.channels + channels, own, inside)


@Kernel
@triton.jit(do_not_specialize=["num_pages", "num_requests"])
def _keep_tails(
    states: States,
    num_pages: Scalar,
    rows: Rows,
    num_requests: Scalar,
    projected: Pointer,
    stride: Scalar,
    S: tl.constexpr,
) -> None:
    """Of prompts, whose first rows have read the tails by now."""
    let_next_start()
    await_inputs()
    row, first, stop = tl.program_id(0).to(tl.int64), tl.load(rows.starts), tl.load(rows.starts + num_requests)
    if (row < first) | (row >= stop):
        return
    is_late = _follows(rows, row + _TAPS, _TAPS, first, stop) == 0
    if is_late | (_snapshot_of(states, num_pages, rows, row, _TAPS) > 0):
        for done in range(0, S.channels, 4096):
            channels = done + tl.arange(0, 4096)
            inside = channels < S.channels
            x = tl.load(projected + row * stride + channels, inside)
            _keep_tail(states, num_pages, rows, row, x, channels, inside, is_late, S)


@Kernel
@triton.jit(do_not_specialize=["num_pages"])
def _recur(states: States, num_pages: Scalar, rows: Rows, sums: Pointer, S: tl.constexpr, VALUES: tl.constexpr) -> None:
    let_next_start()
    await_inputs()
    head, request = tl.program_id(1), tl.program_id(2)
    start, stop = tl.load(rows.starts + request), tl.load(rows.starts + request + 1)
    if start == stop:
        return
    if rows.paths is None:  # attention may have cut a prompt into pages, and the first then takes them all
        first, last = tl.load(rows.starts), tl.load(rows.starts + tl.num_programs(2))
        if _follows(rows, start, 1, first, last):
            return
        while _follows(rows, stop, 1, first, last):
            request += 1
            stop = tl.load(rows.starts + request + 1)
    values, keys = _lanes(tl.program_id(0) * VALUES, VALUES)
    cells = (head * S.size + values) * S.size + keys
    stored = _matrix_of(states, tl.load(states.indices + tl.load(rows.slots + start)), S) + cells
    state = _load_slices(stored, S, tl.load(rows.positions + start) == 0)

    num_kept = stop - start if rows.paths is None else 1
    token = _token(states.records, start, head, keys, values, S)
    for row in range(start, start + num_kept):
        this = token
        if rows.paths is None:  # loads a token ahead, since nothing else hides their latency
            token = _token(states.records, tl.minimum(row + 1, stop - 1), head, keys, values, S)
        state, _ = _step(state, this, sums, row, head, values, S)
        snapshot = _snapshot_of(states, num_pages, rows, row, 1)
        if snapshot > 0:
            _store_slices(_matrix_of(states, snapshot, S) + cells, state, S)
    _store_slices(stored, state, S)

    if rows.paths is not None:
        root = state
        for row in range(start + 1, stop):
            depth, path = tl.load(rows.depths + row), rows.paths + row * MAX_PATH
            this = _token(states.records, row, head, keys, values, S)
            if start + tl.load(path + depth - 1, depth > 0, 0) != row - 1:
                state = root
                for at in range(1, depth):
                    _q, key, update, decay, _b = _token(
                        states.records, start + tl.load(path + at), head, keys, values, S
                    )
                    state = _replayed(state, key, update, decay, S)
            state, update_of_row = _step(state, this, sums, row, head, values, S)
            record = states.records + row * S.record_size
            tl.store(record + (2 * S.key_heads + head) * S.size + values, update_of_row)
            tl.debug_barrier()  # other threads read it in a replay


@Kernel
@triton.jit(do_not_specialize_on_alignment=["num_live"])
def _norm_and_gate(
    sums: Pointer,
    projected: Pointer,
    stride: Scalar,
    weights: DeltaWeights,
    num_live: Pointer,
    out: Pointer,
    S: tl.constexpr,
) -> None:
    let_next_start()
    row, places = tl.program_id(0).to(tl.int64), tl.arange(0, S.size)[None, :]
    heads = tl.program_id(1) * _HEADS + tl.arange(0, _HEADS)[:, None]
    cells, inside, gains = heads * S.size + places, heads < S.value_heads, tl.load(weights.norm + places)
    await_inputs()
    x = tl.load(
        sums + row * S.value_heads * S.size + cells, heads < tl.where(row < tl.load(num_live), S.value_heads, 0), 0.0
    )
    z = tl.load(projected + row * stride + S.channels + cells, inside, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / S.size + weights.eps)
    tl.store(out + row * S.value_heads * S.size + cells, x * gains * (z * tl.sigmoid(z)), inside)


@Kernel
@triton.jit(do_not_specialize=["num_pages", "num_states", "num_records"])
def _commit_states(
    states: States,
    num_pages: Scalar,
    rows: Rows,
    num_states: Scalar,
    num_records: Scalar,
    accepted: Accepted,
    S: tl.constexpr,
) -> None:
    """A replay has no sum, so a program can take a whole head."""
    head, layer, request = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2)
    count = tl.load(accepted.counts + request)
    if count < 2:
        return
    start, places = tl.load(rows.starts + request), tl.arange(0, S.size)
    values, keys = _lanes(0, tl.constexpr(S.size))
    cells = (head * S.size + values) * S.size + keys
    stored = _matrix_of(states, layer * num_states + tl.load(states.indices + tl.load(rows.slots + start)), S) + cells
    state, records = _load_slices(stored, S), states.records + layer * num_records * S.record_size
    for at in range(1, count):
        row = start + tl.load(accepted.nodes + request * MAX_PATH + at)
        _q, key, update, decay, _b = _token(records, row, head, keys, values, S)
        state = _replayed(state, key, update, decay, S)
        snapshot = _snapshot_of(states, num_pages, rows, row, 1)
        if snapshot > 0:
            _store_slices(_matrix_of(states, layer * num_states + snapshot, S) + cells, state, S)
        for done in range(0, S.channels, S.value_heads * S.size):  # this program's share of the channels
            channels = done + head * S.size + places
            inside = channels < S.channels
            x = tl.load(states.inputs + (layer * num_records + row) * S.channels + channels, inside)
            in_layer = layer * num_states * _TAPS * S.channels + channels
            _keep_tail(states, num_pages, rows, row, x, in_layer, inside, at + _TAPS >= count, S)
    _store_slices(stored, state, S)


@triton.jit
def _lanes(first: Scalar, COUNT: tl.constexpr) -> tuple[Block, Block]:
    """The rows [lanes, 1] and keys [lanes, 4] of a slice of so many rows. A lane is what one thread holds.

    As [rows, 32], Triton would pass the state through shared memory at every token.
    """
    lanes = tl.arange(0, COUNT * 8)[:, None]
    return first + lanes // 8, lanes % 8 * 4 + tl.arange(0, 4)[None, :]


@triton.jit
def _follows(rows: Rows, row: Scalar, steps: Scalar, first: Scalar, stop: Scalar) -> Scalar:
    """Whether a prompt's row holds the token so many places after that of another row."""
    both = (row - steps >= first) & (row < stop)
    is_same = tl.load(rows.slots + row, both, 0) == tl.load(rows.slots + row - steps, both, 0)
    gap = tl.load(rows.positions + row, both, 0) - tl.load(rows.positions + row - steps, both, 0)
    return is_same & (gap == steps)


@triton.jit
def _snapshot_of(states: States, num_pages: Scalar, rows: Rows, row: Scalar, count: Scalar) -> Scalar:
    """The snapshot that needs this row, if it is one of the last `count` that the snapshot reads."""
    position = tl.load(rows.positions + row)
    ahead = _SNAPSHOT_AT - position % PAGE_SIZE
    is_near = (ahead >= 0) & (ahead < count)
    slot = tl.load(rows.slots + row, is_near, 0)
    return tl.load(states.snapshots + slot * num_pages + position // PAGE_SIZE, is_near, 0)


@triton.jit
def _tail_of(states: States, index: Scalar, position: Scalar, S: tl.constexpr) -> Pointer:
    return states.tails + (index.to(tl.int64) * _TAPS + position % _TAPS) * S.channels


@triton.jit
def _matrix_of(states: States, index: Scalar, S: tl.constexpr) -> Pointer:
    return states.matrices + index.to(tl.int64) * (S.value_heads * S.size * S.size)


@triton.jit
def _keep_tail(
    states: States,
    num_pages: Scalar,
    rows: Rows,
    row: Scalar,
    x: Block,
    channels: Block,
    inside: Block,
    is_late: Scalar,
    S: tl.constexpr,
) -> None:
    """In any snapshot that needs it, and if it `is_late` in its slot's state."""
    position, snapshot = tl.load(rows.positions + row), _snapshot_of(states, num_pages, rows, row, _TAPS)
    if is_late:
        index = tl.load(states.indices + tl.load(rows.slots + row))
        tl.store(_tail_of(states, index, position, S) + channels, x, inside)
    if snapshot > 0:
        tl.store(_tail_of(states, snapshot, position, S) + channels, x, inside)


@triton.jit
def _load_slices(first: Block, S: tl.constexpr, is_blank: Scalar = False) -> Slices:
    slices = ()  # type: Slices
    for index in tl.static_range(tl.constexpr(S.slices)):
        slices += (tl.where(is_blank, 0.0, tl.load(first + index * _SLICE)),)
    return slices


@triton.jit
def _store_slices(first: Block, slices: Slices, S: tl.constexpr) -> None:
    for index in tl.static_range(tl.constexpr(S.slices)):
        tl.store(first + index * _SLICE, slices[index])


@triton.jit
def _token(records: Pointer, row: Scalar, head: Scalar, keys: Block, values: Block, S: tl.constexpr) -> Token:
    record = records + tl.cast(row, tl.int64) * S.record_size
    query, gates = record + head // (S.value_heads // S.key_heads) * S.size + keys, record + S.channels + head
    value = tl.load(record + (2 * S.key_heads + head) * S.size + values)
    keyed = _load_slices(query, S), _load_slices(query + S.key_heads * S.size, S)
    return keyed[0], keyed[1], value, tl.load(gates), tl.load(gates + S.value_heads)


@triton.jit
def _step(
    state: Slices,
    token: Token,
    sums: Pointer,
    row: Scalar,
    head: Scalar,
    values: Block,
    S: tl.constexpr,
) -> tuple[Slices, Block]:
    """Stores the token's output, and returns the next state and the update."""
    query, key, value, decay, beta = token
    update = beta * (value - decay * _times(state, key, S))
    state = _replayed(state, key, update, decay, S)
    tl.store(sums + (tl.cast(row, tl.int64) * S.value_heads + head) * S.size + values, _times(state, query, S))
    return state, update


@triton.jit
def _replayed(state: Slices, key: Slices, update: Block, decay: Scalar, S: tl.constexpr) -> Slices:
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
