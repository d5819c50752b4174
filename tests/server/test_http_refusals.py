"""Bad requests get a 4xx in OpenAI's shape, and harm nobody."""

import functools
import json

import openai
import pytest
from http_support import ENDLESS, HI, TEXT, TOOLS, chat, complete, connect

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
DEEP = functools.reduce(lambda inner, _: {"type": "array", "items": inner}, range(150), {})


def refusal(response, status=400):
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.json()["error"]


def post(server, path, content):
    return server.http.post(path, content=content, headers={"Content-Type": "application/json"})


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"min_tokens": 1, "stop_token_ids": list(range(512))}, "Every token"),
        ({"seed": 2**70}, "seed"),
        ({"stream": "yes"}, "stream"),
        ({"stop": 5}, "stop: Input should be a valid string or list."),
        ({"stop": ["a", 5]}, "stop.1: Input should be a valid string."),
        ({"logit_bias": {"1": "a", "2": "b"}}, "logit_bias.1: Input should be a valid number."),
        ({"n": 129}, "128"),
        ({"n": 49}, "max-queue"),
        ({"stop": ["a"] * 33}, "32 stop strings"),
        ({"stop": "a" * 257}, "256 characters"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "1,024 entries"),
        ({"logit_bias": {512: 1}}, "logit_bias"),
        ({"regex": "("}, "regex"),
        ({"json_schema": DEEP}, "json_schema"),
        ({"json_schema": {"default": json.loads("[" * 600 + "]" * 600)}}, "200 levels"),
        ({"json_schema": {"description": "a" * 600_000}}, "limit"),
        ({"response_format": {"type": "xml"}}, "response_format"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "both"),
        ({"prediction": {"type": "content", "content": 1}}, "prediction"),
        ({"best_of": 2}, "best_of"),
        ({"priority": -1}, "--scheduling-policy priority"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"guided_choice": ["a"], "choice": ["b"]}, "guided_choice and choice are both set"),
        ({"structured_outputs": {"regex": "a"}, "ebnf": "root ::= [a]"}, "regex and grammar are both set"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
        ({"grammar": "root ::= missing"}, "no such rule"),
        ({"logprobs_mode": "raw_logits"}, "processed_logprobs"),
        ({"banned_strings": ["a"]}, "banned_strings is not supported here. Use bad_words."),
        ({"repeat_penalty": 1.1}, "Use repetition_penalty"),
        ({"n_predict": 5}, "Use max_tokens"),
        ({"typical_p": 0.9}, "typical_p"),
        ({"dry_multiplier": 0.8}, "dry_multiplier"),
        ({"options": {"temperature": 0}}, "options"),
        ({"cache_salt": ""}, "cache_salt"),
        ({"n": 48, "regex": "a" * 9000}, "--max-held-tokens"),
        ({"n": 48, "regex": "a" * 8400, "allowed_token_ids": [7] * 500}, "--max-held-tokens"),  # only with the ids
        ({"allowed_token_ids": [7] * 9000}, "allowed_token_ids is over the limit"),
    ],
)
def test_a_bad_field_on_either_route(server, fields, cause):
    for path, body in ((CHAT, {"messages": HI}), (COMPLETIONS, {"prompt": TEXT})):
        assert cause in refusal(post(server, path, json.dumps(body | fields)))["message"]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (COMPLETIONS, {}, "prompt"),
        (COMPLETIONS, {"prompt": ""}, "empty"),
        (COMPLETIONS, {"prompt": []}, "prompt: List should have at least 1 item"),
        (COMPLETIONS, {"prompt": [512]}, "token id"),
        (COMPLETIONS, {"prompt": ["a", 1]}, "prompt"),
        (COMPLETIONS, {"prompt": "\ud800"}, "nicode"),
        (COMPLETIONS, {"prompt": ["a"] * 1025}, "1,024 samples"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, "suffix"),
        (COMPLETIONS, {"prompt": "a", "tools": TOOLS}, "tools"),
        (COMPLETIONS, {"prompt": [7] * 900, "n": 6, "prompt_logprobs": 20}, "--max-held-tokens"),
        (
            COMPLETIONS,
            {"prompt": [[7] * 900] * 6 + [""], "prompt_logprobs": 20},
            "--max-held-tokens",
        ),  # before the last
        (COMPLETIONS, ENDLESS | {"n": 6, "logprobs": 20, "stream": True}, "--max-held-tokens"),
        (CHAT, {"messages": [{"role": "user"}] * 16_385}, "16,384 messages"),
        (CHAT, {"messages": HI, "chat_template_kwargs": dict.fromkeys(range(257), 0)}, "256 variables"),
        (CHAT, {"messages": []}, "conversation"),
        (CHAT, {"messages": HI, "max_tokens": 0}, "max_tokens"),
        (CHAT, {"messages": [{"role": "assistant", "content": None, "function_call": {}}]}, "function_call"),
        (CHAT, {"messages": HI, "tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "allowed_tools"),
        (CHAT, {"messages": [{"role": "robot", "content": "Hi"}]}, "role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "content"),
        (CHAT, {"messages": HI, "top_logprobs": 2}, "logprobs"),
        (CHAT, {"messages": HI, "modalities": ["audio"]}, "modalities"),
        (CHAT, {"messages": HI, "reasoning_effort": "great"}, "reasoning_effort"),
        (CHAT, {"messages": HI, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        (CHAT, {"messages": HI, "tools": [{"type": "custom"}]}, "tool"),
        (CHAT, {"messages": HI, "tool_choice": "required"}, "no tools"),
        (CHAT, {"messages": HI, "tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, "tool_choice"),
        (CHAT, {"messages": HI, "tools": TOOLS, "tool_choice": "required", "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_a_bad_field_of_one_route(server, path, body, cause):
    assert cause in refusal(post(server, path, json.dumps(body)))["message"]


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"null", b"\xff\xfe\xfd", b"[" * 50_000], ids=range(6))
def test_a_body_that_is_no_json_object(server, content):
    assert "body" in refusal(post(server, CHAT, content))["message"]


def test_a_body_that_a_form_could_send(server):
    for headers in ({}, {"Content-Type": "text/plain"}):
        response = server.http.post(COMPLETIONS, content=b'{"prompt": "a"}', headers=headers)
        assert "application/json" in refusal(response)["message"]


def test_the_schema_describes_the_bodies(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    for path, required in ((CHAT, "messages"), (COMPLETIONS, "prompt")):
        assert paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"]["required"] == [required]


def test_a_body_in_a_windows_code_page(server):
    body = '{"prompt": "café"}'.encode("cp1252")
    assert "not UTF-8 at byte 15" in refusal(post(server, COMPLETIONS, body))["message"]


def test_a_body_that_is_too_large_with_or_without_a_length(server):
    for content in (b" " * (2**20 + 1), iter([b" " * 2**19] * 3)):
        assert refusal(post(server, CHAT, content), 413)["code"] == "request_too_large"


@pytest.mark.parametrize("prompt", [[7] * 960, "a " * 1000, "a" * 500_000], ids=["ids", "text", "huge"])
def test_an_overlong_prompt(client, prompt):
    with pytest.raises(openai.BadRequestError) as raised:
        complete(client, prompt, stream=True)
    assert raised.value.code == "context_length_exceeded"


def test_what_is_not_served(server, client):
    with pytest.raises(openai.NotFoundError) as raised:
        client.chat.completions.create(model="other", messages=HI)
    assert raised.value.code == "model_not_found"
    for path, status in (("/chat/completions", 404), (CHAT, 405)):
        message = refusal(server.http.get(path), status)["message"]
        assert message.startswith(f"There is no GET {path}.")
        assert f"POST {CHAT}" in message
    assert server.http.get(CHAT).headers["Allow"] == "POST"


def test_the_key_guards_everything_but_health(server):
    with connect(server, "wrong") as client, pytest.raises(openai.AuthenticationError):
        chat(client)
    for key in (b"", b"Bearer \xe9", b"Basic sesame"):
        for path in ("/v1/models", "/metrics", "/openapi.json", "/nothing"):
            refusal(server.http.get(path, headers={b"Authorization": key}), 401)
        assert server.http.get("/health", headers={b"Authorization": key}).status_code == 200
    assert "sesame" not in server.log


def test_fields_that_ask_for_nothing_pass_and_an_unknown_one_is_logged_once(server, client):
    idle = {"user": "ada", "metadata": {"a": "b"}, "best_of": 1, "tools": None, "n": None, "stop": "", "audio": None}
    idle |= {"function_call": "auto", "stream_options": {"include_obfuscation": False}}
    idle |= {"grammar": "", "repeat_penalty": 1.0, "n_predict": -1, "mirostat": 0}
    plain = chat(client, seed=0, max_tokens=4).choices[0].message
    for _ in range(2):
        assert chat(client, seed=0, max_tokens=4, **idle, **{"novel\nfield": 1}).choices[0].message == plain
    assert server.log.count("unknown request field") == server.log.count(r"'novel\nfield'") == 1
