"""Gated DeltaNet: the convolution and gates for all rows at once, then the recurrence, then the gated norm."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from treedraft import kernels
from treedraft.common import constants
from treedraft.kernels.gpu.common import MAX_PATH, Block, Pointer, Scalar
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import await_inputs, let_next_start, overlapping
from treedraft.kernels.gpu.recurrence import (
    SLICE,
    advanced,
    follows,
    lanes,
    load_slices,
    matrix_of,
    plan_walks,
    recur,
    snapshot_of,
    store_slices,
    token_at,
)
from treedraft.kernels.reference import gated_delta as reference
from treedraft.kernels.tables import Accepted, DeltaSpec, DeltaWeights, Rows, States

_TAPS, _L2_EPS = tl.constexpr(constants.CONV_TAPS), tl.constexpr(reference.L2_EPS)
_SCRATCH_SLOT = tl.constexpr(constants.SCRATCH_SLOT)
_HEADS = tl.constexpr(4)  # for one program of the kernels before and after the recurrence
_VALUES = 16  # rows of a state for one program of the recurrence, whose warps share their reads of keys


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
        return _Shape(*sizes, spec.size // SLICE.value)


@kernels.prepare_gated_delta.register("gpu")
def prepare_gated_delta(rows: Rows, spec: DeltaSpec) -> reference.GatedDelta:
    shape, options = _Shape.of(spec), {"enable_fp_fusion": False, **overlapping(rows.starts.device)}
    parts = [rows._replace(starts=starts, paths=paths, parts=None) for starts, paths in reference.in_turn(rows)]
    walks = [None if part.paths is None else plan_walks(part) for part in parts]

    def gated_delta(projected: Tensor, logits: Tensor, weights: DeltaWeights, states: States) -> Tensor:
        sums = projected.new_empty(len(projected), spec.value_heads * spec.size, dtype=torch.float32)
        for part, walk in zip(parts, walks, strict=True):
            num_rows, num_requests = len(projected if walk is None else walk), len(part.starts) - 1
            records = sums.new_empty(num_rows, spec.record_size) if walk is None else states.records
            tables = states._replace(records=records), states.snapshots.shape[1], part
            inputs = *tables, num_requests, projected, projected.stride(0)
            grid = num_rows, triton.cdiv(spec.channels // spec.size, _HEADS.value)
            _make_records[grid](*inputs, logits, logits.stride(0), weights, shape, **options)
            if walk is None:
                _keep_tails[(num_rows,)](*inputs, shape, **options)
            warps = 4 if walk is None or num_requests < 8 else 2  # with fewer, more states are read at once
            recur[spec.size // _VALUES, spec.value_heads, num_requests](
                *tables, walk, sums, shape, _VALUES, num_warps=warps, **options
            )
        out = torch.empty_like(sums, dtype=projected.dtype)
        _norm_and_gate[len(out), triton.cdiv(spec.value_heads, _HEADS.value)](
            sums, projected, projected.stride(0), weights, rows.slots, out, shape, **options
        )
        return out

    return gated_delta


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
    row, first, stop = tl.program_id(0).to(tl.int64), tl.load(rows.starts), tl.load(rows.starts + num_requests)
    if (row < first) | (row >= stop):
        await_inputs()
        return
    heads = tl.program_id(1) * _HEADS + tl.arange(0, _HEADS)[:, None]
    channels = heads * S.size + tl.arange(0, S.size)[None, :]
    inside, position, depth = heads < S.channels // S.size, tl.load(rows.positions + row), tl.load(rows.depths + row)
    index = tl.load(states.indices + tl.load(rows.slots + row))
    taps, earlier = (tl.load(weights.taps + channels, inside, 0.0),), ()  # type: tl.tuple, tl.tuple
    for back in tl.static_range(1, _TAPS):
        if rows.paths is None:
            is_here, distance = follows(rows, row, back, first, stop), back
        else:
            is_here, path = back <= depth, rows.paths + row * MAX_PATH + depth
            distance = tl.load(path) - tl.load(path - back, is_here, 0)
        taps += (tl.load(weights.taps + back * S.channels + channels, inside, 0.0),)
        earlier += ((is_here, row - distance),)
    is_head = heads < S.value_heads
    dt_bias, rate = tl.load(weights.dt_bias + heads, is_head, 0.0), tl.load(weights.rates + heads, is_head, 0.0)
    await_inputs()

    b = tl.load(logits + row * logits_stride + heads, is_head, 0.0).to(tl.float32)
    a = tl.load(logits + row * logits_stride + S.value_heads + heads, is_head, 0.0).to(tl.float32) + dt_bias
    own = tl.load(projected + row * stride + channels, inside, 0.0)
    x = own.to(tl.float32) * taps[0]
    for back in tl.static_range(1, _TAPS):
        is_here, source = earlier[back - 1]
        here = tl.load(projected + source * stride + channels, channels < tl.where(is_here, S.channels, 0), 0.0)
        is_kept = channels < tl.where(is_here | (back > position), 0, S.channels)
        kept = tl.load(_tail_of(states, index, position + _TAPS - back, S) + channels, is_kept, 0.0)
        x = tl.fma(tl.where(is_here, here, kept).to(tl.float32), taps[back], x)
    x *= tl.sigmoid(x)
    scale = tl.rsqrt((tl.sum(x * x, 1, keep_dims=True) + _L2_EPS) * tl.where(heads < S.key_heads, S.size, 1))
    record = states.records + row * S.record_size
    tl.store(record + channels, tl.where(heads < 2 * S.key_heads, x * scale, x), inside)

    small = tl.exp(-tl.abs(a))
    softplus = tl.maximum(a, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    tl.store(record + S.channels + heads, tl.exp(rate * softplus), is_head)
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
    is_late = follows(rows, row + _TAPS, _TAPS, first, stop) == 0
    if is_late | (snapshot_of(states, num_pages, rows, row, _TAPS) > 0):
        for done in range(0, S.channels, 4096):
            channels = done + tl.arange(0, 4096)
            inside = channels < S.channels
            x = tl.load(projected + row * stride + channels, inside)
            _keep_tail(states, num_pages, rows, row, x, channels, inside, is_late, S)


@Kernel
@triton.jit(do_not_specialize_on_alignment=["slots"])
def _norm_and_gate(
    sums: Pointer,
    projected: Pointer,
    stride: Scalar,
    weights: DeltaWeights,
    slots: Pointer,
    out: Pointer,
    S: tl.constexpr,
) -> None:
    let_next_start()
    row, places = tl.program_id(0).to(tl.int64), tl.arange(0, S.size)[None, :]
    heads = tl.program_id(1) * _HEADS + tl.arange(0, _HEADS)[:, None]
    cells, inside, gains = heads * S.size + places, heads < S.value_heads, tl.load(weights.norm + places)
    num_live = tl.where(tl.load(slots + row) == _SCRATCH_SLOT, 0, S.value_heads)  # padding may have no sums
    await_inputs()
    x = tl.load(sums + row * S.value_heads * S.size + cells, heads < num_live, 0.0)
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
    """A program takes a whole head."""
    head, layer, request = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2)
    count = tl.load(accepted.counts + request)
    if count < 2:
        return
    start, places = tl.load(rows.starts + request), tl.arange(0, S.size)
    values, keys = lanes(0, tl.constexpr(S.size))
    cells = (head * S.size + values) * S.size + keys
    stored = matrix_of(states, layer * num_states + tl.load(states.indices + tl.load(rows.slots + start)), S) + cells
    state, records = load_slices(stored, S), states.records + layer * num_records * S.record_size
    for at in range(1, count):
        row = start + tl.load(accepted.nodes + request * MAX_PATH + at)
        state = advanced(state, token_at(records, row, head, keys, values, S), S)
        snapshot = snapshot_of(states, num_pages, rows, row, 1)
        if snapshot > 0:
            store_slices(matrix_of(states, layer * num_states + snapshot, S) + cells, state, S)
        for done in range(0, S.channels, S.value_heads * S.size):  # this program's share of the channels
            channels = done + head * S.size + places
            inside = channels < S.channels
            x = tl.load(states.inputs + (layer * num_records + row) * S.channels + channels, inside)
            in_layer = layer * num_states * _TAPS * S.channels + channels
            _keep_tail(states, num_pages, rows, row, x, in_layer, inside, at + _TAPS >= count, S)
    store_slices(stored, state, S)


@triton.jit
def _tail_of(states: States, index: Scalar, position: Scalar, S: tl.constexpr) -> Pointer:
    return states.tails + (index.to(tl.int64) * _TAPS + position % _TAPS) * S.channels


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
    position, snapshot = tl.load(rows.positions + row), snapshot_of(states, num_pages, rows, row, _TAPS)
    if is_late:
        index = tl.load(states.indices + tl.load(rows.slots + row))
        tl.store(_tail_of(states, index, position, S) + channels, x, inside)
    if snapshot > 0:
        tl.store(_tail_of(states, snapshot, position, S) + channels, x, inside)
