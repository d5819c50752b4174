"""An output file whose name is checked before the work begins, and which never replaces another."""

import functools
from collections.abc import Callable
from pathlib import Path

from treedraft.errors import TreedraftError


def new_file(path: Path, flag: str) -> Callable[[str], None]:
    """Gives a function that writes the file. Until then there is none, so a run that is killed leaves nothing."""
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
