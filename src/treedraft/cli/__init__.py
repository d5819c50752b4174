"""The command line. Nothing here imports PyTorch until a model is loaded, so `--help` and bad flags answer at once."""

from treedraft.cli.app import main

__all__ = ["main"]
