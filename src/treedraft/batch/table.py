"""CSV and TSV, as spreadsheets save them."""

import contextlib
import csv
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from treedraft.errors import TreedraftError

SUFFIXES = (".csv", ".tsv", ".tab")
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # for a table of one column, whose commas need no quotes
_TITLE_ROWS = 20


@dataclass
class Table:
    path: Path
    separator: str
    header: list[str]
    header_row: int

    @staticmethod
    def find(path: Path, lines: Callable[[], Iterable[str]], longest_cell: int) -> "Table | None":
        """By its `prompt` column. Under another name than a table's, a file must start with a header without spaces."""
        csv.field_size_limit(longest_cell)
        is_named, found = path.suffix.lower() in SUFFIXES, []
        for separator in _NO_SEPARATOR + _SEPARATORS:
            rows = enumerate(csv.reader(lines(), delimiter=separator), 1)
            filled = ((number, cells) for number, cells in rows if "".join(cells).strip())
            with contextlib.suppress(csv.Error):
                for number, cells in itertools.islice(filled, 1 + _TITLE_ROWS if is_named else 1):
                    if "prompt" in ((cell.strip().strip('"') if is_named else cell).lower() for cell in cells):
                        found.append(Table(path, separator, cells, number))
                        break
        if is_named and not found:
            raise TreedraftError(
                f"{path} has no column named prompt. Name one in its first row, "
                "or end the file's name with .txt to read each line as a prompt."
            )
        return min(found, key=lambda table: (table.header_row, -len(table.header)), default=None)

    def rows(self, lines: Iterable[str]) -> Iterator[tuple[int, dict[str, str], str | None]]:
        """Each row's number, its filled cells by their columns' names, and why it cannot be used, if it cannot."""
        names: list[str] = []
        for number, cells in self._records(lines):
            if number == self.header_row:
                header = cells
                names = [cell.strip() or f"column {index}" for index, cell in enumerate(cells, 1)]
                [(name, count)] = Counter(name.lower() for name in names).most_common(1)
                if count > 1:
                    raise TreedraftError(f"{self.path} has {count} columns named {name}. Rename all but one.")
            elif names and cells != header and "".join(cells).strip():  # joined files repeat their header
                fault = f"The row has {len(cells)} cells, and the header {len(names)}. "
                fault += f"Put quotes around a cell that holds {self.separator!r}."
                filled = {name: cell for name, cell in zip(names, cells, strict=False) if cell.strip()}
                yield number, filled, fault if len(cells) > len(names) else None

    def _records(self, lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
        is_spaced = len(self.header) > 1 and all(cell.startswith(" ") for cell in self.header[1:])
        number = 0
        try:
            reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=is_spaced, strict=True)
            for number, cells in enumerate(reader, 1):
                yield number, cells
        except csv.Error as error:  # where the later rows begin is then unknown
            raise TreedraftError(
                f"Row {number + 1} of {self.path} cannot be read ({error}). "
                "A cell that starts with a quote must end with one, and double those inside it."
            ) from None
