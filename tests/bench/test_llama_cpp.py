"""llama.cpp as a peer, with a stand-in for its server."""

import json
import os
import re
import sys
from pathlib import Path

import cpu_llama_cpp
import llama_cpp_divergence
import psutil
import pytest

from support import DATA, TARGET
from treedraft.bench.prompts import Prompt

pytestmark = pytest.mark.cpu

MODEL = DATA / "gguf" / "llama.gguf"
QUICK = ["--device=cpu", "--context=5", "--requests=1", "--max-tokens=6", "--peer=llama.cpp"]


@pytest.fixture(autouse=True)
def _server_on_path(tmp_path, monkeypatch):
    program = tmp_path / "llama-server"
    program.write_text(f"#!{sys.executable}\n{Path(__file__).with_name('fake_llama_server.py').read_text()}")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)


def test_each_mode_gets_the_same_files_and_prompts_and_the_best_is_reported(command):
    code, out, err = command("bench", MODEL, *QUICK, "--concurrency=2", "--draft", MODEL, "--json", "--plot=a.svg")
    assert code == 0, err
    [result], calls = json.loads(out)["results"], list(map(json.loads, Path("calls.jsonl").read_text().splitlines()))
    theirs = result["llama_cpp"]
    assert (theirs["mode"], len(theirs["modes"]), theirs["speed"]["tokens"]) == ("n-gram", 4, 12)
    assert "llama.cpp, n-gram" in Path("a.svg").read_text()
    assert [call["flags"].count(str(MODEL)) for call in calls[::3]] == [1, 1, 2, 2]
    assert all("--parallel 2" in (flags := " ".join(call["flags"])) and "--host 127.0.0.1" in flags for call in calls)
    assert len({tuple(call["body"]["prompt"]) for call in calls}) == 2
    assert {(call["body"]["temperature"], call["body"]["cache_prompt"]) for call in calls} == {(0, False)}
    assert not any(psutil.pid_exists(call["pid"]) for call in calls)


def test_our_figures_survive_a_server_that_does_not_start(command, monkeypatch):
    monkeypatch.setenv("FAIL", "1")
    code, out, err = command("bench", MODEL, *QUICK, "--concurrency=1", "--llama-server=llama-server")
    assert code == 1
    assert "Identical to plain decoding: 1 of 1" in out
    assert re.search("llama.cpp failed.*unknown model architecture", " ".join(err.split()))


@pytest.mark.parametrize(
    ("model", "flag", "cause"),
    [
        (MODEL, "--llama-server=missing", "missing is not a program"),
        (TARGET, "--seed=1", "runs only a GGUF model"),
        (MODEL, "--load-format=dummy", "runs only a GGUF model's own weights"),
        (MODEL, '--config-overrides={"rms_norm_eps": 0.1}', "without config_overrides"),
    ],
)
def test_refusals(command, model, flag, cause):
    code, out, err = command("bench", model, *QUICK, flag)
    assert (code, out) == (1, "")
    assert cause in err


def test_the_benchmark_prints_every_measure(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["cpu_llama_cpp.py", "--pair", str(MODEL), str(MODEL), "--max-tokens=8"])
    monkeypatch.setattr("cpu_peers.EDITS", [[1, 2, 3]])
    monkeypatch.setattr(Prompt, "chat", Prompt)  # the model has no template
    monkeypatch.setattr("treedraft.engine.profiler._CPU_SECONDS", 0)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    cpu_llama_cpp.main()
    out = capsys.readouterr().out
    assert re.search(r"^\| code edits \(1\) \| 50000.0 \| 100000.0 \| 50000.0 \| 50000.0 \|", out, re.MULTILINE)
    assert re.search(r"(?s)over its plain.*over its best.*Prefill of 3 tokens.*first token: [\d.]+ s.*Peak memory", out)
    assert "Identical to plain decoding: 1 of 1" in out


def test_the_divergence_is_small_for_us_and_large_for_the_stand_in(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["llama_cpp_divergence.py", str(MODEL.with_stem("qwen2")), "--max-tokens=4"])
    monkeypatch.setattr(llama_cpp_divergence, "PROMPTS", [[1, 2, 3]])
    monkeypatch.setattr("treedraft.text.prompts.Encoder.conversation", lambda self, chat, *_: chat[0]["content"])
    llama_cpp_divergence.main()
    ours, theirs = map(float, re.findall(r"KL ([\d.e+-]+)", capsys.readouterr().out))
    assert 0 < ours < 0.01 < theirs
