"""Rows under way. It reaches inside `LLM`, whose public calls return only when all have finished."""

from collections.abc import Iterator
from typing import NamedTuple, Self

from treedraft.batch.rows import Row
from treedraft.llm import LLM
from treedraft.protocols.bodies import Body
from treedraft.protocols.choices import Choice
from treedraft.text.processor import Job


class RowTask(NamedTuple):
    row: Row
    body: Body
    choices: list[Choice]

    @property
    def jobs(self) -> list[Job]:
        return [choice.job for choice in self.choices]


class Pool:
    def __init__(self, llm: LLM) -> None:
        self._llm, self._max_requests = llm, llm._open_engine().planner.buckets.max_requests
        self.running: dict[int, RowTask] = {}  # by the id of each unfinished request

    @property
    def has_room(self) -> bool:
        """It holds twice what can run, so that a place that falls free is filled in the same step."""
        return len(self.running) < 2 * self._max_requests

    def add(self, task: RowTask) -> None:
        self.running |= {job.request.id: task for job in task.jobs}
        for job in task.jobs:
            job.request.bulk = id(self)
        self._llm._submit(task.jobs)

    def step(self) -> Iterator[RowTask]:
        """Advances every row by one step of the engine, and gives up those that it finishes."""
        for update in self._llm._step():
            if update.finish_reason:
                task = self.running.pop(update.request_id)
                if not any(job.request.id in self.running for job in task.jobs):
                    yield task

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._llm._abandon([job for task in self.running.values() for job in task.jobs])
