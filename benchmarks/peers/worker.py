"""One engine's process. It saves each result at once, and a load that fails does not end the others."""

import contextlib
import os
import pickle
import sys
import time
import traceback
from pathlib import Path

from peers import loads, traces
from peers.engines import LIBRARIES
from peers.job import END, MEASURE

_PROBES, _PROBE_LENGTH = 16, 32


def work(job):
    engine = LIBRARIES[job.library](job)
    record = {"version": engine.version, "settings": engine.settings, "seconds": {}, "errors": {}}
    record["samples"] = job.saved().get("samples", {})  # of a run that is resumed

    @contextlib.contextmanager
    def part(name):
        began = time.perf_counter()
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            record["errors"][name] = repr(error)
        record["seconds"][name] = round(time.perf_counter() - began, 1)
        job.save(record)

    with part("first tokens"):  # which agree between engines only if their weights do
        probes = [loads.text(_PROBE_LENGTH, seed, job.vocab_size) for seed in range(_PROBES)]
        record["first_tokens"] = [reply[0] for reply in engine.generate(probes, [1] * _PROBES, 0.0)]
    for name, load in reversed(job.loads.items()):  # so that what is needed first is evicted last
        with part(f"warming {name}"):
            load.warm_up(engine)
    job.wait_at(MEASURE)
    for name, load in job.loads.items():
        with part(name):
            record["samples"][name] = loads.measure(load, engine)
    for name in job.traced:  # last, since a profiler slows the launches that follow it
        with part(f"tracing {name}"):
            kernels = traces.top_kernels(traces.trace(engine, job.loads[name]))
            job.file(f"{name}.md").write_text(f"{job.name} {engine.version}, {job.loads[name]}. {kernels}")
    job.wait_at(END)


def main():
    try:
        work(pickle.loads(Path(sys.argv[1]).read_bytes()))
    except BaseException:
        traceback.print_exc()
    os._exit(1)  # a half-started engine may never join its threads
