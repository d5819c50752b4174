import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from treedraft.batch.json_lines import json_line
from treedraft.batch.prompt_file import open_prompts
from treedraft.bench import rendering, shapes
from treedraft.bench.prompts import BUILT_IN, Prompt
from treedraft.bench.report import BenchReport
from treedraft.bench.table import as_text
from treedraft.cli.flags import Raw
from treedraft.cli.loading import follow_unless_rank_0, is_raw, open_for_text
from treedraft.cli.output import new_file, write
from treedraft.cli.shapes import SHAPE_CONTEXT, is_shape, random_prompts, with_shapes
from treedraft.cli.status import Status
from treedraft.common import checks
from treedraft.common.constants import MAX_ROUND_ROWS
from treedraft.errors import TreedraftError
from treedraft.options import Name, Options
from treedraft.params import SamplingParams

_SHAPES = (
    "A hub name, a folder, or a shape with random weights: "
    f"{', '.join(name for name in shapes.CONFIGS if name not in shapes.TARGET_OF)}. "
    f"Shapes for --draft: {', '.join(shapes.TARGET_OF)}."
)


def bench(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_SHAPES, show_default=False)],
    *,
    source: Annotated[
        Path | None, typer.Option("--prompts", metavar="FILE", help="As generate's --input. Default: built-in ones.")
    ] = None,
    context: Annotated[
        int | None, typer.Option(help=f"Use prompts of this many random tokens. Default for a shape: {SHAPE_CONTEXT}.")
    ] = None,
    raw: Raw = False,
    concurrency: Annotated[
        list[str] | None, typer.Option(metavar="N,N", help="Numbers of requests to run at once. Default: 1,8.")
    ] = None,
    requests: Annotated[
        int | None,
        typer.Option(help="Requests at each concurrency, at least. Default: 8, a whole file, or 3 random prompts."),
    ] = None,
    max_tokens: Annotated[int, typer.Option(help="Most tokens in each reply.")] = 128,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, typer.Option(help="Keep the likeliest tokens that add up to this probability.")] = 1.0,
    seed: Annotated[int, typer.Option(help="For sampling and for random prompts.")] = 0,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Give every reply its full length.")] = False,
    peer: Annotated[
        str | None, typer.Option(metavar="ENGINE", help="Also run the best mode of transformers or llama.cpp.")
    ] = None,
    llama_server: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The program for --peer llama.cpp. Default: the one on PATH.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of the table.")] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw the speeds in this new SVG.")] = None,
    options: Options,
) -> None:
    """Measure plain and speculative decoding side by side, and check that their output is the same."""
    checks.integer("--max-tokens", max_tokens, 2)
    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed)
    if peer is not None:
        checks.choice("--peer", peer, ["transformers", "llama.cpp"])
    if llama_server is not None and peer != "llama.cpp":
        raise TreedraftError("--llama-server goes with --peer llama.cpp. Add that, or leave it out.")
    if requests is not None:
        checks.integer("--requests", requests, 1, 10**6)
    if plot is not None and plot.suffix.lower() != ".svg":
        raise TreedraftError(f"The plot is an SVG, and --plot is {plot}. End its name with .svg.")
    if context is None and source is None and is_shape(model):
        context = SHAPE_CONTEXT
    if context is not None:
        checks.integer("--context", context, 1, 2**24)
        if source is not None or raw:
            raise TreedraftError("Random prompts, as of --context, go with neither --prompts nor --raw. Choose one.")
    params = replace(params, ignore_eos=ignore_eos or context is not None)  # random text may well end at once
    loads = _concurrencies(concurrency, options.max_requests)
    target, settings = with_shapes(model, replace(options, max_requests=options.max_requests or max(loads)))
    follow_unless_rank_0(target, settings)

    fill = new_file(plot, "--plot") if plot else None
    with Status() as status:
        if context is not None:
            count, origin = requests or 3, f"Prompts of {context:,} random tokens"
            prompts = random_prompts(target, settings, params, context, count + max(loads), status)
        elif source is not None:
            prompts = read_prompts(source, target, raw or is_shape(model), params, settings, status)
            count, origin = requests or len(prompts), f"Prompts from {source}"
        else:
            target = open_for_text(target, settings, status)
            raw, count, origin = is_raw(target, raw, None, status), requests or 8, "Built-in prompts"
            prompts = [Prompt(params, text) if raw else Prompt.chat(params, text) for text in BUILT_IN]
        sampling = f"temperature {temperature:g}, top-p {top_p:g}" if temperature else "greedy"
        description = f"{origin}; {sampling}; up to {max_tokens:,} tokens each"
        if any(prompt.params != params for prompt in prompts):
            description += ", unless a row says otherwise"
        with status.working(f"Loading {model}"):
            from treedraft.bench.benchmark import Workload, benchmark

            workload = Workload(description, prompts, count, loads)
            report = benchmark(target, settings, workload, peer, llama_server)
        report.model = model
        if any(map(is_shape, options.drafters)):  # by name, not by folder
            report.drafters = [os.fspath(name) for name in options.drafters]
        write(json_line(asdict(report)) if as_json else as_text(report))
        if fill:
            fill(rendering.plot(report))
    _refuse_failures(report, peer)


def read_prompts(
    path: Path, model: Name, raw: bool, params: SamplingParams, options: Options, status: Status
) -> list[Prompt]:
    """Any row that `generate --input` takes, if it is one plain request."""
    with open_prompts(path) as lines:
        raw = raw or is_raw(open_for_text(model, options, status), False, None, status)  # ids need no tokenizer
        from treedraft.cli.bench_rows import as_prompts  # imports the server's libraries

        return as_prompts(lines, path, os.fspath(model), raw, params)


def _concurrencies(given: list[str] | None, max_requests: int | None) -> list[int]:
    if not given:
        return sorted({1, min(8, max_requests or 8)})
    most, words = max_requests or MAX_ROUND_ROWS, [word.strip() for each in given for word in each.split(",")]
    if not all(word.isdecimal() and len(word) < 9 and 1 <= int(word) <= most for word in words):
        limit = f"--max-requests ({most})" if max_requests else f"{most:,}"
        checks.refuse("--concurrency", ",".join(given), f"whole numbers from 1 to {limit}, separated by commas")
    return sorted(set(map(int, words)))


def _refuse_failures(report: BenchReport, peer: str | None) -> None:
    failures = [] if report.identical else ["The output with speculation differs from plain decoding's."]
    if report.peer_error is not None:
        failures.append(f"{peer} failed, so its figures are missing ({report.peer_error}).")
    if failures:
        raise TreedraftError(" ".join(failures))
