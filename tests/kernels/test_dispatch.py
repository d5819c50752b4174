import os
import subprocess
import sys

import pytest
from twins import twin

from treedraft import kernels


@pytest.mark.parametrize("name", kernels.__all__)
def test_every_operation_has_registered_its_triton_twin(name):
    assert twin(getattr(kernels, name)).__module__.startswith("treedraft.kernels.gpu.")


@pytest.mark.cpu
def test_a_cpu_runs_its_own_twin_and_imports_no_triton():
    program = """
import sys, torch
from treedraft import kernels
kernels.rms_norm(torch.ones(1, 4), torch.ones(4), 0.0)
loaded = [name for name in sys.modules if name.startswith(("triton", "treedraft.kernels.gpu"))]
print(list(kernels.rms_norm.twins), loaded)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "['cpu'] []\n"
