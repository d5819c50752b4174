import contextlib
import json
from typing import NamedTuple

import pytest

from support import TARGET, make_llm
from treedraft.batch.pool import Pool
from treedraft.cli import main
from treedraft.options import Options
from treedraft.text.processor import OpenedModel, open_model


class Outcome(NamedTuple):
    code: int
    results: dict  # by line number, in the file's order
    err: str


@pytest.fixture(scope="module")
def opened():
    return OpenedModel(open_model(TARGET, Options()))


@pytest.fixture(scope="module")
def llm(opened):
    with make_llm(opened, dtype="float32", draft="none") as llm:
        yield llm


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def command(capsys, monkeypatch, opened, llm):
    """The command, with a model that is already loaded."""
    monkeypatch.setattr("treedraft.cli.generate.load", lambda *_: contextlib.nullcontext(llm))
    monkeypatch.setattr("treedraft.cli.generate.open_for_text", lambda *_: opened)

    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main(["generate", str(TARGET), "--temperature=0", "--max-tokens=3", *arguments])
        out, err = capsys.readouterr()
        assert out == ""
        return stopped.value.code, err

    return run


@pytest.fixture
def batch(command, tmp_path, output):
    def run(content, *arguments, name="in.jsonl"):
        (tmp_path / name).write_bytes(content)
        code, err = command(f"--input={tmp_path / name}", f"--output={output}", *arguments)
        results = [json.loads(line) for line in output.read_bytes().splitlines()] if output.exists() else []
        by_line = {result["line"]: result for result in results}
        assert len(by_line) == len(results)
        return Outcome(code, by_line, err)

    return run


@pytest.fixture
def asked(monkeypatch):
    """The rows that reach the engine."""
    tasks, add = [], Pool.add
    monkeypatch.setattr(Pool, "add", lambda pool, task: tasks.append(task) or add(pool, task))
    return tasks
