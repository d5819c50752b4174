"""Output tokens a second on each route beside the Python API: 64 streams at the 8B shape, with random weights.

Without a drafter every token is an event of its own, which is the most work for the server. The clients run in this
process, on bare sockets. The two engines take turns, and each figure is a median. The milliseconds are until the first
and the last stream have a token, and until the first and the last have ended.
"""

import asyncio
import json
import random
import re
import shutil
import statistics
import string
import time
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil
from common import DATA, command_line, engine_of, folder, sized
from serving import Server

from treedraft import LLM, SamplingParams
from treedraft.options import Options
from treedraft.text.processor import open_model

TOKENIZER = DATA / "qwen3"
SAMPLING = {"temperature": 1.0, "seed": 0, "ignore_eos": True}
# Each route's fields for a conversation, its token ids and a limit; and the text in one of its events.
ROUTES = {
    "/v1/completions": (
        lambda messages, tokens, limit: {"prompt": tokens, "max_tokens": limit},
        lambda event: event["choices"][0]["text"],
    ),
    "/v1/chat/completions": (
        lambda messages, tokens, limit: {"messages": messages, "max_tokens": limit},
        lambda event: event["choices"][0]["delta"].get("content", ""),
    ),
    "/v1/responses": (
        lambda messages, tokens, limit: {"input": messages, "max_output_tokens": limit},
        lambda event: event["delta"] if event["type"] == "response.output_text.delta" else "",
    ),
    "/v1/messages": (
        lambda messages, tokens, limit: {"messages": messages, "max_tokens": limit},
        lambda event: event.get("delta", {}).get("text", ""),
    ),
}
HAS_TEXT = re.compile(rb'"(text|content|delta)":"[^"]')


class Run(NamedTuple):
    seconds: float
    starts: list[float]  # when each stream had its first token
    ends: list[float]
    texts: list[str]


def with_tokenizer(model):
    """The test tokenizer, filled up with made-up words so that every id has text."""
    content = json.loads((TOKENIZER / "tokenizer.json").read_text())
    vocab, vocab_size = content["model"]["vocab"], json.loads((model / "config.json").read_text())["vocab_size"]
    vocab |= {token["content"]: token["id"] for token in content["added_tokens"]}
    vocab |= {f"\u0120w{token}": token for token in range(len(vocab), vocab_size)}
    (model / "tokenizer.json").write_text(json.dumps(content))
    shutil.copy(TOKENIZER / "tokenizer_config.json", model)
    return model


def conversation(tokenizer, rng, num_tokens):
    """A question of random words, with its prompt of about this many tokens."""
    words, tokens = [], []
    while len(tokens) < num_tokens:
        words.append("".join(rng.choices(string.ascii_lowercase, k=4)))
        messages = [{"role": "user", "content": " ".join(words)}]
        tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    return messages, tokens


def directly(llm, prompts, max_tokens):
    engine, starts, ends = engine_of(llm), [], []

    def step():
        updates = type(engine).step(engine)
        now = time.perf_counter() - began
        starts.extend(now for update in updates if update.prefill)
        ends.extend(now for update in updates if update.finish_reason)
        return updates

    engine.step, began = step, time.perf_counter()
    completions = llm.generate([tokens for _, tokens in prompts], SamplingParams(max_tokens=max_tokens, **SAMPLING))
    return Run(time.perf_counter() - began, starts, ends, [each.text for each in completions])


class Client(asyncio.Protocol):
    """Keeps the reply unparsed, so that the clients are not what is measured."""

    def __init__(self, url, path, fields):
        body = json.dumps(fields | {"stream": True} | SAMPLING)
        head = f"POST {path} HTTP/1.1\r\nHost: {url.netloc}\r\nConnection: close\r\n"
        self._request = f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        self.reply, self.start, self.end = bytearray(), None, asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        transport.write(self._request)

    def data_received(self, data):
        self.reply += data
        if self.start is None and HAS_TEXT.search(data):
            self.start = time.perf_counter()

    def connection_lost(self, error):
        self.end.set_result(time.perf_counter())


async def over_http(url, path, prompts, max_tokens):
    fields_for, text_of = ROUTES[path]
    clients = [Client(url, path, fields_for(*prompt, max_tokens)) for prompt in prompts]
    began = time.perf_counter()
    for client in clients:
        await asyncio.get_running_loop().create_connection(lambda client=client: client, url.hostname, url.port)
    ends = [await client.end - began for client in clients]
    events = ([line[6:] for line in client.reply.splitlines() if line.startswith(b"data: {")] for client in clients)
    texts = ["".join(text_of(json.loads(event)) for event in each) for each in events]
    return Run(max(ends), [client.start - began for client in clients if client.start], ends, texts)


def timeline(runs):
    marks = ([pick(times) for times in (run.starts, run.ends) for pick in (min, max)] for run in runs)
    medians = (f"{1e3 * statistics.median(each):,.0f}" for each in zip(*marks, strict=True))
    return f"{', '.join(medians)} ms; runs of {', '.join(f'{run.seconds:.3f}' for run in runs)} s"


def main():
    parser = command_line(__doc__)
    parser.add_argument(
        "--model", type=Path, help="a folder with a chat template that does not think, instead of the 8B shape"
    )
    parser.add_argument("--streams", type=int, default=sized(64, 2))
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--max-tokens", type=int, default=sized(512, 8))
    parser.add_argument("--repeats", type=int, default=sized(3, 1))
    arguments = parser.parse_args()
    model = arguments.model or with_tokenizer(folder("llama-8b"))
    length, rng = arguments.prompt_tokens + arguments.max_tokens + 64, random.Random(0)
    options = {"draft": "none", "load_format": "dummy", "max_requests": arguments.streams, "max_model_len": length}
    options["kv_cache_tokens"] = arguments.streams * (length + 64)
    flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]

    with Server(model, "--no-prefix-cache", *flags) as server:
        tokenizer = open_model(model, Options(load_format="dummy")).tokenizer
        prompts = [conversation(tokenizer, rng, arguments.prompt_tokens) for _ in range(arguments.streams)]
        # The engines start one after the other, since each sizes its chunks by timing the device.
        url, front = urlsplit(server.ready().url), psutil.Process(server.process.pid)
        direct, served, busy = [], {path: [] for path in ROUTES}, dict.fromkeys(ROUTES, 0.0)
        with LLM(model, prefix_cache=False, **options) as llm:
            for max_tokens in [4] + [arguments.max_tokens] * arguments.repeats:  # the first is a warm-up
                direct.append(directly(llm, prompts, max_tokens))
                for path, runs in served.items():
                    before = sum(front.cpu_times()[:2])
                    runs.append(asyncio.run(over_http(url, path, prompts, max_tokens)))
                    busy[path] = (sum(front.cpu_times()[:2]) - before) / runs[-1].seconds
                    assert runs[-1].texts == direct[-1].texts, f"the texts of {path} differ from the API's"

    total, seconds = arguments.streams * arguments.max_tokens, statistics.median(run.seconds for run in direct[1:])
    print(f"Python API: {total / seconds:,.0f} tokens/s; {timeline(direct[1:])}")
    for path, (_, *runs) in served.items():
        share = seconds / statistics.median(run.seconds for run in runs)
        print(f"{path}: {share:.3f} of that; {timeline(runs)}; the HTTP process used {busy[path]:.0%} of a core")


if __name__ == "__main__":
    main()
