"""DFlash and DSpark: a small stack fills a whole block of positions in one pass.

The target's features enter only as the keys and values of committed text. The block's rows do not depend on each
other's tokens, so every level of a tree is grown from that one pass. DSpark adds two heads, which read the stack's
output for a position and the token before that position. DFlash 2 has a selector in their place.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.common.constants import MAX_ROUND_ROWS
from treedraft.drafters.base import Context, Drafter, grow
from treedraft.drafters.dflash2 import ConvConfig, ConvLayer, Selector, SelectorConfig
from treedraft.drafters.ops import Op, Ops, ServingOps
from treedraft.drafters.shape import TreeShape
from treedraft.drafters.vocabulary import load_vocabulary
from treedraft.kernels.rows import root_rows
from treedraft.kernels.tables import Candidates, Rows
from treedraft.layers.base import ForwardBatch
from treedraft.layers.linear import Embedding, capped
from treedraft.layers.llama import LlamaLayer
from treedraft.layers.stack import Stack
from treedraft.models.config import ModelConfig
from treedraft.weights.checkpoint import Checkpoint

KINDS = ("vanilla", "gated", "rnn")


@dataclass(frozen=True)
class HeadsConfig:
    rank: int  # 0 for no Markov head
    kind: str
    confidence: bool
    confidence_reads_token: bool


class MarkovHead:
    """Corrects a position's logits for the token before it, which the backbone has not seen."""

    def __init__(
        self, checkpoint: Checkpoint, config: HeadsConfig, size: int, vocab_size: int, draft_vocab_size: int
    ) -> None:
        self._kind, rank = config.kind, config.rank
        self.embed = Embedding(checkpoint.matrix("markov_head.markov_w1", vocab_size, rank), checkpoint.dtype)
        self._to_logits = checkpoint.linear({"markov_head.markov_w2": draft_vocab_size}, rank)
        if config.kind == "gated":
            self._mix = checkpoint.linear({"markov_head.gate_proj": rank}, size + rank, bias=True)
        elif config.kind == "rnn":
            self._mix = checkpoint.linear({"markov_head.joint_proj": 3 * rank}, size + 2 * rank, bias=True)

    def __call__(
        self, logits: Tensor, hidden: Tensor, previous: Tensor, states: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """New logits, and the recurrent kind's states for the children. `previous` is the embedded token."""
        bias = previous
        if self._kind == "gated":
            bias = previous * kernels.linear(torch.cat([hidden, previous], 1), self._mix).sigmoid()
        elif self._kind == "rnn":
            bias, states = self._recur(hidden, previous, states)
        return kernels.linear(bias, self._to_logits, residual=logits, float32=True), states

    def states_after(self, hidden: Tensor, roots: Tensor) -> Tensor | None:
        """The recurrent kind's states after a first row that predicts nothing, which it reads in training too."""
        return self._recur(hidden, self.embed(roots), None)[1] if self._kind == "rnn" else None

    def _recur(self, hidden: Tensor, previous: Tensor, states: Tensor | None) -> tuple[Tensor, Tensor]:
        states = torch.zeros_like(previous) if states is None else states
        keep, update, output = kernels.linear(torch.cat([states, previous, hidden], 1), self._mix).chunk(3, 1)
        return output.tanh(), update.tanh().lerp(states, keep.sigmoid())


class ConfidenceHead:
    """Estimates the chance that a position's best draft is accepted."""

    def __init__(self, checkpoint: Checkpoint, config: HeadsConfig, size: int) -> None:
        self._reads_token = config.confidence_reads_token
        self._weight = checkpoint.linear({"confidence_head.proj": 1}, size + config.rank * self._reads_token, bias=True)

    def __call__(self, hidden: Tensor, previous: Tensor | None) -> Tensor:
        x = torch.cat([hidden, previous], 1) if self._reads_token and previous is not None else hidden
        return kernels.linear(x, self._weight, float32=True).sigmoid()[:, 0]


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
    conv: ConvConfig | None = None
    selector: SelectorConfig | None = None
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None

    @property
    def max_depth(self) -> int:
        return self.size if self.anchor_first else self.size - 1


class BlockNetwork:
    """All of a block drafter but its layers, its vocabulary and its further heads."""

    def __init__(self, ops: Ops, config: BlockConfig, tap_size: int) -> None:
        self._config, size, eps = config, config.layers.hidden_size, config.layers.eps
        fc, norm = ("encoder.fc", "encoder.output_norm_enc") if ops.has("encoder.fc") else ("fc", "hidden_norm")
        self._fc = ops.linear(fc, size, len(config.taps) * tap_size)
        self._context_norm, self._norm = ops.norm(norm, size, eps), ops.norm("norm", size, eps)

    def context(self, features: Tensor) -> Tensor:
        """From which every layer takes the keys and values of committed text."""
        return self._context_norm(self._fc(features))

    def inputs(self, embed: Op, tokens: Tensor, places: Tensor) -> Tensor:
        """For rows at these places in their blocks."""
        x, scale = embed(tokens.where(places == 0, self._config.mask_token)), self._config.embedding_scale
        return x if scale == 1 else x * scale

    def outputs(self, hidden: Tensor) -> Tensor:
        return self._norm(hidden)


class BlockDrafter(Drafter):
    def __init__(self, context: Context, checkpoint: Checkpoint, config: BlockConfig) -> None:
        size, target, heads = config.layers.hidden_size, context.target, config.heads
        self._context, self._config = context, config
        self._network = BlockNetwork(ServingOps(checkpoint), config, target.config.hidden_size)
        specs = config.layers.with_attention(separate_kv=True).specs
        load = partial(ConvLayer, config=config.conv, size=config.size) if config.conv else LlamaLayer
        self._layers = [load(checkpoint, f"layers.{index}", spec) for index, spec in enumerate(specs)]
        views: dict[int, Callable[[Rows], Rows]] = {ahead: partial(_view, config, ahead) for ahead in config.ahead}
        self._stack = Stack(self._layers, context.sequences.pages, context.dtype, [views[n] for n in config.ahead])
        self._vocabulary = load_vocabulary(checkpoint, target, size, config.draft_vocab_size)
        vocab_sizes = target.config.vocab_size, config.draft_vocab_size
        self._markov = MarkovHead(checkpoint, heads, size, *vocab_sizes) if heads.rank else None
        self._confidence = ConfidenceHead(checkpoint, heads, size) if heads.confidence else None
        self._selector = Selector(checkpoint, config.selector, size, vocab_sizes[0]) if config.selector else None
        self.taps, self.stacks, self.max_depth = config.taps, [self._stack], config.max_depth

    def lookahead(self, shape: TreeShape) -> int:
        return self._config.size

    def ingest(self, rows: Rows, features: Tensor, slots: Tensor, last_rows: Tensor) -> None:
        x, batch = self._network.context(features), ForwardBatch(rows, self._context.sequences.pages)
        for layer, cache in zip(self._layers, self._stack.cache.by_layer, strict=True):
            layer.store(x, batch, cache)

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
        logits = self._vocabulary.head(hidden.flatten(0, 1), float32=True)
        logits = capped(logits, self._config.logit_scale, self._config.logit_cap).unflatten(0, hidden.shape[:2])
        roots = root_rows(self._context.sequences, slots)
        if self._selector is not None:
            return grow(self._context, roots, shape, *self._selector(logits, hidden, self._vocabulary.target_ids)), None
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
        rows = kernels.chain_rows(sequences, slots, None, config.size)
        streams = self._stack.forward(rows, self._network.inputs(self._vocabulary.embed, rows.tokens, rows.depths))
        return self._network.outputs(streams[len(self._layers)]).view(len(slots), config.size, -1)


def _view(config: BlockConfig, ahead: int, rows: Rows) -> Rows:
    return rows._replace(
        depths=(rows.depths + ahead).clamp(max=config.size - 1),
        positions=rows.prefixes if config.window_from_anchor else rows.positions,
    )
