"""The OpenAI-compatible HTTP server."""

from treedraft.options import Options
from treedraft.server.settings import ServerSettings

__all__ = ["ServerSettings", "serve"]


def serve(model: str, options: Options, settings: ServerSettings) -> int:
    """Serves until a signal comes or the engine dies, and returns the exit code. Call it from the main thread."""
    from treedraft.server.starting import run  # imported on first use, so that `--help` does not wait for it

    return run(model, options, settings)
