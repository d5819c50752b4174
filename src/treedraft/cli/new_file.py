"""An output file that is claimed before the work begins, and never replaces another."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from treedraft.errors import TreedraftError


@contextlib.contextmanager
def new_file(path: Path, flag: str) -> Iterator[Callable[[str], None]]:
    """Gives a function that fills the file. If that is never done, the file is removed."""
    is_filled = False

    def unwritable(error: OSError) -> TreedraftError:
        return TreedraftError(f"{path} cannot be written ({error.strerror}). Check {flag}.")

    def fill(text: str) -> None:
        nonlocal is_filled
        try:
            path.write_text(text, "utf-8")
        except OSError as error:
            raise unwritable(error) from None
        is_filled = True

    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        raise TreedraftError(f"{path} already exists. Remove it, or give {flag} another name.") from None
    except OSError as error:
        raise unwritable(error) from None
    try:
        yield fill
    finally:
        if not is_filled:
            path.unlink(missing_ok=True)
