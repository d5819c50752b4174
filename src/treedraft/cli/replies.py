"""Running one prompt, and printing its completions and how fast they came."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from treedraft.batch.json_lines import as_record, json_line
from treedraft.cli.output import write
from treedraft.cli.status import Status
from treedraft.completion import Completion, Speculation
from treedraft.errors import TreedraftError
from treedraft.params import SamplingParams

if TYPE_CHECKING:
    from treedraft.llm import LLM

Messages = list[dict[str, str]]


def opening(system: str | None) -> Messages:
    return [] if system is None else [{"role": "system", "content": system}]


class Printer:
    def __init__(self, llm: "LLM", params: SamplingParams, status: Status, as_json: bool) -> None:
        self._llm, self._params, self._status = llm, params, status
        self._as_json = as_json or params.logprobs is not None or params.prompt_logprobs is not None

    def stream(self, prompt: str | Messages) -> Completion:
        """Prints one sample as it comes. Ctrl-C ends it early, with the finish reason "abort"."""
        start, first_at = time.perf_counter(), None
        with self._llm.stream(prompt, self._params) as stream:
            try:
                with self._status.working("Reading the prompt"):
                    piece = next(stream, "")
                    if stream.completion is None:  # otherwise the text came in one piece, and decoding cannot be timed
                        first_at = time.perf_counter()
                    if self._as_json:
                        self._status.stage("Generating")
                        list(stream)
                if not self._as_json:
                    write(piece)
                    for piece in stream:
                        write(piece)
            except KeyboardInterrupt:
                pass
            end = time.perf_counter()
        completion = stream.completion
        assert completion is not None
        write(json_line(as_record(completion)) if self._as_json else "\n")
        self._summarise([completion], start, first_at, end)
        return completion

    def batch(self, prompt: str | Messages) -> None:
        """Draws the samples together, which is faster than streaming each, and prints them at the end."""
        start, count = time.perf_counter(), self._params.n
        with self._status.working(f"Generating {count} samples"):
            if isinstance(prompt, str):
                completions = self._llm.generate(prompt, self._params)
            else:
                completions = self._llm.chat(prompt, self._params)
        end = time.perf_counter()
        for number, each in enumerate(completions, 1):
            plain = f"--- sample {number} of {count} ---\n{each.text}\n"
            write(json_line(as_record(each)) if self._as_json else plain)
        self._summarise(completions, start, None, end)
        if errors := [each.error for each in completions if each.error is not None]:
            raise TreedraftError(f"{len(errors)} of {count} samples failed. {errors[0]}")

    def _summarise(self, completions: Sequence[Completion], start: float, first_at: float | None, end: float) -> None:
        tokens = sum(len(each.token_ids) for each in completions)
        parts = ["1 token" if tokens == 1 else f"{tokens} tokens"]
        if first_at is None:
            parts.append(f"{tokens / (end - start):.1f} tokens/s with prefill")
        else:  # the first token comes from prefill
            parts.append(f"{(tokens - 1) / (end - first_at):.1f} tokens/s")
        if (total := Speculation.total(completions)).accepted_per_round:
            parts.append(f"{total.tokens_per_round:.2f} tokens per round")
        if first_at is not None:
            parts.append(f"first token in {first_at - start:.2f} s")
        if self._params.temperature > 0:
            parts.append(f"seed {completions[0].seed}")
        if any(each.finish_reason == "length" for each in completions):
            parts.append("cut at the length limit")
        self._status.note(", ".join(parts))
