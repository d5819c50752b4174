"""The output file, which is also the record of what is finished."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from treedraft.cli.batch.prompt_file import Line, PromptFile
from treedraft.cli.replies import json_line
from treedraft.errors import TreedraftError

_START = b'{"line": '


class ResultFile:
    def __init__(self, path: Path, prompts: PromptFile, stack: contextlib.ExitStack) -> None:
        self._path, self._prompts, self._stack = path, prompts, stack
        self._finished = bytearray(len(prompts.checksums))  # by line number
        self._file = self._open(path)

    @property
    def num_finished(self) -> int:
        return self._finished.count(1)

    def has(self, line: Line) -> bool:
        return line.number < len(self._finished) and self._finished[line.number] == 1

    def write(self, line: Line, result: dict[str, Any]) -> None:
        """Unbuffered, so that a kill costs at most the end of the last line."""
        rest = json_line({"line": line.number, **result, "checksum": line.checksum}).encode()
        with _writing(self._path):
            while rest:
                rest = rest[self._file.write(rest) :]

    def is_empty(self) -> bool:
        return os.fstat(self._file.fileno()).st_size == 0

    def resume(self) -> None:
        """Keeps finished rows. Failed ones go, since they run again. Changes nothing until all has been checked."""
        num_bytes, has_failures = 0, False
        for text, number in self._results():
            num_bytes += len(text)
            if number is None:
                has_failures = True
            else:
                self._finished[number] = 1
        if has_failures:
            self._drop_failures()
        else:
            self._file.truncate(num_bytes)

    def _results(self) -> Iterator[tuple[bytes, int | None]]:
        """Each whole line, with the number of the input line that it finishes."""
        checksums = self._prompts.checksums
        with self._path.open("rb") as file:
            for position, text in enumerate(file, 1):
                if not text.endswith(b"\n") and _START.startswith(text[: len(_START)]):
                    return  # cut short by a kill
                if not text.strip():
                    yield text, None
                    continue
                try:
                    result = json.loads(text)
                    number, checksum, error = int(result["line"]), result["checksum"], result["error"]
                except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
                    raise TreedraftError(
                        f"Line {position} of {self._path} is not a result of this command. Choose another --output."
                    ) from None
                if error is None and not (0 < number < len(checksums) and checksums[number] == checksum):
                    raise TreedraftError(
                        f"Line {number} of {self._prompts.path} has changed since its result was written to "
                        f"{self._path}. Restore it, or choose another --output."
                    )
                yield text, number if error is None and text.endswith(b"\n") else None

    def _drop_failures(self) -> None:
        """By way of a copy, so that a kill meanwhile loses nothing."""
        path = self._path.resolve()
        with tempfile.TemporaryDirectory(prefix=f"{path.name}.", dir=path.parent) as folder:
            copy = Path(folder, path.name)
            with copy.open("wb") as file:
                file.writelines(text for text, number in self._results() if number is not None)
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(path, copy)
            self._file.close()  # Windows cannot replace an open file
            copy.replace(path)
        self._file = self._open(path)

    def _open(self, path: Path) -> IO[bytes]:
        file = self._stack.enter_context(path.open("ab", buffering=0))
        if sys.platform != "win32" and path.is_file():
            import fcntl

            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise TreedraftError(f"Another run is writing {path}. Wait for it, or stop it.") from None
            except OSError:  # some network file systems have no locks
                pass
        return file


@contextlib.contextmanager
def open_results(path: Path, prompts: PromptFile, resume: bool) -> Iterator[ResultFile]:
    with contextlib.ExitStack() as stack:
        with _writing(path):
            if path.is_file() and path.samefile(prompts.path):
                raise TreedraftError(f"{path} is both --input and --output. Choose another --output.")
            results = ResultFile(path, prompts, stack)
            if not results.is_empty():
                if not resume:
                    raise TreedraftError(f"{path} exists. Add --resume to finish it, or choose another --output.")
                results.resume()
        yield results


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TreedraftError(f"{path} cannot be written ({error.strerror}). Check --output.") from None
