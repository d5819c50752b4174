"""What is written for a row: OpenAI's shape for its batch rows, and that of `--json` for the others."""

import time
import uuid
from typing import Any

from treedraft.cli.batch.pool import Finished
from treedraft.cli.batch.rows import Row
from treedraft.cli.replies import as_record
from treedraft.completion import Completion, Logprobs
from treedraft.errors import TreedraftError
from treedraft.text.message import MessageParser, ReasoningMode, detect_style, join, opens_reasoning

Json = dict[str, Any]
_PROMPT_END = 16  # tokens, enough to spell `<think>` and some space


def failure(row: Row, error: TreedraftError) -> Json:
    shape = {"id": _new_id("batch_req_"), "response": None} if row.is_openai else {"completions": None}
    return _result(row, shape, {"code": "invalid_request", "message": str(error)})


class Results:
    def __init__(self, model: str, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._style = detect_style(tokenizer.chat_template)

    def check(self, row: Row) -> None:
        if row.is_openai and row.parses_calls and self._style.tools is None:
            raise TreedraftError(f"The chat template of {self._model} has neither Hermes nor Llama 3 tool calls.")

    def success(self, finished: Finished) -> Json:
        row, prompt, completions = finished
        records = [as_record(each) for each in completions]
        for record in records:
            if record["finish_reason"] == "abort":
                raise TreedraftError(record.get("error") or "The request was aborted.")
        if row.is_openai:
            response = {"status_code": 200, "request_id": _new_id("req_"), "body": self._body(finished)}
            return _result(row, {"id": _new_id("batch_req_"), "response": response})
        if row.messages is not None and (self._style.reasoning or (row.parses_calls and self._style.tools)):
            for record in records:
                record["message"] = self._message(row, prompt, record["text"])
        return _result(row, {"completions": records, "prompt_tokens": len(prompt)})

    def _body(self, finished: Finished) -> Json:
        row, prompt, completions = finished
        is_chat, num_output = row.messages is not None, sum(len(each.token_ids) for each in completions)
        return {
            "id": _new_id("chatcmpl-" if is_chat else "cmpl-"),
            "object": "chat.completion" if is_chat else "text_completion",
            "created": int(time.time()),
            "model": self._model,
            "choices": [{"index": index, **self._choice(row, prompt, each)} for index, each in enumerate(completions)],
            "usage": {
                "prompt_tokens": len(prompt),
                "completion_tokens": num_output,
                "total_tokens": len(prompt) + num_output,
            },
        }

    def _choice(self, row: Row, prompt: list[int], completion: Completion) -> Json:
        choice: Json = {"finish_reason": completion.finish_reason, "logprobs": None, "seed": completion.seed}
        if row.messages is None:
            choice["text"] = completion.text
        else:
            choice["message"] = self._message(row, prompt, completion.text)
            if "tool_calls" in choice["message"] and completion.finish_reason == "stop":
                choice["finish_reason"] = "tool_calls"
        if completion.logprobs is not None:
            shape = self._text_logprobs if row.messages is None else self._chat_logprobs
            choice["logprobs"] = shape(completion.logprobs, row.params.logprobs or 0)
        if completion.prompt_logprobs is not None:
            choice["prompt_logprobs"] = completion.prompt_logprobs
        return choice

    def _message(self, row: Row, prompt: list[int], text: str) -> Json:
        reasoning: ReasoningMode = "none"
        if self._style.reasoning:
            reasoning = "open" if opens_reasoning(self._tokenizer.decode(prompt[-_PROMPT_END:])) else "optional"
        parser = MessageParser(self._style.tools if row.parses_calls else None, reasoning, row.max_calls)
        parts = join(parser.feed(text) + parser.finish())
        message: Json = {"role": "assistant", "content": parts.content}
        if parts.reasoning:
            message["reasoning"] = message["reasoning_content"] = parts.reasoning
        if parts.tool_calls:
            functions = ({"name": call.name, "arguments": call.arguments} for call in parts.tool_calls)
            message["tool_calls"] = [{"id": _new_id("call_"), "type": "function", "function": f} for f in functions]
            message["content"] = parts.content or None
        return message

    def _chat_logprobs(self, positions: list[Logprobs], count: int) -> Json:
        content = []
        for position in positions:
            entries = [self._entry(token, logprob) for token, logprob in position.items()]
            likeliest = sorted(entries, key=lambda entry: -entry["logprob"])[:count]
            content.append({**entries[0], "top_logprobs": likeliest})
        return {"content": content}

    def _text_logprobs(self, positions: list[Logprobs], count: int) -> Json:
        content = self._chat_logprobs(positions, count)["content"]
        return {
            "tokens": [each["token"] for each in content],
            "token_logprobs": [each["logprob"] for each in content],
            "top_logprobs": [
                {entry["token"]: entry["logprob"] for entry in [*reversed(each["top_logprobs"]), each]}
                for each in content
            ],
        }

    def _entry(self, token: int, logprob: float) -> Json:
        text = self._tokenizer.decode([token], clean_up_tokenization_spaces=False)
        is_whole = "\ufffd" not in text
        # OpenAI writes -9999 for an impossible token.
        return {"token": text, "logprob": max(logprob, -9999.0), "bytes": list(text.encode()) if is_whole else None}


def _result(row: Row, shape: Json, error: Json | None = None) -> Json:
    return {"custom_id": row.custom_id, **shape, **({"extra": row.extra} if row.extra else {}), "error": error}


def _new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]
