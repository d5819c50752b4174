"""The trained models as GGUF files, through each way of running them."""

import json

import pytest
from gguf import GGMLQuantizationType as Kind
from gguf_support import convert
from serving import Server

from harness import COPYING, COUNTING, JSON, SMALL, greedy, plain, prompt_of, sampled
from random_models import complete, eager_llm
from support import DATA, TARGET, assert_same, make_llm, reference, tokens_per_round
from treedraft import SamplingParams
from treedraft.cli import main

CASE = reference("qwen3")["cases"][0]
PROMPTS = [COPYING, JSON, prompt_of(70)]
PARAMS = [greedy(20, logprobs=2), sampled(20, seed=1, temperature=0.7, logprobs=2), greedy(12, logprobs=1)]
FLAGS = ["--max-requests=2", "--kv-cache-tokens=2048", "--tree=chain:3"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    names = "qwen3", "llama-small", "qwen3.5", "deepseek-v3"
    return {name: convert(DATA / name, folder / f"{name}.gguf") for name in names}


@pytest.mark.parametrize("name", ["llama-small", "qwen3.5", "deepseek-v3"])
def test_an_unquantised_file_is_the_original_model(name, tmp_path):
    path = convert(DATA / name, tmp_path / "m.gguf", lambda _: Kind.BF16)
    cases = reference(name)["cases"][:2]
    completions = complete(path, [case["prompt_ids"] for case in cases], SamplingParams(temperature=0, max_tokens=16))
    assert [each.token_ids for each in completions] == [case["output_ids"][:16] for case in cases]


@pytest.mark.parametrize(
    ("target", "draft"),
    [
        ("qwen3", "llama-small"),
        ("qwen3", SMALL),
        (TARGET, "llama-small"),
        ("qwen3", DATA / "eagle3"),
        ("qwen3.5", "mtp"),
        ("deepseek-v3", "mtp"),
    ],
    ids=["both", "target", "draft", "eagle3", "qwen-mtp", "deepseek-mtp"],
)
def test_speculation_batch_and_cache_change_no_bit(files, target, draft):
    target, draft = files.get(target, target), files.get(draft, draft)
    with make_llm(target, draft=draft, tree="dynamic:3,2,6") as llm:
        runs = [llm.generate(PROMPTS, PARAMS) for _ in range(2)]
    for completions in runs:
        assert_same(completions, plain(PROMPTS, PARAMS, target))
        assert tokens_per_round(completions) > 1.5
    assert runs[1][2].cached_tokens == 64


def test_a_reply_ends_with_its_turn_and_follows_a_schema(files):
    schema = {"type": "object", "properties": {"a": {"enum": [7]}}, "required": ["a"], "additionalProperties": False}
    with eager_llm(files["qwen3"]) as llm:
        [free] = llm.chat(CASE["messages"], SamplingParams(temperature=0))
        [held] = llm.chat(CASE["messages"], SamplingParams(temperature=0, json_schema=schema, max_tokens=60))
    assert (free.finish_reason, free.text[:40]) == ("stop", CASE["text"][:40])
    assert json.loads(held.text) == {"a": 7}


@pytest.mark.cpu
def test_two_ranks(files):
    """They cut the columns that a hybrid's file holds in another order."""
    settings = {"draft": "mtp", "tree": "chain:2", "device": "cpu"}
    [one], [two] = (complete(files["qwen3.5"], [COUNTING], greedy(16), tensor_parallel=n, **settings) for n in (1, 2))
    assert two.token_ids == one.token_ids
    assert two.speculation.accepted > 4


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stopped:
        main([*map(str, arguments), *FLAGS])
    return stopped.value.code, *capsys.readouterr()


def test_a_batch_resumes_only_with_the_same_weights(files, tmp_path, capsys):
    (prompts := tmp_path / "in.jsonl").write_text('{"prompt": "Count"}\n')
    flags = [
        f"--input={prompts}",
        f"--output={tmp_path / 'out.jsonl'}",
        "--temperature=0",
        "--max-tokens=3",
        "--resume",
    ]
    assert run(capsys, "generate", files["llama-small"], *flags)[0] == 0
    prompts.write_text('{"prompt": "Count"}\n{"prompt": "Tell"}\n')
    code, _, error = run(capsys, "generate", convert(SMALL, tmp_path / "Q4_0.gguf", lambda _: Kind.Q4_0), *flags)
    assert (code, "another model" in error) == (1, True)
    assert run(capsys, "generate", convert(SMALL, tmp_path / "moved.gguf"), *flags)[0] == 0
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 2


def test_bench(files, capsys):
    flags = [f"--draft={files['llama-small']}", "--max-tokens=6", "--concurrency=1", "--json"]
    code, out, error = run(capsys, "bench", files["llama-small"], *flags)
    assert code == 0, error
    assert json.loads(out)["identical"]
    code, _, error = run(capsys, "bench", files["llama-small"], *flags, "--peer=transformers")
    assert (code, "transformers would widen the GGUF model" in error) == (1, True)


def test_serve(files):
    with Server(files["qwen3"], f"--tokenizer-path={TARGET}", "--load-format=gguf", *FLAGS) as server:
        body = {"model": "model", "messages": CASE["messages"], "temperature": 0}
        [choice] = server.ready().http.post("/v1/chat/completions", json=body).json()["choices"]
    assert (choice["finish_reason"], choice["message"]["content"][:40]) == ("stop", CASE["text"][:40])
