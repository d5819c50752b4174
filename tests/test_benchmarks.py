"""Each benchmark runs to its end at a tiny size. Those that compare outputs fail if any differ."""

import atexit
import multiprocessing
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
from interpreter import hasten

ROOT = Path(__file__).parents[1]
SCRIPTS = [path.stem for path in sorted((ROOT / "benchmarks").glob("*.py")) if '"__main__"' in path.read_text()]
SCRIPTS = [name for name in SCRIPTS if "llama_cpp" not in name]  # tests/bench gives those a stand-in for its server
ARGUMENTS = {"tune_linear": ["llama-8b", "1"], "gpu_peers": ["--engines", "treedraft", "treedraft-tree"]}
SLOW_IMPORTS = ["torch", "pytest", "transformers.models.auto.tokenization_auto"]


def run_as_main(arguments, folder):
    for stream, name in (1, "out"), (2, "errors"):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT), stream)
    sys.argv = arguments
    pytest.MonkeyPatch().setattr("treedraft.engine.profiler._CPU_SECONDS", 0)  # each kind of pass still runs
    if "tune_linear" in arguments[0]:
        hasten(pytest.MonkeyPatch())
    try:
        runpy.run_path(arguments[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # which a fork would skip


@pytest.mark.cpu
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_benchmark_runs_and_prints_figures(script, tmp_path, monkeypatch):
    """Each in a fork of one process, which has made the imports that would take half of their time."""
    source = os.pathsep.join([str(ROOT / "src"), *sys.path])
    for name, value in {"PYTHONPATH": source, "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}.items():
        monkeypatch.setenv(name, value)
    (forks := multiprocessing.get_context("forkserver")).set_forkserver_preload(SLOW_IMPORTS)
    arguments = [str(ROOT / "benchmarks" / f"{script}.py"), *ARGUMENTS.get(script, []), "--tiny"]
    (process := forks.Process(target=run_as_main, args=(arguments, tmp_path))).start()
    process.join()
    printed = (tmp_path / "out").read_text()
    assert process.exitcode == 0, printed + (tmp_path / "errors").read_text()
    assert len(re.findall(r"\d+", printed)) > 1
    assert not re.search(r"\bnan\b|[1-9]\d* differ", printed)
