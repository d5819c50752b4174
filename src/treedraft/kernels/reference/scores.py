"""From logits to the scores whose maximum is the drawn token. The sampler and the drafters share this."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from treedraft.kernels.tables import IN_PROMPT, IS_STOP, ONE_OUTPUT, Rows, Sampling, Sequences

# SplitMix64's increment and multipliers
GOLDEN, MIX_1, MIX_2 = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
LARGEST_SCORE = 3e38  # stands in for infinity, so that scores can be subtracted


def adjusted_scores(
    logits: Tensor, ids: Tensor | slice, row: int, rows: Rows, sequences: Sequences, sampling: Sampling
) -> Tensor:
    """One row's logits, whose columns are the tokens `ids`, after bias, penalties, `min_tokens` and temperature."""
    slot = int(rows.slots[row])
    scores = logits
    if sampling.adjusted[slot]:
        assert rows.paths is not None
        drafts = sequences.tokens[slot, rows.prefixes[row] + rows.paths[row, 1 : int(rows.depths[row]) + 1]]
        marks = sampling.marks[slot].index_add(0, drafts, torch.full_like(drafts, ONE_OUTPUT))[ids]
        counts, repetition = marks // ONE_OUTPUT, sampling.repetition[slot]
        scores = scores + sampling.bias[slot, ids]
        repeated = torch.where(scores > 0, scores / repetition, scores * repetition)
        scores = torch.where((counts > 0) | (marks & IN_PROMPT > 0), repeated, scores)
        scores = scores - sampling.frequency[slot] * counts - sampling.presence[slot] * (counts > 0)
        if rows.positions[row] + 1 < sampling.first_stop[slot]:
            scores = scores.masked_fill(marks & IS_STOP > 0, -math.inf)
    if sampling.temperature[slot] > 0:
        scores = scores / sampling.temperature[slot]
    return scores.nan_to_num(nan=-math.inf, posinf=LARGEST_SCORE, neginf=-math.inf)


def target_scores(logits: Tensor, row: int, rows: Rows, sequences: Sequences, sampling: Sampling) -> Tensor:
    """The adjusted scores of one of the target's rows, less the tokens that a grammar forbids there."""
    scores = adjusted_scores(logits, slice(None), row, rows, sequences, sampling)
    if sampling.constrained[int(rows.slots[row])]:
        bits = sampling.allowed[row, :, None] >> torch.arange(32, dtype=torch.int32, device=logits.device) & 1
        scores = scores.masked_fill(bits.flatten()[: len(scores)] == 0, -math.inf)
    return scores


def with_noise(scores: Tensor, ids: Tensor | slice, row: int, rows: Rows, sampling: Sampling) -> Tensor:
    """Adds the noise for the position after the row's, unless its request is greedy."""
    slot = int(rows.slots[row])
    if sampling.temperature[slot] == 0:
        return scores
    noise = gumbel_noise(int(sampling.seeds[slot]), int(rows.positions[row]) + 1, sampling.vocab_size)
    return scores + noise.to(scores.device)[ids]


@functools.lru_cache(maxsize=64)  # the drafter and all nodes of a level ask for the same position
def gumbel_noise(seed: int, position: int, vocab_size: int) -> Tensor:
    """Standard Gumbel noise [V], a pure function of seed, position and token id."""
    # The noise is large where the uniform is small, and small floats keep their precision.
    return -torch.log(-torch.log1p(-uniform(seed, position, np.arange(vocab_size))))


def uniform(seed: int, position: int, counters: np.ndarray | int) -> Tensor:
    """Numbers strictly between 0 and 1. Counters below the vocabulary's size belong to its tokens."""
    bits = _mix(_mix(_mix(np.array([seed], np.int64).view(np.uint64), 0), position), counters)
    return ((torch.from_numpy((bits >> 1).view(np.int64)).float() + 0.5) * 2.0**-63).clamp(max=1 - 2.0**-24)


def _mix(state: np.ndarray, counter: np.ndarray | int) -> np.ndarray:
    """Output number `counter` of SplitMix64 from `state`."""
    z = state + (np.atleast_1d(counter).astype(np.uint64) + 1) * np.uint64(GOLDEN)
    z = (z ^ (z >> 30)) * np.uint64(MIX_1)
    z = (z ^ (z >> 27)) * np.uint64(MIX_2)
    return z ^ (z >> 31)


def best_of(scores: Tensor) -> int:
    """The first index of the highest of scores [V]. On a CPU, NumPy searches several times as fast as PyTorch."""
    return int(scores.numpy(force=True).argmax())


def best_first(scores: Tensor, count: int) -> Tensor:
    """Indices of the `count` highest of scores [V]; ties go to the lowest index."""
    values = scores.numpy(force=True)
    contenders = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return torch.as_tensor(contenders[np.argsort(-values[contenders], kind="stable")[:count]], device=scores.device)
