import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from twins import DEVICE, random_weight

from support import ON_GPU
from treedraft import kernels
from treedraft.kernels.ahead import compilers, compiling_ahead
from treedraft.kernels.gpu import linear as gpu_linear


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


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr("treedraft.kernels.ahead._CAN_PARSE_IN_THREADS", True)


@pytest.mark.skipif(not ON_GPU, reason="the interpreter compiles nothing")
def test_a_product_compiles_ahead_all_that_fewer_rows_need(three_threads):
    x, weight = torch.randn(100, 256, device=DEVICE).half(), random_weight(96, 256, torch.float16, device=DEVICE)[0]
    weight = weight._replace(bias=x[0, :96])
    variants = gpu_linear._linear.device_caches[DEVICE.index][0]
    before = len(variants)
    with compiling_ahead(DEVICE):
        whole = kernels.linear(x, weight, gated=True, float32=True)
    assert (ahead := len(variants)) > before + 1
    for count in 1, 20, 64:
        assert torch.equal(kernels.linear(x[:count], weight, gated=True, float32=True), whole[:count])
    assert len(variants) == ahead


def test_each_variant_is_compiled_ahead_once_and_a_failure_is_not_lost(three_threads):
    done = []
    with compiling_ahead(DEVICE):
        for key in "abab":
            compilers.get().submit_once(key, partial(done.append, key))
        compilers.get().wait_for("b")
        assert "b" in done
    assert sorted(done) == ["a", "b"]
    with pytest.raises(ValueError, match="no number"), compiling_ahead(DEVICE):
        compilers.get().submit_once("a", partial(int, "no number"))
    assert compilers.get() is None
