import pytest
import torch


@pytest.fixture(autouse=True)
def _kernel_setting(monkeypatch):
    torch.manual_seed(0)
    if not torch.cuda.is_available():
        pytest.importorskip("triton")
        monkeypatch.setattr("treedraft.kernels.gpu.common.shared_memory", lambda device: 99 * 1024)
