import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from treedraft.kernels.dispatch import operation
from treedraft.kernels.tables import AttentionSpec, Rows
from treedraft.limits import MAX_PATH, PAGE_SIZE

Attend = Callable[[Tensor, Tensor], Tensor]

_MOST_FOLDED = 256  # rows, which bounds the mask


class _View(NamedTuple):
    """What one request's rows can see."""

    rows: slice
    addresses: slice | Tensor  # a slice where its pages are consecutive, which saves copying the keys
    mask: Tensor | None  # [rows * fold, keys] float32, added to the scores
    fold: int  # query heads that are treated as rows of one head, so that the keys they share are read once


@operation
def prepare_attention(rows: Rows, page_table: Tensor, spec: AttentionSpec) -> Attend:
    """Returns attention for this pass: from queries [N, heads, key size] and a cache to [N, heads * value size]."""
    spans = [slice(start, stop) for start, stop in pairwise(rows.starts.tolist()) if stop > start]
    lowest = lowest_places(rows, spec)
    views = [_view(rows, span, lowest[span, None], page_table, spec) for span in spans]
    padding = len(rows.tokens) - int(rows.starts[-1])

    def attend(queries: Tensor, cache: Tensor) -> Tensor:
        outputs = []
        for span, addresses, mask, fold in views:
            count, cells = span.stop - span.start, cache[None, :, addresses]
            output = F.scaled_dot_product_attention(
                queries[span]
                .view(count, -1, fold, spec.key_size)
                .transpose(0, 1)
                .reshape(1, -1, count * fold, spec.key_size),
                cells.narrow(3, 0, spec.key_size),
                cells.narrow(3, spec.value_offset, spec.value_size),
                mask,
                scale=spec.scale,
                enable_gqa=True,
            )
            outputs.append(output.view(-1, count, fold, spec.value_size).transpose(0, 1).reshape(count, -1))
        if padding:
            outputs.append(queries.new_zeros(padding, queries.shape[1] * spec.value_size))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    return attend


def lowest_places(rows: Rows, spec: AttentionSpec) -> Tensor:
    """The first position that each row sees, [N]."""
    lowest = (rows.prefixes + rows.depths).clamp(max=spec.first_key)
    return lowest if spec.window is None else lowest.maximum(rows.positions - spec.window + 1)


def _view(rows: Rows, span: slice, lowest: Tensor, page_table: Tensor, spec: AttentionSpec) -> _View:
    slot, prefix = int(rows.slots[span.start]), int(rows.prefixes[span.start])
    depths = rows.depths[span, None]
    # places [rows, keys]: each key's position as that row sees it, or -1 if it cannot.
    if rows.paths is None:
        places = torch.arange(prefix + len(depths), device=depths.device).expand(len(depths), -1)
        places = places.where(places <= prefix + depths, -1)
    else:
        steps = torch.arange(MAX_PATH, device=depths.device).minimum(depths)
        offsets = rows.paths[span].gather(1, steps)
        places = torch.arange(prefix + int(offsets.max()) + 1, device=depths.device).repeat(len(depths), 1)
        places[:, prefix:] = -1
        places.scatter_(1, prefix + offsets.long(), prefix + steps)

    first, stop = min(int(lowest.min()), prefix), places.shape[1]
    mask = places[:, first:] >= lowest

    pages = page_table[slot, first // PAGE_SIZE : (stop - 1) // PAGE_SIZE + 1]
    addresses: slice | Tensor
    if bool((pages.diff() == 1).all()):
        start = int(pages[0]) * PAGE_SIZE + first % PAGE_SIZE
        addresses = slice(start, start + stop - first)
    else:
        keys = torch.arange(first, stop, device=pages.device)
        addresses = page_table[slot, keys // PAGE_SIZE] * PAGE_SIZE + keys % PAGE_SIZE
    fold = spec.group if len(depths) * spec.group <= _MOST_FOLDED else 1
    added = None if bool(mask.all()) else torch.where(mask, 0.0, -math.inf).repeat_interleave(fold, 0)
    return _View(span, addresses, added, fold)
