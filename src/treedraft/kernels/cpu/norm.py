import torch
from torch import Tensor

from treedraft.kernels.cpu.library import address, library
from treedraft.kernels.dispatch import definition_of
from treedraft.kernels.plain import norm as plain


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.dtype != torch.float32:
        return definition_of(plain.rms_norm)(x, weight, eps)
    x, y = x.contiguous(), x.new_empty(x.shape)
    library().rms_norm(address(x), address(weight), address(y), *x.shape, eps)
    return y
