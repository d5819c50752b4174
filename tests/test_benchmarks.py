"""Each benchmark runs to its end at a tiny size. Those that compare outputs fail if any differ."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPTS = [path.stem for path in sorted((ROOT / "benchmarks").glob("*.py")) if '"__main__"' in path.read_text()]
SCRIPTS = [name for name in SCRIPTS if "llama_cpp" not in name]  # tests/bench gives those a stand-in for its server
ARGUMENTS = {"tune_linear": ["llama-8b", "1"], "gpu_peers": ["--engines", "treedraft", "treedraft-tree"]}


@pytest.mark.cpu
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_benchmark_runs_and_prints_figures(script):
    source = os.pathsep.join([str(ROOT / "src"), *sys.path])
    environment = os.environ | {"PYTHONPATH": source, "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    command = [sys.executable, ROOT / "benchmarks" / f"{script}.py", *ARGUMENTS.get(script, []), "--tiny"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(re.findall(r"\d+", result.stdout)) > 1
    assert not re.search(r"\bnan\b|[1-9]\d* differ", result.stdout)
