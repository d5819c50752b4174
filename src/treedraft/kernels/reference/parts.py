from torch import Tensor

from treedraft.kernels.dispatch import operation


@operation
def add_parts(parts: Tensor) -> Tensor:
    """Adds parts [count, size] up from the first to the last, in float32, and rounds once."""
    total, *others = parts.float()
    for other in others:
        total = total + other
    return total.to(parts.dtype)
