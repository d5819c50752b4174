from torch import Tensor

from treedraft.kernels.dispatch import operation
from treedraft.kernels.reference.invariant import total, wide


@operation
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalises x [N, size]."""
    return (normalised(x, eps) * weight).to(x.dtype)


def normalised(x: Tensor, eps: float) -> Tensor:
    """x [N, ..., size] over its root mean square, in at least float32."""
    x = wide(x)
    return x * (total(x * x) / x.shape[-1] + eps).rsqrt()
