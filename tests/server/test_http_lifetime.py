"""Servers that start with other settings, and the ways in which one ends."""

import contextlib
import json
import shutil
import socket
import sys

import openai
import psutil
import pytest
from http_support import ENDLESS, HI, KEY, chat, complete, connect, sent, template, tool_turns
from serving import Server, wait_for
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from random_models import edit_json, edit_tensors, remove_tokenizer
from support import DATA
from treedraft import TreedraftError
from treedraft.options import Options
from treedraft.protocols.model import ServedModel
from treedraft.server import ServerSettings, serve
from treedraft.text.processor import open_model

SMALL = ("--draft", "none", "--tree", "chain:2", "--kv-cache-tokens", 2048, "--max-requests", 4)
BOS, BOS_ID = "<|endoftext|>", 508
POISONED = 575  # a padding id, which no text holds
QUEUE = 14  # samples whose prompt logprobs are more than the sockets' buffers hold


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(DATA / "llama-small", tmp_path / "model")


def test_a_llama_style_server_from_its_first_reply_to_its_drain(copy):
    """One test, since starting a server takes seconds."""
    backend = Tokenizer.from_file(str(copy / "tokenizer.json"))
    backend.post_processor = TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, BOS_ID)])
    backend.save(str(copy / "tokenizer.json"))
    edit_json(copy / "tokenizer_config.json", bos_token=BOS)
    edit_json(copy / "generation_config.json", temperature=5, top_k=1, max_new_tokens=60)
    with Server(copy, *SMALL, "--chat-template", template("llama3"), "--drain-seconds", 600, key=KEY) as server:
        tokenizer = AutoTokenizer.from_pretrained(copy)
        tokenizer.chat_template = template("llama3").read_text()
        client = connect(server.ready())
        for actual, expected in tool_turns(client, tokenizer):
            assert actual == expected
            assert (actual[0], actual.count(BOS_ID)) == (BOS_ID, 1)

        by_default, greedy = chat(client, ignore_eos=True), chat(client, ignore_eos=True, temperature=0)
        assert by_default.choices[0].message == greedy.choices[0].message
        assert by_default.usage.completion_tokens == 60
        assert chat(client, ignore_eos=True, top_k=0, seed=0).choices[0].message != greedy.choices[0].message

        server.engine.suspend()  # so that the reply is certainly under way
        stream = client.chat.completions.create(
            model="model", messages=HI, stream=True, extra_body={"ignore_eos": True}
        )
        too_long = client.completions.create(model="model", prompt="", stream=True, extra_body=ENDLESS | {"n": 128})
        server.process.terminate()
        server.engine.terminate()  # as a supervisor that signals every process would
        wait_for(lambda: "Shutting down" in server.log, "the drain to start")
        server.engine.resume()
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == greedy.choices[0].message.content
        server.process.terminate()  # a second signal ends the drain
        with pytest.raises(openai.APIError, match="shutting down"):
            list(too_long)
        assert server.process.wait() == 0
        assert has_ended(server.engine)
        assert "Traceback" not in server.log


def poison(tensors):
    """One token overflows in the first layer. Every weight is finite, or the server would not start."""
    embedding = tensors["model.embed_tokens.weight"]
    tensors["lm_head.weight"] = embedding.clone()
    embedding[:, 0], embedding[POISONED, 0] = 0, 100
    tensors["model.layers.0.input_layernorm.weight"][0] = 3e38


def assert_a_client_that_reads_nothing_is_dropped(server, stream):
    """It holds the whole queue until then."""
    body = {"prompt": [7] * 400, "max_tokens": 1, "prompt_logprobs": 20, "n": QUEUE, "stream": stream}
    finished = server.metric("request_success_total") + QUEUE
    with sent(server, body) as connection:
        wait_for(lambda: server.metric("request_success_total") == finished, "the unread request to finish")
        wait_for(lambda: server.http.post("/v1/completions", json={"prompt": [5]}).is_success, "room in the queue")
        with pytest.raises(ConnectionResetError):
            connection.makefile("rb").read()


def test_a_server_without_a_tokenizer_through_every_failure(copy):
    edit_tensors(copy, poison)
    edit_json(copy / "config.json", tie_word_embeddings=False)
    with Server(remove_tokenizer(copy), *SMALL, "--stall-seconds", 1, "--max-queue", QUEUE) as server:
        client = connect(server.ready())
        assert len(complete(client, [5, 6], ignore_eos=True, return_token_ids=True).choices[0].token_ids) == 16
        with pytest.raises(openai.BadRequestError, match="no tokenizer"):
            chat(client)

        with pytest.raises(openai.InternalServerError, match="NaN") as raised:
            complete(client, [5, POISONED])
        assert (raised.value.status_code, raised.value.type) == (500, "server_error")
        assert "logits are NaN" in server.log

        if sys.platform == "linux":
            for stream in (True, False):
                assert_a_client_that_reads_nothing_is_dropped(server, stream)

        server.engine.suspend()
        with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"prompt": [5], "stream": True}) as response:
            server.engine.kill()
            error, done = filter(None, response.iter_lines())
        assert json.loads(error.removeprefix("data: "))["error"]["type"] == "server_error"
        assert done == "data: [DONE]"
        with pytest.raises((openai.InternalServerError, openai.APIConnectionError)):
            client.get(f"{server.url}/health", cast_to=object)
        assert server.process.wait() == 1
        assert "Traceback" not in server.log


def test_the_engine_ends_with_a_parent_that_is_killed_while_it_loads():
    def engines():
        return [child for child in parent.children() if "--multiprocessing-fork" in child.cmdline()]

    with Server(DATA / "llama-small", *SMALL) as server:
        parent = psutil.Process(server.process.pid)
        [engine] = wait_for(engines, "the engine's process")
        server.process.kill()
        assert wait_for(lambda: has_ended(engine), "it to end")


@pytest.fixture
def own_logging(monkeypatch):
    """Keeps the server's log levels from outliving a test."""
    monkeypatch.setattr("treedraft.server.starting.log_to_stderr", lambda: None)


@pytest.mark.cpu
def test_a_port_in_use_is_reported_before_the_model_is_read(own_logging):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(TreedraftError, match="Cannot listen"):
        serve("no model", Options(), ServerSettings(port=taken.getsockname()[1]))


@pytest.mark.parametrize(
    ("options", "settings", "cause"),
    [({"max_model_len": 10**6}, {}, "max_model_len"), ({}, {"chat_template": "chatml"}, "'chatml'.*built in by name")],
)
def test_a_refusal_in_either_process_is_raised(own_logging, options, settings, cause):
    with pytest.raises(TreedraftError, match=cause):
        serve(str(DATA / "llama-small"), Options(**options), ServerSettings(port=0, **settings))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("open.jinja", b"Hi\n{% if x %}", "not valid Jinja at line 2"),
        ("plain.txt", b"USER:", "not a Jinja file"),
        ("wrapped.json", b'{"chat_template": "{{ messages }}"}', "not a Jinja file"),
        ("latin.jinja", b"{{ '\xe9' }}", "UTF-8"),
    ],
)
def test_a_template_file_that_cannot_work_is_refused_at_the_start(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TreedraftError, match=cause):
        ServedModel(open_model(DATA / "llama-small", Options()), {}, chat_template=str(tmp_path / name))
