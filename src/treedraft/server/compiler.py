"""Compiling grammars beside the engine's loop, which a large schema would hold up for seconds."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from treedraft.engine.request import Request
from treedraft.models.vocabulary import Vocabulary

_THREADS = 8


class Compiler:
    """Groups take turns, a sample at a time, so that one with many samples delays no other for long."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._threads = vocabulary, ThreadPoolExecutor(_THREADS)
        self._compiled: deque[Request] = deque()

    def add(self, group: Iterable[Request]) -> None:
        if requests := deque(group):
            self._threads.submit(self._compile_first, requests)

    def take(self) -> list[Request]:
        """The requests that have become ready, less any that were aborted meanwhile."""
        requests = [self._compiled.popleft() for _ in range(len(self._compiled))]
        return [request for request in requests if request.finish_reason is None]

    def _compile_first(self, requests: deque[Request]) -> None:
        request = requests.popleft()
        try:
            if request.finish_reason is None:
                request.compile_grammar(self._vocabulary)
        finally:  # after a failure the engine tries for itself, and raises where it is seen
            self._compiled.append(request)
            self.add(requests)
