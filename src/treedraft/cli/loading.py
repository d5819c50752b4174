"""The slow steps before a command can generate, each under a spinner."""

import os
from typing import TYPE_CHECKING

from treedraft.cli.status import Status
from treedraft.distributed.torchrun import is_worker
from treedraft.errors import TreedraftError
from treedraft.options import Name, Options

if TYPE_CHECKING:
    from treedraft.llm import LLM
    from treedraft.text.processor import OpenedModel


def open_for_text(model: Name, options: Options, status: Status) -> "OpenedModel":
    """Reads no weights, so that a command that cannot work is refused before they are downloaded."""
    with status.working("Importing PyTorch"):
        from treedraft.text.processor import OpenedModel, open_model

        status.stage(f"Reading the tokenizer of {model}")
        files = open_model(model, options)
        if files.tokenizer is None:
            raise TreedraftError(f"{model} has no tokenizer, so it cannot read text. Add its tokenizer.json.")
    return OpenedModel(files)


def follow_unless_rank_0(model: Name, options: Options) -> None:
    """On torchrun's other ranks it never returns."""
    if is_worker(options.tensor_parallel):
        from treedraft.engine.worker import work_under_torchrun  # imports PyTorch

        work_under_torchrun(model, options)


def has_chat_template(model: "OpenedModel") -> bool:
    return getattr(model.files.tokenizer, "chat_template", None) is not None


def is_raw(opened: "OpenedModel", raw: bool, system: str | None, status: Status) -> bool:
    """Whether the prompt is continued as plain text: on request, or for lack of a template."""
    if raw and system is not None:
        raise TreedraftError("--system needs the chat template, which --raw turns off. Leave one of them out.")
    if raw:
        return True
    if has_chat_template(opened):
        return False
    model = opened.files.name
    if system is not None:
        raise TreedraftError(f"{model} has no chat template, so it has no place for --system. Leave it out.")
    status.note(f"{model} has no chat template, so the prompt is continued as plain text.")
    return True


def load(model: Name, options: Options, status: Status) -> "LLM":
    with status.working("Importing PyTorch"):
        from treedraft.llm import LLM

        status.stage(f"Loading {os.fspath(model)}")
        return LLM(model, **vars(options))
