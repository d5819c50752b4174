import codecs
import io
import json
import logging
import os
import re
import runpy
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import pytest
import typer

import treedraft
from support import DEAD_END, TARGET, make_llm, reference
from treedraft import LLM, SamplingParams
from treedraft.cli import flags, main, output, status
from treedraft.cli.app import app
from treedraft.engine.engine import Engine
from treedraft.errors import RankError
from treedraft.options import Options
from treedraft.weights.repo import ModelRepo

ROOT = Path(__file__).parents[2]
CASES = reference("qwen3")["cases"]
STORY = CASES[0]["messages"][0]["content"]
SMALL = ["--dtype=float32", "--max-requests=8", "--max-batch-tokens=512", "--kv-cache-tokens=4096"]
SHORT = ["--temperature=0", "--max-tokens=8"]


class Result(NamedTuple):
    code: int
    out: str
    err: str


class Terminal(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "src"))


@pytest.fixture
def cli(capsys, monkeypatch):
    def run(command, *arguments, model=TARGET, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        with pytest.raises(SystemExit) as stopped:
            main([command, str(model), *SMALL, *arguments])
        return Result(stopped.value.code, *capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def llm():
    with make_llm(dtype="float32") as llm:
        yield llm


@pytest.fixture
def prompts(monkeypatch):
    """What the command has asked the model."""
    seen, stream = [], LLM.stream
    monkeypatch.setattr(LLM, "stream", lambda llm, prompt, params: seen.append(prompt) or stream(llm, prompt, params))
    return seen


@pytest.fixture
def base_model(tmp_path):
    folder = shutil.copytree(TARGET, tmp_path / "base")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    del config["chat_template"]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def ctrl_c_in_first_reply(monkeypatch):
    steps, step = iter(range(10**6)), Engine.step

    def interrupted(engine):
        if next(steps) == 4:
            raise KeyboardInterrupt
        step(engine)

    monkeypatch.setattr(Engine, "step", interrupted)


def test_generate_streams_the_reference_text(cli):
    code, out, err = cli("generate", STORY, "--temperature=0")
    assert (code, out) == (0, CASES[0]["text"] + "\n")
    summary = r"(\d+) tokens, [\d.]+ tokens/s, [\d.]+ tokens per round, first token in [\d.]+ s"
    assert int(re.fullmatch(summary, err.splitlines()[-1])[1]) == len(CASES[0]["output_ids"])


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_the_tokenizer_is_read_once(cli, monkeypatch, command):
    sources, load = [], ModelRepo.load_tokenizer
    monkeypatch.setattr(ModelRepo, "load_tokenizer", lambda source: sources.append(source.name) or load(source))
    assert cli(command, *SHORT, "--tree=chain:1", stdin=b"Hi\n").code == 0
    assert sources == [str(TARGET)]


def test_drafter_flags_reach_the_engine(cli):
    arguments = ["-p", STORY, "--temperature=0", "--max-tokens=9", "--draft", str(TARGET), "--tree=chain:3", "--json"]
    _, out, err = cli("generate", *arguments)
    assert json.loads(out)["token_ids"] == CASES[0]["output_ids"][:9]
    assert "4.00 tokens per round" in err
    assert "cut at the length limit" in err
    assert "1.00 tokens per round" in cli("generate", *arguments, "--no-speculate").err


def test_the_reported_seed_repeats_a_sample(cli, llm):
    _, out, err = cli("generate", STORY, "--system=Be brief.", "--temperature=2", "--max-tokens=8")
    params = SamplingParams(temperature=2, max_tokens=8, seed=int(re.search(r"seed (\d+)", err)[1]))
    [expected] = llm.chat([{"role": "system", "content": "Be brief."}, user(STORY)], params)
    assert out == expected.text + "\n"


def test_the_models_defaults_fill_what_is_not_set(cli, tmp_path, monkeypatch):
    model = shutil.copytree(TARGET, tmp_path / "model")
    (model / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20, "max_new_tokens": 4}')
    (tmp_path / "in").write_text('{"prompt": "Hi"}\n{"prompt": "Hi", "top_k": 0, "max_tokens": 2}')
    seen, add = [], Engine.add
    monkeypatch.setattr(Engine, "add", lambda engine, request: seen.append(request.params) or add(engine, request))

    def used():
        settings = [(each.temperature, each.top_k, each.max_tokens) for each in seen]
        seen.clear()
        return settings

    with make_llm(model, tree="chain:1") as llm:
        seen.clear()
        llm.generate("Hi")
        llm.chat([user("Hi")])
        list(llm.stream("Hi"))
        llm.generate("Hi", SamplingParams(max_tokens=1))
    assert used() == [(0.6, 20, 4)] * 3 + [(1, 0, 1)]
    files = f"--input={tmp_path / 'in'}", f"--output={tmp_path / 'out'}"
    for line, expected in {
        ("generate",): [(0.6, 20, 4)],
        ("chat", "--temperature=1"): [(1, 20, 4)],
        ("generate", *files, "--top-k=5"): [(0.6, 5, 4), (0.6, 0, 2)],
    }.items():
        assert cli(*line, "--tree=chain:1", model=model, stdin=b"Hi").code == 0
        assert used() == expected


def test_every_sample_is_printed(cli, llm):
    first, second = llm.generate("Max was", SamplingParams(n=2, seed=3, temperature=3, max_tokens=8))
    assert first.text != second.text
    out = cli("generate", "Max was", "--raw", "--n=2", "--seed=3", "--temperature=3", "--max-tokens=8").out
    assert out == f"--- sample 1 of 2 ---\n{first.text}\n--- sample 2 of 2 ---\n{second.text}\n"


@pytest.mark.parametrize("n", [1, 2])
def test_a_sample_that_fails_is_an_error(cli, n):
    code, _, err = cli("generate", "Hi", f"--n={n}", "--draft=none", f"--json-schema={json.dumps(DEAD_END)}")
    assert (code, "grammar failed" in err.splitlines()[-1]) == (1, True)


@pytest.mark.parametrize("name", ["logprobs", "prompt_logprobs"])
def test_logprobs_imply_json(cli, llm, name):
    expected = llm.chat([user(STORY)], SamplingParams(n=2, seed=1, max_tokens=4, logit_bias={7: 9}, **{name: 0}))
    arguments = ["--n=2", "--seed=1", "--max-tokens=4", '--logit-bias={"7": 9}', f"--{name.replace('_', '-')}=0"]
    lines = cli("generate", STORY, *arguments).out.splitlines()
    for record, completion in zip(map(json.loads, lines), expected, strict=True):
        assert (record["token_ids"], record["seed"]) == (completion.token_ids, completion.seed)
        ours = [entry and {int(token): value for token, value in entry.items()} for entry in record[name]]
        assert ours == getattr(completion, name)


def test_repeated_stops(cli):
    assert cli("generate", STORY, "--temperature=0", "--stop=farm", "--stop= dog").out == "Zoë was a sad\n"


def test_a_prediction_is_text(cli):
    flags = "--temperature=0", "--draft=none", "--tree=chain:8", "--json"
    plain = json.loads(cli("generate", STORY, *flags).out)
    predicted = json.loads(cli("generate", STORY, *flags, "--prediction", plain["text"]).out)
    assert predicted["token_ids"] == plain["token_ids"]
    assert predicted["speculation"]["accepted"] > len(plain["token_ids"]) / 2


def test_a_model_without_a_template(cli, llm, base_model):
    [expected] = llm.generate("Max was", SamplingParams(temperature=0, max_tokens=8))
    code, out, err = cli("generate", "Max was", *SHORT, model=base_model)
    assert (code, out) == (0, expected.text + "\n")
    assert "continued as plain text" in err
    for arguments in (["chat"], ["generate", "Hi", "--system=Be brief."]):
        code, _, err = cli(*arguments, model=base_model)
        assert code == 1
        assert "has no chat template" in err


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16"),
        (b"", "utf-16-le"),
    ],
)
def test_piped_prompt(cli, prompts, mark, encoding):
    assert cli("generate", "--max-tokens=1", stdin=mark + "Zoë\r\n森林\r\n".encode(encoding)).code == 0
    assert prompts == [[user("Zoë\n森林")]]


@pytest.mark.skipif(sys.platform == "win32", reason="a pipe's content cannot be counted there")
@pytest.mark.parametrize("piped", [b"A document", b""])
def test_piped_text_beside_a_prompt_is_left_unread_with_a_warning(capsys, monkeypatch, prompts, piped):
    reader, writer = os.pipe()
    os.write(writer, piped)
    with open(reader) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        with pytest.raises(SystemExit, match="0"):
            main(["generate", str(TARGET), "Hi", *SMALL, "--max-tokens=1"])
        os.close(writer)
        assert (prompts, pipe.read()) == ([[user("Hi")]], piped.decode())
    assert ("piped text is not read" in capsys.readouterr().err) == bool(piped)


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["generate"], b"", "The prompt is empty"),
        (["generate"], b"caf\xe9 au lait", "neither UTF-8 nor UTF-16"),
        (["generate", "Hi", "-p", "Ho"], b"", "given twice"),
        (["generate", "Hi", "--raw", "--system=x"], b"", "--system needs the chat template"),
        (["generate", "Hi", "--temperature=nan"], b"", "temperature must be"),
        (["generate", "Hi", "--logit-bias={7: 1}"], b"", "--logit-bias is not valid JSON"),
        (["generate", "Hi", "--json-schema=schema.json"], b"", "Give the file's text"),
        (["generate", "Hi", "--config-overrides=[1]"], b"", "config_overrides must be"),
        (["generate", "Hi", "--stop-token-ids=99999"], b"", "stop token id must be"),
        (["generate", "Hi", "--tree=[/bush]"], b"", "[/bush]"),
        (["generate", STORY, "--max-model-len=8"], b"", "leaves no room"),
        (["chat", "--n=2"], b"", "--n is above 1"),
    ],
)
def test_bad_input_gets_one_message(cli, arguments, stdin, message):
    code, out, err = cli(*arguments, stdin=stdin)
    assert (code, out) == (1, "")
    assert err.count("Error: ") == 1
    assert message in err.splitlines()[-1]


@pytest.mark.parametrize("flag", ["--temprature=1", "--max-tokens=many"])
def test_bad_flags(cli, flag):
    code, out, err = cli("generate", "Hi", flag)
    assert (code, out) == (2, "")
    assert flag.split("=")[0] in err.splitlines()[-1]


@pytest.mark.usefixtures("ctrl_c_in_first_reply")
def test_ctrl_c_ends_generate(cli):
    code, out, err = cli("generate", STORY, "--temperature=0")
    assert (code, err.splitlines()[-1]) == (130, "Interrupted.")
    assert 0 < len(out.rstrip()) < len(CASES[0]["text"])
    assert CASES[0]["text"].startswith(out.rstrip())


def test_chat_keeps_and_clears_history(cli, llm, prompts):
    script = "Hi\n\nMore\n/typo\n/help\n/clear\nAgain\n/exit\nUnread\n".encode("utf-16")
    code, out, err = cli("chat", "--system=Be brief.", *SHORT, stdin=script)
    replies = [each.text for each in llm.chat(prompts, SamplingParams(temperature=0, max_tokens=8))]
    system = {"role": "system", "content": "Be brief."}
    assert prompts == [
        [system, user("Hi")],
        [system, user("Hi"), assistant(replies[0]), user("More")],
        [system, user("Again")],
    ]
    assert (code, out) == (1, "\n".join(replies) + "\n")
    assert "no command /typo" in err
    assert (err.count("Error: "), err.count("/clear forgets")) == (1, 2)


def test_chat_goes_on_after_a_refused_turn(cli, prompts):
    code, _, err = cli("chat", "--max-model-len=64", *SHORT, stdin=f"{STORY * 9}\nHi".encode())
    assert (code, prompts[1:]) == (1, [[user("Hi")]])
    assert "leaves no room" in err
    assert "tokens/s" in err.splitlines()[-1]


def test_chat_ends_when_a_rank_dies(cli, prompts, monkeypatch):
    monkeypatch.setattr(Engine, "_launch", mock.Mock(side_effect=RankError("Rank 1 has died.")))
    code, _, err = cli("chat", *SHORT, stdin=b"Hi\nMore")
    assert (code, prompts) == (1, [[user("Hi")]])
    assert "Rank 1 has died" in err


@pytest.mark.usefixtures("ctrl_c_in_first_reply")
def test_chat_goes_on_after_ctrl_c(cli, prompts):
    code, out, _ = cli("chat", "--temperature=0", "--max-tokens=32", "--json", stdin=f"{STORY}\nHi\n".encode())
    stopped, finished = map(json.loads, out.splitlines())
    assert (code, stopped["finish_reason"]) == (0, "abort")
    assert finished["finish_reason"] != "abort"
    assert prompts[1] == [user(STORY), assistant(stopped["text"]), user("Hi")]


def test_control_characters_are_neutralised_only_on_a_terminal(monkeypatch):
    text = "[bold]a\x1b[2J\x9b\x07\tb\r\n"
    for stdout, expected in ((io.StringIO(), text), (Terminal(), "[bold]a\\x1b[2J\\x9b\\x07\tb\n")):
        monkeypatch.setattr(sys, "stdout", stdout)
        output.write(text)
        assert stdout.getvalue() == expected


def test_a_name_that_is_not_unicode_can_be_written(capsys):
    output.write("Wrote caf\udce9.html")
    assert capsys.readouterr().out == "Wrote caf?.html"


def test_progress_is_sparse_without_a_terminal(capsys, monkeypatch):
    now = 0
    monkeypatch.setattr(status, "time", type("Clock", (), {"monotonic": lambda: now}))
    with status.Status():
        for now in range(12):
            logging.getLogger("treedraft.progress").info("Step %d", now)
        logging.getLogger("treedraft.engine").info("A [red]note")
        logging.getLogger("treedraft.kernels").warning("Slow")
    assert capsys.readouterr() == ("", "Step 5\nStep 10\nA [red]note\nWarning: Slow\n")


def test_progress_and_download_bars_share_one_line_on_a_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with status.Status() as shown, shown.working("Starting"):
        for step in range(100):
            logging.getLogger("treedraft.progress").info("Step %d", step)
            sys.stderr.write(f"\rDownloading {step}%")
    assert "Downloading 99%" in terminal.getvalue()
    assert terminal.getvalue().count("\n") <= 1


@pytest.mark.parametrize("name", ["generate", "chat"])
def test_every_field_is_a_flag(name):
    known = {option for parameter in typer.main.get_command(app).commands[name].params for option in parameter.opts}
    assert {"--" + each.name.replace("_", "-") for each in fields(Options) + fields(SamplingParams)} <= known


@dataclass
class Settings:
    draft: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = field(default="ngram", metadata={"help": "?"})
    tree: str | Sequence[Sequence[int]] = "auto"
    ids: Sequence[int] | None = None
    budget: int | None = None
    eps: float = 1e-6
    graphs: bool | None = None
    overrides: Mapping[str, Any] | None = None


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], Settings()),
        (["--draft=a", "--ids=1", "--graphs"], Settings(draft="a", ids=[1], graphs=True)),
        (["--draft=a", "--draft=b", "--tree=[[0]]"], Settings(draft=["a", "b"], tree="[[0]]")),
        (["--budget=0", "--eps=0.5", "--no-graphs"], Settings(budget=0, eps=0.5, graphs=False)),
        (['--overrides={"a": [1]}'], Settings(overrides={"a": [1]})),
    ],
)
def test_flags_follow_the_fields_types(monkeypatch, arguments, expected):
    def command(*, settings: Settings):
        seen.append(settings)

    monkeypatch.setattr(flags, "_GROUPS", (Settings,))
    seen, program = [], typer.Typer()
    program.command()(flags.with_flags(command))
    program(arguments, standalone_mode=False)
    assert seen == [expected]


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"treedraft {treedraft.__version__}\n"


@pytest.mark.parametrize(("line", "flag"), [("generate --help", "--temperature"), ("serve m --tp 8 -h", "--api-key")])
def test_help_imports_nothing_slow(line, flag):
    command = [sys.executable, "-X", "importtime", "-m", "treedraft", *line.split()]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert flag in done.stdout
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "fastapi", "treedraft.protocols.bodies"}


def test_ctrl_c_before_a_command_has_begun_prints_no_traceback():
    code = """if True:
        import runpy, signal, sys
        sys.addaudithook(lambda event, args: (event, *args[:1]) == ("import", "typer") and signal.raise_signal(2))
        runpy.run_module("treedraft", run_name="__main__")
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, encoding="utf-8")
    assert (done.returncode, done.stdout, done.stderr) == (130, "", "")


@pytest.mark.parametrize(
    ("line", "unwanted"), [("-h", r"\.\.\.$"), ("chat -h", "--n "), ("explain -h", "--n |logprobs|speculate")]
)
def test_help_cuts_no_summary_and_offers_no_refused_flag(capsys, line, unwanted):
    with pytest.raises(SystemExit, match="0"):
        main(line.split())
    assert not re.search(unwanted, capsys.readouterr().out.partition("Options:")[2], re.MULTILINE)


def test_broken_pipe(cli, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:  # closing it flushes, as Python does at exit
        patch.setattr(sys, "stdout", pipe)
        code, _, err = cli("generate", STORY, *SHORT)
    assert code == 1
    assert "output cannot be written" in err.splitlines()[-1]


@pytest.mark.parametrize(("is_faulty", "verdict"), [(False, "identical"), (True, "DIFFERENT")])
def test_demo_compares_the_tokens(capsys, monkeypatch, is_faulty, verdict):
    def stream(llm, prompt, params, stream=LLM.stream):
        return stream(llm, [user("Count from 1 to 9.")] if is_faulty and params.speculate else prompt, params)

    monkeypatch.setattr(LLM, "stream", stream)
    monkeypatch.setattr("treedraft.LLM", make_llm, raising=False)
    monkeypatch.setattr(sys, "argv", ["demo", f"--model={TARGET}", "--draft=ngram", "--max-tokens=8"])
    with pytest.raises(SystemExit) as stopped:
        runpy.run_path(str(ROOT / "examples" / "demo.py"), run_name="__main__")
    assert stopped.value.code == int(is_faulty)
    assert capsys.readouterr().out.endswith(f"Token ids: {verdict}\n")
