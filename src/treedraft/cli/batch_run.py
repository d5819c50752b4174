"""Keeping the engine fed from the input, and writing each result as it comes."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from treedraft.batch.pool import Pool, RowTask
from treedraft.batch.prompt_file import InputLine, PromptFile
from treedraft.batch.result_file import ResultFile
from treedraft.batch.results import Results, failure
from treedraft.batch.rows import Row, RowReader
from treedraft.cli.status import Status
from treedraft.common.collector import short_collections
from treedraft.errors import TreedraftError
from treedraft.llm import LLM
from treedraft.models.files import ModelFiles
from treedraft.protocols.model import ServedModel


@dataclass
class Run:
    prompts: PromptFile
    output: ResultFile
    reader: RowReader
    status: Status
    num_done: int = 0
    num_failed: int = 0
    _num_tokens: int = 0
    _num_cut: int = 0
    _start: float = field(default_factory=time.perf_counter)

    def to_end(self, llm: LLM, files: ModelFiles) -> None:
        self.num_done, self._start = self.output.num_finished, time.perf_counter()
        model = ServedModel(files, self.reader.defaults)
        model.attach(llm.max_model_len)
        lines = (line for line in self.prompts if not self.output.has(line))
        try:
            with Pool(llm) as pool, short_collections(), self.status.working(self._progress()):
                self._drain(lines, pool, Results(model))
        finally:
            self.status.note(self._progress())

    def _drain(self, lines: Iterator[InputLine], pool: Pool, results: Results) -> None:
        while True:
            while pool.has_room and (line := next(lines, None)):
                row = Row(line)
                try:
                    pool.add(results.prepare(row, self.reader.read(row)))
                except TreedraftError as error:
                    self._fail(row, str(error))
            if not pool.running:
                return
            for task in pool.step():
                self._finish(task, results)
            self.status.stage(self._progress())

    def _finish(self, task: RowTask, results: Results) -> None:
        requests = [job.request for job in task.jobs]
        for request in requests:
            if request.finish_reason == "abort":
                return self._fail(task.row, request.error or "The request was aborted.", request.has_model_fault)
        self.output.write(task.row.line, results.success(task))
        self.num_done += 1
        self._num_tokens += sum(request.num_output for request in requests)
        self._num_cut += any(request.finish_reason == "length" for request in requests)

    def _fail(self, row: Row, message: str, is_model_fault: bool = False) -> None:
        self.output.write(row.line, failure(row, message, is_model_fault))
        self.num_failed += 1
        self.status.note(f"Line {row.line.number}: {message}", "red")

    def _progress(self) -> str:
        parts = [f"{self.num_done:,} of {self.prompts.num_rows:,} rows done"]
        if self.num_failed:
            parts.append(f"{self.num_failed:,} failed")
        if self._num_cut:
            parts.append(f"{self._num_cut:,} cut at the length limit")
        if self._num_tokens:
            parts.append(f"{self._num_tokens / (time.perf_counter() - self._start):.1f} tokens/s")
        return ", ".join(parts)
