import torch
from torch import Tensor

from treedraft.kernels.dispatch import operation


@operation
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalises x [N, size]."""
    return torch.rms_norm(x, weight.shape, weight, eps)
