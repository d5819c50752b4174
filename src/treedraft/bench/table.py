"""A report as text."""

import io
from collections.abc import Callable

from rich import box
from rich.console import Console
from rich.table import Table

from treedraft.bench.figures import Speed
from treedraft.bench.rendering import figure, seconds
from treedraft.bench.report import BenchReport, EngineResult, Result

_SPEED: dict[str, Callable[[Speed], str]] = {
    "Tokens/s per user": lambda speed: figure(speed.tokens_per_second_per_user),
    "Tokens/s in total": lambda speed: figure(speed.tokens_per_second),
    "  with prefill": lambda speed: figure(speed.tokens_per_second_with_prefill),
    "Time to first token": lambda speed: seconds(speed.first_token_seconds),
    "Prefill of a wave": lambda speed: seconds(speed.prefill_seconds),
}
_ROUND: dict[str, Callable[[EngineResult], str]] = {
    "Tokens per round": lambda run: figure(run.tokens_per_round),
    "Rows verified": lambda run: figure(run.phases.rows),
    "Round": lambda run: seconds(run.phases.round_seconds),
    "  catching up": lambda run: seconds(run.phases.catch_up_seconds),
    "  drafting": lambda run: seconds(run.phases.draft_seconds),
    "  verifying": lambda run: seconds(run.phases.verify_seconds),
    "  between rounds": lambda run: seconds(run.phases.other_seconds),
    "Memory floor": lambda run: seconds(run.floor_seconds),
    "Round over floor": lambda run: figure(run.times_floor, "x"),
}


def as_text(report: BenchReport) -> str:
    memory = report.memory
    peak = f"Peak memory: {figure(memory.peak_bytes / 1e9)} GB"
    if memory.kv_cache_bytes is not None and memory.weights_and_tables_bytes is not None:
        peak += (
            f", of which {figure(memory.weights_and_tables_bytes / 1e9)} are weights and tables"
            f" and {figure(memory.kv_cache_bytes / 1e9)} the KV cache"
        )
    lines = [report.title, report.machine, report.workload, ""]
    for result in report.results:
        lines += [_table(result), *_verdicts(result), ""]
    lines += [
        f"{peak}.",
        f"Memory reads at {figure(report.read_bytes_per_second / 1e9)} GB/s.",
        f"Start-up took {seconds(report.start_up_seconds)}.",
        *report.notes,
    ]
    return "\n".join(lines) + "\n"


def _table(result: Result) -> str:
    table = Table(f"Concurrency {result.concurrency}", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for mode in result.speeds:
        table.add_column(mode, justify="right")
    for label, of_speed in _SPEED.items():
        table.add_row(label, *map(of_speed, result.speeds.values()))
    for label, of_engine in _ROUND.items():
        table.add_row(label, of_engine(result.plain), of_engine(result.speculative))
    text = io.StringIO()
    Console(file=text, width=120, color_system=None).print(table)
    return "".join(line.rstrip() + "\n" for line in text.getvalue().splitlines())


def _verdicts(result: Result) -> list[str]:
    cost = result.speculative.phases.round_seconds / result.plain.phases.round_seconds
    lines = [
        f"Speed-up: {figure(result.speed_up, 'x')}. A round costs {figure(cost)} plain steps.",
        f"Identical to plain decoding: {result.requests - len(result.differences)} of {result.requests} replies.",
    ]
    lines += [
        f"  Request {each.request + 1} differs from token {each.position + 1} on: {each.speculative_token} for "
        f"{each.plain_token}."
        for each in result.differences
    ]
    for name, theirs in result.peers.items():
        rates = "; ".join(f"{mode} {figure(speed.tokens_per_second)}" for mode, speed in theirs.modes.items())
        tried = f" (tokens/s: {rates})" if len(theirs.modes) > 1 else ""
        lines.append(f"The mode of {name}: {theirs.mode}{tried}.")
        if theirs.same_replies is not None:
            lines.append(f"Identical to {name}: {theirs.same_replies} of {result.requests} replies.")
    return lines
