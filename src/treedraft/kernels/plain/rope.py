from collections.abc import Callable

import torch
from torch import Tensor

from treedraft.kernels.dispatch import operation
from treedraft.kernels.tables import HeadNorms, Rope, Rows

RotateAndStore = Callable[[Tensor, Tensor, HeadNorms | None], Tensor]


@operation
def prepare_rope(rows: Rows, rope: Rope) -> RotateAndStore:
    """Returns the step that every layer of this pass takes between its projection and its attention.

    The step is given the heads [N, (queries + keys + values) * size], the layer's cache and any head norms. It
    normalises and rotates queries and keys, stores keys and values, and returns the queries [N, heads, size], of
    which there may be none.
    """
    half = len(rope.frequencies)
    angles = rows.positions[:, None, None] * rope.frequencies
    cos, sin = angles.cos() * rope.gain, angles.sin() * rope.gain
    cos, sin = torch.cat([cos, cos], 2), torch.cat([-sin, sin], 2)
    addresses = rows.addresses.long()

    def rotate_and_store(projected: Tensor, cache: Tensor, norms: HeadNorms | None) -> Tensor:
        kv_heads = len(cache)
        heads = projected.view(len(projected), -1, 2 * half)
        x, values = heads[:, :-kv_heads], heads[:, -kv_heads:]
        if norms is not None:
            x = torch.rms_norm(x, (2 * half,), None, norms.eps)
            x[:, :-kv_heads] *= norms.query
            x[:, -kv_heads:] *= norms.key
        x = torch.addcmul(x * cos, x.roll(half, 2), sin).to(cache.dtype)
        cache.index_copy_(1, addresses, torch.cat([x[:, -kv_heads:], values], 2).transpose(0, 1))
        return x[:, :-kv_heads]

    return rotate_and_store
