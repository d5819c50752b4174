"""SGLang's launch line for DeepSeek-V3, and the ways in which a server of several ranks ends."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
from ranks_support import DEADLINE, assert_all_end, assert_on_loopback, cpu_llm, workers
from serving import Server

from harness import PROMPTS, greedy
from random_models import copy_model, edit_tensors, remove_tokenizer
from support import DATA

DEEPSEEK = DATA / "deepseek-v3"
LINE = (
    "--speculative-algorithm EAGLE --speculative-num-steps 2 --speculative-eagle-topk 1 "
    "--speculative-num-draft-tokens 4"
)
ON_CPU = ("--device", "cpu")
REGEXES = "(the|a) (cat|fox)", "[0-9]{4}"


def complete(server, body):
    fields = {"model": "model", "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return server.http.post("/v1/completions", json=fields | body).raise_for_status().json()["choices"][0]["token_ids"]


def assert_replies_equal_their_solo_runs(server, model, longest=26):
    """Solo runs are plain and on one rank, where a pass takes a fraction of the time; one is also on the server."""
    bodies = [
        {
            "prompt": PROMPTS[index % len(PROMPTS)],
            "max_tokens": 3 + index % (longest - 2),
            "logit_bias": {str(100 + index): 100 if index % 6 == 0 else 3, "13": -index / 2},
        }
        for index in range(24)
    ]
    with cpu_llm(model, 1, draft="none") as llm:
        alone = [
            llm.generate([body["prompt"]], greedy(body["max_tokens"], logit_bias=body["logit_bias"]))[0].token_ids
            for body in bodies
        ]
    server.ready()
    with ThreadPoolExecutor(len(bodies)) as pool:
        together = list(pool.map(lambda body: complete(server, body), bodies))
    assert together == alone
    assert together[-1] == complete(server, bodies[-1])
    assert [len(tokens) for tokens in together] == [body["max_tokens"] for body in bodies]
    assert [set(tokens) for tokens in together[::6]] == [{100}, {106}, {112}, {118}]


def test_the_launch_line_and_a_drain():
    with Server(DEEPSEEK, "--tp", 2, *LINE.split(), *ON_CPU) as server:
        assert_replies_equal_their_solo_runs(server, DEEPSEEK)
        [worker] = workers(server.engine)
        assert_on_loopback([server.engine, worker])
        for process in (worker, server.engine):  # as a supervisor that signals every process would
            process.terminate()
        assert len(complete(server, {"prompt": PROMPTS[0], "max_tokens": 3})) == 3
        server.process.terminate()
        assert server.process.wait() == 0
        assert_all_end([server.engine, worker])
        assert "ERROR" not in server.log


def test_pinned_chains_and_a_rank_that_is_killed():
    with Server(DEEPSEEK, "--tp", 2, *LINE.split(), "--tree", "chain:2", *ON_CPU) as server:
        assert_replies_equal_their_solo_runs(server, DEEPSEEK)
        assert server.metric("spec_decode_num_accepted_tokens_total") > 0

        # Grammars compile in other threads, and join a batch that is running.
        bodies = [{"prompt": PROMPTS[1], "max_tokens": 12, "seed": 1, "regex": regex} for regex in (None, *REGEXES)]
        with ThreadPoolExecutor(len(bodies)) as pool:
            _, *replies = pool.map(lambda body: server.http.post("/v1/completions", json=body).json(), bodies)
        for regex, reply in zip(REGEXES, replies, strict=True):
            assert re.fullmatch(regex, reply["choices"][0]["text"])

        [worker] = workers(server.engine)
        worker.suspend()  # so that rank 0 is stuck in a collective
        with server.http.stream("POST", "/v1/completions", json={"prompt": PROMPTS[0], "stream": True}) as response:
            worker.kill()
            killed_at = time.monotonic()
            error, _ = filter(None, response.iter_lines())
        assert json.loads(error.removeprefix("data: "))["error"]["type"] == "server_error"
        with pytest.raises(httpx.HTTPError):
            server.http.get("/health").raise_for_status()
        assert server.process.wait() == 1
        assert time.monotonic() - killed_at < DEADLINE
        assert_all_end([server.engine, worker])
        assert "Rank 1 has died" in server.log
        assert "Traceback" not in server.log


def randomise_with_twice_the_heads(tensors):
    generator = torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if tensor.ndim == 2:
            rows, columns = tensor.shape
            shape = rows * (2 if "_b_proj" in name else 1), columns * (2 if "o_proj" in name else 1)
            tensors[name] = torch.randn(shape, generator=generator) * 1.3 / shape[1] ** 0.5


def test_eight_ranks_which_end_with_the_first(tmp_path):
    model = remove_tokenizer(copy_model(tmp_path, DEEPSEEK, num_attention_heads=8, num_key_value_heads=8))
    edit_tensors(model, randomise_with_twice_the_heads)

    with Server(model, "--tp", 8, *LINE.split(), "--tree", "chain:2", *ON_CPU) as server:
        assert_replies_equal_their_solo_runs(server, model, longest=9)
        assert server.metric("spec_decode_num_draft_tokens_total") > 0
        ranks = workers(server.engine)
        assert len(ranks) == 7
        server.engine.kill()
        assert_all_end(ranks)
        assert server.process.wait() == 1
