"""Turning output tokens into text as they arrive."""

from collections.abc import Mapping, Sequence
from typing import Any

_CONTEXT = 4  # prompt tokens decoded with the first output token, whose leading space can depend on them
_MOST_PENDING = 32  # bounds the tokens decoded again while each ends inside a character
_UNFINISHED = "\ufffd"


class Reply:
    """One request's text. It only ever grows, apart from being cut at a stop string."""

    def __init__(
        self,
        tokenizer: Any,
        prompt: Sequence[int],
        stops: Sequence[str],
        min_tokens: int,
        markers: Mapping[int, str] | None = None,
    ) -> None:
        """Special tokens have no text, but for `markers`."""
        self.text = ""
        self._tokenizer, self._stops, self._min_tokens = tokenizer, stops, min_tokens
        self._markers = markers or {}
        self._longest_stop = max(map(len, stops), default=0)
        self._num_tokens = self._num_taken = 0
        self._is_finished = False
        # A byte-fallback decoder spoils a whole run of bytes if it starts inside a character.
        endings = (list(prompt[-count:]) for count in range(_CONTEXT, 0, -1))
        self._restart(next((ending for ending in endings if not self._decode(ending).endswith(_UNFINISHED)), []))

    def add(self, token: int) -> bool:
        """Returns whether the token completes a stop string."""
        self._num_tokens += 1
        self._pending.append(token)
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

        known, self.text = len(self.text), self.text + piece + self._markers.get(token, "")
        if self._num_tokens > self._min_tokens:
            found = [self.text.find(stop, max(known - len(stop) + 1, 0)) for stop in self._stops]
            if starts := [start for start in found if start >= 0]:
                self.text, self._is_finished = self.text[: min(starts)], True
        return self._is_finished

    def finish(self) -> None:
        """Adds what is left of a character that the last token cut short."""
        if not self._is_finished:
            self.text += self._decode(self._context + self._pending)[self._num_decoded :]
            self._is_finished = True

    def take(self) -> str:
        """The text since the last call, less any end that may yet turn out to start a stop string."""
        end = len(self.text)
        if not self._is_finished:
            starts = range(max(self._num_taken, end - self._longest_stop + 1), end)
            end = next(
                (start for start in starts if any(stop.startswith(self.text[start:]) for stop in self._stops)), end
            )
        piece, self._num_taken = self.text[self._num_taken : end], end
        return piece

    def _restart(self, context: list[int]) -> None:
        self._context, self._num_decoded = context, len(self._decode(context))
        self._pending: list[int] = []

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
