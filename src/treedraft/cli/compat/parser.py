"""Reads flags that are spelled as loosely as SGLang and vLLM allow."""

import difflib
import shlex
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import typer
from typer.core import TyperCommand

from treedraft.cli.compat.foreign_flags import LACKING, RENAMED, TAKES_VALUE
from treedraft.cli.compat.translation import Given, Line
from treedraft.cli.status import Status
from treedraft.errors import TreedraftError


class LaunchCommand(TyperCommand):
    """Rewrites the line into our own flags before they are parsed, and says what it became."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if set(args) & set(ctx.help_option_names):
            return super().parse_args(ctx, ["--help"])
        own = {
            name: not getattr(parameter, "is_flag", False)
            for parameter in self.get_params(ctx)
            for name in (*parameter.opts, *parameter.secondary_opts)
            if name.startswith("--")
        }
        status = Status()
        try:
            line = Line(_read(args, own | TAKES_VALUE))
        except _SpellingError as error:
            ctx.fail(str(error))
        except TreedraftError as error:
            status.error(error)
            raise typer.Exit(1) from None
        rest = super().parse_args(ctx, line.words())
        for note in line.notes:
            status.note(note)
        status.note(f"Running as: {ctx.command_path} {shlex.join(line.words(hide_key=True))}")
        return rest


class _SpellingError(Exception):
    """Its message quotes no value, since any of them may be an API key."""


def _read(arguments: list[str], takes_value: Mapping[str, bool]) -> Iterator[Given]:
    words, flag, has_model = deque(arguments), "MODEL", False
    while words:
        word = words.popleft()
        if not word.startswith("-"):
            if has_model:
                raise _SpellingError(f"There is a stray word after {flag}. Give one model, and one value to a flag.")
            flag, has_model = "MODEL", True
            yield Given(flag, word)
            continue
        spelled, equals, value = word.partition("=")
        head, dot, keys = spelled.partition(".")
        name = _complete(head.replace("_", "-"), takes_value)
        flag = name + dot + keys
        if not takes_value[name]:
            if equals:
                raise _SpellingError(f"{flag} takes no value.")
            yield Given(flag, True)
            continue
        if not equals:
            if not words or words[0].startswith("--"):
                raise _SpellingError(f"{flag} needs a value.")
            value = words.popleft()
        while flag == "--cuda-graph-bs" and words and words[0].isdigit():  # it takes a list
            words.popleft()
        has_model |= RENAMED.get(flag) == "MODEL"
        yield Given(flag, value)
        while flag == "--api-key" and has_model and words and not words[0].startswith("-"):  # vLLM's takes a list
            yield Given(flag, words.popleft())


def _complete(prefix: str, flags: Mapping[str, bool]) -> str:
    if prefix in flags:
        return prefix
    matches = sorted(flag for flag in flags if prefix.startswith("--") and flag.startswith(prefix))
    meanings = {(LACKING[flag][0] if flag in LACKING else RENAMED.get(flag, flag), flags[flag]) for flag in matches}
    if len(meanings) > 1:
        raise _SpellingError(f"{prefix} is ambiguous: it could be {', '.join(matches)}.")
    if not matches:
        hints = "".join(f" Did you mean {flag}?" for flag in difflib.get_close_matches(prefix, flags, 1, 0.8))
        raise _SpellingError(f"{prefix} is not supported.{hints}")
    return matches[0]
