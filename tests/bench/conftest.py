from typing import NamedTuple

import pytest

from treedraft.bench import machine
from treedraft.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs `treedraft` in an empty folder, with a small engine."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "_BUFFER_BYTES", {"cpu": 2**20, "cuda": 2**20})

    def run(name, model, *flags):
        small = ["--kv-cache-tokens=2048", "--max-batch-tokens=512", "--max-requests=4", "--tree=chain:3"]
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main([name, *map(str, [model, *small, *flags])])
        return Result(ending.value.code, *capsys.readouterr())

    return run
