from torch import Tensor

from treedraft import kernels
from treedraft.common.constants import MAX_PATH
from treedraft.kernels.cpu.library import address, integers, library, words
from treedraft.kernels.tables import ONE_OUTPUT, Accepted, Committed, Rows, Sampling, Sequences


@kernels.accept.register("cpu")
def accept(tokens: Tensor, parents: Tensor, starts: Tensor, draws: Tensor) -> Accepted:
    requests = starts.shape[0] - 1
    accepted = Accepted(integers(requests, MAX_PATH), integers(requests))
    library().accept_paths(words(tokens, parents, starts, draws, *accepted, requests))
    return accepted


@kernels.commit.register("cpu")
def commit(draws: Tensor, accepted: Accepted, rows: Rows, sequences: Sequences, sampling: Sampling) -> Committed:
    (requests,), (count,) = accepted.counts.shape, draws.shape
    committed = Committed(integers(requests, 2 + 3 * MAX_PATH), integers(count), integers(count), integers(requests))
    tables = draws, *accepted, *rows[:9], *sequences, sampling.adjusted, sampling.logprobs, sampling.marks, *committed
    library().commit_paths(words(*tables, requests, count, sampling.vocab_size, ONE_OUTPUT))
    return committed


@kernels.compact_kv.register("cpu")
def compact_kv(cache: Tensor, accepted: Accepted, rows: Rows) -> None:
    layers, heads, num_addresses, width = cache.shape
    sizes = accepted.counts.shape[0], layers * heads, num_addresses, width * cache.itemsize
    library().compact_kv(words(*accepted, rows.starts, rows.addresses, address(cache), *sizes))
