"""Keeping the engine fed from the input, and writing each result as it comes."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from treedraft.cli.batch.pool import Pool
from treedraft.cli.batch.prompt_file import Line, PromptFile
from treedraft.cli.batch.result_file import ResultFile
from treedraft.cli.batch.results import Results, failure
from treedraft.cli.batch.rows import Row, RowReader
from treedraft.cli.status import Status
from treedraft.errors import TreedraftError
from treedraft.params import SamplingParams

if TYPE_CHECKING:
    from treedraft.llm import LLM


@dataclass
class Run:
    prompts: PromptFile
    output: ResultFile
    reader: RowReader
    defaults: SamplingParams
    status: Status
    num_done: int = 0
    num_failed: int = 0
    _num_tokens: int = 0
    _num_cut: int = 0
    _start: float = field(default_factory=time.perf_counter)

    def to_end(self, llm: "LLM", window: int) -> None:
        """Reads ahead only while fewer than `window` samples are under way."""
        self.num_done, self._start = self.output.num_finished, time.perf_counter()
        lines = (line for line in self.prompts if not self.output.has(line))
        try:
            with Pool(llm) as pool, self.status.working(self._progress()):
                self._drain(lines, pool, window)
        finally:
            self.status.note(self._progress())

    def _drain(self, lines: Iterator[Line], pool: Pool, window: int) -> None:
        results = Results(self.reader.model, pool.tokenizer)
        while True:
            while pool.num_samples < window and (line := next(lines, None)):
                row = Row(line, self.defaults)
                try:
                    self.reader.fill(row)
                    results.check(row)
                    pool.add(row)
                except TreedraftError as error:
                    self._fail(row, error)
            if not pool.num_samples:
                return
            for finished in pool.step():
                try:
                    result = results.success(finished)
                except TreedraftError as error:
                    self._fail(finished.row, error)
                    continue
                self.output.write(finished.row.line, result)
                self.num_done += 1
                self._num_tokens += sum(len(each.token_ids) for each in finished.completions)
                self._num_cut += any(each.finish_reason == "length" for each in finished.completions)
            self.status.stage(self._progress())

    def _fail(self, row: Row, error: TreedraftError) -> None:
        self.output.write(row.line, failure(row, error))
        self.num_failed += 1
        self.status.note(f"Line {row.line.number}: {error}", "red")

    def _progress(self) -> str:
        parts = [f"{self.num_done:,} of {self.prompts.num_rows:,} rows done"]
        if self.num_failed:
            parts.append(f"{self.num_failed:,} failed")
        if self._num_cut:
            parts.append(f"{self._num_cut:,} cut at the length limit")
        if self._num_tokens:
            parts.append(f"{self._num_tokens / (time.perf_counter() - self._start):.1f} tokens/s")
        return ", ".join(parts)
