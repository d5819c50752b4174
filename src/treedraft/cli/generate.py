from typing import Annotated

import typer

from treedraft.cli import stdin
from treedraft.cli.flags import AsJson, Model, System
from treedraft.cli.loading import has_chat_template, load
from treedraft.cli.replies import Printer, opening
from treedraft.cli.status import Status
from treedraft.errors import TreedraftError
from treedraft.options import Options
from treedraft.params import SamplingParams


def generate(
    model: Model,
    text: Annotated[str | None, typer.Argument(metavar="PROMPT", help="Default: standard input.")] = None,
    *,
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", help="The prompt, as a flag.")] = None,
    system: System = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as plain text, with no template.")] = False,
    as_json: AsJson = False,
    params: SamplingParams,
    options: Options,
) -> None:
    """Answer one prompt, through the model's chat template if it has one."""
    if raw and system is not None:
        raise TreedraftError("--system needs the chat template, which --raw turns off. Leave one of them out.")
    text = _the_prompt(text, prompt)
    with Status() as status:
        if not raw and not has_chat_template(model, status):
            if system is not None:
                raise TreedraftError(f"{model} has no chat template, so it has no place for --system. Leave it out.")
            status.note(f"{model} has no chat template, so the prompt is continued as plain text.")
            raw = True
        request = text if raw else [*opening(system), {"role": "user", "content": text}]
        with load(model, options, status) as llm:
            printer = Printer(llm, params, status, as_json)
            if params.n > 1:
                printer.batch(request)
            elif printer.stream(request).finish_reason == "abort":
                raise KeyboardInterrupt


def _the_prompt(argument: str | None, flag: str | None) -> str:
    if argument is not None and flag is not None:
        raise TreedraftError("The prompt is given twice, as an argument and as --prompt. Give one, in quotes.")
    text = flag if argument is None else argument
    if text is None and not stdin.is_terminal():
        text = "".join(stdin.piped_lines()).removesuffix("\n")  # `echo` and editors add one
    if not text:
        raise TreedraftError("The prompt is empty. Give it after the model, with --prompt, or through a pipe.")
    return text
