"""`treedraft serve` up to the moment that it would load a model."""

import re
import shlex
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

import pytest
import typer

from treedraft import server
from treedraft.cli import main
from treedraft.cli.app import app
from treedraft.cli.compat import foreign_flags
from treedraft.options import Options
from treedraft.server.settings import ServerSettings

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "migration.md").read_text(encoding="utf-8")
OWN = {name for each in typer.main.get_command(app).commands["serve"].params for name in each.opts}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
YARN_JSON = '{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}'
EAGLE = "--speculative-algorithm EAGLE --speculative-draft-model-path org/draft"
CHAIN = "--speculative-num-steps 2 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"


class Launch(NamedTuple):
    code: int
    served: tuple[str, Options, ServerSettings] | None
    log: str


@pytest.fixture
def launch(capsys, monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "VLLM_API_KEY", "TREEDRAFT_API_KEY"):
        monkeypatch.delenv(name, raising=False)

    def run(line, exit_code=0):
        calls = []
        monkeypatch.setattr(server, "serve", lambda *arguments: calls.append(arguments) or exit_code)
        with pytest.raises(SystemExit) as stopped:
            main(["serve", *shlex.split(line)])
        return Launch(stopped.value.code, calls[0] if calls else None, capsys.readouterr().err)

    return run


def ceilings(depth, topk, nodes):
    return {"max_draft_depth": depth, "max_draft_topk": topk, "max_verify_len": nodes}


LINES = {
    "sglang eagle3": (
        "--model org/model --speculative-algorithm EAGLE3 --speculative-draft-model-path org/draft "
        "--speculative-num-steps 6 --speculative-eagle-topk 10 --speculative-num-draft-tokens 32 "
        "--mem-fraction 0.9 --cuda-graph-max-bs 2 --dtype bfloat16",
        Options(draft="org/draft", memory_fraction=0.9, dtype="bfloat16", **ceilings(6, 10, 32)),
        ServerSettings(),
    ),
    "sglang prefixes": (
        "--model org/model --speculative-algo EAGLE --speculative-draft org/draft --speculative-num-steps 5 "
        "--speculative-eagle-topk 8 --speculative-num-draft-tokens 64 --disable-radix --trust-remote --tp 1 --dp 1",
        Options(draft="org/draft", prefix_cache=False, **ceilings(5, 8, 64)),
        ServerSettings(),
    ),
    "sglang deepseek": (
        f"org/model --tp 2 --speculative-algorithm EAGLE {CHAIN}",
        Options(draft="mtp", tensor_parallel=2, **ceilings(2, 1, 3)),
        ServerSettings(),
    ),
    "sglang nextn": ("org/model --speculative-algorithm NEXTN", Options(draft="mtp"), ServerSettings()),
    "vllm mtp": (
        """org/model --tensor-parallel-size 8 -sc '{"method": "deepseek_mtp", "num_speculative_tokens": 1, """
        """"draft_tensor_parallel_size": 1}'""",
        Options(draft="mtp", tensor_parallel=8, **ceilings(1, None, 2)),
        ServerSettings(),
    ),
    "sglang chain": (
        f"--model-path org/model {EAGLE} {CHAIN}",
        Options(draft="org/draft", **ceilings(2, 1, 3)),
        ServerSettings(),
    ),
    "sglang chain, pinned": (
        f"org/model {EAGLE} {CHAIN} --tree chain:2",
        Options(draft="org/draft", tree="chain:2"),
        ServerSettings(),
    ),
    "sglang yarn": (
        "--model-path org/model --reasoning-parser qwen3 --tool-call-parser qwen25 --context-length 131072 "
        f"""--json-model-override-args '{{"rope_scaling":{YARN_JSON}}}' --port 30000""",
        Options(max_model_len=131072, config_overrides={"rope_scaling": YARN}),
        ServerSettings(reasoning_parser="think", tool_call_parser="hermes", port=30000),
    ),
    "sglang limits": (
        "--model-path org/model --dtype half --max-total-tokens 96000 --mem-fraction-static 0.9 "
        "--max-running-requests 6 --max-prefill-tokens 16384 --chunked-prefill-size 4096 --disable-cuda-graph",
        Options(dtype="float16", kv_cache_tokens=96000, max_requests=6, max_batch_tokens=4096, cuda_graphs=False),
        ServerSettings(),
    ),
    "sglang unchunked": (
        "--chunked-prefill-size -1 --max-prefill-tokens 8192 --cuda-graph-bs 1 2 4 org/model",
        Options(max_batch_tokens=8192),
        ServerSettings(),
    ),
    "sglang dflash": (
        "--model-path org/model --speculative-algorithm DFLASH --speculative-draft-model-path org/draft "
        "--speculative-num-steps 1 --speculative-eagle-topk 1 --speculative-num-draft-tokens 16 --tp-size 1 "
        "--attention-backend fa3 --speculative-draft-window-size 4096",
        Options(draft="org/draft", max_verify_len=16, draft_window=4096),
        ServerSettings(),
    ),
    "sglang dspark": (
        "--model-path org/model --speculative-algo DSPARK --speculative-draft-model org/draft "
        "--speculative-dspark-block-size 5 --speculative-num-draft-tokens 6",
        Options(draft="org/draft", **ceilings(5, None, 6)),
        ServerSettings(),
    ),
    "sglang ngram": (
        "--model-path org/model --speculative-algorithm NGRAM --speculative-num-draft-tokens 12",
        Options(draft="ngram", max_verify_len=12),
        ServerSettings(),
    ),
    "sglang lossy": (
        "--model-path=org/model --speculative_algorithm=STANDALONE --speculative_draft_model_path=org/small_one "
        "--speculative-accept-threshold-single 0.5 --speculative-accept-threshold-acc=0.7",
        Options(draft="org/small_one", accept_threshold_single=0.5, accept_threshold_acc=0.7),
        ServerSettings(),
    ),
    "vllm eagle3": (
        """org/model -tp 1 --speculative-config '{"model": "org/draft", "num_speculative_tokens": 3, """
        """"method": "eagle3", "draft_tensor_parallel_size": 1, "revision": null}'""",
        Options(draft="org/draft", **ceilings(3, None, 4)),
        ServerSettings(),
    ),
    "vllm ngram": (
        """--model org/model --gpu_memory_utilization 0.8 --speculative_config '{"method": "ngram", """
        """"num_speculative_tokens": 5, "prompt_lookup_max": 4}'""",
        Options(draft="ngram", memory_fraction=0.8, **ceilings(5, None, 6)),
        ServerSettings(),
    ),
    "vllm suffix": (
        """org/model -sc '{"method": "suffix", "num_speculative_tokens": 32, "suffix_decoding_max_tree_depth": 24, """
        """"suffix_decoding_max_cached_requests": 1000, "suffix_decoding_corpus_tokens": 65536}'""",
        Options(draft="suffix", suffix_cache_tokens=65536, **ceilings(32, None, 33)),
        ServerSettings(),
    ),
    "vllm suffix without a memory": (
        """org/model -sc '{"method": "suffix", "suffix_decoding_max_cached_requests": 0}'""",
        Options(draft="ngram"),
        ServerSettings(),
    ),
    "vllm dotted": (
        "org/model --speculative-config.method dflash -sc.model=org/draft.v2 -sc.num-speculative-tokens 15 "
        "--hf-overrides.rope_scaling.factor 4 --hf-overrides.rope_scaling.rope_type=yarn --compilation-config.mode 0",
        Options(
            draft="org/draft.v2",
            config_overrides={"rope_scaling": {"factor": 4, "rope_type": "yarn"}},
            **ceilings(15, None, 16),
        ),
        ServerSettings(),
    ),
    "vllm short": (
        "org/model --spec-method draft_model --spec-model org/draft --spec-tokens 4 --max-model-len auto",
        Options(draft="org/draft", **ceilings(4, None, 5)),
        ServerSettings(),
    ),
    "vllm older": (
        "--model org/model --speculative-model [ngram] --num-speculative-tokens 5 --max-model-len 32k",
        Options(draft="ngram", max_model_len=32000, **ceilings(5, None, 6)),
        ServerSettings(),
    ),
    "vllm yarn": (
        f"org/model --rope-scaling '{YARN_JSON}' --rope-theta 1e6 --max-model-len 128K --enable-reasoning "
        "--reasoning-parser deepseek_r1",
        Options(config_overrides={"rope_scaling": YARN, "rope_theta": 1e6}, max_model_len=131072),
        ServerSettings(reasoning_parser="think"),
    ),
    "vllm tools": (
        "org/model --enable-auto-tool-choice --tool-call-parser llama3_json --chat-template '{{ messages }}' "
        "--served-model-name llama --api-key token-abc --host localhost --max-num-seqs 64 --enforce-eager "
        "--max-num-batched-tokens 8192 --no-enable-prefix-caching --kv-cache-dtype fp8",
        Options(max_requests=64, max_batch_tokens=8192, cuda_graphs=False, prefix_cache=False, kv_cache_dtype="fp8"),
        ServerSettings(
            tool_call_parser="llama3",
            chat_template="{{ messages }}",
            served_model_name="llama",
            api_key="token-abc",
            host="localhost",
        ),
    ),
    "vllm experts": (
        "--served-model-name a b --model org/model -tp 2 --enable-expert-parallel -dcp 2 --seed 42 --revision v2 "
        "--download-dir /models --generation-config vllm --load-format fastsafetensors --reasoning-parser kimi_k2 "
        """--default-chat-template-kwargs '{"enable_thinking": false}' --allowed-origins '["https://a.example"]' """
        """-sc '{"method": "qwen3_5_mtp", "enforce_eager": true}'""",
        Options(
            draft="mtp", tensor_parallel=2, seed=42, revision="v2", download_dir="/models", generation_config="vllm"
        ),
        ServerSettings(
            served_model_name=["a", "b"],
            reasoning_parser="think",
            default_chat_template_kwargs={"enable_thinking": False},
            allowed_origin="https://a.example",
        ),
    ),
    "tensorrt-llm": (
        "org/model --draft org/draft --eagle_choices '[[0], [0, 0], [1]]'",
        Options(draft="org/draft", tree="[[0], [0, 0], [1]]"),
        ServerSettings(),
    ),
    "our own": (
        "org/model --draft org/draft --draft ngram --max-draft-depth 4 --no-prefix-cache --max_queue 9 --port 0",
        Options(draft=["org/draft", "ngram"], max_draft_depth=4, prefix_cache=False),
        ServerSettings(max_queue=9, port=0),
    ),
    "flags that agree": (
        "org/model --model org/model --memory-fraction 0.5 --gpu-memory-utilization 0.50 --enable-prefix-caching "
        "--prefix-cache --speculative-algorithm none",
        Options(memory_fraction=0.5, draft="none"),
        ServerSettings(),
    ),
}


@pytest.mark.parametrize(("line", "options", "settings"), LINES.values(), ids=LINES)
def test_a_line_translates_and_so_does_its_log(launch, line, options, settings):
    code, served, log = launch(line)
    assert (code, served) == (0, ("org/model", options, settings))
    logged = log.splitlines()[-1].removeprefix("Running as: treedraft serve ")
    assert launch(logged.replace("HIDDEN", "token-abc")).served == served


@pytest.mark.parametrize(
    ("flags", "note"),
    [
        ("--trust-remote-code --attention-backend fa3", "Nothing to do here for --trust-remote-code, --attention-b"),
        ("--gpu-memory-utilization 0.8", "--gpu-memory-utilization is a share of the memory free at start"),
        ("--max-total-tokens 4096 --mem-fraction-static 0.8", "so --mem-fraction-static is not used"),
        (f"{EAGLE} {CHAIN}", "--speculative-num-draft-tokens is --speculative-num-steps + 1"),
        ("--spec-tokens 3", "are ceilings"),
        ("--enable-sleep-mode", "need --admin-routes"),
        ("--spec-tokens 3 --tree chain:3", "Nothing to do here for --spec-tokens."),
        ("--spec-method dspark --draft d --speculative-num-steps 1", "Nothing to do here for --speculative-num-steps."),
    ],
)
def test_what_changed_meaning_is_logged(launch, flags, note):
    code, _, log = launch(f"m {flags}")
    assert (code, log.count(note)) == (0, 1)


def spelled(flag, value):
    return f"{flag} {value}" if foreign_flags.TAKES_VALUE.get(flag, True) else flag


@pytest.mark.parametrize("flag", sorted(foreign_flags.IDLE))
def test_an_idle_flag_is_named_and_changes_nothing(launch, flag):
    _, served, log = launch(f"{spelled(flag, 1)} m")
    assert served == ("m", Options(), ServerSettings())
    assert (f"Passing over {flag}:" if flag in foreign_flags.LAYOUT else f"Nothing to do here for {flag}.") in log


@pytest.mark.parametrize("flag", foreign_flags.LACKING)
def test_what_we_lack_is_refused_by_name(launch, flag):
    feature, harmless = foreign_flags.LACKING[flag]
    asked = spelled(flag, 2)
    code, served, log = launch(f"m {asked}")
    assert (code, served) == (1, None)
    assert log.startswith(f"Error: {asked} cannot be used: {feature} is not supported.")
    for value in harmless if asked != flag else ():
        assert launch(f"m {flag} {value}").served == ("m", Options(), ServerSettings())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tp 0", "tensor_parallel must be an integer"),
        ("--tp 4 -sc.draft_tensor_parallel_size 2", "size 2 cannot be used: a drafter on other ranks"),
        ("--speculative-algorithm EAGLE3", "EAGLE3 needs a draft model"),
        ("--speculative-algorithm UNO", "--speculative-algorithm UNO is not supported"),
        ("""-sc '{"method": ["ngram"]}'""", "method .* is not supported"),
        ("""-sc '{"fly_window_size": 3}'""", "--speculative-config.fly_window_size is not supported"),
        ("-sc.model.name x", "--speculative-config.model.name is not supported"),
        ("""-sc '{"model": 3}'""", "model must be a hub name"),
        ("""-sc '{"num_speculative_tokens": 2.5}'""", "num_speculative_tokens must be an integer"),
        ("-sc '{method: ngram}'", "-sc is not a JSON object"),
        ("--hf-overrides [1]", "--hf-overrides is not a JSON object"),
        ("--rope-scaling '{factor: 4}'", "--rope-scaling is not a JSON object"),
        ("--port.number 1", "--port takes no dotted keys"),
        ("--speculative-num-steps 0", "--speculative-num-steps must be an integer of at least 1"),
        ("--eagle_choices [[0,0]]", "lacks its parent"),
        ("--tool-call-parser pythonic", "tool_call_parser must be .* not 'pythonic'"),
        ("--dp 8 --enable-dp-attention", "replicas"),
        ("""--allowed-origins '["*"]'""", "allowed_origin must be one scheme and host"),
        ("--reasoning-parser granite", "reasoning_parser must be .* not 'granite'"),
        ("--load-format npcache", "load_format must be .* not 'npcache'"),
        ("--model other", "MODEL and --model contradict"),
        ("--port 1 --port 2", "--port is given twice"),
        ("--context-length 4096 --max-model-len 8192", "--context-length and --max-model-len contradict"),
        ("--enable-prefix-caching --disable-radix-cache", "--enable-prefix-caching and --disable-radix-cache contra"),
        ("--cuda-graphs --enforce-eager", "--cuda-graphs and --enforce-eager contradict"),
        ("--rope-theta 1 --hf-overrides.rope_theta 2", "--rope-theta and --hf-overrides.rope_theta contradict"),
        ("--tree chain:2 --eagle_choices [[0]]", "--tree and --eagle-choices contradict"),
        ("--tree chain:3 --speculative-num-steps 2", "--tree and --speculative-num-steps contradict"),
        ("--eagle_choices [[0],[1]] --speculative-eagle-topk 1", "--eagle-choices and --speculative-eagle-topk contra"),
        ("--tree chain:3 --speculative-num-draft-tokens 3", "--tree and --speculative-num-draft-tokens contradict"),
        ("--spec-tokens 3 --speculative-num-draft-tokens 3", "--speculative-num-draft-tokens and --spec-tokens contra"),
        ("--spec-method ngram --spec-model d", "--spec-method and --spec-model contradict"),
        ("--spec-method eagle3 --draft none", "--spec-method and --draft contradict"),
        ("--draft a --spec-model b", "--draft and --spec-model contradict"),
        ("--memory-fraction 0.5 --max-total-tokens 4096", "memory_fraction must be left out"),
    ],
)
def test_refusals(launch, flags, message):
    code, served, log = launch(f"m {flags}")
    assert (code, served) == (1, None)
    assert re.match(f"Error: .*{message}", log.splitlines()[-1])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --speculative-num 3", "ambiguous: it could be --speculative-num-draft-tokens, --speculative-num-steps."),
        ("m --enable-hierarchical-cache", "--enable-hierarchical-cache is not supported."),
        ("m --contxt-length 9", "Did you mean --context-length?"),
        ("m -O3", "-O3 is not supported."),
        ("m --enforce-eager=false", "--enforce-eager takes no value."),
        ("m --port", "--port needs a value."),
        ("m --port --enforce-eager", "--port needs a value."),
        ("m --port many", "--port"),
        ("m --host a b", "stray word after --host."),
        ("--port 0", "MODEL"),
    ],
)
def test_misspellings(launch, line, message):
    code, served, log = launch(line)
    assert (code, served) == (2, None)
    assert message in log.splitlines()[-1]


@pytest.mark.parametrize(
    "line",
    [
        "m --api-key s3cret",
        "m --api_k=s3cret",
        "m --api-kye=s3cret",
        "m --api-kye -s3cret --dp 2",
        "m --api-key --s3cret",
        "m --api-key s3cret s3cret2",
        "--api-key s3cret s3cret2 --model m",
        "m --api-key s3cret --api-key s3cret2",
    ],
)
def test_the_key_is_never_logged(launch, line):
    log = launch(line).log
    assert log
    assert "s3cret" not in log


def test_a_line_that_asks_for_mistrals_own_files_gets_the_usual_ones(launch):
    _, served, log = launch("m --tokenizer_mode mistral --config_format mistral --load_format mistral")
    assert served == launch("m --config-format hf").served == ("m", Options(), ServerSettings())
    assert "Hugging Face files" in log
    code, served, log = launch("m --config-format other")
    assert (code, served, "another kind of config" in log) == (1, None, True)


def test_vllms_name_for_rounding_weights_to_int8(launch):
    assert launch("m --quantization int8_per_channel_weight_only").served[1] == Options(quantization="int8")


def test_all_refusals_come_at_once(launch):
    faults = {
        "--enable-hierarchical-cache": "--enable-hierarchical-cache is not",
        "-pp 2": "pipeline parallelism",
        "--hicache-ratio -2": "--hicache-ratio is not",
        "--tool-call-parser pythonic": "tool_call_parser must",
        "--load-format npcache": "load_format must",
        "--max-num-seqs 0": "max_requests must",
        "--port many": "--port",
        "-sc.method medusa": "medusa is not",
        """-sc '{"one": 1, "two": 2}'""": "config.two is not",
        "--speculative-num-steps 0": "--speculative-num-steps must",
    }
    code, served, log = launch(f"m {' '.join(faults)} --trust-remote-code")
    assert (code, served, log.count("Error: ")) == (2, None, len(faults) + 1)
    assert [message for message in faults.values() if message not in log] == []
    assert launch("m -c 4096").log == "Error: -c is not supported.\n"


def test_a_config_file_yields_to_the_line(launch, tmp_path):
    path = tmp_path / "serve.yaml"
    path.write_text(
        "model: other\nport: 9\nmax_num_seqs: 4\ntensor-parallel-size: 2\nasync-scheduling: true\n"
        "enforce-eager: false\nenable-prefix-caching: false\nserved-model-name: [a, b]\n"
        "speculative-config:\n  method: ngram\n"
    )
    options = Options(max_requests=4, tensor_parallel=4, prefix_cache=False, draft="ngram")
    assert launch(f"m --config {path} -tp 4").served == (
        "m",
        options,
        ServerSettings(port=9, served_model_name=["a", "b"]),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot be read"),
        ("api-key: 's3cret", "not valid YAML at line 1"),
        ("- port", "must map flags"),
        ("a: &a [1]\nb: [*a, *a]", "aliases"),
        ("config: more.yaml", "cannot name another"),
        ("data-parallel-size: 2", "replicas"),
    ],
)
def test_a_bad_config_file_is_refused(launch, tmp_path, text, message):
    if text is not None:
        (tmp_path / "serve.yaml").write_text(text)
    code, served, log = launch(f"m --config {tmp_path / 'serve.yaml'}")
    assert (code, served, message in log, "s3cret" in log) == (1, None, True, False)


def test_the_key_of_vllm_is_a_last_resort(launch, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "s3cret")
    _, served, log = launch("m")
    assert served[2].api_key == "s3cret"
    assert "VLLM_API_KEY" in log
    assert "s3cret" not in log
    assert launch("m --api-key given").served[2].api_key == "given"
    monkeypatch.setenv("TREEDRAFT_API_KEY", "ours")
    assert launch("m").served[2].api_key is None  # the server reads its own variable


def test_keys_and_hosts_may_be_several(launch):
    for keys in ("--api-key a b", "--api-key a --api-key=b"):
        settings = launch(f"m {keys} --allowed-host x.example --allowed-host y.example").served[2]
        assert (settings.api_keys(), settings.host_names()) == (["a", "b"], {"x.example", "y.example"})
    model, _, settings = launch("--api-key a m").served
    assert (model, settings.api_keys()) == ("m", ["a"])


@pytest.mark.parametrize("name", ["TREEDRAFT_API_KEY", "VLLM_API_KEY"])
def test_an_empty_key_in_the_environment_is_refused(launch, monkeypatch, name):
    monkeypatch.setenv(name, "")
    code, served, log = launch("m")
    assert (code, served) == (1, None)
    assert name in log


def test_the_exit_code_is_the_servers(launch):
    assert launch("m", exit_code=3).code == 3


def test_every_field_is_a_flag_that_no_translation_hides():
    assert {"--" + each.name.replace("_", "-") for each in fields(Options) + fields(ServerSettings)} <= OWN
    assert not OWN & foreign_flags.TAKES_VALUE.keys()


def table(heading):
    """The rows under a heading of the page, each cell as the list of its code spans."""
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| `")]
    return [[re.findall("`(.+?)`", cell) for cell in row] for row in rows]


def test_the_page_lists_the_tables():
    mapped = {flag: ours for theirs, ours, _ in table("Flags that map") for flag in theirs}
    assert mapped.keys() == foreign_flags.RENAMED.keys()
    for flag, ours in foreign_flags.RENAMED.items():
        if ours.startswith("--") and ours != foreign_flags.SPEC:
            assert mapped[flag] == [ours.split(".")[0]]
    assert {method for methods, _ in table("Methods") for method in methods} == foreign_flags.METHODS.keys()
    assert {(flag, value, ours) for [flag], values, [ours] in table("Values that map") for value in values} == {
        (flag, *pair) for flag, values in foreign_flags.VALUES.items() for pair in values.items()
    }
    assert {flag for flags, _ in table("Flags with nothing to do") for flag in flags} == foreign_flags.IDLE
    assert {flag: accepted for flags, accepted, _ in table("Not supported") for flag in flags} == {
        flag: harmless for flag, (_, harmless) in foreign_flags.LACKING.items()
    }


def test_the_pages_example_runs(launch):
    line = re.search(r"```sh\ntreedraft serve (.*?)```", PAGE, re.DOTALL)[1].replace("\\\n", "")
    _, options, _ = launch(line).served
    assert (options.max_draft_depth, options.max_draft_topk, options.max_verify_len) == (6, 10, 32)
