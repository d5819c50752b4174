"""One request's time in the engine, from its submission to the last byte of its reply."""

import asyncio
from collections.abc import Sequence
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from treedraft.server.bodies import Body
from treedraft.server.choices import Choice, head, usage
from treedraft.server.errors import ApiError, to_json
from treedraft.server.link import Group, Link

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the chunks back
]


class Exchange(Response):
    """A response that runs its own samples, so that they hold the engine exactly as long as the client listens."""

    def __init__(self, link: Link, model_name: str, body: Body, choices: Sequence[Choice], arrived_at: float) -> None:
        super().__init__()
        self._link, self._body, self._choices = link, body, choices
        self._group = Group([choice.job for choice in choices], arrived_at)
        self._head = head(model_name, body)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._link.running(self._group):
            listener = asyncio.create_task(self._notice_disconnect(receive))
            try:
                if self._body.stream:
                    await self._stream(send)
                else:
                    await self._answer((await self._whole()).encode(), send)
                # Waits for a slow reader, so that its samples count against the queue while they hold memory.
                await send({"type": "http.response.body"})
            finally:
                listener.cancel()

    async def _notice_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._group.fail(ApiError(499, "The client has gone."))

    async def _whole(self) -> str:
        await self._group.changes()
        while self._group.num_unfinished:
            await self._group.changes()

        def write() -> str:
            choices = ",".join(to_json(choice.take()) for choice in self._choices)  # one call would hog the GIL
            rest = to_json({**self._head, "usage": usage(self._choices, self._body.n)})
            return f'{rest[:-1]},"choices":[{choices}]}}'

        return await asyncio.to_thread(write)  # a batch's logprobs can take seconds

    async def _answer(self, content: bytes, send: Send) -> None:
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(content))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": content, "more_body": True})

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        wants_usage = self._body.stream_options.get("include_usage")
        try:
            is_done = False
            while not is_done:
                changed = await self._group.changes()
                is_done = not self._group.num_unfinished
                if events := "".join(self._chunk(self._choices[index], wants_usage) for index in changed):
                    await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
            counts = {**self._head, "choices": [], "usage": usage(self._choices, self._body.n)}
            ending = _event(counts) if wants_usage else ""
        except ApiError as error:
            ending = _event(error.body)
        await send({"type": "http.response.body", "body": f"{ending}data: [DONE]\n\n".encode(), "more_body": True})

    def _chunk(self, choice: Choice, wants_usage: bool | None) -> str:
        if (news := choice.take()) is None:
            return ""
        chunk = {**self._head, "choices": [news]}
        if wants_usage:
            is_continuous = self._body.stream_options.get("continuous_usage_stats")
            chunk["usage"] = usage([choice], 1, with_details=False) if is_continuous else None
        return _event(chunk)


def _event(content: dict[str, Any]) -> str:
    return f"data: {to_json(content)}\n\n"
