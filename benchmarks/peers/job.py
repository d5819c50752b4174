"""What one engine is to do, and the files through which it and the benchmark take turns."""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

START, MEASURE, END = "start", "measure", "end"
NODES = {"chain": 4, "tree": 32}  # with the root


@dataclass(frozen=True)
class Job:
    name: str  # the library, and then words such as chain or deterministic, joined by hyphens
    loads: dict  # by name, in the order of their measurement
    traced: list[str]
    settings: dict  # the user's, over the benchmark's
    target: Path
    drafter: Path
    load_format: str
    vocab_size: int
    token_bytes: int  # of the cache
    results: Path
    gates: Path
    supervisor: int  # a process id

    @property
    def library(self):
        return self.name.partition("-")[0]

    @property
    def words(self):
        return self.name.split("-")[1:]

    @property
    def nodes(self):
        return max(NODES.get(word, 1) for word in self.name.split("-"))

    @property
    def requests(self):
        return max(load.requests for load in self.loads.values())

    @property
    def max_len(self):
        return (max(load.max_len for load in self.loads.values()) // 2048 + 1) * 2048

    @property
    def cache_tokens(self):
        return (max(self.max_len, *(load.cache_tokens for load in self.loads.values())) // 1024 + 1) * 1024

    def has(self, kind):
        return any(isinstance(load, kind) for load in self.loads.values())

    def file(self, suffix):
        return self.results / f"{self.name}.{suffix}"

    def gate(self, name):
        """A file that the engine makes when it is ready to go on, and that the benchmark deletes when it may."""
        return self.gates / f"{self.name}.{name}"

    def wait_at(self, name):
        self.gate(name).touch()
        while self.gate(name).exists():
            os.kill(self.supervisor, 0)  # raises if nobody is left to open it
            time.sleep(0.05)

    def save(self, record):
        partial = self.file("partial")
        partial.write_text(json.dumps(record, indent=1))
        partial.replace(self.file("json"))

    def saved(self):
        return json.loads(self.file("json").read_text()) if self.file("json").exists() else {}
