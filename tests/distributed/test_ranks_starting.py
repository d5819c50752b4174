"""How ranks are started, and what the user hears when that fails."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from ranks_support import cpu_llm, workers
from serving import PATIENCE

from harness import COUNTING, SMALL, greedy
from random_models import copy_model, edit_tensors, remove_tokenizer
from support import TARGET
from treedraft import LLM, TreedraftError, kernels
from treedraft.distributed import rendezvous
from treedraft.engine import startup

ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}

# torchrun itself, but for a store that is already on loopback: its own would listen on every interface.
FIRST_NODE = """
import sys
from torch.distributed import TCPStore, run
store = TCPStore("127.0.0.1", int(sys.argv[1]), is_master=True, multi_tenant=True, master_listen_fd=int(sys.argv[2]))
run.main(sys.argv[3:])
"""

SCRIPT = """
import sys, psutil
from treedraft import LLM, SamplingParams
llm = LLM(sys.argv[1], device="cpu", tensor_parallel=2, tree="chain:2")
[completion] = llm.generate([[5, 6]], SamplingParams(max_tokens=3, ignore_eos=True))
print(len(completion.token_ids), *(child.pid for child in psutil.Process().children()))
"""


def test_two_torchrun_nodes():
    prompt, settings = "The cat saw a red fox, and", ("--temperature", 0, "--max-tokens", 12, "--ignore-eos")
    command = ("-m", "treedraft", "generate", TARGET, prompt, "--raw", "--json", *settings)
    options = ("--tensor-parallel", 2, "--device", "cpu", "--tree", "chain:2")
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as stack:
        port, nodes = listener.getsockname()[1], []
        for index, launcher in enumerate(
            [("-c", FIRST_NODE, port, listener.fileno()), ("-m", "torch.distributed.run")]
        ):
            place = ("--nnodes", 2, "--node-rank", index, "--master-addr", "127.0.0.1", "--master-port", port)
            words = list(map(str, (sys.executable, *launcher, *place, *command, *options)))
            node = subprocess.Popen(words, stdout=subprocess.PIPE, env=ENVIRONMENT, pass_fds=[listener.fileno()])
            nodes.append(stack.enter_context(node))
            stack.callback(node.terminate)
        first, second = (node.communicate(timeout=PATIENCE)[0] for node in nodes)
    with cpu_llm(TARGET, 1, draft="none") as llm:
        [expected] = llm.generate(prompt, greedy(12))
    assert [node.returncode for node in nodes] == [0, 0]
    assert (json.loads(first)["token_ids"], second) == (expected.token_ids, b"")


def test_a_script_needs_no_main_guard_and_no_close(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    model = remove_tokenizer(copy_model(tmp_path / "model"))
    result = subprocess.run([sys.executable, script, model], env=ENVIRONMENT, capture_output=True, timeout=PATIENCE)
    assert result.returncode == 0, result.stderr
    num_tokens, worker = map(int, result.stdout.split())
    assert num_tokens == 3
    assert not psutil.pid_exists(worker)


def test_torchrun_must_start_one_process_for_each_rank(monkeypatch):
    for name, value in {
        "RANK": 0,
        "LOCAL_RANK": 0,
        "WORLD_SIZE": 4,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 1,
    }.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(TreedraftError, match="tensor_parallel is 2, and torchrun's WORLD_SIZE is 4"):
        cpu_llm(SMALL, 2)


def test_a_rank_waits_for_the_caller_that_has_the_token(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", "1")  # only chooses the route
    store = torch.distributed.HashStore()
    with ThreadPoolExecutor(1) as pool:
        awaited = pool.submit(rendezvous.await_call, store, 1)
        host, port, token = store.get("line/1").decode().split()
        with socket.create_connection((host, int(port))) as stranger:
            stranger.sendall(b"x" * len(token))
            assert stranger.recv(1) == b""
        ours, theirs = rendezvous.call(store, 1), awaited.result()
    ours.send("hello")
    ours.hang_up()
    assert (host, theirs.receive(), theirs.receive()) == ("127.0.0.1", "hello", None)
    theirs.hang_up()


def test_too_few_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(TreedraftError, match=r"tensor_parallel needs 2 GPUs on this machine, from cuda:1 on.* sees 2"):
        LLM(TARGET, device="cuda:1", tensor_parallel=2)


def test_sizes_that_do_not_divide_are_refused_before_any_rank_starts(monkeypatch):
    monkeypatch.setattr(rendezvous, "start_worker", pytest.fail)
    with pytest.raises(TreedraftError, match="num_attention_heads"):
        cpu_llm(TARGET, 3)


def test_another_ranks_refusal_is_raised(tmp_path, monkeypatch):
    """The other rank finds a damaged copy of the model."""
    damaged, others, gather = copy_model(tmp_path / "damaged"), workers(), startup.Driver.gather
    edit_tensors(damaged, lambda tensors: tensors.pop("model.norm.weight"))
    monkeypatch.setattr(startup.Driver, "gather", lambda driver, _, *rest: gather(driver, str(damaged), *rest))
    with pytest.raises(TreedraftError, match=r"Rank 1: .*model\.norm\.weight"):
        cpu_llm(SMALL, 2)
    assert workers() == others


def test_an_error_in_the_middle_of_a_pass_ends_the_ranks(monkeypatch):
    others = workers()
    with cpu_llm(SMALL, 2, tree="chain:2") as llm:
        with monkeypatch.context() as patch:
            patch.setattr(kernels, "sample", lambda *arguments: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                llm.generate([COUNTING], greedy(4))
        assert workers() == others
        with pytest.raises(TreedraftError, match=r"Rank 0 failed \(ZeroDivisionError"):
            llm.generate([COUNTING], greedy(4))
