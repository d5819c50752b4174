import json
import shutil
import sys

import pytest
from batch_support import jsonl, tokens
from safetensors.torch import load_file, save_file

from support import DATA, TARGET
from treedraft.batch.prompt_file import open_prompts
from treedraft.batch.result_file import open_results
from treedraft.engine.engine import Engine
from treedraft.options import Options
from treedraft.text.processor import OpenedModel, open_model


def test_resume_after_ctrl_c(batch, asked, monkeypatch, output):
    def interrupted(engine, step=Engine.step):
        if output.read_bytes():
            raise KeyboardInterrupt
        return step(engine)

    content = jsonl({"prompt": "Hi", "ignore_eos": True}, {"prompt": "Ho", "max_tokens": 1})
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", interrupted)
        code, results, err = batch(content)
    assert (code, list(results), "--resume" in err) == (130, [2], True)
    code, results, _ = batch(content, "--resume")
    assert (code, list(results), [task.row.line.number for task in asked]) == (0, [2, 1], [1, 2, 1])
    assert batch(content, "--resume") == (0, results, f"{output} already has every row.\n")


@pytest.mark.parametrize("kept", [3, 40, -1])
def test_resume_after_a_kill_inside_a_line(batch, asked, output, kept):
    content = jsonl({"prompt": "Hi", "max_tokens": 1}, {"prompt": "Ho"})
    before = batch(content, "--resume").results
    first, second = output.read_bytes().splitlines(keepends=True)
    output.write_bytes(first + second[:kept])
    code, after, _ = batch(content, "--resume")
    assert (code, after[1], tokens(after[2])) == (0, before[1], tokens(before[2]))
    assert [task.row.line.number for task in asked] == [1, 2, 2]


def test_resume_replaces_the_failures_of_corrected_lines(batch, tmp_path):
    before = batch(jsonl(b"{oops", {"prompt": "Hi"})).results
    code, after, _ = batch(jsonl({"prompt": "Ho"}, {"prompt": "Hi"}, {"prompt": "More"}), "--resume")
    assert (code, after[2]) == (0, before[2])
    assert [after[number]["error"] for number in (1, 2, 3)] == [None] * 3
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_an_existing_output_is_left_alone(batch, command, output, tmp_path):
    def refused(cause, *arguments):
        before = output.read_bytes()
        code, err = command(f"--input={source}", f"--output={output}", *arguments)
        assert (code, output.read_bytes()) == (1, before)
        assert cause in err

    source = tmp_path / "in.jsonl"
    batch(jsonl({"prompt": "Hi"}))
    refused("Add --resume")
    refused("both --input and --output", f"--input={output}", "--resume")
    if sys.platform != "win32":
        with open_prompts(source) as prompts, open_results(output, prompts, resume=True):
            refused("Another run", "--resume")
    source.write_bytes(jsonl({"prompt": "New"}, {"prompt": "Hi"}))
    refused(f"Line 1 of {source} has changed", "--resume")
    for foreign in (b"My notes", b'{"line": 1}\n'):
        output.write_bytes(foreign)
        refused("is not a result", "--resume")


@pytest.mark.parametrize("kept", [0, 40, -1])
@pytest.mark.parametrize("is_last", [True, False])
def test_resume_after_a_power_cut_leaves_zeros(batch, asked, output, kept, is_last):
    content = jsonl(*({"prompt": "Hi", "max_tokens": count} for count in (1, 2, 3)))
    before = batch(content).results
    first, second, third = output.read_bytes().splitlines(keepends=True)
    output.write_bytes(first + second[:kept] + bytes(4096) + (b"" if is_last else third[50:]))
    code, after, _ = batch(content, "--resume")
    assert (code, after[1]) == (0, before[1])
    assert [tokens(after[line]) for line in (2, 3)] == [tokens(before[line]) for line in (2, 3)]
    assert [task.row.line.number for task in asked] == [1, 2, 3, 2, 3]


@pytest.mark.parametrize(
    "foreign",
    [
        b'{"line": 12, "note": "mine"}',
        b'{"line": 12, "note": "cut sho',
        b'{"line": 1, "custom_id": "mine"}',
        b'{"line": 1, "custom_id": "mine", "error": "none", "checksum": 5}\n',
        '{"line": 1}'.encode("utf-16-le"),
        b"\0\0\0\x18ftypmp42\n",
    ],
)
@pytest.mark.parametrize("follows_results", [False, True])
def test_resume_erases_nothing_that_is_not_a_result(batch, command, tmp_path, output, foreign, follows_results):
    batch(jsonl({"prompt": "Hi"}))
    output.write_bytes(before := output.read_bytes() * follows_results + foreign)
    code, err = command(f"--input={tmp_path / 'in.jsonl'}", f"--output={output}", "--resume")
    assert (code, output.read_bytes(), "is not a result" in err) == (1, before, True)


@pytest.mark.parametrize(
    ("flag", "difference"),
    [
        ("--temperature=0.5", "temperature 0.0, not 0.5"),
        ("--seed=3", "seed unset, not 3"),
        ("--system=Be brief.", "system unset, not 'Be brief.'"),
        ("--raw", "raw False, not True"),
        ("--dtype=bfloat16", "dtype 'float32', not 'bfloat16'"),
        ("--accept-threshold-acc=0.5", "accept_threshold_acc unset, not 0.5"),
    ],
)
def test_resume_refuses_other_settings(batch, output, flag, difference):
    content = jsonl({"prompt": "Hi"}, {"prompt": ""})  # a failure, which a resumed run would drop
    run = batch(content, "--device=cpu").results[1]["run"]
    assert (run["model"], run["settings"]["max_tokens"]) == (str(TARGET), 3)
    before = output.read_bytes()
    code, _, err = batch(content, "--resume", "--device=cpu", flag)
    assert (code, output.read_bytes()) == (1, before)
    assert difference in err


def test_resume_allows_what_changes_only_the_speed(batch):
    batch(jsonl({"prompt": "Hi"}))
    flags = "--draft=none", "--tree=chain:2", "--max-requests=2", "--no-speculate", "--prediction=Hello"
    code, results, _ = batch(jsonl({"prompt": "Hi"}, {"prompt": "Ho"}), "--resume", *flags)
    assert (code, results[2]["run"]) == (0, results[1]["run"])


@pytest.mark.parametrize("change", [None, "weights", "template"])
def test_a_model_is_known_by_its_contents(batch, tmp_path, monkeypatch, change):
    batch(jsonl({"prompt": "Hi"}))
    model = shutil.copytree(TARGET, tmp_path / "moved")
    if change == "weights":
        tensors = load_file(path := min(model.glob("*.safetensors")))
        tensors[max(tensors)] *= 1.5
        save_file(tensors, path)
    other = OpenedModel(open_model(model, Options()))
    if change == "template":
        other.files.tokenizer.chat_template += "Well,"
    monkeypatch.setattr("treedraft.cli.generate.open_for_text", lambda *_: other)
    code, results, err = batch(jsonl({"prompt": "Hi"}, {"prompt": "Ho"}), "--resume")
    assert (code, len(results), "another model" in err) == ((1, 1, True) if change else (0, 2, False))


def test_results_of_the_first_release_resume(batch, asked, output, opened, monkeypatch):
    monkeypatch.setitem(vars(opened.files), "sampling_defaults", {"top_k": 7})  # which that release did not read
    lines = (DATA / "batch/results-0.1.jsonl").read_bytes().splitlines(keepends=True)
    output.write_bytes(b"".join(lines[:-1]) + lines[-1][:90])
    old = {result["line"]: result for result in map(json.loads, lines)}
    for _ in range(2):  # the second time, the file has results of both kinds
        code, results, _ = batch((DATA / "batch/prompts.jsonl").read_bytes(), "--resume")
        assert (code, results[4]["error"]) == (1, old[4]["error"])
        assert [results[line] for line in (1, 2, 5)] == [old[line] for line in (1, 2, 5)]
        assert (tokens(results[6]), results[6]["run"]["settings"]["top_k"]) == (tokens(old[6]), 0)
    assert [task.row.line.number for task in asked] == [6]


def test_the_first_release_read_a_csv_as_lines_and_its_results_resume(batch, output):
    first, second = (DATA / "batch/results-0.1-lines.jsonl").read_bytes().splitlines(keepends=True)
    output.write_bytes(first)
    code, results, _ = batch((DATA / "batch/lines.csv").read_bytes(), "--resume", name="lines.csv")
    assert (code, results[1], tokens(results[2])) == (0, json.loads(first), tokens(json.loads(second)))
