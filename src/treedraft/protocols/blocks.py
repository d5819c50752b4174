"""Replies that are a row of blocks, each of which opens, grows and closes: /v1/responses and /v1/messages."""

import bisect
import collections
import itertools
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from treedraft.protocols.chat import ChatChoice
from treedraft.protocols.errors import ApiError
from treedraft.protocols.model import ServedModel
from treedraft.protocols.writing import Json, event
from treedraft.text.deltas import Delta, Reasoning, ToolCall

Events = Iterator[Json]  # each has its name as "type"


@dataclass
class Block:
    """A thought, a run of text or a call."""

    index: int
    first: Delta
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    pieces: list[str] = field(default_factory=list)

    @cached_property
    def call_id(self) -> str:
        """Without its prefix."""
        assert isinstance(self.first, ToolCall)
        return self.first.new_id("")

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def takes(self, delta: Delta) -> bool:
        if isinstance(self.first, ToolCall) and isinstance(delta, ToolCall):
            return self.first.index == delta.index
        return type(self.first) is type(delta)


class BlockWriter(ABC):
    """A whole reply is what a stream has gathered by its end, so the two cannot differ."""

    def __init__(self, model: ServedModel, choice: ChatChoice) -> None:
        self._choice, self._spellings, self._request = choice, model.spellings, choice.job.request
        self._blocks: list[Block] = []
        self._has_started = False

    def whole(self, usage: Json) -> Json:
        collections.deque(self._advance(), maxlen=0)
        return self._reply(usage)

    def waiting(self) -> Iterator[str]:
        return self._framed(self._waited())

    def news(self, changed: Sequence[int]) -> Iterator[str]:
        return self._framed(self._advance())

    def ending(self, usage: Json) -> Iterator[str]:
        yield from self._framed(self._advance())
        if self._blocks:
            yield from self._framed(self._closed(self._blocks[-1]))
        yield from self._framed(self._ended(usage))

    def failure(self, error: ApiError) -> Iterator[str]:
        return self._framed(itertools.chain(self._start_once(), self._failed(error)))

    def _framed(self, events: Events) -> Iterator[str]:
        for each in events:
            yield f"event: {each['type']}\n"
            yield from event(each)

    def _start_once(self) -> Events:
        if not self._has_started:
            self._has_started = True
            yield from self._started()

    def _advance(self) -> Events:
        yield from self._start_once()
        for delta in [] if self._request.error else self._choice.deltas():
            if not (self._blocks and self._blocks[-1].takes(delta)):
                self._blocks.append(Block(len(self._blocks), delta))
                if len(self._blocks) > 1:
                    yield from self._closed(self._blocks[-2])
                yield from self._opened(self._blocks[-1])
            if piece := delta.arguments if isinstance(delta, ToolCall) else delta.text:
                self._blocks[-1].pieces.append(piece)
                yield self._grew(self._blocks[-1], piece)

    def _num_reasoning_tokens(self) -> int:
        """Up to the one that ends the thought's text. It is found in their bytes, which no cut of a stream changes."""
        if not (self._blocks and isinstance(self._blocks[0].first, Reasoning)):
            return 0
        spelled = [self._spellings[token].content for token in self._request.tokens[self._request.num_prompt :]]
        thought = self._blocks[0].text.encode()
        end = max(b"".join(spelled).find(thought), 0) + len(thought)
        return min(bisect.bisect_left(list(itertools.accumulate(map(len, spelled))), end) + 1, len(spelled))

    @abstractmethod
    def _reply(self, usage: Json) -> Json: ...

    @abstractmethod
    def _waited(self) -> Events: ...

    @abstractmethod
    def _started(self) -> Events: ...

    @abstractmethod
    def _opened(self, block: Block) -> Events: ...

    @abstractmethod
    def _grew(self, block: Block, piece: str) -> Json: ...

    @abstractmethod
    def _closed(self, block: Block) -> Events: ...

    @abstractmethod
    def _ended(self, usage: Json) -> Events: ...

    @abstractmethod
    def _failed(self, error: ApiError) -> Events: ...
