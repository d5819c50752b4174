"""`treedraft serve`."""

import os
from dataclasses import replace

import typer

from treedraft import server
from treedraft.cli.flags import Model
from treedraft.cli.status import Status
from treedraft.options import Options
from treedraft.server.settings import ServerSettings, read_keys


def serve(model: Model, *, settings: ServerSettings, options: Options) -> None:
    """Serve a model through OpenAI's API.

    The launch flags of SGLang and vLLM work too, as do unique prefixes and underscores; see docs/migration.md.
    """
    # Otherwise a deployment that vLLM guarded would come up open.
    key = os.environ.get("VLLM_API_KEY")
    if not settings.api_keys() and read_keys("VLLM_API_KEY", key):
        Status().note("The API key is taken from VLLM_API_KEY.")
        settings = replace(settings, api_key=key)
    raise typer.Exit(server.serve(model, options, settings))
