"""Runs engines so that their start-ups overlap and their measurements do not.

All import at once. They start in order, as far as the GPU's memory allows. When one is ready, every process of the
others is stopped until it has been measured, and it is then ended, which makes room for the next.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import time
from pathlib import Path

import psutil

from peers.job import END, MEASURE, START

# Last on the path, since the benchmarks' names must not hide a peer's modules.
_PROGRAM = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r}); from peers.worker import main; main()"
_POLL_SECONDS = 0.05
_PATIENCE = 180  # seconds without a result, after which an engine that is being measured is given up


class Worker:
    def __init__(self, job, python, memory):
        self.job, self.python, self.memory, self.has_started = job, python, memory, False

    def launch(self):
        orders = self.job.gates / f"{self.job.name}.pickle"
        orders.write_bytes(pickle.dumps(self.job))
        with self.job.file("log").open("w") as log:
            self.process = subprocess.Popen(
                [*self.python, "-u", "-c", _PROGRAM, orders],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def is_at(self, gate):
        return self.job.gate(gate).exists()

    def has_died(self):
        return self.process.poll() is not None

    def members(self):
        """Its session's live processes: compilers have groups of their own, and may outlive their parents."""
        found = set()
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(pid) == self.process.pid:
                    each = psutil.Process(pid)
                    if each.status() != psutil.STATUS_ZOMBIE or each.num_threads() > 1:
                        found.add(each)
        return found

    def send(self, number):
        reached = set()
        while fresh := self.members() - reached:  # one may have forked meanwhile
            for each in fresh:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.send_signal(number)
            reached |= fresh

    def end(self):
        """Returns when its memory is free."""
        self.send(signal.SIGKILL)
        limit = time.monotonic() + 20
        while self.members() and time.monotonic() < limit:
            time.sleep(_POLL_SECONDS)
        self.process.poll()


def take_turns(workers, memory, deadline, prepare, report, drain_seconds):
    """`prepare` runs while they import. `report(worker, event)` hears of progress. The deadline is a monotonic time."""
    live = []

    def retire(worker, event):
        worker.end()
        live.remove(worker)
        report(worker, event)

    try:
        for worker in workers:
            worker.launch()
            live.append(worker)
        prepare()
        while live and time.monotonic() < deadline:
            for worker in [each for each in live if each.has_died()]:
                retire(worker, "failed")
            for worker in _admitted(live, memory):
                report(worker, "starts")
            if ready := next((each for each in live if each.is_at(MEASURE)), None):
                others = [each for each in live if each is not ready]
                for worker in others:
                    worker.send(signal.SIGSTOP)
                time.sleep(drain_seconds)  # for the kernels that they have launched
                report(ready, "is measured")
                retire(ready, _measure(ready, deadline))
                for worker in others:
                    worker.send(signal.SIGCONT)
            time.sleep(_POLL_SECONDS)
        for worker in live:
            report(worker, "missed the deadline")
    finally:
        for worker in live:
            worker.send(signal.SIGKILL)
        for worker in live:
            worker.end()


def _admitted(live, memory):
    """None passes an earlier one that waits for room, so a deadline cuts from the end."""
    for worker in (each for each in live if each.is_at(START)):
        taken = sum(each.memory for each in live if each.has_started)
        if taken and taken + worker.memory > memory:
            return
        worker.has_started = True
        worker.job.gate(START).unlink()
        yield worker


def _measure(worker, deadline):
    worker.job.gate(MEASURE).unlink()
    began, saved = time.time(), worker.job.file("json")
    while not worker.is_at(END):
        if worker.has_died():
            return "failed"
        if time.monotonic() > deadline:
            return "missed the deadline"
        if time.time() > max(began, saved.stat().st_mtime if saved.exists() else 0) + _PATIENCE:
            return "hung"
        time.sleep(_POLL_SECONDS)
    return "is done"
