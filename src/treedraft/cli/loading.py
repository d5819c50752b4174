"""The slow steps before a command can generate, each under a spinner."""

from typing import TYPE_CHECKING

from treedraft.cli.status import Status
from treedraft.errors import TreedraftError
from treedraft.options import Name, Options
from treedraft.ranks.torchrun import is_follower

if TYPE_CHECKING:
    from treedraft.llm import LLM


def has_chat_template(model: str, status: Status) -> bool:
    """Reads no weights, so that a command that cannot work is refused before they are downloaded."""
    with status.working("Importing PyTorch"):
        import torch  # noqa: F401  # the tokenizer would import it anyway, under the wrong label

        from treedraft.models.source import Source

        status.stage(f"Reading the tokenizer of {model}")
        source = Source(model)
        source.read_config()  # explains a wrong name better than a missing tokenizer does
        tokenizer = source.load_tokenizer()
    if tokenizer is None:
        raise TreedraftError(f"{model} has no tokenizer, so it cannot read text. Add its tokenizer.json.")
    return tokenizer.chat_template is not None


def follow_unless_rank_0(model: Name, options: Options) -> None:
    """On torchrun's other ranks it never returns."""
    if is_follower(options.tensor_parallel):
        from treedraft.following import follow_torchrun  # imports PyTorch

        follow_torchrun(model, options)


def load(model: str, options: Options, status: Status) -> "LLM":
    with status.working("Importing PyTorch"):
        from treedraft.llm import LLM

        status.stage(f"Loading {model}")
        return LLM(model, **vars(options))
