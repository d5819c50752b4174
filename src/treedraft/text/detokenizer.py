"""Turning output tokens into text as they arrive."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal

from treedraft.text.style import DEFAULT_TAGS, ReasoningMode, ThinkTags
from treedraft.text.tool_formats.addressed import MESSAGE, NEXT, Addressed
from treedraft.weights.tokenizer import Tokenizer

_CONTEXT = 4  # prompt tokens decoded with the first output token, whose leading space can depend on them
_MOST_PENDING = 32  # bounds the tokens decoded again while each ends inside a character
_UNFINISHED = "\ufffd"


class _AnswerStart:
    """Follows a growing text. `at` is past any think block and the space after it, or as much as there is of them."""

    def __init__(self, reasoning: ReasoningMode, think: ThinkTags) -> None:
        self.at, self._think = 0, think
        self._state: ReasoningMode | Literal["closed"] = reasoning

    @property
    def may_think(self) -> bool:
        """Whether the text is too short to tell if it opens a block."""
        return self._state == "optional"

    def read(self, text: str, hidden: str) -> None:
        """`hidden` is a special token that follows the text."""
        opening, closing = self._think.start.rstrip(), self._think.end
        if self._state == "optional":
            if (start := (text + hidden if hidden == opening else text).lstrip()).startswith(opening):
                self._state = "open"
            elif not opening.startswith(start):
                self._state = "none"
        if self._state == "open":
            end = text.find(closing, max(self.at - len(closing), 0))
            self.at = len(text) if end < 0 else end + len(closing)
            if end >= 0 or hidden == closing:
                self._state = "closed"
        if self._state == "closed":
            self.at = len(text) - len(text[self.at :].lstrip())
            if self.at < len(text):
                self._state = "none"


class _MessageStart:
    """The same for a row of messages: `at` is the start of the last one's body, or past a header or a thought."""

    may_think = False

    def __init__(self, reasoning: ReasoningMode, messages: Addressed) -> None:
        self.at, self._messages = 0, messages
        self._state = {"optional": "header", "open": "thought", "none": "body"}[reasoning]
        self._start = self._num_read = 0  # where that state began; how far the text has been searched for its end

    def read(self, text: str, hidden: str) -> None:
        if self._state == "header" and not self._start:
            first, openers = text.lstrip(), self._messages.openers
            if not any(first.startswith(each) or each.startswith(first) for each in openers):
                self._state, self.at = "body", 0
        while True:
            marker = MESSAGE if self._state == "header" else NEXT
            if (found := text.find(marker, max(self._num_read - len(marker), self._start))) < 0:
                break
            if self._state == "header":
                self._state = "thought" if self._messages.header(text[self._start : found]).is_thought else "space"
            else:
                self._state = "header"
            self._start = self.at = found + len(marker)
        self._num_read = len(text)
        if self._state == "space":
            self.at = len(text) - len(text[self.at :].lstrip())
            self._state = "body" if self.at < len(text) else "space"
        if self._state != "body" or text.endswith(tuple(self._messages.markers)):
            self.at = len(text)


class Detokenizer:
    """One request's text. It only ever grows, apart from being cut at a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stops: Sequence[str],
        min_tokens: int,
        special: Mapping[int, str] | None = None,
        markers: Collection[str] = (),
        reasoning: ReasoningMode = "none",
        keeps_stop: bool = False,
        think: ThinkTags = DEFAULT_TAGS,
    ) -> None:
        """The `special` tokens have no text, unless they are `markers` or part of a longer stop string.

        Stop strings pass over a think block, if `reasoning` allows one, but for those that name a special token or
        the block's end.
        """
        self.text = ""
        self.stop: str | None = None  # the stop string that ended it
        self._keeps_stop, self._think = keeps_stop, think
        self._tokenizer, self._stops, self._min_tokens = tokenizer.backend_tokenizer, stops, min_tokens
        self._special, self._markers = special or {}, markers
        self._answer: _AnswerStart | _MessageStart = _AnswerStart(reasoning if stops else "none", think)
        if stops and think.messages:
            self._answer = _MessageStart(reasoning, think.messages)
        self._num_searched = 0
        self._longest_stop = max(map(len, stops), default=0)
        self._num_tokens = self._num_taken = 0
        self._is_finished = False
        # A byte-fallback decoder spoils a whole run of bytes if it starts inside a character.
        endings = (tuple(prompt[-count:]) for count in range(_CONTEXT, 0, -1))
        self._restart(next((ending for ending in endings if not self._decode(ending).endswith(_UNFINISHED)), ()))

    def add(self, token: int) -> bool:
        """Returns whether the token completes a stop string."""
        self._num_tokens += 1
        self._pending += (token,)
        decoded = self._decode(self._context + self._pending)
        if not decoded.endswith(_UNFINISHED):
            piece = decoded[self._num_decoded :]
            # A special token decodes to nothing, and is no context for the next.
            self._restart(self._pending if piece else self._context)
        elif len(self._pending) < _MOST_PENDING:
            piece = decoded.rstrip(_UNFINISHED)[self._num_decoded :]
            self._num_decoded += len(piece)
        else:
            piece = decoded[self._num_decoded : -1]  # only the last character can still be completed
            self._restart(self._pending[-_CONTEXT:])
            self._num_decoded -= 1

        special = self._special.get(token, "")
        is_shown = special in self._markers or any(special in stop and special != stop for stop in self._stops)
        if special and special in self._stops and self._num_tokens > self._min_tokens:
            self._end(self.text + piece, special)
            return True
        self.text += piece + (special if is_shown else "")
        self._answer.read(self.text, "" if is_shown else special)
        if self._num_tokens <= self._min_tokens:
            self._num_searched = len(self.text)
        elif not self._answer.may_think:
            self._cut_at_stop()
        return self._is_finished

    def finish(self) -> None:
        """Adds what is left of a character that the last token cut short."""
        if not self._is_finished and self._answer.may_think and self._num_tokens > self._min_tokens:
            self._cut_at_stop()
        if not self._is_finished:
            self.text += self._decode(self._context + self._pending)[self._num_decoded :]
            self._is_finished = True

    def take(self) -> str:
        """The text since the last call, less any end that may yet turn out to start a stop string."""
        end = len(self.text)
        if not self._is_finished and self._answer.may_think:
            return ""
        if not self._is_finished:
            starts = range(max(self._num_taken, end - self._longest_stop + 1), end)
            end = next(
                (start for start in starts if any(stop.startswith(self.text[start:]) for stop in self._stops)), end
            )
        piece, self._num_taken = self.text[self._num_taken : end], end
        return piece

    def _cut_at_stop(self) -> None:
        closing = self._think.end
        found = [
            self.text.find(stop, max(self._num_searched - len(stop) + 1, 0 if closing in stop else self._answer.at))
            for stop in self._stops
        ]
        self._num_searched = len(self.text)
        if matches := [(start, stop) for start, stop in zip(found, self._stops, strict=True) if start >= 0]:
            start, stop = min(matches)  # of two that start together, the shorter
            self._end(self.text[:start], stop)

    def _end(self, text: str, stop: str) -> None:
        self.text, self.stop, self._is_finished = text + stop * self._keeps_stop, stop, True

    def _restart(self, context: tuple[int, ...]) -> None:
        """Tuples, since new lists for every token would keep the garbage collector busy."""
        self._context, self._num_decoded = context, len(self._decode(context))
        self._pending: tuple[int, ...] = ()

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)
