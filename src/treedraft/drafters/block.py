"""DFlash and DSpark: a small stack fills a whole block of positions in one pass.

The target's features enter only as the keys and values of committed text. The block's rows do not depend on each
other's tokens, so every level of a tree is grown from that one pass.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.drafters.base import Context, Drafter
from treedraft.drafters.growth import grow
from treedraft.drafters.markov import ConfidenceHead, HeadsConfig, MarkovHead
from treedraft.drafters.shape import TreeShape
from treedraft.drafters.vocabulary import load_vocabulary
from treedraft.kernels.rows import chain_rows, root_rows
from treedraft.kernels.tables import Candidates, Rows
from treedraft.layers.linear import Projection
from treedraft.layers.stack import Layer, Stack
from treedraft.limits import MAX_ROUND_ROWS
from treedraft.models.config import ModelConfig
from treedraft.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class BlockConfig:
    layers: ModelConfig
    draft_vocab_size: int
    taps: tuple[int, ...]
    size: int  # rows in a block: the root, then mask tokens
    mask_token: int
    anchor_first: bool  # whether each row predicts the token after its own, or fills in its own
    ahead: tuple[int, ...]  # for each layer, how many later rows of the block a row sees; 0 is causal
    window_from_anchor: bool  # whether windows count back from the root instead of from each row
    heads: HeadsConfig
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None

    @property
    def max_depth(self) -> int:
        return self.size if self.anchor_first else self.size - 1


class BlockDrafter(Drafter):
    def __init__(self, context: Context, checkpoint: Checkpoint, config: BlockConfig) -> None:
        size, target, heads = config.layers.hidden_size, context.target, config.heads
        self._context, self._config = context, config
        self._fc = Projection.load(checkpoint, "fc", size, len(config.taps) * target.config.hidden_size)
        self._context_norm, self._norm = checkpoint.norm("hidden_norm", size), checkpoint.norm("norm", size)
        layers = [
            Layer(checkpoint, f"layers.{index}", config.layers, separate_kv=True)
            for index in range(config.layers.num_layers)
        ]
        views: dict[int, Callable[[Rows], Rows]] = {ahead: partial(_view, config, ahead) for ahead in config.ahead}
        self._stack = Stack(
            layers, config.layers, context.sequences.pages, views=[views[ahead] for ahead in config.ahead]
        )
        self._vocabulary = load_vocabulary(checkpoint, target, size, config.draft_vocab_size)
        vocab_sizes = target.config.vocab_size, config.draft_vocab_size
        self._markov = MarkovHead(checkpoint, heads, size, *vocab_sizes) if heads.rank else None
        self._confidence = ConfidenceHead(checkpoint, heads, size) if heads.confidence else None
        self.taps, self.stacks, self.max_depth = config.taps, [self._stack], config.max_depth

    def lookahead(self, shape: TreeShape) -> int:
        return self._config.size

    def ingest(self, rows: Rows, features: Tensor, slots: Tensor, last_rows: Tensor) -> None:
        states = self._fc(features)
        self._stack.store(rows, kernels.rms_norm(states, self._context_norm, self._config.layers.eps))

    def propose(self, slots: Tensor, shape: TreeShape, num_fresh: int) -> Candidates:
        candidates, confidences = self.draft(slots, shape)
        if confidences is None:
            return candidates
        # The head speaks only of the best child. Its siblings share what is left as the draft's scores say.
        chances = candidates.chances.view(len(slots), -1, shape.topk)
        best = (chances[..., :1] + confidences[..., None]) / 2
        others = chances[..., 1:] * ((1 - best) / (1 - chances[..., :1]).clamp(min=1e-6))
        return candidates._replace(chances=torch.cat([best, others], 2).flatten(1))

    def draft(self, slots: Tensor, shape: TreeShape) -> tuple[Candidates, Tensor | None]:
        """Candidates with the draft's own scores, and any confidence for each expanded node, [B, expanded]."""
        groups = slots.split(MAX_ROUND_ROWS // self._config.size // 4 * 4)
        blocks = torch.cat([self._fill_blocks(group) for group in groups])
        hidden = blocks[:, -self.max_depth :][:, : shape.depth]  # the rows that predict, [B, depth, size]
        logits = self._logits(hidden.flatten(0, 1)).unflatten(0, hidden.shape[:2])
        roots = root_rows(self._context.sequences, slots)
        states: Tensor | None = None
        if self._markov is not None and not self._config.anchor_first:
            states = self._markov.states_after(blocks[:, 0], roots.tokens)
        read: list[Tensor] = []  # each level's embedded tokens, [B, width, rank]

        def at_level(table: Tensor, depth: int) -> Tensor:
            return table[:, depth, None].expand(-1, shape.levels[depth].width, -1)

        def logits_of(rows: Rows, depth: int) -> Tensor:
            nonlocal states
            base = at_level(logits, depth).contiguous().flatten(0, 1)
            if self._markov is None:
                return base
            previous = self._markov.embed(rows.tokens)
            read.append(previous.unflatten(0, (len(slots), -1)))
            states = states[rows.parents] if depth and states is not None else states
            corrected, states = self._markov(base, at_level(hidden, depth).flatten(0, 1), previous, states)
            return corrected

        candidates = grow(self._context, roots, shape, logits_of, self._vocabulary.target_ids)
        if self._confidence is None:
            return candidates, None
        expanded = torch.cat([at_level(hidden, depth) for depth in range(shape.depth)], 1).flatten(0, 1)
        confidences = self._confidence(expanded, torch.cat(read, 1).flatten(0, 1) if read else None)
        return candidates, confidences.view(len(slots), -1)

    def _fill_blocks(self, slots: Tensor) -> Tensor:
        """The outputs of every row, [B, block size, size]. A shorter block would change every row."""
        config, sequences = self._config, self._context.sequences
        rows = chain_rows(sequences, slots, sequences.lengths[slots], config.size)
        x = self._vocabulary.embed(rows.tokens.where(rows.depths == 0, config.mask_token))
        hidden = self._stack.run(rows, x if config.embedding_scale == 1 else x * config.embedding_scale)
        hidden = kernels.rms_norm(hidden, self._norm, config.layers.eps)
        return hidden.view(len(slots), config.size, -1)

    def _logits(self, hidden: Tensor) -> Tensor:
        logits, cap = self._vocabulary.head(hidden, float32=True), self._config.logit_cap
        if self._config.logit_scale != 1:
            logits *= self._config.logit_scale
        return logits if cap is None else (logits / cap).tanh() * cap


def _view(config: BlockConfig, ahead: int, rows: Rows) -> Rows:
    return rows._replace(
        depths=(rows.depths + ahead).clamp(max=config.size - 1),
        positions=rows.prefixes if config.window_from_anchor else rows.positions,
    )
