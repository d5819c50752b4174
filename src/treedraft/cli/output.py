"""Standard output, which carries the model's text and nothing about the run."""

import io
import os
import sys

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
