"""Where results go: standard output, which carries nothing about the run, and new files."""

import functools
import io
import os
import sys
from collections.abc import Callable
from pathlib import Path

from treedraft.errors import TreedraftError

# Model output is untrusted: on a terminal, an escape sequence could rewrite the screen or the clipboard.
_CONTROLS = {code: f"\\x{code:02x}" for code in [*range(0x20), *range(0x7F, 0xA0)] if chr(code) not in "\n\t"}
_CONTROLS[ord("\r")] = ""  # nearly always half of a line ending


class OutputError(Exception):
    """Standard output takes no more text."""


def printable(text: str) -> str:
    return text.translate(_CONTROLS)


def write(text: str) -> None:
    """What cannot be encoded, such as a stray byte in a file's name, becomes a question mark."""
    stdout = sys.stdout
    if stdout is None:
        raise OutputError("Standard output is closed. Send it to a terminal, a file or a pipe.")
    try:
        if stdout.isatty():
            text = printable(text).encode(stdout.encoding, "replace").decode(stdout.encoding)
        elif isinstance(stdout, io.TextIOWrapper):  # the same bytes in any locale and on any system
            stdout.reconfigure(encoding="utf-8", errors="replace", newline="\n")
        stdout.write(text)
        stdout.flush()
    except OSError as error:
        with open(os.devnull, "w") as nowhere:  # or Python's own flush at exit fails again
            os.dup2(nowhere.fileno(), stdout.fileno())
        raise OutputError(f"Stopped, because the output cannot be written ({error.strerror}).") from None


def new_file(path: Path, flag: str) -> Callable[[str], None]:
    """Checks the name now, and gives a function that writes the file, so that a killed run leaves none."""
    _create(path, flag, "")
    path.unlink()
    return functools.partial(_create, path, flag)


def _create(path: Path, flag: str, text: str) -> None:
    try:
        path.touch(exist_ok=False)
        try:
            path.write_text(text, "utf-8")
        except BaseException:
            path.unlink()
            raise
    except FileExistsError:
        raise TreedraftError(f"{path} already exists. Remove it, or give {flag} another name.") from None
    except OSError as error:
        raise TreedraftError(f"{path} cannot be written ({error.strerror}). Check {flag}.") from None
