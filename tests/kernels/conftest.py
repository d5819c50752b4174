import pytest
import torch
from interpreter import hasten


@pytest.fixture(autouse=True)
def _kernel_setting(monkeypatch):
    torch.manual_seed(0)
    if not torch.cuda.is_available():
        hasten(monkeypatch)
        monkeypatch.setattr("treedraft.kernels.gpu.common.shared_memory", lambda device: 99 * 1024)
        monkeypatch.setattr("treedraft.kernels.gpu.common.processors", lambda device: 132)
