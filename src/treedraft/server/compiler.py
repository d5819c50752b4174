"""Compiling grammars beside the engine's loop, which a large schema would hold up for seconds."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from treedraft.engine.request import Request
from treedraft.models.vocabulary import Vocabulary

_THREADS = 8
_PORTION = 16  # samples of a group that may wait compiled, since a short grammar can grow to megabytes


class Compiler:
    """Groups take turns, a sample at a time, so that one with many samples delays no other for long."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._threads = vocabulary, ThreadPoolExecutor(_THREADS)
        self._compiled: deque[Request] = deque()
        self._held_back: dict[Request, list[Request]] = {}  # until the key, the last of a portion, has started

    def add(self, group: Iterable[Request]) -> None:
        requests = [request for request in group if request.finish_reason is None]
        if rest := requests[_PORTION:]:
            self._held_back[requests[_PORTION - 1]] = rest
        self._queue(deque(requests[:_PORTION]))

    def take(self) -> list[Request]:
        """The requests that have become ready, less any that were aborted meanwhile."""
        for last in [each for each in self._held_back if each.allocation or each.finish_reason]:
            self.add(self._held_back.pop(last))
        requests = [self._compiled.popleft() for _ in range(len(self._compiled))]
        return [request for request in requests if request.finish_reason is None]

    def _queue(self, requests: deque[Request]) -> None:
        if requests:
            self._threads.submit(self._compile_first, requests)

    def _compile_first(self, requests: deque[Request]) -> None:
        request = requests.popleft()
        try:
            if request.finish_reason is None:
                request.compile_grammar(self._vocabulary)
        finally:  # after a failure the engine tries for itself, and raises where it is seen
            self._compiled.append(request)
            self._queue(requests)
