"""Arithmetic that gives a row the same bits in any batch, on any number of threads.

PyTorch's products and sums choose their order by the shape and the threads. Its `sigmoid`, `silu` and `addcmul` may
round the tail of a loop unlike its vectorised body. The definitions use these functions instead. They may also use
`+ - * /`, `exp`, `log`, `cos`, `sin`, and a softmax over the last dimension, which treat every row alike.
"""

import numpy as np
import torch
from torch import Tensor


def wide(x: Tensor) -> Tensor:
    """In at least float32. An operation works in that type, and rounds its result once."""
    return x if x.itemsize >= 4 else x.float()


def einsum_by_row(formula: str, x: Tensor, *shared: Tensor) -> Tensor:
    """An einsum whose result keeps the first dimension of x, in at least float32.

    Each row gets a call of its own, with the same shapes and strides. NumPy's einsum uses neither threads nor BLAS.
    """
    rows, *others = (wide(each).contiguous().numpy() for each in (x, *shared))
    results = [np.einsum(formula, rows[row : row + 1], *others) for row in range(max(len(rows), 1))]
    return torch.from_numpy(np.concatenate(results))


def total(x: Tensor) -> Tensor:
    """The sums over the last dimension of x [N, ..., size], which is kept."""
    return einsum_by_row("...i->...", x)[..., None]


def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + (-x).exp())
