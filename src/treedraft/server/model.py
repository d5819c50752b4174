"""What the HTTP process knows of the model: everything but its weights."""

import contextlib
import os
from pathlib import Path
from typing import Any

from treedraft.engine.grammar import Vocabulary
from treedraft.errors import TreedraftError
from treedraft.jobs import JobMaker, open_model
from treedraft.models.files import ModelFiles
from treedraft.options import Options
from treedraft.params import SamplingParams
from treedraft.server.errors import ApiError
from treedraft.server.logprobs import Spellings
from treedraft.server.settings import ServerSettings
from treedraft.text.message import ToolStyle, detect_style

_DEFAULTS = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")}
_DEFAULTS["max_new_tokens"] = "max_tokens"


class ServedModel:
    """Made while the engine loads, so that a bad setting is reported early. `attach` completes it."""

    def __init__(self, model: str, options: Options, settings: ServerSettings) -> None:
        self.name = settings.served_model_name or model
        self._files = open_model(model, options)
        self.defaults = _generation_defaults(self._files)
        self.tokenizer = self._files.tokenizer
        with contextlib.suppress(TreedraftError):  # built now, as in the engine's process
            _ = Vocabulary(self.tokenizer, self._files.config.vocab_size, self._files.eos_token_ids()).trie
        self.spellings = Spellings(self.tokenizer)
        if settings.chat_template is not None:
            if self.tokenizer is None:
                raise TreedraftError(f"{model} has no tokenizer, so a chat template is of no use. Leave it out.")
            self.tokenizer.chat_template = _read_template(settings.chat_template)
        self.chat_template = None if self.tokenizer is None else self.tokenizer.chat_template

        self.style = style = detect_style(self.chat_template)
        styles: dict[str, ToolStyle | None] = {"auto": style.tools, "hermes": "hermes", "llama3": "llama3"}
        self.tool_style = styles.get(settings.tool_call_parser)
        self.parses_tools = settings.tool_call_parser != "none"
        self.reasons = style.reasoning if settings.reasoning_parser == "auto" else settings.reasoning_parser == "think"

    def attach(self, max_model_len: int) -> None:
        """Only the engine knows the context limit, which its cache may lower."""
        self.max_model_len, self.jobs = max_model_len, JobMaker(self._files, max_model_len)

    def check_name(self, name: str | None) -> None:
        if name and name != self.name:
            message = f"The model {name[:200]!r} is not served here. Ask for {self.name!r}."
            raise ApiError(404, message, code="model_not_found", param="model")


def _generation_defaults(files: ModelFiles) -> dict[str, Any]:
    """The keys that vLLM reads. Like it, this leaves out `do_sample`."""
    config = files.source.read_json("generation_config.json") or {}
    defaults = {ours: config[theirs] for theirs, ours in _DEFAULTS.items() if config.get(theirs) is not None}
    try:
        SamplingParams(**defaults)
    except TreedraftError as error:
        raise TreedraftError(f"In the generation_config.json of {files.name}, {error}") from None
    return defaults


def _read_template(given: str) -> str:
    path = os.path.expanduser(given)
    if not os.path.isfile(path) and ("{{" in given or "{%" in given):
        return given
    try:
        return Path(path).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise TreedraftError(f"chat_template is neither a Jinja template nor a UTF-8 file ({error}).") from None
