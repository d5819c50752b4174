from torch import Tensor

from treedraft.kernels.dispatch import operation
from treedraft.kernels.reference.invariant import sigmoid, wide


@operation
def gate(x: Tensor, logits: Tensor) -> Tensor:
    """x [N, size] times the sigmoid of logits of the same shape."""
    return (x * sigmoid(wide(logits))).to(x.dtype)
