"""`treedraft bench`, and the comparison script that is built on it."""

import json
import math
import re
import sys
import weakref
from pathlib import Path
from xml.etree import ElementTree

import cpu_peers
import pytest
import torch

from support import DATA, ON_GPU, TARGET, reference
from treedraft import SamplingParams
from treedraft.bench import peer, shapes
from treedraft.bench.engines import Engines, Task
from treedraft.bench.figures import Difference, Phases, Speed, TimedReply, Wave, differences
from treedraft.options import Options
from treedraft.text.processor import open_model

CASES = reference("qwen3")["cases"]
QUICK = ["--concurrency=1", "--requests=1", "--max-tokens=6"]
on_cpu = pytest.mark.skipif(ON_GPU, reason="is about the CPU")


def write_prompts(path, rows, encoding="utf-8"):
    Path(path).write_text("".join(json.dumps(row) + "\r\n" for row in rows), encoding)
    return path


def test_speeds_count_from_the_last_first_token():
    speed = Speed.of([Wave([TimedReply([0] * 4, [1, 2, 3, 4]), TimedReply([0] * 5, [2, 6, 6, 6, 6])])])
    assert speed == Speed(9, 6 / (2 + 4), 6 / 4, 9 / 6, 1.5, 2)
    assert math.isnan(Speed.of([Wave([TimedReply([0], [1])])]).tokens_per_second)


def test_json_and_plot_from_a_file_as_windows_saves_it(command):
    rows = [{"messages": case["messages"]} for case in CASES[:3]]
    path = write_prompts("<a&b>.jsonl", rows, "utf-16")
    flags = ["--draft", DATA / "eagle3", "--prompts", path, "--concurrency=1,2", "--max-tokens=12", "--ignore-eos"]
    code, out, err = command("bench", TARGET, *flags, "--json", "--plot=speeds.svg")
    assert code == 0, err
    report = json.loads(out)
    by_the_clock = "Something else slowed", "A round beat the memory floor"
    notes = [note for note in report["notes"] if not note.startswith(by_the_clock)]
    assert (report["identical"], report["random_weights"], notes) == (True, False, [])
    assert [(each["concurrency"], each["requests"]) for each in report["results"]] == [(1, 3), (2, 4)]
    for result in report["results"]:
        plain, speculative = result["plain"], result["speculative"]
        assert plain["speed"]["tokens"] == speculative["speed"]["tokens"] == 12 * result["requests"]
        assert (plain["tokens_per_round"], plain["phases"]["rows"]) == (1, result["concurrency"])
        assert speculative["tokens_per_round"] > 2
        # 16-bit weights: 8 layers and the head. Then 20 to 64 tokens of keys and values for each request.
        weights = 2 * 128 * (8 * (2 * (4 + 2) * 32 + 3 * 256) + 512)
        per_token = 8 * 2 * 2 * 32 * (2 if ON_GPU else 4) * result["concurrency"]
        assert 20 < (plain["floor_bytes"] - weights) / per_token < 64
        assert plain["floor_seconds"] == pytest.approx(plain["floor_bytes"] / report["read_bytes_per_second"])
    picture = ElementTree.parse("speeds.svg").getroot()
    assert len(picture.findall("{*}rect[@class='speculative']")) == 4
    assert "Prompts from <a&b>.jsonl; greedy; up to 12 tokens each\n" in "".join(picture.itertext())


@pytest.mark.parametrize(("plain_seconds", "bandwidth", "is_doubted"), [(2, 1, True), (1, 1e15, False)])
def test_figures_that_cannot_be_true_get_a_note(command, monkeypatch, plain_seconds, bandwidth, is_doubted):
    times = iter([plain_seconds, 1])
    monkeypatch.setattr(Phases, "of", lambda waves: Phases(next(times), 0, 0, 1, 0, 1))
    monkeypatch.setattr("treedraft.bench.machine.read_bandwidth", lambda device: bandwidth)
    notes = " ".join(json.loads(command("bench", TARGET, *QUICK, "--json").out)["notes"])
    assert ("slowed plain decoding" in notes, "beat the memory floor" in notes) == (is_doubted, is_doubted)


def test_the_heading_admits_that_rows_have_their_own_settings(command):
    path = write_prompts("rows.jsonl", [{"prompt": "Hi", "temperature": 1}])
    _, out, _ = command("bench", TARGET, "--prompts", path, *QUICK)
    assert "greedy; up to 6 tokens each, unless a row says otherwise\n" in out


def test_random_prompts_differ_where_their_seeds_pass_zero(command, monkeypatch):
    prompts, task = [], Engines.task
    monkeypatch.setattr(Engines, "task", lambda self, prompt: prompts.append(tuple(prompt.text)) or task(self, prompt))
    command("bench", TARGET, "--context=9", "--seed=-1", *QUICK, "--requests=3")
    assert len(set(prompts)) == len(prompts) >= 3


@pytest.fixture
def _small_shapes(monkeypatch):
    small = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    for name, more in ("llama-8b", {"num_hidden_layers": 8}), ("llama-8b-eagle3", {"draft_vocab_size": 256}):
        monkeypatch.setitem(shapes.CONFIGS, name, shapes.CONFIGS[name] | small | more | {"vocab_size": 512})


@pytest.mark.usefixtures("_small_shapes")
def test_a_shape_needs_no_files_and_says_that_it_is_random(command):
    code, out, err = command("bench", "llama-8b", "--draft=llama-8b-eagle3", "--context=70", *QUICK)
    assert code == 0, err
    assert out.startswith("llama-8b, draft llama-8b-eagle3, tree chain:3\n")
    assert "Prompts of 70 random tokens" in out
    assert "The weights are random, so acceptance and the speed-up mean nothing" in out
    assert re.search(r"Rows verified +1\.00 +4\.00", out)


@pytest.mark.usefixtures("_small_shapes")
def test_a_shape_takes_a_file_of_token_ids(command):
    code, out, err = command("bench", "llama-8b", "--prompts", write_prompts("ids.jsonl", [{"prompt": [1, 2]}]), *QUICK)
    assert code == 0, err
    assert "Prompts from ids.jsonl" in out


def test_a_drafters_shape_is_no_model(command):
    code, _, err = command("bench", "llama-8b-eagle3")
    assert (code, "Give llama-8b --draft llama-8b-eagle3" in err) == (1, True)


def test_changed_output_fails_the_run(command):
    lossy = ["--temperature=3", "--accept-threshold-single=0", "--accept-threshold-acc=0", "--draft", DATA / "eagle3"]
    code, out, err = command("bench", TARGET, *QUICK, *lossy)
    assert code == 1
    assert "Identical to plain decoding: 0 of 1" in out
    assert "differs from plain decoding" in err


def test_a_difference_is_the_first_token_that_left_plain_decoding():
    plain, speculative = ([Wave([TimedReply([5], []), TimedReply(tokens, [])])] for tokens in ([1, 2, 3, 4], [1, 7, 8]))
    assert differences(plain, speculative) == [Difference(1, 1, 2, 7)]


def test_the_peer_gives_our_tokens_in_its_best_mode(command, monkeypatch):
    monkeypatch.setattr(torch._dynamo.config, "disable", True)  # compiling would take most of a minute
    path = write_prompts("rows.jsonl", [{"messages": case["messages"]} for case in CASES[:2]])
    flags = ["--prompts", path, "--concurrency=1,2", "--max-tokens=8", "--draft", DATA / "llama-small"]
    code, out, err = command("bench", TARGET, *flags, "--peer=transformers", "--json", "--dtype=float32")
    assert code == 0, err
    alone, together = (result["transformers"] for result in json.loads(out)["results"])
    base = "static cache, compiled" if ON_GPU else "plain"
    assert (list(alone["modes"]), list(together["modes"])) == ([base, "assisted", "prompt lookup"], [base])
    assert alone["speed"] == alone["modes"][alone["mode"]]
    assert {speed["tokens"] for each in (alone, together) for speed in each["modes"].values()} == {16}
    assert (alone["same_replies"], together["same_replies"]) == (2, 2)


def test_the_peers_static_cache_gives_the_reference_tokens():
    theirs = peer.Peer(open_model(TARGET, Options()), None, torch.device("cpu"), torch.float32)
    tasks = [Task(case["prompt_ids"], SamplingParams(temperature=0, max_tokens=4)) for case in CASES[:2]]
    [wave] = theirs.measure(peer.COMPILED, [tasks])
    assert [reply.token_ids for reply in wave.replies] == [case["output_ids"][:4] for case in CASES[:2]]
    assert [len(set(reply.arrivals)) for reply in wave.replies] == [4, 4]


def test_the_peer_loads_once_our_cache_is_freed_and_may_fail(command, monkeypatch):
    caches, race = [], Engines.race

    def noting(engines, waves):
        caches.append(weakref.ref(engines.plain.runner.target.stack.cache.tensors[0]))
        return race(engines, waves)

    def fail(*arguments):
        raise RuntimeError("out of memory" if caches[0]() is None else "our cache is still held")

    monkeypatch.setattr(Engines, "race", noting)
    monkeypatch.setattr(peer, "load_model", fail)
    code, out, err = command("bench", TARGET, *QUICK, "--peer=transformers")
    assert code == 1
    assert "Identical to plain decoding: 1 of 1" in out
    assert "transformers failed" in err
    assert "out of memory" in err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--concurrency=1,x"], "--concurrency must be whole numbers"),
        (["--concurrency=5"], "--max-requests (4)"),
        (["--max-tokens=1"], "--max-tokens"),
        (["--peer=vllm"], "--peer"),
        (["--llama-server=a"], "goes with --peer llama.cpp"),
        (["--plot=a.png"], "End its name with .svg"),
        (["--plot=old.svg"], "old.svg already exists"),
        (["--plot=nowhere/a.svg"], "cannot be written"),
        (["--context=9", "--prompts=rows.jsonl"], "neither --prompts nor --raw"),
        (["--context=9999", "--plot=new.svg"], "2,048 positions"),
        (["--draft=llama-8b-eagle3"], "Add --load-format dummy"),
        (["--prompts=missing.jsonl"], "missing.jsonl cannot be read"),
        (["--prompts=samples.jsonl"], "samples.jsonl, line 2: n is above 1"),
        (["--prompts=echo.jsonl"], "line 1: echo is not supported in a benchmark"),
        (["--prompts=strict.jsonl"], "line 1: A strict tool is not supported"),
        (["--prompts=rows.jsonl", "--peer=transformers"], "sets top_k"),
        (["--prompts=rows.jsonl", "--concurrency=1"], "rows.jsonl, line 2: A prompt's token id"),
        (["--context=2000"], "max_model_len is 2,048"),
        (["--context=900", "--concurrency=4"], "Raise kv_cache_tokens"),
    ],
)
def test_refusals(command, flags, cause):
    Path("old.svg").write_text("mine")
    write_prompts("rows.jsonl", [{"prompt": "Hi", "top_k": 2}, {"prompt": [9999]}])
    write_prompts("samples.jsonl", [{"prompt": "Hi"}, {"prompt": "Hi", "n": 2}])
    write_prompts("echo.jsonl", [{"body": {"prompt": "Hi", "echo": True}}])
    write_prompts("strict.jsonl", [{"messages": CASES[0]["messages"], "tools": [{"name": "f", "strict": True}]}])
    code, out, err = command("bench", TARGET, *flags)
    assert (code, out) == (1, "")
    assert cause in err
    assert {path.name: path.read_text() for path in Path().glob("*.svg")} == {"old.svg": "mine"}


@on_cpu
def test_cpu_peers_prints_the_four_measures(tmp_path, monkeypatch, capsys):
    path = write_prompts(tmp_path / "stories.jsonl", [{"messages": case["messages"]} for case in CASES[:2]])
    line = [path, "--each=1", "--max-tokens=24", "--model", TARGET, "--draft", DATA / "llama-small"]
    monkeypatch.setattr(sys, "argv", ["cpu_peers.py", *map(str, line)])
    monkeypatch.setattr(cpu_peers, "EDITS", ["Count from 3 to 9."])
    monkeypatch.setattr("treedraft.engine.profiler._CPU_SECONDS", 0)
    cpu_peers.main()
    out = capsys.readouterr().out
    assert re.findall(r"^\| (.+) \(1\) \|", out, re.MULTILINE) == ["stories", "code edits"]
    assert len(re.findall(r"[\d.]+x as a geometric mean, and [\d.]+x at worst", out)) == 2
    assert re.search(r"first token: [\d.]+ s, and [\d.]+ s in transformers.*\nPeak memory: [\d.]+ GB", out)
    assert "Identical to transformers: 2 of 2" in out


def test_a_shape_is_refused_under_torchrun(command, monkeypatch):
    place = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    for name, value in place.items():
        monkeypatch.setenv(name, value)
    code, _, err = command("bench", "llama-8b", "--tensor-parallel=2")
    assert code == 1
    assert "torchrun's ranks cannot share" in err
