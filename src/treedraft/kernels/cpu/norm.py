import torch
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.cpu.library import address, floats, library, narrowed


@kernels.rms_norm.register("cpu")
def rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, factor: Tensor | None = None
) -> Tensor:
    y, added = torch.empty(x.shape, dtype=torch.float32), None if residual is None else floats(residual)
    tensors = floats(x), floats(weight), added, factor, y
    library().rms_norm(*map(address, tensors), *x.shape, eps)
    return narrowed(y, x)
