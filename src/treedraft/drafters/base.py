"""What a drafter does, and the loop by which the neural ones grow trees."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.common.constants import MAX_DEPTH
from treedraft.drafters.shape import TreeShape
from treedraft.kernels.tables import Candidates, Frontier, Rows, Sampling, Sequences
from treedraft.kernels.transfer import upload
from treedraft.layers.stack import Stack
from treedraft.models.decoder import Decoder
from treedraft.models.files import ModelFiles
from treedraft.options import Options
from treedraft.weights.parts import Manifest

_constant = functools.cache(upload)  # made before a graph is captured, and alive for as long as it is replayed


class Context(NamedTuple):
    """What a drafter is given to work with."""

    target: Decoder
    sequences: Sequences
    sampling: Sampling
    device: torch.device
    dtype: torch.dtype
    scopes: Tensor  # [S] int64; what is learned from a slot's text may serve only slots of the same scope


class Source(NamedTuple):
    """What a family is asked to open."""

    options: Options
    target: ModelFiles
    files: ModelFiles | None = None  # the checkpoint that `draft` names; None if it names the family


class DrafterSpec(NamedTuple):
    """A drafter that has passed its checks, and whose weights have not been loaded."""

    load: Callable[[Context], "Drafter"]
    max_depth: int = MAX_DEPTH
    model: ModelFiles | None = None  # if it is a whole language model
    is_neural: bool = True


class Family(ABC):
    """What `draft` names, or what recognises a checkpoint."""

    @classmethod
    @abstractmethod
    def open(cls, source: Source) -> DrafterSpec | None:
        """Runs on every rank, before any weights are loaded. None says that the source is not of this family."""


class Drafter(Family):
    """Guesses how requests go on. It never schedules or commits, and a bad guess costs only time.

    `propose`, `ingest` and `commit` are captured in CUDA graphs: their shapes must follow from their arguments' shapes,
    and they must not read device values on the host. Their batches may be padded with the scratch slot.
    """

    taps: Sequence[int] = ()
    """The target's features that `ingest` needs: its residual stream after each of these counts of layers."""
    stacks: Sequence[Stack] = ()
    """Layers whose caches the engine must allocate."""
    lazy_prefill: bool = False
    """Whether its caches are filled from tokens alone, and so can wait until it is asked to propose."""
    is_neural: bool = True
    """If not, its cost is the same at any depth."""
    stops_early: bool = False
    """Whether each level takes a pass, and it heeds `TreeShape.should_continue`, as `grow` does."""
    is_captured: bool = True
    """If not, `propose` is kept out of graphs, and may wait for the device."""
    follows_predictions: bool = False
    """If so, it drafts only for requests that bring one."""
    max_depth: int = MAX_DEPTH
    manifest: Manifest | None = None
    """Of its checkpoint, if it has one."""

    @classmethod
    def open(cls, source: Source) -> DrafterSpec | None:
        """By default it has no checkpoint, and is made from the `Context` alone."""
        make: Callable[..., Drafter] = cls
        return None if source.files else DrafterSpec(make, cls.max_depth, is_neural=cls.is_neural)

    def lookahead(self, shape: TreeShape) -> int:
        """Places past a request's committed length where `propose` writes keys."""
        return shape.num_expanded if self.stacks else 0

    @abstractmethod
    def propose(self, slots: Tensor, shape: TreeShape, num_fresh: int) -> Candidates:
        """Candidates for each of slots [B].

        If it `lazy_prefill`, it has seen all but at most the last `num_fresh` tokens of each, the root among them.
        """

    def ingest(self, rows: Rows, features: Tensor, slots: Tensor, last_rows: Tensor) -> None:
        """Takes the features [N, taps * size] of a target's pass, before they are gone. Called if it has `taps`.

        Rejected rows have addresses in the scratch page. last_rows [B] is the last row kept for each of slots [B].
        Plain rounds come late and several at once, but always in order and before the next `propose`.
        """
        raise NotImplementedError

    def commit(self, rows: Rows, counts: Tensor) -> None:
        """Hears of every round, plain or not: each request's text has gained counts [B] tokens past its root."""

    def prefill(self, rows: Rows) -> None:
        """Reads text that it has not seen yet. Called if it `lazy_prefill`."""
        raise NotImplementedError


def grow(
    context: Context,
    roots: Rows,
    shape: TreeShape,
    logits_of: Callable[[Rows, int], Tensor],
    vocab_map: Tensor | None = None,
) -> Candidates:
    """The drafting loop of every neural drafter.

    `logits_of(rows, depth)` gives the draft logits after each row of a level. It is called once for each depth, from
    the roots at 0; a row's parent is an index into the rows of the call before. Each row's children are
    `shape.topk` consecutive candidates, best first. `vocab_map` has the token of each column of the logits, either
    for all of them or as [B, depth, columns].
    """
    sequences, sampling, topk = context.sequences, context.sampling, shape.topk
    candidates = Candidates.empty(len(roots.tokens), shape.num_candidates, context.device)
    frontier = Frontier(roots, roots.parents, torch.ones_like(roots.tokens, dtype=torch.float32))
    first = expanded = 0
    for depth, (width, picks) in enumerate(shape.levels):
        if depth and shape.should_continue:
            chances = candidates.chances.numpy()[:, first : expanded * topk]
            survivals = frontier.survivals.numpy().repeat(topk).reshape(chances.shape) * chances
            if not shape.should_continue(survivals.tolist()):
                candidates.tokens.numpy()[:, expanded * topk :] = -1
                return candidates
        if depth:
            chosen = width if picks is None else _constant(picks, context.device)
            frontier = kernels.next_frontier(frontier, candidates, sequences, first, topk, chosen, expanded)
        first, expanded = expanded * topk, expanded + width
        logits = logits_of(frontier.rows, depth)
        tokens = vocab_map if vocab_map is None or vocab_map.ndim == 1 else vocab_map[:, depth]
        kernels.add_children(logits, tokens, frontier, sequences, sampling, candidates, first, topk)
    if shape.named is None:
        return candidates
    return candidates._replace(tokens=candidates.tokens.where(_constant(shape.named, context.device, torch.bool), -1))
