import torch
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.cpu.library import address, floats, library


@kernels.rms_norm.register("cpu")
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    tensors = floats(x), floats(weight), torch.empty(x.shape, dtype=torch.float32)
    library().rms_norm(*map(address, tensors), *x.shape, eps)
    return tensors[-1].to(x.dtype)
