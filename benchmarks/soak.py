"""Mixed requests on every route, with disconnects, bad requests and a cache so small that it forces preemption.

Each model has a server of its own. Passes if nothing gets a 5xx, every finished reply equals the same request alone
and without speculation, every page returns, and memory stays flat.
"""

import asyncio
import json
import random
import ssl
import sys
import time
from collections import Counter

import httpx
import psutil
from common import sized
from serving import Server
from soaking import ON_GPU, over_models, soak_command_line

# The tree is pinned because the planner would find that drafting does not pay on so small a model.
OPTIONS = {"tree": "chain:3", "max_batch_tokens": 512, "scheduling_policy": "priority"}
OPTIONS["kv_cache_tokens"] = 1536 if ON_GPU else 768  # a CPU reads prompts too slowly to fill more
MOST_GROWTH = sized(1.05, 2)  # a tiny run is all warm-up
WORDS = "the cat saw a red fox near Zürich and 東京 then counted 1 2 3 🙂 again".split()  # noqa: SIM905
SCHEMA = {"type": "object", "properties": {"pet": {"enum": ["cat", "dog"]}}, "required": ["pet"]}
EXTRAS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "ignore_eos": True, "max_tokens": 150},
    {"presence_penalty": 1, "repetition_penalty": 1.2, "logit_bias": {"70": 3}},
    {"n": 2, "ignore_eos": True},
    {"stop": ["e ", "."]},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "pet", "schema": SCHEMA}}},
    {"regex": "[a-z]{30}-[0-9]{3}"},
    {"prediction": {"type": "content", "content": " ".join(WORDS)}, "min_tokens": 4},
    {"structured_outputs": {"choice": ["a red fox", "a red cat", "Zürich"]}, "priority": -1},
    {"grammar": 'root ::= "(" root ")" | [a-z]{8}', "priority": 1},
    {"bad_words": ["the", "a red"], "stop": ["e"], "include_stop_str_in_output": True, "cache_salt": "other"},
    {"allowed_token_ids": list(range(60, 90)), "truncate_prompt_tokens": 8, "skip_special_tokens": False},
    {"temperature": 0.7, "top_k": 8, "logprobs_mode": "processed_logprobs", "thinking_token_budget": 2},
]
FAULTS = [{"temperature": -1}, {"n": 10**6}, {"regex": "("}, {"model": "other"}, {"logit_bias": {"99999": 1}}]
FAULTS += [{"grammar": "root ::= missing"}, {"allowed_token_ids": [99999]}]
ROUTES = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"


def make_cases(count, rng):
    cases = []
    for index in range(count):
        text = " ".join(rng.choices(WORDS, k=rng.randint(2, 30)))
        body = {"seed": index, "max_tokens": rng.randint(4, 32), "return_token_ids": True} | EXTRAS[index % len(EXTRAS)]
        path = ROUTES[index % (2 if "n" in body else len(ROUTES))]  # the last two give one sample
        if path == "/v1/completions":
            body |= {"prompt": text, "logprobs": 2}
        elif path == "/v1/responses":
            body |= {"input": text, "max_output_tokens": body.pop("max_tokens")}
        else:
            body |= {"messages": [{"role": "user", "content": text}]}
        cases.append((path, body))
    return cases


def summary(chunks):
    """Each choice's text, token ids and finish reason, from a stream's chunks or a whole reply."""
    if "choices" not in chunks[0]:
        return {0: block_summary(chunks)}
    choices = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        text, tokens, _ = choices.get(choice["index"], ("", [], None))
        message = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
        text, tokens = text + (message.get("content") or ""), tokens + choice["token_ids"]
        choices[choice["index"]] = text, tokens, choice["finish_reason"]
    return choices


def block_summary(events):
    """The same for /v1/responses and /v1/messages."""
    last = next(each for event in reversed(events) if "token_ids" in (each := event.get("response", event)))
    if len(events) > 1:
        deltas = [event["delta"] for event in events if event["type"] == "content_block_delta"]
        deltas += [{"text": event["delta"]} for event in events if event["type"] == "response.output_text.delta"]
    else:
        items = last.get("output", [last])
        deltas = [part for item in items if item["type"] == "message" for part in item["content"]]
    reason = last.get("status") or last.get("delta", last)["stop_reason"]
    return "".join(delta.get("text", "") for delta in deltas), last["token_ids"], reason


async def attempt(client, path, body, expected, rng):
    """Sends one request in a way chosen at random, and names how it went."""
    way = rng.choices(["whole", "streamed", "dropped", "impatient", "bad"], [35, 40, 10, 5, 10])[0]
    if way == "bad":
        status = (await client.post(path, json=body | rng.choice(FAULTS))).status_code
        return "refused" if status in (400, 404) else f"FAILED: a bad request got {status}"
    if way == "impatient":
        try:
            response = await client.post(path, json=body, timeout=httpx.Timeout(None, read=0.05))
        except httpx.ReadTimeout:
            return "dropped"
        return "equal" if response.is_success and summary([response.json()]) == expected else "FAILED: differs"
    async with client.stream("POST", path, json=body | {"stream": way != "whole"}) as response:
        if not response.is_success:
            return f"FAILED: status {response.status_code}"
        chunks, patience = [], rng.randrange(3) if way == "dropped" else None
        if patience == 0:
            return "dropped"
        async for line in response.aiter_lines():
            if line not in ("", "data: [DONE]") and not line.startswith("event: "):
                chunks.append(json.loads(line.removeprefix("data: ")))
            if len(chunks) == patience:
                return "dropped"
    return "equal" if summary(chunks) == expected else "FAILED: differs"


def answer_alone(server, path, body):
    response = server.http.post(path, json=body | {"speculate": False})
    assert response.is_success, f"{path} answered {body} with {response.text}"
    return summary([response.json()])


def soak(server, num_requests, num_clients, num_cases, deadline=float("inf")):
    """Returns the count of each outcome, and the two processes' resident bytes after each fifth of the run."""
    cases = make_cases(num_cases, random.Random(0))
    alone = [answer_alone(server, *case) for case in cases]
    outcomes, memory, numbers = Counter(), [], iter(range(1, num_requests + 1))
    processes = psutil.Process(server.process.pid), server.engine
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # unused, but each client would read all certificates for its own

    async def work():
        """A client for each, since a shared one looks over all of its connections for every request."""
        async with httpx.AsyncClient(**server.client_settings, verify=tls) as client:
            while time.monotonic() < deadline and (number := next(numbers, None)):
                rng = random.Random(number)
                index = rng.randrange(num_cases)
                outcome = await attempt(client, *cases[index], alone[index], rng)
                outcomes[outcome] += 1
                if number % (num_requests // 5) == 0:
                    memory.append([process.memory_info().rss for process in processes])

    async def run():
        await asyncio.gather(*(work() for _ in range(num_clients)))

    asyncio.run(run())
    server.wait_until_idle()
    return outcomes, memory


def soak_model(name, model, arguments, deadline):
    options = model.options | OPTIONS
    flags = [word for key, value in options.items() for word in (f"--{key.replace('_', '-')}", value)]
    drafts = [f"--draft={each}" for each in (*model.drafters[:1], "suffix")]
    with Server(model.path, *drafts, *flags) as server:
        num_requests = -(-arguments.requests // len(arguments.models))
        outcomes, memory = soak(server.ready(), num_requests, arguments.clients, sized(52, 26), deadline)
        counts = {"requests": outcomes.total(), **outcomes, "preemptions": server.metric("num_preemptions_total")}
        counts["accepted"] = server.metric("spec_decode_num_accepted_tokens_total")
        growth = [last / early for early, last in zip(memory[1], memory[-1], strict=True)] if memory[1:] else [1]
        checks = {
            "every reply is right": outcomes.keys() <= {"equal", "dropped", "refused"},
            f"no traceback is logged: {server.log.partition('Traceback')[2][:2000]}": "Traceback" not in server.log,
            "every page is back": server.metric("kv_cache_pages_free") == server.metric("kv_cache_pages"),
            f"memory is flat in both processes: {growth}": max(growth) < MOST_GROWTH,
            "drafts were accepted": counts["accepted"] > 0,
            "all requests were sent in time": outcomes.total() == num_requests,
        }
    return counts, checks | sized({"requests were preempted": counts["preemptions"] > 0}, {})


def main():
    parser = soak_command_line(__doc__, cores_each=2)
    parser.add_argument("--requests", type=int, default=sized(100_000, 60), help="over all models")
    parser.add_argument("--clients", type=int, default=64, help="of each server")
    _, failed = over_models(soak_model, parser.parse_args())
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
