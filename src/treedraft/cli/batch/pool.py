"""Rows under way. The one place that reaches inside `LLM`, whose public calls return only when all have finished."""

from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from treedraft.cli.batch.rows import Row
from treedraft.completion import Completion

if TYPE_CHECKING:
    from treedraft.jobs import Job
    from treedraft.llm import LLM


class Finished(NamedTuple):
    row: Row
    prompt: list[int]
    completions: list[Completion]


class Pool:
    def __init__(self, llm: "LLM") -> None:
        self._llm = llm
        self._running: list[tuple[Row, list[int], list[Job]]] = []
        self.num_samples = 0

    @property
    def tokenizer(self) -> Any:
        return self._llm._encoder.tokenizer

    def add(self, row: Row) -> None:
        encoder = self._llm._encoder
        if row.messages is None:
            prompt = encoder.prompt(row.prompt)
        else:
            prompt = encoder.conversation(row.messages, row.tools, row.template_kwargs)
        jobs = self._llm._jobs([prompt], row.params)
        self._running.append((row, prompt, jobs))
        self.num_samples += len(jobs)
        self._llm._submit(jobs)

    def step(self) -> list[Finished]:
        """Advances every row by one step of the engine, and gives up those that it finishes."""
        requests = (job.request for _, _, jobs in self._running for job in jobs)
        self._llm._advance(next(request for request in requests if request.finish_reason is None))
        running, finished = [], []
        for row, prompt, jobs in self._running:
            if any(job.request.finish_reason is None for job in jobs):
                running.append((row, prompt, jobs))
            else:
                finished.append(Finished(row, prompt, [job.completion() for job in jobs]))
                self.num_samples -= len(jobs)
        self._running = running
        return finished

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._llm._abandon([job for _, _, jobs in self._running for job in jobs])
