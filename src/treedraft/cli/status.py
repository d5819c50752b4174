"""Standard error, which carries progress, notes and errors."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator
from typing import Any, Self, TextIO

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from treedraft.cli.output import printable

_QUIET_SECONDS = 5.0  # between lines of progress where there is no terminal


class Status(logging.Handler):
    """Inside a `with` block, it also shows the engine's logs."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._console = Console(file=sys.stderr, soft_wrap=True)
        self._spinner = Spinner("dots")
        self._last_line_at = time.monotonic()

    def note(self, message: str, style: str = "dim") -> None:
        self._console.print(Text(printable(message), style))

    def error(self, error: object) -> None:
        self.note(f"Error: {error}", "red")

    def stage(self, message: str) -> None:
        if self._console.is_interactive:
            self._spinner.update(text=Text(printable(message), no_wrap=True, overflow="ellipsis"))
        elif time.monotonic() - self._last_line_at >= _QUIET_SECONDS:
            self._last_line_at = time.monotonic()
            self.note(message)

    @contextlib.contextmanager
    def working(self, message: str) -> Iterator[None]:
        """Shows a spinner on a terminal. Nothing may go to standard output meanwhile."""
        if not self._console.is_interactive:
            yield
            return
        self.stage(message)
        live = Live(self._spinner, console=self._console, transient=True, redirect_stdout=False, redirect_stderr=False)
        stderr: Any = _SharedLine(self, sys.stderr)
        with live, contextlib.redirect_stderr(stderr):
            yield

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            self.note(f"Warning: {record.getMessage()}", "yellow")
        elif record.name == "treedraft.progress":
            self.stage(record.getMessage())
        else:
            self.note(record.getMessage())

    def __enter__(self) -> Self:
        logger = logging.getLogger("treedraft")
        self._outer_level = logger.level
        logger.setLevel(logging.INFO)
        logger.addHandler(self)
        return self

    def __exit__(self, *error: object) -> None:
        logger = logging.getLogger("treedraft")
        logger.removeHandler(self)
        logger.setLevel(self._outer_level)


class _SharedLine:
    """Stands in for standard error under a spinner, which the hub's download bars would otherwise overwrite."""

    def __init__(self, status: Status, stderr: TextIO) -> None:
        self._status, self._stderr = status, stderr

    def write(self, text: str) -> int:
        if plain := Text.from_ansi(text.strip("\r\n")).plain.rstrip():
            (self._status.stage if text.startswith("\r") else self._status.note)(plain)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stderr, name)
