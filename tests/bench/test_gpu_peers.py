"""The parts of benchmarks/gpu_peers.py that a run without peers does not reach."""

import math
import os
import sys
import time

import psutil
import pytest
from peers.job import Job
from peers.loads import is_settled
from peers.table import Row, markdown
from peers.traces import top_kernels
from peers.turns import Worker, take_turns

STAND_IN = """
import pickle, subprocess, sys, time, psutil
job = pickle.load(open(sys.argv[-1], "rb"))
child = job.gates / "child"
while job.name == "large" and not (job.results / "quick.json").exists():
    time.sleep(0.01)
job.wait_at("start")
if job.name == "broken":
    child.with_suffix(".new").write_text(str(subprocess.Popen(["sleep", "30"], process_group=0).pid))
    child.with_suffix(".new").rename(child)
    while not (job.results / "quick.json").exists():
        time.sleep(0.01)
    sys.exit(1)
while not child.exists():
    time.sleep(0.01)
job.wait_at("measure")
job.save({"child": psutil.Process(int(child.read_text())).status() if job.name == "quick" else None})
job.wait_at("end")
"""


def test_engines_start_as_memory_allows_and_are_measured_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    workers, events = [], []
    for name, memory in {"quick": 1, "broken": 1, "large": 3}.items():
        job = Job(name, {}, [], {}, tmp_path, tmp_path, "auto", 0, 0, tmp_path, tmp_path, os.getpid())
        workers.append(Worker(job, [sys.executable, "-c", STAND_IN], memory))

    def report(worker, event):
        events.append(f"{worker.job.name} {event}")

    take_turns(workers, 3, time.monotonic() + 30, lambda: None, report, drain_seconds=0.1)
    assert sorted(events[:2]) == ["broken starts", "quick starts"]
    assert events[2:5] == ["quick is measured", "quick is done", "broken failed"]
    assert events[5:] == ["large starts", "large is measured", "large is done"]
    assert workers[0].job.saved() == {"child": psutil.STATUS_STOPPED}
    assert not any(worker.members() for worker in workers)


def test_the_table_compares_with_the_fastest_peer_and_marks_what_is_doubtful():
    samples = {
        "treedraft": {"step": [4, 4, 9], "offline": [9000]},
        "vllm": {"step": [8, 8], "offline": [12000]},
        "vllm-cascade": {"step": [5, 5]},
        "sglang": {"step": [5, 7]},
    }
    records = {name: {"version": "1", "samples": each} for name, each in samples.items()}
    rows = [Row("Step", "step", list(samples)), Row("Offline", "offline", ["treedraft", "vllm", "sglang"], True)]
    assert markdown(rows, records).splitlines()[2:4] == [
        "| Step | 5.00 with cascade; 8.00 | ~6.00 | 4.00 | 1.25 |",
        "| Offline | 12,000 | not measured | 9,000 | **0.75**† |",
    ]


@pytest.mark.parametrize(
    ("samples", "expected"),
    [([1], False), ([1, 1.005], True), ([1, 1.02], False), ([9, 1, 1.005], True), ([1, 1, 2, 3, 3], False)],
)
def test_samples_settle_when_one_confirms_the_median(samples, expected):
    assert is_settled(samples) == expected


def test_a_kernel_is_not_charged_for_waiting_on_the_one_before():
    spans = {"first": (0, 1000), "early": (200, 1100), "late": (2000, 500)}
    events = [{"cat": "kernel", "name": name, "ts": start, "dur": dur} for name, (start, dur) in spans.items()]
    lines = top_kernels([*events, {"cat": "cuda_runtime", "name": "launch", "ts": 0, "dur": math.inf}]).splitlines()
    assert lines[0] == "The GPU was busy for 1.80 of 2.50 ms."
    assert lines[-1] == "| 0.30 | 1 | 300.0 | `early` |"
