"""The same requests through llama.cpp's server, which is started on loopback for each of its modes."""

import json
import logging
import os
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from http.client import HTTPConnection
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import numpy as np
import torch

from treedraft.bench.engines import Task
from treedraft.bench.figures import TimedReply, Wave
from treedraft.errors import TreedraftError
from treedraft.models.files import ModelFiles

progress = logging.getLogger("treedraft.progress")

PLAIN = "plain"
_MODES = {PLAIN: "", "n-gram": "--spec-type ngram-simple"}
_DRAFT_MODES = {
    "draft of 3": "--spec-type draft-simple,ngram-simple --spec-draft-n-max 3",
    "draft of up to 8": "--spec-type draft-simple,ngram-simple --spec-draft-n-max 8 --spec-draft-p-min 0.6",
}
_HOST, _START_SECONDS, _REPLY_SECONDS = "127.0.0.1", 600, 3600
_SPARE_TOKENS = 128  # in each request's context, for drafts


def find_program(named: str | os.PathLike[str] | None) -> str:
    if program := shutil.which(os.path.abspath(named) if named else "llama-server"):
        return program
    problem = f"{named} is not a program" if named else "llama-server is not on PATH"
    raise TreedraftError(f"{problem}. Build llama.cpp for this machine, and give --llama-server its llama-server.")


def gguf_path(files: ModelFiles) -> str:
    """Of the first file, from which llama.cpp finds any others."""
    if files.repo.gguf is None or files.random_weights:
        raise TreedraftError(f"llama.cpp runs only a GGUF model's own weights, so it cannot run {files.name} as we do.")
    return str(files.repo.find(files.repo.gguf.filenames[0]))


class LlamaCpp:
    def __init__(self, program: str, target: ModelFiles, draft: ModelFiles | None, device: torch.device) -> None:
        where = ["--device", "none"] if device.type == "cpu" else ["--gpu-layers", "all"]
        self._command = [program, "--model", gguf_path(target), "--threads", str(torch.get_num_threads()), *where]
        self._modes = {mode: flags.split() for mode, flags in _MODES.items()}
        if draft is not None:
            flags = ["--model-draft", gguf_path(draft), *(["--device-draft", "none"] if device.type == "cpu" else [])]
            self._modes |= {mode: [*flags, *more.split()] for mode, more in _DRAFT_MODES.items()}

    def modes(self, concurrency: int) -> list[str]:
        return list(self._modes)

    def serving(self, mode: str, concurrency: int, length: int) -> AbstractContextManager["_Server"]:
        sizes = f"--parallel {concurrency} --ctx-size {concurrency * (length + _SPARE_TOKENS)} --cache-ram 0"
        return _serving([*self._command, *self._modes[mode], *sizes.split()])

    def measure(self, mode: str, waves: Sequence[Sequence[Task]]) -> list[Wave]:
        """After a warm-up."""
        count = len(waves[0])
        progress.info("Concurrency %d in llama.cpp: %s", count, mode)
        longest = max(len(tokens) + (params.max_tokens or 0) for tasks in waves for tokens, params in tasks)
        # The server ends first, so that a failure or Ctrl-C does not wait for the other replies.
        with ThreadPoolExecutor(count) as pool, self.serving(mode, count, longest) as server:

            def run(tasks: Sequence[Task]) -> Wave:
                return Wave(list(pool.map(server.reply, tasks, [time.perf_counter()] * len(tasks))))

            run([waves[0][0].cut(4)])
            return list(map(run, waves))


class _Server(NamedTuple):
    port: int
    key: str

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        with closing(HTTPConnection(_HOST, self.port, timeout=_REPLY_SECONDS if body else 5)) as connection:
            headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
            response = connection.getresponse()
            if response.status != 200:
                raise OSError(f"llama-server answered {response.status}: {response.read(300).decode(errors='replace')}")
            return json.load(response)

    def reply(self, task: Task, start: float) -> TimedReply:
        """It is not streamed, which would take a core from the server. Its own clock dates the first token."""
        tokens, params = task
        body: dict[str, Any] = {"prompt": tokens, "n_predict": params.max_tokens, "ignore_eos": params.ignore_eos}
        body |= {"temperature": params.temperature, "top_p": params.top_p, "top_k": 0, "min_p": 0}
        body |= {"samplers": ["temperature", "top_p"] if params.temperature else ["temperature"]}
        body |= {"seed": (params.seed or 0) % 2**31, "cache_prompt": False, "return_tokens": True}
        answer, end = self.ask("/completion", body), time.perf_counter() - start
        first = end - answer["timings"]["predicted_ms"] / 1000
        return TimedReply(answer["tokens"], np.linspace(first, end, len(answer["tokens"])).tolist())


@contextmanager
def _serving(command: list[str]) -> Iterator[_Server]:
    with socket.create_server((_HOST, 0)) as spare:
        server = _Server(spare.getsockname()[1], secrets.token_hex())
    command = [*command, "--host", _HOST, "--port", str(server.port), "--no-webui", "--offline"]
    environment, deadline = os.environ | {"LLAMA_API_KEY": server.key}, time.monotonic() + _START_SECONDS
    with (
        TemporaryFile() as log,
        subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
    ):
        try:
            while not _is_ready(server):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    ending = " ".join(log.read().decode(errors="replace").splitlines()[-3:])
                    raise TreedraftError(f"{command[0]} did not start: {ending}")
                time.sleep(0.05)
            yield server
        finally:
            process.kill()


def _is_ready(server: _Server) -> bool:
    with suppress(OSError):
        return bool(server.ask("/health"))
    return False
