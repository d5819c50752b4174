import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import ON_GPU


@pytest.mark.skipif(ON_GPU, reason="the other tests compile the kernels for this GPU")
def test_every_kernel_compiles_for_a_consumer_gpu():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("compile_for.py"), "sm_89", "bfloat16", "5"],
        env=environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    compiled = json.loads(result.stdout.splitlines()[-1])
    assert {"_allot_nodes", "_match_ngrams", "_merge_trees", "_relax", "_expert_linear"} <= compiled.keys()
