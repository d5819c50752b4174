from pathlib import Path
from typing import Annotated

import typer

from treedraft.cli.batch.prompt_file import open_prompts
from treedraft.cli.batch.result_file import open_results
from treedraft.cli.flags import AsJson, Model, PromptArgument, PromptFlag, Raw, System
from treedraft.cli.loading import is_raw, load, open_for_text
from treedraft.cli.replies import Printer, opening
from treedraft.cli.status import Status
from treedraft.cli.stdin import the_prompt
from treedraft.errors import TreedraftError
from treedraft.options import Options
from treedraft.params import SamplingParams


def generate(
    model: Model,
    text: PromptArgument = None,
    *,
    prompt: PromptFlag = None,
    source: Annotated[
        Path | None, typer.Option("--input", metavar="FILE", help="Prompts, one a line, as JSON Lines or plain text.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", metavar="FILE", help="For the results of --input, as JSON Lines.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Skip the rows that --output already has.")] = False,
    system: System = None,
    raw: Raw = False,
    as_json: AsJson = False,
    params: SamplingParams,
    options: Options,
) -> None:
    """Answer one prompt, or a file of them, through the model's chat template if it has one."""
    if source is not None or output is not None or resume:
        if source is None or output is None:
            raise TreedraftError("A batch needs both --input FILE and --output FILE.")
        if text is not None or prompt is not None:
            raise TreedraftError("There is a prompt as well as --input. Give one of them.")
        return _batch(model, source, output, resume, system, raw, params, options)
    with Status() as status:
        text = the_prompt(text, prompt)
        opened = open_for_text(model, options, status)
        raw = is_raw(opened, raw, system, status)
        request = text if raw else [*opening(system), {"role": "user", "content": text}]
        with load(opened, options, status) as llm:
            printer = Printer(llm, params, status, as_json)
            if params.n > 1:
                printer.batch(request)
            elif printer.stream(request).finish_reason == "abort":
                raise KeyboardInterrupt


def _batch(
    model: str,
    source: Path,
    output: Path,
    resume: bool,
    system: str | None,
    raw: bool,
    params: SamplingParams,
    options: Options,
) -> None:
    """Both files are checked before the model loads."""
    with Status() as status, open_prompts(source) as prompts, open_results(output, prompts, resume) as results:
        if results.num_finished == prompts.num_rows:
            return status.note(f"{output} already has every row.")
        status.note(f"Reading {source} as {'JSON Lines' if prompts.is_json else 'plain text, a prompt on each line'}.")
        opened = open_for_text(model, options, status)
        # Imported last, so that `--help` does not wait for the server's libraries.
        from treedraft.cli.batch.rows import RowReader
        from treedraft.cli.batch.run import Run

        reader = RowReader(model, prompts.is_json, is_raw(opened, raw, system, status), system, params)
        run = Run(prompts, results, reader, status)
        with load(opened, options, status) as llm:
            try:
                run.to_end(llm, opened.files)
            except KeyboardInterrupt:
                status.note("Add --resume to go on from here.")
                raise
    if run.num_failed:
        raise TreedraftError(
            f"{run.num_failed:,} of {prompts.num_rows:,} rows failed. Correct them in place, and add --resume."
        )
