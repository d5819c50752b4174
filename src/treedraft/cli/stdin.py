"""Standard input, typed or piped."""

import contextlib
import io
import json
import logging
import sys
from collections.abc import Iterator

from treedraft.errors import TreedraftError

logger = logging.getLogger(__name__)


def is_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def piped_lines() -> Iterator[str]:
    """Lines as they arrive, with any byte-order mark dropped and every line ending as a newline."""
    stdin = sys.stdin
    if stdin is None:
        return
    try:
        if isinstance(stdin, io.TextIOWrapper) and isinstance(stdin.buffer, io.BufferedReader):
            stdin.reconfigure(encoding=json.detect_encoding(stdin.buffer.peek(4)), errors="strict", newline=None)
        yield from stdin
    except UnicodeError:
        raise TreedraftError("Standard input is neither UTF-8 nor UTF-16 text. Convert it to UTF-8.") from None
    except OSError as error:
        raise TreedraftError(f"Standard input cannot be read ({error.strerror}). Pipe text to it.") from None


def typed_lines(prompt: str) -> Iterator[str]:
    """Lines until Ctrl-D. Ctrl-C drops the line being typed, as in a shell."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  # gives `input` line editing and history

    while True:
        try:
            if sys.stdout.isatty():
                line = input(prompt)
            else:  # `input` would put the prompt among the replies
                print(prompt, end="", file=sys.stderr, flush=True)
                line = input()
        except KeyboardInterrupt:
            print("\nType /exit or press Ctrl-D to leave.", file=sys.stderr)
        except UnicodeError:
            print(f"That line is not valid {sys.stdin.encoding}. Check the terminal's encoding.", file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return
        else:
            yield line


def the_prompt(argument: str | None, flag: str | None) -> str:
    if argument is not None and flag is not None:
        raise TreedraftError("The prompt is given twice, as an argument and as --prompt. Give one, in quotes.")
    text = flag if argument is None else argument
    if text is None and not is_terminal():
        text = "".join(piped_lines()).removesuffix("\n")  # `echo` and editors add one
    elif text and _has_piped_text():
        logger.warning("a prompt is given, so the piped text is not read. Pipe both to use both.")
    if not text:
        raise TreedraftError("The prompt is empty. Give it after the model, with --prompt, or through a pipe.")
    return text


def _has_piped_text() -> bool:
    """Neither waits nor reads, since the input may belong to a shell's loop around this command."""
    if sys.platform == "win32" or sys.stdin is None or is_terminal():
        return False
    import fcntl
    import termios

    try:
        return any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4)))  # the number of bytes that wait
    except (OSError, ValueError):
        return False
