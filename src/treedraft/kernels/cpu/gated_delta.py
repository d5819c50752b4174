import ctypes
import functools

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.cpu.library import address, library
from treedraft.kernels.reference.gated_delta import GatedDelta, in_turn
from treedraft.kernels.tables import Accepted, DeltaSpec, DeltaWeights, Part, Rows, States


class _Delta(ctypes.Structure):
    """As `Delta` in gated_delta.c, of tensors that the caller keeps alive."""

    _fields_ = (
        *(("tables", ctypes.c_void_p * 11), ("operands", ctypes.c_void_p * 7), ("counts", ctypes.c_int64 * 4)),
        *(("strides", ctypes.c_int64 * 2), ("sizes", ctypes.c_int64 * 5), ("eps", ctypes.c_double)),
    )

    def __init__(self, states: States, part: Part, rows: Rows, spec: DeltaSpec) -> None:
        super().__init__(
            tables=tuple(map(address, (*states, *part, rows.slots, rows.depths, rows.positions))),
            counts=(len(part.starts) - 1, states.tails.shape[-3], states.records.shape[-2], states.snapshots.shape[1]),
            sizes=(spec.key_heads, spec.value_heads, spec.size, spec.channels, spec.record_size),
        )


@kernels.prepare_gated_delta.register("cpu")
def prepare_gated_delta(rows: Rows, spec: DeltaSpec) -> GatedDelta:
    return functools.partial(_gated_delta, rows, spec)


def _gated_delta(
    rows: Rows, spec: DeltaSpec, projected: Tensor, logits: Tensor, weights: DeltaWeights, states: States
) -> Tensor:
    out = torch.zeros(len(projected), spec.value_heads * spec.size, dtype=torch.float32)
    operands = projected.float(), logits.float(), *weights[:4], out
    for part in in_turn(rows):
        records = out.new_empty(len(out), spec.record_size) if part.paths is None else states.records
        delta = _Delta(states._replace(records=records), part, rows, spec)
        delta.operands = tuple(map(Tensor.data_ptr, operands))
        delta.strides, delta.eps = (operands[0].stride(0), operands[1].stride(0)), weights.eps
        library().gated_delta(ctypes.byref(delta))
    return out.to(projected.dtype)


@kernels.commit_states.register("cpu")
def commit_states(states: States, accepted: Accepted, rows: Rows, spec: DeltaSpec) -> None:
    delta = _Delta(states, Part(rows.starts, rows.paths), rows, spec)
    library().commit_states(ctypes.byref(delta), *map(address, accepted), len(states.matrices))
