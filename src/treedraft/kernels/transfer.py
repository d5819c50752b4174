"""Copies between host and device that never make the host wait."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def upload(values: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    # PyTorch reuses a pinned block only after the copy that reads it has run.
    return torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda").to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """A host copy, valid once the work queued so far has finished."""
    return tensor.to("cpu", non_blocking=True)
