"""Choosing the device, and copies to and from it that never make the host wait."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload(values: Sequence[Any] | np.ndarray, device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    # PyTorch reuses a pinned block only after the copy that reads it has run.
    host = torch.tensor(values, dtype=dtype)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def download(tensor: Tensor) -> Tensor:
    """A host copy, valid once the work queued so far has finished."""
    return tensor.to("cpu", non_blocking=True)


@contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    """Without gradients, and with launches going to this device if it is a GPU."""
    with torch.inference_mode(), torch.cuda.device(device if device.type == "cuda" else -1):
        yield
