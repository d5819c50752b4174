"""Signs of a damaged file in a tensor. A trial pass would miss those in the experts and embeddings that it skips."""

import math

import torch
from torch import Tensor

from treedraft.errors import TreedraftError

_STRETCH = 16  # so many weights in a row are never all zero by chance
_CODES = ".qweight", ".weight_packed"


def check_tensor(stored: Tensor, loaded: Tensor, name: str, model: str) -> None:
    """`loaded` is `stored` on the device, which makes the one pass over all of it."""
    if not stored.numel() or not (stored.is_floating_point() or name.endswith(_CODES)):
        return
    if not stored.is_floating_point():
        is_finite = True
    elif stored.itemsize == 1:  # FP8 has no arithmetic, and its NaNs are the largest signed and unsigned bytes
        stored = stored.view(torch.uint8)
        is_finite = int(loaded.view(torch.int8).max()) < 0x7F and int(loaded.view(torch.uint8).max()) < 0xFF
    else:  # a sum is quickest, but may overflow
        is_finite = math.isfinite(loaded.sum()) or all(map(math.isfinite, loaded.aminmax()))
    if not is_finite:
        raise damaged(name, model, "holds NaN or infinity")
    if stored.ndim == 2 and _breaks_off(stored):
        raise damaged(name, model, "breaks off into zeros, as after an unfinished download")


def damaged(name: str, model: str, problem: str) -> TreedraftError:
    return TreedraftError(f"The tensor {name} of {model} {problem}. The checkpoint is damaged: download it again.")


def _breaks_off(matrix: Tensor) -> bool:
    """Whether dense weights stop in the middle of a row, and only zeros follow in the next.

    Sound checkpoints have zeros too (padding, pruning, layers added as the identity), but in whole rows or columns.
    """
    if matrix[:, -1].all():
        return False
    ends = matrix[:, -_STRETCH:] != 0
    is_full, is_empty = ends.all(1), ~ends.any(1)
    for row in (is_full[:-2] & is_empty[1:-1] & is_empty[2:]).nonzero()[:, 0].tolist():
        kept = matrix[row + 1].nonzero()[:, 0]
        if len(kept) >= _STRETCH / 2 and len(kept) > 0.95 * int(kept[-1]) and not matrix[row + 2].any():
            return True
    return False
