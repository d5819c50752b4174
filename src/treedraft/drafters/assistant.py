"""Gemma 4's assistant: narrow layers that have only queries, and attend to the target's cache.

Like EAGLE, it reads each token beside a state for the token before it. But it stores no keys and sees no other draft,
so every node of a tree stands at the root's position, and sees the committed text alone.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.drafters.base import Context, Drafter, grow
from treedraft.drafters.ops import ServingOps
from treedraft.drafters.shape import TreeShape
from treedraft.errors import TreedraftError
from treedraft.kernels.rows import root_rows
from treedraft.kernels.tables import Candidates, Rows
from treedraft.layers.attention import GQASpec
from treedraft.layers.base import ForwardBatch
from treedraft.layers.linear import Embedding, Projection
from treedraft.layers.llama import LayerSpec
from treedraft.models.config import ModelConfig, layer_name
from treedraft.weights.checkpoint import Checkpoint

_HEADS = "lm_head", "model.embed_tokens"  # the first that it has; tokens are embedded by the target
_GATHERED_AT_ONCE = 2**26  # weights of a clustered head, which bounds its scratch


@dataclass(frozen=True)
class AssistantConfig:
    layers: ModelConfig
    sources: tuple[int, ...]  # for each layer, the target's layer whose keys and values it reads
    num_clusters: int = 0  # of tokens, if only some are scored
    chosen_clusters: int = 0


def is_spare(name: str) -> bool:
    return name.startswith(_HEADS)


class ClusteredHead:
    """Scores only the tokens of the clusters whose centroids score best. Every rank holds all of it."""

    def __init__(self, checkpoint: Checkpoint, module: str, config: AssistantConfig) -> None:
        vocab_size, size = config.layers.vocab_size, config.layers.hidden_size
        self._centroids = Projection.load(checkpoint, "masked_embedding.centroids", config.num_clusters, size)
        self._rows = Embedding(checkpoint.matrix(module, vocab_size, size), checkpoint.dtype)
        ordering = checkpoint.take("masked_embedding.token_ordering", vocab_size, floating=False)
        if int(ordering.min()) < 0 or int(ordering.max()) >= vocab_size:
            raise TreedraftError(f"The token_ordering of {checkpoint.name} names unknown tokens. Download it again.")
        self._members = ordering.to(torch.int64, copy=True).view(config.num_clusters, -1)
        self._chosen = config.chosen_clusters

    def __call__(self, x: Tensor, *, float32: Literal[True]) -> Tensor:
        tokens = self._members[self._centroids(x, float32=True).topk(self._chosen, sorted=False).indices].flatten(1)
        logits = x.new_full((len(x), self._members.numel()), -torch.inf, dtype=torch.float32)
        step = max(_GATHERED_AT_ONCE // (tokens.shape[1] * x.shape[1]), 1)
        for inputs, ids, out in zip(x.split(step), tokens.split(step), logits.split(step), strict=True):
            weights = self._rows(ids.flatten()).unflatten(0, ids.shape)
            out.scatter_(1, ids, weights.mul_(inputs[:, None]).sum(2, dtype=torch.float32))
        return logits


class Assistant(Drafter):
    def __init__(self, context: Context, checkpoint: Checkpoint, config: AssistantConfig) -> None:
        layers, target, ops = config.layers, context.target.config, ServingOps(checkpoint)
        self._context, self._sources, size = context, config.sources, layers.hidden_size
        self._narrow = ops.linear("pre_projection", size, 2 * target.hidden_size)
        self._widen = ops.linear("post_projection", target.hidden_size, size)
        self._layers = [
            layers.architecture.layer(checkpoint, layer_name(index), _reading(spec, target, source))
            for index, (spec, source) in enumerate(zip(layers.specs, config.sources, strict=True))
        ]
        self._norm = ops.norm("model.norm", size, layers.eps)
        head = _HEADS[0] if checkpoint.has_matrix(_HEADS[0], usually=False) else _HEADS[1]
        self._head = (
            ClusteredHead(checkpoint, head, config)
            if config.num_clusters
            else Projection.load(checkpoint, head, layers.vocab_size, size)
        )
        num_slots = len(context.sequences.lengths)
        self._states = torch.zeros(num_slots, target.hidden_size, dtype=context.dtype, device=context.device)
        self.taps = (target.num_layers,)

    def ingest(self, rows: Rows, features: Tensor, slots: Tensor, last_rows: Tensor) -> None:
        self._states[slots] = self._context.target.normalise(features[last_rows])

    def propose(self, slots: Tensor, shape: TreeShape, num_fresh: int) -> Candidates:
        target, sequences = self._context.target, self._context.sequences
        caches, outputs = target.stack.caches(), self._states
        batches: dict[int, dict[int, ForwardBatch]] = {}  # by source, for each width: such levels attend alike

        def logits_of(rows: Rows, depth: int) -> Tensor:
            nonlocal outputs
            if (count := len(rows.tokens)) not in batches:
                view = _on_cached_text(rows)
                batches[count] = {each: ForwardBatch(view, target.stack.page_table(each)) for each in self._sources}
            states = kernels.take_rows(outputs, rows.parents if depth else slots)
            parts = target.embedded(rows.tokens), self._widen(states) if depth else states
            hidden = self._narrow(kernels.join_columns(parts))
            for layer, source in zip(self._layers, self._sources, strict=True):
                hidden = layer(hidden, batches[count][source], caches[source])
            outputs = self._norm(hidden)
            return self._head(outputs, float32=True)

        return grow(self._context, root_rows(sequences, slots), shape, logits_of)


def attention_of(spec: LayerSpec) -> GQASpec:
    assert isinstance(spec.attention, GQASpec)
    return spec.attention


def _reading(spec: LayerSpec, target: ModelConfig, source: int) -> LayerSpec:
    """It sees no further back than its source, whose older keys may be gone, and at least one key."""
    window = min(filter(None, (attention_of(each).window for each in (spec, target.specs[source]))), default=None)
    return spec.with_attention(shared_with=source, window=window and max(window, 2))


def _on_cached_text(rows: Rows) -> Rows:
    """Each row takes its root's position and window, and the last cached token stands as its own key."""
    last = (rows.prefixes - 1).clamp_(min=0)
    return rows._replace(prefixes=last, depths=torch.zeros_like(last), positions=rows.prefixes)
