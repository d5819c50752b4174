import functools

import torch
from torch import Tensor

from treedraft.kernels.dispatch import operation


@operation
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalises x [N, size]."""
    if x.dtype != torch.float32:
        return torch.rms_norm(x, weight.shape, weight, eps)
    # The same in fewer steps, which are most of its time on a CPU.
    lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.addcmul(_scalar(eps), lengths, lengths, value=1 / x.shape[-1]).rsqrt_().mul(x).mul_(weight)


_scalar = functools.cache(torch.tensor)
