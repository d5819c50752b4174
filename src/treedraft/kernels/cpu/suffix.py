import struct

from torch import Tensor

from treedraft import kernels
from treedraft.kernels.cpu.library import address, library
from treedraft.kernels.reference.suffix import Suffixes, num_candidates
from treedraft.kernels.tables import Candidates, Rows, Sequences


@kernels.remember_suffixes.register("cpu")
def remember_suffixes(counts: Tensor, rows: Rows, sequences: Sequences, memory: Suffixes) -> None:
    tables = counts, rows.starts, rows.slots, rows.prefixes
    library().remember_suffixes(_in_c(memory, sequences), *map(address, tables), len(counts))


@kernels.match_suffixes.register("cpu")
def match_suffixes(
    slots: Tensor, sequences: Sequences, memory: Suffixes, depth: int, topk: int, nodes: int
) -> Candidates:
    count = num_candidates(topk, nodes)
    candidates = Candidates.empty(len(slots), count, slots.device)
    tables = map(address, (slots, *candidates))
    library().match_suffixes(_in_c(memory, sequences), *tables, len(slots), depth, topk, count)
    return candidates


def _in_c(memory: Suffixes, sequences: Sequences) -> bytes:
    fields = *memory, sequences.tokens, sequences.lengths, sequences.ends, sequences.width
    return struct.pack(f"{len(fields)}q", *[each if isinstance(each, int) else each.data_ptr() for each in fields])
