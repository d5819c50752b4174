from pathlib import Path
from typing import Annotated

import typer

from treedraft.batch.prompt_file import open_prompts
from treedraft.batch.result_file import is_unrecorded, open_results
from treedraft.cli.flags import AsJson, Model, PromptArgument, PromptFlag, Raw, SamplingFlags, System
from treedraft.cli.loading import is_raw, load, open_for_text
from treedraft.cli.replies import Printer, opening
from treedraft.cli.status import Status
from treedraft.cli.stdin import the_prompt
from treedraft.errors import TreedraftError
from treedraft.options import Options


def generate(
    model: Model,
    text: PromptArgument = None,
    *,
    prompt: PromptFlag = None,
    source: Annotated[
        Path | None, typer.Option("--input", metavar="FILE", help="Prompts: JSON Lines, CSV, TSV or plain lines.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", metavar="FILE", help="For the results of --input, as JSON Lines.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Skip the rows that --output already has.")] = False,
    system: System = None,
    raw: Raw = False,
    as_json: AsJson = False,
    sampling: SamplingFlags,
    options: Options,
) -> None:
    """Answer one prompt, or a file of them, through the model's chat template if it has one."""
    if source is not None or output is not None or resume:
        if source is None or output is None:
            raise TreedraftError("A batch needs both --input FILE and --output FILE.")
        if text is not None or prompt is not None:
            raise TreedraftError("There is a prompt as well as --input. Give one of them.")
        return _batch(model, source, output, resume, system, raw, sampling, options)
    with Status() as status:
        text = the_prompt(text, prompt)
        opened = open_for_text(model, options, status)
        raw, params = is_raw(opened, raw, system, status), sampling.for_model(opened.files)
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
    sampling: SamplingFlags,
    options: Options,
) -> None:
    """Both files are checked before the model loads."""
    # Results without a record were made without tables and without the model's defaults. The rest must match them.
    is_old = resume and is_unrecorded(output)
    with (
        Status() as status,
        open_prompts(source, reads_tables=not is_old) as prompts,
        open_results(output, prompts, resume) as results,
    ):
        opened = open_for_text(model, options, status)
        # Imported last, so that `--help` does not wait for PyTorch and the server's libraries.
        from treedraft.batch.provenance import Provenance
        from treedraft.batch.rows import RowReader
        from treedraft.cli.batch_run import Run

        raw = is_raw(opened, raw, system, status)
        params = sampling.alone if is_old else sampling.for_model(opened.files)
        provenance = Provenance(opened.files, options, params, system, raw)
        results.continue_as(provenance)
        if results.num_finished == prompts.num_rows:
            return status.note(f"{output} already has every row.")
        if is_old:
            status.note(f"{output} has results that record no model or settings. Only the same flags will match them.")
        status.note(f"Reading {source} as {prompts.description}.")
        run = Run(prompts, results, RowReader(model, prompts.is_json, raw, system, params), status)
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
