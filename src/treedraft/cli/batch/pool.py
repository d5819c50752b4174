"""Rows under way. It reaches inside `LLM`, whose public calls return only when all have finished."""

from typing import NamedTuple, Self

from treedraft.cli.batch.rows import Row
from treedraft.jobs import Job
from treedraft.llm import LLM
from treedraft.server.bodies import Body
from treedraft.server.choices import Choice


class Task(NamedTuple):
    row: Row
    body: Body
    choices: list[Choice]

    @property
    def jobs(self) -> list[Job]:
        return [choice.job for choice in self.choices]


class Pool:
    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._running: list[Task] = []
        self.num_samples = 0
        self._max_requests = llm._open_engine().planner.limits.max_requests

    @property
    def has_room(self) -> bool:
        """It holds twice what can run, so that a place that falls free is filled in the same step."""
        return self.num_samples < 2 * self._max_requests

    def add(self, task: Task) -> None:
        self._running.append(task)
        self.num_samples += len(task.choices)
        self._llm._submit(task.jobs)

    def step(self) -> list[Task]:
        """Advances every row by one step of the engine, and gives up those that it finishes."""
        requests = (job.request for task in self._running for job in task.jobs)
        self._llm._advance(next(request for request in requests if request.finish_reason is None))
        running: list[Task] = []
        finished: list[Task] = []
        for task in self._running:
            (finished if all(job.request.finish_reason for job in task.jobs) else running).append(task)
        self._running = running
        self.num_samples -= sum(len(task.choices) for task in finished)
        return finished

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._llm._abandon([job for task in self._running for job in task.jobs])
