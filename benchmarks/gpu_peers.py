"""treedraft beside vLLM and SGLang on one GPU, at the Llama-3.1-8B shape, in bfloat16 and on the same random weights.

Each engine runs in a process of its own, and is measured while the others are stopped. docs/bench.md has the method.
"""

import json
import math
import os
import shlex
import shutil
import signal
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from common import DEVICE, TINY, command_line, folder, require_gpu, sized
from peers.checkpoints import Checkpoint
from peers.job import Job
from peers.loads import FirstToken, Offline, Step
from peers.table import TITLES, Row, markdown, number, of_library
from peers.turns import Worker, take_turns

from treedraft.bench import machine

SCRATCH_BYTES = 6 * 2**30  # of the GPU, that an engine takes beside its weights and its cache


def step(requests, length=1024, short=24, prefix=0):
    return sized(
        Step(requests, length, short, short + 64, prefix), Step(min(requests, 2), 8, 1, 5, min(prefix, 70), (1, 1))
    )


def first_token(length, *repeats):
    return sized(FirstToken(length, repeats), FirstToken(8, (1, 2)))


# In the order of their measurement. Those that flood the prefix cache come last.
LOADS = {
    "first-128": first_token(128, 15, 31),
    "step-1": step(1, short=8),
    "step-16": step(16, short=16),
    "step-64": step(64),
    "step-256": step(256),
    "short-64": step(64, 64, short=16),
    "shared-prefix": step(64, 64, short=48, prefix=16384),
    "first-4096": first_token(4096, 5, 9),
    "first-32768": first_token(32768, 2, 3),
    "offline": sized(Offline(512, 100, 1024), Offline(3, 2, 6)),
    "first-128-later": first_token(128, 15, 31),
}
PLAIN = ["treedraft", "vllm", "sglang"]
CHAIN = ["treedraft-chain", "vllm-chain", "sglang-chain"]
TREE = ["treedraft-tree", "sglang-tree", "sglang-tree-fa3"]
DETERMINISTIC = ["treedraft", "vllm-deterministic", "sglang-deterministic"]  # ours always is
ENGINES = [*PLAIN, *CHAIN, *TREE, "vllm-cascade", *DETERMINISTIC[1:]]  # in the order of their start
ROWS = {
    "step-1": Row("A plain step of 1 request, ms", "step-1", PLAIN),
    "step-16": Row("Of 16 requests", "step-16", PLAIN),
    "step-64": Row("Of 64 requests", "step-64", PLAIN),
    "step-256": Row("Of 256 requests", "step-256", PLAIN),
    "short-64": Row("Of 64 requests with prompts of 64 tokens", "short-64", PLAIN),
    "shared-prefix": Row("The same behind a shared prefix of 16,384", "shared-prefix", [*PLAIN, "vllm-cascade"]),
    "offline": Row("512 mixed requests offline, output tokens/s", "offline", PLAIN, is_rate=True),
    "first-128": Row("First token after 128 tokens, ms", "first-128", PLAIN),
    "first-128-later": Row("The same, after the mixed batch", "first-128-later", PLAIN),
    "first-4096": Row("After 4,096", "first-4096", PLAIN),
    "first-32768": Row("After 32,768", "first-32768", PLAIN),
    "chain-1": Row("An EAGLE-3 round, chain of 3, 1 request, ms", "step-1", CHAIN),
    "chain-64": Row("Chain of 3, 64 requests", "step-64", CHAIN),
    "tree-1": Row("Tree of 32, 1 request", "step-1", TREE),
    "tree-16": Row("Tree of 32, 16 requests", "step-16", TREE),
    "deterministic-1": Row("Deterministic mode: a step of 1 request, ms", "step-1", DETERMINISTIC),
    "deterministic-64": Row("Deterministic mode: of 64 requests", "step-64", DETERMINISTIC),
    "deterministic-offline": Row("Deterministic mode: offline, tokens/s", "offline", DETERMINISTIC, is_rate=True),
}


def parse():
    parser = command_line(__doc__)
    add, parts = parser.add_argument, {"nargs": "+", "choices": ROWS, "metavar": "PART"}
    add("--parts", **parts, default=list(ROWS)[:-1], help=f"of {', '.join(ROWS)}; all but the last by default")
    add("--engines", nargs="+", choices=ENGINES, metavar="ENGINE", help=f"of {', '.join(ENGINES)}; they start in order")
    add("--trace", **parts, default=[], help="also write each engine's costliest kernels for these parts")
    for library, title in TITLES.items():
        add(f"--{library}", type=shlex.split, default=[sys.executable], metavar="PYTHON", help=f"that has {title}")
    add("--settings", type=json.loads, default={}, help='further keywords, as in {"vllm-chain": {"block_size": 64}}')
    add("--results", type=Path, help="a folder for figures, logs and traces; a new one by default")
    add("--resume", action="store_true", help="run only the engines whose results in that folder lack something")
    add("--deadline", type=float, default=math.inf, metavar="SECONDS", help="then print what has been measured")
    add("--scratch", type=Path, help="where 17 GB of weights lie during the run; /dev/shm is quickest")
    add("--dummy", action="store_true", help="write no weights: each engine draws its own, which is less fair")
    arguments = parser.parse_args()
    needed = [name for name in ENGINES if any(name in ROWS[part].engines for part in arguments.parts)]
    arguments.engines = list(dict.fromkeys(arguments.engines or sized(needed, of_library(needed, "treedraft"))))
    if not (isinstance(arguments.settings, dict) and all(isinstance(x, dict) for x in arguments.settings.values())):
        parser.error("--settings must give an object of keywords for each engine")
    for flag, chosen, among in (
        ("engines", needed, "parts"),
        ("trace", arguments.parts, "parts"),
        ("settings", arguments.engines, "engines"),
    ):
        if idle := set(getattr(arguments, flag)) - set(chosen):
            parser.error(f"--{flag} names {', '.join(sorted(idle))}, which --{among} leaves out")
    for library in TITLES:
        if not ((command := getattr(arguments, library)) and shutil.which(command[0])):
            parser.error(f"--{library} must begin with a program, and is {shlex.join(command)!r}")
    if arguments.scratch and not arguments.scratch.is_dir():
        parser.error(f"--scratch must be a folder, and {arguments.scratch} is none")
    has_results = arguments.results and any(arguments.results.glob("*.json"))
    if has_results and not arguments.resume:
        parser.error(f"{arguments.results} holds earlier results. Name another folder, or add --resume.")
    if arguments.resume and not arguments.results:
        parser.error("--resume needs --results")
    return arguments


def loads_of(engine, parts):
    names = {ROWS[part].load for part in parts if engine in ROWS[part].engines}
    return {name: load for name, load in LOADS.items() if name in names}


def is_complete(job):
    samples = job.saved().get("samples", {})
    return job.loads.keys() <= samples.keys() and all(job.file(f"{name}.md").exists() for name in job.traced)


def plan(name, arguments, results, scratch, target, drafter):
    job = Job(
        name=name,
        loads=loads_of(name, arguments.parts),
        traced=list(loads_of(name, arguments.trace)),
        settings=arguments.settings.get(name, {}),
        target=target.folder,
        drafter=drafter.folder,
        load_format="dummy" if arguments.dummy else "auto",
        vocab_size=sized(128000, 1000),
        token_bytes=target.token_bytes,
        results=results,
        gates=scratch,
        supervisor=os.getpid(),
    )
    weights = target.num_bytes
    if job.nodes > 1:
        job, weights = replace(job, token_bytes=target.token_bytes + drafter.token_bytes), weights + drafter.num_bytes
    return Worker(job, getattr(arguments, job.library), weights + job.cache_tokens * job.token_bytes + SCRATCH_BYTES)


def main():
    arguments, began = parse(), time.monotonic()
    require_gpu()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # so that the engines are ended too
    signal.signal(signal.SIGHUP, lambda *_: sys.exit("Hung up."))

    def say(text):
        print(f"{time.monotonic() - began:4.0f} s: {text}", file=sys.stderr, flush=True)

    def report(worker, event):
        job, record = worker.job, worker.job.saved()
        figures = (f", {name} {number(statistics.median(each))}" for name, each in record.get("samples", {}).items())
        errors = (f"\n        {name}: {error[:200]}" for name, error in record.get("errors", {}).items())
        say(f"{job.name} {event}{''.join(figures)}{''.join(errors)}")
        for line in job.file("log").read_text(errors="replace").splitlines()[-5:] if event == "failed" else ():
            print(f"        {line[:200]}", file=sys.stderr)

    with tempfile.TemporaryDirectory(dir=arguments.scratch) as name:
        scratch = Path(name).resolve()
        results = arguments.results or (scratch if TINY else Path(tempfile.mkdtemp(prefix="gpu-peers-")))
        results.mkdir(parents=True, exist_ok=True)
        checkpoints = [
            Checkpoint(scratch / shape, json.loads((folder(shape) / "config.json").read_text()))
            for shape in ("llama-8b", "llama-8b-eagle3")
        ]
        size, room = sum(each.num_bytes for each in checkpoints), shutil.disk_usage(scratch).free
        if size > room and not arguments.dummy:
            sys.exit(f"The weights need {size / 1e9:.1f} GB, and {scratch.parent} has {room / 1e9:.1f}. See --scratch.")

        def write_weights():
            for checkpoint in checkpoints if workers and not arguments.dummy else ():
                checkpoint.write()
            say(f"the weights are ready; results go to {results}")

        chosen = [plan(name, arguments, results.resolve(), scratch, *checkpoints) for name in arguments.engines]
        workers = [worker for worker in chosen if not is_complete(worker.job)]
        on_gpu = DEVICE.type == "cuda"
        memory = torch.cuda.mem_get_info()[0] - 2**30 if on_gpu else math.inf
        try:
            take_turns(workers, memory, began + arguments.deadline, write_weights, report, drain_seconds=0.5 * on_gpu)
        finally:
            saved = {name: replace(chosen[0].job, name=name).saved() for name in ENGINES}
            for record in saved.values() if arguments.dummy else ():
                record.pop("first_tokens", None)  # which other weights make incomparable
            rows = [row for part, row in ROWS.items() if part in arguments.parts]
            weights = "each engine's own random weights" if arguments.dummy else "the same random weights"
            table = markdown(rows, {name: record for name, record in saved.items() if record})
            model = sized("the Llama-3.1-8B shape in bfloat16", "a tiny model and tiny loads")
            text = f"{machine.describe(DEVICE)}, {model}, {weights}.\n\n{table}\n"
            (results / "table.md").write_text(text)
            print(text, end="")
        if lacking := [worker.job.name for worker in chosen if not is_complete(worker.job)]:
            sys.exit(f"Results are lacking for {', '.join(lacking)}. Their logs are in {results}.")


if __name__ == "__main__":
    main()
