"""Gated DeltaNet, for prompts and trees, at one state for each request.

One step defines the bits: `S = a S; u = beta (v - S k); S = S + u k; o = S q`. Rows that are certain to be kept, which
are a prompt's and a root, advance the stored state. Any other node leaves a *record* (k, u, a), from which its
descendants and `commit_states` *replay* its step. A replay has no sum, so it is exact.
"""

import functools
from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor

from treedraft.common.constants import CONV_TAPS, PAGE_SIZE, SNAPSHOT_AT
from treedraft.kernels.dispatch import operation
from treedraft.kernels.reference.invariant import sigmoid, total, wide
from treedraft.kernels.reference.norm import normalised
from treedraft.kernels.tables import Accepted, DeltaSpec, DeltaWeights, Part, Rows, States

L2_EPS = 1e-6

# From the channels and then z, [N, channels + values], and b and then a, [N, 2 * value heads], to [N, values].
GatedDelta = Callable[[Tensor, Tensor, DeltaWeights, States], Tensor]


@operation
def prepare_gated_delta(rows: Rows, spec: DeltaSpec) -> GatedDelta:
    """Once for a pass, for all of its recurrent layers."""
    return functools.partial(_gated_delta, rows, spec)


def _gated_delta(
    rows: Rows, spec: DeltaSpec, projected: Tensor, logits: Tensor, weights: DeltaWeights, states: States
) -> Tensor:
    out = torch.zeros(len(projected), spec.value_heads, spec.size)
    for row, slot, position, ancestors in _in_order(rows):
        index, x = int(states.indices[slot]), projected[row, : spec.channels]
        earlier = [projected[each, : spec.channels] for each in reversed(ancestors)]
        earlier += [
            states.tails[index, before % CONV_TAPS] for before in range(position - len(ancestors))[:-CONV_TAPS:-1]
        ]
        record = _record([x, *earlier], logits[row], weights, spec)
        state = states.matrices[index].clone() if position else torch.zeros_like(states.matrices[index])
        for each in ancestors[1:]:  # the stored state is already past the root
            state = _replayed(state, states.records[each], spec)
        query, key, value, decay, beta = _fields(record, spec)
        value.copy_(beta * (value - decay * total(state * key)))
        state = _replayed(state, record, spec)
        out[row] = total(state * query)[..., 0]
        if ancestors:
            states.inputs[row], states.records[row, : len(record)] = x, record
        else:
            _keep(states, slot, position, state, x)
    z = wide(projected[:, spec.channels :]).reshape(out.shape)
    return (normalised(out, weights.eps) * weights.norm * (z * sigmoid(z))).flatten(1).to(projected.dtype)


@operation
def commit_states(states: States, accepted: Accepted, rows: Rows, spec: DeltaSpec) -> None:
    """Advances the states of all layers along each accepted path, past its root."""
    for start, nodes, count in zip(
        rows.starts.tolist(), accepted.nodes.tolist(), accepted.counts.tolist(), strict=False
    ):
        for row in (start + node for node in nodes[1:count]):
            slot, position = int(rows.slots[row]), int(rows.positions[row])
            for tensors in zip(*states[:4], strict=True):
                layer = States(*tensors, *states[4:])
                state = _replayed(layer.matrices[layer.indices[slot]], layer.records[row], spec)
                _keep(layer, slot, position, state, layer.inputs[row])


def in_turn(rows: Rows) -> list[Part]:
    """A pass's prompts, which have no paths, come before its trees: a root may follow a prompt of the same pass."""
    if rows.parts is None:
        return [Part(rows.starts, rows.paths)]
    return [Part(rows.parts[1].starts, None), rows.parts[0]]


def _in_order(rows: Rows) -> Iterator[tuple[int, int, int, list[int]]]:
    """Each row, with its slot, its position, and in a tree the rows of its ancestors from the root on."""
    for starts, paths in in_turn(rows):
        for start, stop in pairwise(starts.tolist()):
            for row in range(start, stop):
                ancestors = [] if paths is None else (start + paths[row, : rows.depths[row]]).tolist()
                yield row, int(rows.slots[row]), int(rows.positions[row]), ancestors


def _record(window: list[Tensor], logits: Tensor, weights: DeltaWeights, spec: DeltaSpec) -> Tensor:
    """From a token's channels and those of the tokens before it, nearest first."""
    mixed = functools.reduce(torch.add, map(torch.mul, window, weights.taps))
    heads = (mixed * sigmoid(mixed)).view(-1, spec.size)
    keyed = heads[: 2 * spec.key_heads]
    keyed *= (total(keyed * keyed) + L2_EPS).rsqrt()
    keyed[: spec.key_heads] *= spec.size**-0.5
    b, a = wide(logits).chunk(2)
    a = a + weights.dt_bias
    softplus = a.clamp(min=0) + (-a.abs()).exp().log1p()
    return torch.cat([heads.flatten(), (weights.rates * softplus).exp(), sigmoid(b)])


def _fields(record: Tensor, spec: DeltaSpec) -> tuple[Tensor, ...]:
    """Query, key, value, decay and beta, shaped to broadcast over a state. The value is a view."""
    keys, heads = spec.key_heads * spec.size, spec.value_heads
    query, key, value, decay, beta = record[: spec.channels + 2 * heads].split(
        [keys, keys, heads * spec.size, heads, heads]
    )
    keyed = (each.view(-1, 1, spec.size).repeat_interleave(heads // spec.key_heads, 0) for each in (query, key))
    return *keyed, *(each.view(heads, -1, 1) for each in (value, decay, beta))


def _replayed(state: Tensor, record: Tensor, spec: DeltaSpec) -> Tensor:
    _, key, update, decay, _ = _fields(record, spec)
    return state * decay + update * key


def _keep(states: States, slot: int, position: int, state: Tensor, x: Tensor) -> None:
    """Stores a committed token's state and input, also in any snapshot that needs them."""
    index, snapshot = int(states.indices[slot]), int(states.snapshots[slot, position // PAGE_SIZE])
    states.matrices[index], states.tails[index, position % CONV_TAPS] = state, x
    if snapshot and 0 <= (ahead := SNAPSHOT_AT - position % PAGE_SIZE) < CONV_TAPS:
        states.tails[snapshot, position % CONV_TAPS] = x
        if ahead == 0:
            states.matrices[snapshot] = state
