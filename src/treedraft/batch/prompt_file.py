"""The input file, a row at a time."""

import contextlib
import io
import itertools
import json
import re
import shutil
import tempfile
import zlib
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from treedraft.batch.table import SUFFIXES, Table
from treedraft.errors import TreedraftError

MAX_LINE = 2**25  # characters
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_OBJECT = re.compile(r'\s*\{\s*"')
_ROW = re.compile(r'\s*\{.*"(prompt|messages|body)"\s*:')
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_BINARY = ("\x1f\udc8b", "PK\3\4", "PAR1", "\udcd0\udccf\x11")  # gzip; zip, with .xlsx and .ods; Parquet; .xls


class InputLine(NamedTuple):
    number: int
    text: str  # of a table's row, its cells with their columns' names, so that another way of saving it changes nothing
    cells: dict[str, str] | None = None  # of a table's row
    fault: str | None = None

    @property
    def checksum(self) -> int:
        """Never 0, which stands for a blank line."""
        return zlib.crc32(self.text.encode(errors="surrogatepass")) or 1

    def checked_text(self) -> str:
        if self.fault is not None:
            raise TreedraftError(self.fault)
        if len(self.text) > MAX_LINE:
            raise TreedraftError(f"The line has over {MAX_LINE:,} characters. Put one request on each line.")
        if found := _NOT_TEXT.search(self.text):
            before = self.text[max(found.start() - 20, 0) : found.start()]
            problem = "a zero byte. Remove it" if found[0] == "\0" else "not UTF-8. Save the file as UTF-8"
            raise TreedraftError(f"The character after {before!r} is {problem}.")
        return self.text


class PromptFile:
    """Read twice: first for its size and checksums, at four bytes a line, and then for the work."""

    def __init__(self, path: Path, stream: IO[bytes], reads_tables: bool) -> None:
        self.path = path
        # Bytes that are not UTF-8 become surrogates, which fail their own row and no other.
        self._text = io.TextIOWrapper(stream, json.detect_encoding(stream.read(4)), "surrogateescape", newline=None)
        first = next((text for text in self._lines() if text.strip()), None)
        if first is None:
            raise TreedraftError(f"{path} is empty. Put a prompt, or a row of JSON, on each line.")
        if first.startswith(_BINARY):
            raise TreedraftError(f"{path} is compressed or binary. Give JSON Lines, CSV in UTF-8, or plain text.")
        self.is_json = _is_json(path, first.removesuffix("\n"))
        self._table = Table.find(path, self._lines, MAX_LINE) if reads_tables and not self.is_json else None
        self.checksums = array("I")  # by line number
        self.num_rows = 0
        for line in self:
            self.checksums.extend(0 for _ in range(line.number - len(self.checksums)))
            self.checksums.append(line.checksum)
            self.num_rows += 1
        if not self.num_rows:
            raise TreedraftError(f"{path} has a header and no rows. Put a prompt in each row below it.")

    @property
    def description(self) -> str:
        if self._table is not None:
            return f"a table, with its header in row {self._table.header_row}"
        return "JSON Lines" if self.is_json else "plain text, a prompt on each line"

    def __iter__(self) -> Iterator[InputLine]:
        """Skips blank rows, and numbers the rest as an editor does, or for a table as a spreadsheet does."""
        if self._table is None:
            lines = (InputLine(number, text.removesuffix("\n")) for number, text in enumerate(self._lines(), 1))
            yield from (line for line in lines if line.text.strip())
            return
        for number, cells, fault in self._table.rows(self._lines()):
            yield InputLine(number, "\t".join(itertools.chain(*sorted(cells.items()))), cells, fault)

    def _lines(self) -> Iterator[str]:
        """From the start. One that is too long is cut just past the limit."""
        with _reading(self.path):
            self._text.seek(0)
            for text in iter(lambda: self._text.readline(MAX_LINE + 1), ""):
                rest = text
                while len(rest) > MAX_LINE and not rest.endswith("\n"):
                    rest = self._text.readline(MAX_LINE + 1)
                if len(text) <= MAX_LINE or text.endswith("\n"):
                    # Joining files leaves byte-order marks inside, and `copy` on Windows adds a Ctrl-Z.
                    text = text.removesuffix("\n").removeprefix("\ufeff").removesuffix("\x1a") + "\n"
                yield text


@contextlib.contextmanager
def open_prompts(path: Path, *, reads_tables: bool = True) -> Iterator[PromptFile]:
    with contextlib.ExitStack() as stack:
        with _reading(path):
            stream: IO[bytes] = stack.enter_context(path.open("rb"))
            if not stream.seekable():  # a pipe
                pipe, stream = stream, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, stream)
                stream.seek(0)
            prompts = PromptFile(path, stream, reads_tables)
        yield prompts


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TreedraftError(f"{path} cannot be read ({error.strerror}). Check its path.") from None
    except UnicodeError as error:
        raise TreedraftError(f"{path} cannot be read as text ({error}). Save it as UTF-8.") from None


def _is_json(path: Path, first_line: str) -> bool:
    suffix = path.suffix.lower()
    if suffix in SUFFIXES:
        return _ROW.match(first_line) is not None
    if suffix != ".txt" and re.match(r"\s*\[\s*(\{|$)" if suffix != ".json" else r"\s*\[", first_line):
        raise TreedraftError(f"{path} is a JSON array. Put one object on each line, as `jq -c '.[]'` does.")
    if suffix != ".txt" and first_line.strip() == "{":
        raise TreedraftError(f"{path} spreads an object over several lines. Put each on one line, as `jq -c .` does.")
    return suffix in _JSON_SUFFIXES or (_ROW if suffix == ".txt" else _OBJECT).match(first_line) is not None
