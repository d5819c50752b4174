"""What the HTTP process and the engine's process say to each other, over a socket pair that only they hold."""

import pickle
import struct
from typing import Any, NamedTuple

from treedraft.completion import FinishReason, Logprobs
from treedraft.engine.request import Request

_LENGTH = struct.Struct("!Q")
READ_SIZE = 2**18


class Add(NamedTuple):
    requests: dict[int, Request]


class Abort(NamedTuple):
    keys: list[int]


class Ready(NamedTuple):
    max_model_len: int
    num_pages: int


class Refused(NamedTuple):
    """The engine could not start, for a reason that the user can mend."""

    reason: str


class Start(NamedTuple):
    """What is known once a request's prompt has been read."""

    cached_tokens: int
    prompt_logprobs: list[Logprobs | None]
    queue_seconds: float


class Update(NamedTuple):
    """One request's share of a step."""

    key: int
    tokens: list[int]
    logprobs: list[Logprobs]
    drafted: int
    drafts_by_depth: bytes  # as in `RequestStep`; holds only if `drafted` is not 0
    accepted: int | None  # None for a step that is not a round
    start: Start | None
    finish_reason: FinishReason | None
    error: str | None


class Status(NamedTuple):
    """The engine after a step."""

    num_running: int = 0
    num_waiting: int = 0
    num_held_pages: int = 0
    num_preemptions: int = 0
    # Of the latest round:
    depth: int = 0
    nodes: int = 0
    budget: int = 0


class Report(NamedTuple):
    updates: list[Update]
    status: Status


def pack(message: Add | Abort | Ready | Refused | Report) -> bytes:
    content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(content)) + content


class Unpacker:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """The messages that these bytes complete."""
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= _LENGTH.size and len(buffer) >= (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
            messages.append(pickle.loads(buffer[_LENGTH.size : end]))
            del buffer[:end]
        return messages
