"""A real server process on loopback, for the benchmarks and the tests."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

import treedraft

PATIENCE = 600  # seconds; only a failure takes this long


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Gave up waiting for {what}.")
        time.sleep(0.02)
    return result


class Server:
    """Starts at once; `ready` waits for it, so that the caller can load something else meanwhile."""

    def __init__(self, model, *flags, key=None):
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        source = os.pathsep.join([str(Path(treedraft.__file__).parents[1]), *sys.path])
        environment = os.environ | {"PYTHONPATH": source, "TREEDRAFT_API_KEY": key}
        if key is None:
            del environment["TREEDRAFT_API_KEY"]
        line = ["serve", model, "--host", "127.0.0.1", "--port", 0, "--served-model-name", "model", *flags]
        with self._log.open("w") as log:
            command = [sys.executable, "-m", "treedraft", *map(str, line)]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)

    def ready(self):
        def announced():
            if self.process.poll() is not None:
                raise RuntimeError(f"The server exited:\n{self.log}")
            return re.search(r"Serving model at (http://\S+)\n", self.log)

        self.url = wait_for(announced, "the server to start")[1]
        self.http = httpx.Client(**self.client_settings)
        children = psutil.Process(self.process.pid).children()
        [self.engine] = [child for child in children if "--multiprocessing-fork" in child.cmdline()]
        return self

    @property
    def client_settings(self):
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
        return {
            "base_url": self.url,
            "headers": self.headers,
            "timeout": PATIENCE,
            "limits": limits,
            "trust_env": False,
        }

    @property
    def log(self):
        return self._log.read_text()

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"treedraft:{name}" and labels.items() <= sample.labels.items()
        )

    def wait_until_idle(self):
        wait_for(lambda: not self.metric("num_requests_running") + self.metric("num_requests_waiting"), "idleness")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if hasattr(self, "http"):
            self.http.close()
        self.process.kill()  # the engine follows
        self.process.wait()
        self._folder.cleanup()
