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


class _View(NamedTuple):
    """What one request's rows can see."""

    rows: slice
    addresses: slice | Tensor  # a slice where its pages are consecutive, which saves copying the keys
    mask: Tensor | None  # [rows, keys]


@operation
def prepare_attention(rows: Rows, page_table: Tensor, spec: AttentionSpec) -> Attend:
    """Returns attention for this pass: from queries [N, heads, key size] and a cache to [N, heads * value size]."""
    spans = [slice(start, stop) for start, stop in pairwise(rows.starts.tolist()) if stop > start]
    views = [_view(rows, span, page_table, spec) for span in spans]
    padding = len(rows.tokens) - int(rows.starts[-1])

    def attend(queries: Tensor, cache: Tensor) -> Tensor:
        outputs = []
        for view in views:
            cells = cache[None, :, view.addresses]
            output = F.scaled_dot_product_attention(
                queries[None, view.rows].transpose(1, 2),
                cells[..., : spec.key_size],
                cells[..., spec.value_offset : spec.value_offset + spec.value_size],
                view.mask,
                scale=spec.scale,
                enable_gqa=True,
            )
            outputs.append(output[0].transpose(0, 1).flatten(1))
        if padding:
            outputs.append(queries.new_zeros(padding, queries.shape[1] * spec.value_size))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    return attend


def _view(rows: Rows, span: slice, page_table: Tensor, spec: AttentionSpec) -> _View:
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

    lowest = (prefix + depths).clamp(max=spec.first_key)
    if spec.window is not None:
        lowest = lowest.maximum(rows.positions[span, None] - spec.window + 1)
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
    return _View(span, addresses, None if bool(mask.all()) else mask)
