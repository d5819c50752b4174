"""The command line. Nothing here imports PyTorch until a model is loaded, so `--help` and bad flags answer at once."""

from collections.abc import Sequence

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> None:
    """Always ends in `SystemExit`."""
    try:
        from treedraft.cli.app import app  # slow enough to be interrupted

        app(arguments, prog_name="treedraft")
    except KeyboardInterrupt:
        raise SystemExit(130) from None
