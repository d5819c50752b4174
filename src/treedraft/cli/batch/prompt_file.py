"""The input file, a line at a time."""

import codecs
import contextlib
import io
import re
import shutil
import tempfile
import zlib
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from treedraft.cli.stdin import encoding_of
from treedraft.errors import TreedraftError

MAX_LINE = 2**25  # characters
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_OBJECT = re.compile(r'\s*\{\s*"')
_ROW = re.compile(r'\s*\{.*"(prompt|messages|body)"\s*:')
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

# Marks bytes that do not decode, so that they spoil one line only. "surrogateescape" cannot do so for UTF-16.
codecs.register_error("treedraft.mark", lambda error: ("\udc80", error.end))


class Line(NamedTuple):
    number: int
    text: str

    @property
    def checksum(self) -> int:
        """Never 0, which stands for a blank line."""
        return zlib.crc32(self.text.encode(errors="surrogatepass")) or 1

    def checked_text(self) -> str:
        if len(self.text) > MAX_LINE:
            raise TreedraftError(f"The line has over {MAX_LINE:,} characters. Put one request on each line.")
        if found := _NOT_TEXT.search(self.text):
            raise TreedraftError(f"Character {found.start() + 1} is neither UTF-8 nor UTF-16 text. Save it as UTF-8.")
        return self.text


class PromptFile:
    """Read twice: first for its size and checksums, at four bytes a line, and then for the work."""

    def __init__(self, path: Path, stream: IO[bytes]) -> None:
        self.path = path
        encoding = encoding_of(stream.read(4))
        self._text = io.TextIOWrapper(stream, encoding, errors="treedraft.mark", newline=None)
        self.checksums = array("I")  # by line number
        self.num_rows = 0
        for line in self:
            if not self.num_rows:
                self.is_json = _is_json(path, line.text)
            self.checksums.extend(0 for _ in range(line.number - len(self.checksums)))
            self.checksums.append(line.checksum)
            self.num_rows += 1
        if not self.num_rows:
            raise TreedraftError(f"{path} is empty. Put a prompt, or a row of JSON, on each line.")

    def __iter__(self) -> Iterator[Line]:
        """Skips blank lines, and numbers the rest as an editor does."""
        with _reading(self.path):
            self._text.seek(0)
            for number, text in enumerate(iter(lambda: self._text.readline(MAX_LINE + 1), ""), 1):
                rest = text
                while len(rest) > MAX_LINE and not rest.endswith("\n"):
                    rest = self._text.readline(MAX_LINE + 1)
                if len(text) <= MAX_LINE or text.endswith("\n"):
                    # Joining files leaves byte-order marks inside, and `copy` on Windows adds a Ctrl-Z.
                    text = text.removesuffix("\n").removeprefix("\ufeff").removesuffix("\x1a")
                if text.strip():
                    yield Line(number, text)


@contextlib.contextmanager
def open_prompts(path: Path) -> Iterator[PromptFile]:
    with contextlib.ExitStack() as stack:
        with _reading(path):
            stream: IO[bytes] = stack.enter_context(path.open("rb"))
            if not stream.seekable():  # a pipe
                pipe, stream = stream, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, stream)
                stream.seek(0)
            prompts = PromptFile(path, stream)
        yield prompts


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TreedraftError(f"{path} cannot be read ({error.strerror}). Check its path.") from None


def _is_json(path: Path, first_line: str) -> bool:
    suffix = path.suffix.lower()
    if first_line.startswith(("\x1f\udc80", "PK\3\4", "PAR1")):
        raise TreedraftError(f"{path} is compressed or binary. Give JSON Lines or plain text.")
    if suffix != ".txt" and re.match(r"\s*\[\s*(\{|$)" if suffix != ".json" else r"\s*\[", first_line):
        raise TreedraftError(f"{path} is a JSON array. Put one object on each line, as `jq -c '.[]'` does.")
    if suffix != ".txt" and first_line.strip() == "{":
        raise TreedraftError(f"{path} spreads an object over several lines. Put each on one line, as `jq -c .` does.")
    return suffix in _JSON_SUFFIXES or (_ROW if suffix == ".txt" else _OBJECT).match(first_line) is not None
