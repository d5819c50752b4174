from torch import Tensor

from treedraft import kernels
from treedraft.kernels.cpu.library import address, floats, integers, library, words
from treedraft.kernels.tables import Rows, Sampling, Sequences


def position_words(rows: Rows, sequences: Sequences, sampling: Sampling) -> bytes:
    """The three tables that C reads to score a row."""
    return words(*rows[:9], *sequences, address(sampling.seeds), *sampling[1:])


@kernels.sample.register("cpu")
def sample(logits: Tensor, rows: Rows, sequences: Sequences, sampling: Sampling) -> Tensor:
    assert logits.shape[1] == sampling.vocab_size
    scores, draws = floats(logits), integers(len(logits))
    if library().sample(position_words(rows, sequences, sampling) + words(scores, draws, len(logits))):
        raise MemoryError
    return draws
