"""DFlash: blocks at some of a text's roots, each of which sees the target's features of the text before it."""

import numpy as np
import torch
from torch import Tensor

from treedraft.drafters.block import BlockConfig, BlockNetwork
from treedraft.kernels.transfer import upload
from treedraft.models.decoder import Decoder
from treedraft.training.batches import Batch
from treedraft.training.layer import Layer, attention
from treedraft.training.parameters import Parameters
from treedraft.training.student import Judge, Student

_DECAY = 0.75  # of the loss's weight with each depth


class BlockStudent(Student):
    def __init__(self, ops: Parameters, config: BlockConfig, target: Decoder, ids: Tensor, temperature: float) -> None:
        size, eps = config.layers.hidden_size, config.layers.eps
        super().__init__(ops, target, ids, size, temperature)
        self._config, self._network = config, BlockNetwork(ops, config, target.config.hidden_size)
        self._layers = [
            (ops.norm(f"layers.{index}.input_layernorm", size, eps), Layer(ops, f"layers.{index}", spec, self.device))
            for index, spec in enumerate(config.layers.specs)
        ]
        self.max_depth = config.max_depth
        # DSpark's heads stay as they are, and its stack learns to go with them.
        sides = {"markov_w1": target.config.vocab_size, "markov_w2": len(ids)}
        tables = (ops.frozen(f"markov_head.{name}", rows, config.heads.rank) for name, rows in sides.items())
        self._markov = [table.to(self.dtype) for table in tables if table is not None]

    def logits(self, hidden: Tensor, previous: Tensor) -> Tensor:
        logits, scale, cap = super().logits(hidden, previous), self._config.logit_scale, self._config.logit_cap
        logits = logits if scale == 1 else logits * scale
        logits = (logits / cap).tanh() * cap if cap else logits  # the kernel has no gradient
        return torch.addmm(logits, self._markov[0][previous], self._markov[1].T) if self._markov else logits

    def unroll(self, batch: Batch, features: Tensor, judge: Judge, seed: int) -> None:
        config, network, (chosen, counts) = self._config, self._network, self._choose(batch, seed)
        roots = upload(chosen.repeat(config.size), self.device, torch.int64)
        rows, places = batch.roots[roots], torch.arange(len(roots), device=self.device) % config.size
        anchors, lengths = batch.positions[rows], [piece.num_rows for piece in batch.pieces]
        context = network.context(features).to(self.dtype)
        hidden = network.inputs(self.embed, batch.tokens[rows], places)
        for (norm, layer), ahead in zip(self._layers, config.ahead, strict=True):
            x, heads, attended = norm(hidden).to(self.dtype), layer.heads, []
            of_text = (each.split(lengths) for each in layer.keys_and_values(context, batch.positions))
            own = layer.queries(x, anchors + places), *layer.keys_and_values(x, anchors + places), anchors, places
            for *text, queries, keys, values, starts, steps in zip(
                *of_text, *(each.split(counts) for each in own), strict=True
            ):
                group, mask = (
                    heads.num_heads // heads.num_kv_heads,
                    self._mask(len(text[0]), starts, steps, ahead, heads.window),
                )
                keys, values = (
                    torch.cat(pair).repeat_interleave(group, 1) for pair in zip(text, (keys, values), strict=True)
                )
                attended.append(attention(queries[None], keys[None], values[None], heads.head_size**-0.5, mask)[0])
            hidden = layer.finish(hidden, torch.cat(attended))

        def predicting(table: Tensor) -> Tensor:
            return table.unflatten(0, (-1, config.size))[:, -self.max_depth :].flatten(0, 1)

        depths = predicting(places) - (config.size - self.max_depth)
        judge(network.outputs(predicting(hidden)), predicting(roots), depths, _DECAY**depths)

    def _choose(self, batch: Batch, seed: int) -> tuple[np.ndarray, list[int]]:
        """Roots for about as many rows as the replies have tokens, and the rows of each piece."""
        random, size, first, chosen = np.random.default_rng(seed), self._config.size, 0, []
        for piece in batch.pieces:
            chosen.append(first + random.choice(piece.num_roots, -(-piece.num_roots // size), replace=False))
            first += piece.num_roots
        return np.concatenate(chosen), [size * len(each) for each in chosen]

    def _mask(self, length: int, anchors: Tensor, places: Tensor, ahead: int, window: int | None) -> Tensor:
        """Of the blocks' rows, over a text of this length and then those rows."""
        text, positions = torch.arange(length, device=self.device), anchors + places
        in_block = (anchors[:, None] == anchors) & (places <= places[:, None] + ahead)
        mask = torch.cat([text < anchors[:, None], in_block], 1)
        if window is not None:
            origins = anchors if self._config.window_from_anchor else positions
            mask &= torch.cat([text, positions]) > origins[:, None] - window
        return mask
