"""What a GGUF file says before its weights: metadata, and where each tensor lies.

The `gguf` package's own reader takes nine seconds over Qwen's vocabulary, and needs the whole file on disk.
"""

import math
import struct
from typing import IO, Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFReader, GGUFValueType

from treedraft.errors import TreedraftError

_VERSIONS = (2, 3)
_LONGEST = 2**27  # bytes; the largest vocabularies take a tenth
_LFS_POINTER = b"vers"


class Entry(NamedTuple):
    """A tensor: rows of whole blocks."""

    file: str
    start: int
    kind: GGMLQuantizationType
    shape: tuple[int, ...]  # outermost first

    @property
    def num_rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        size, num_bytes = GGML_QUANT_SIZES[self.kind]
        return self.shape[-1] // size * num_bytes

    @property
    def num_bytes(self) -> int:
        return self.num_rows * self.row_bytes


class Header(NamedTuple):
    metadata: dict[str, Any]
    entries: dict[str, Entry]


def read_header(stream: IO[bytes], file: str, shown: str) -> Header:
    """Refuses a file that lacks some of what its header promises. Errors call it `shown`."""
    size = stream.seek(0, 2)
    stream.seek(0)
    if (magic := stream.read(4)) == _LFS_POINTER:
        raise TreedraftError(f"{shown} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    if magic != b"GGUF":
        raise TreedraftError(
            f"{shown} is a file, but not in the GGUF format. Give a GGUF file, or the folder that holds config.json."
        )
    try:
        return _Parser(stream, size, shown).header(file)
    except (ValueError, RecursionError) as error:
        raise TreedraftError(f"{shown} is truncated or damaged ({error}). Download it again.") from error


class _Parser:
    def __init__(self, stream: IO[bytes], size: int, shown: str) -> None:
        self._stream, self._size, self._shown = stream, size, shown
        self._left = min(size, _LONGEST) - stream.tell()

    def header(self, file: str) -> Header:
        version, num_tensors, num_keys = self._numbers("<IQQ")
        if version not in _VERSIONS:
            what = f"is of GGUF version {version}" if version % 2**16 else "is big-endian"
            raise TreedraftError(f"{self._shown} {what}. Use a little-endian file of version 2 or 3.")
        metadata = {self._text(): self._value(*self._numbers("<I")) for _ in self._count(num_keys)}
        entries = dict(self._entry(file) for _ in self._count(num_tensors))
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or (len(metadata), len(entries)) != (num_keys, num_tensors):
            raise ValueError("it repeats a name, or has no valid alignment")
        first = -(-self._stream.tell() // alignment) * alignment
        entries = {name: entry._replace(start=first + entry.start) for name, entry in entries.items()}
        if (end := max((entry.start + entry.num_bytes for entry in entries.values()), default=0)) > self._size:
            raise ValueError(f"it has {self._size:,} bytes of {end:,}")
        return Header(metadata, entries)

    def _entry(self, file: str) -> tuple[str, Entry]:
        name, (rank,) = self._text(), self._numbers("<I")
        if not 1 <= rank <= 4:
            raise ValueError(f"the tensor {name!r} has {rank} dimensions")
        *sizes, kind, start = self._numbers(f"<{rank}QIQ")
        if kind not in GGML_QUANT_SIZES:
            raise TreedraftError(
                f"The tensor {name!r} of {self._shown} has the type number {kind}, which is not known. "
                "Use another quantisation, such as Q4_K_M."
            )
        entry = Entry(file, start, GGMLQuantizationType(kind), tuple(reversed(sizes)))
        if not all(sizes) or sizes[0] % GGML_QUANT_SIZES[entry.kind][0]:
            raise ValueError(f"the rows of the tensor {name!r} are not whole blocks")
        return name, entry

    def _value(self, kind: int) -> Any:
        if kind == GGUFValueType.ARRAY:
            return self._values(*self._numbers("<IQ"))
        [value] = self._values(kind, 1)
        return float(str(np.float32(value))) if kind == GGUFValueType.FLOAT32 else value  # 0.6, not 0.60000002

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self._text() for _ in self._count(count)]
        if kind == GGUFValueType.ARRAY:
            return [self._value(kind) for _ in self._count(count)]
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[GGUFValueType(kind)])
        return np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()

    def _count(self, count: int) -> range:
        """Of things that take at least 8 bytes each."""
        if 8 * count > self._left:
            raise ValueError("its header breaks off")
        return range(count)

    def _text(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _take(self, count: int) -> bytes:
        self._left -= count
        if self._left < 0:
            raise ValueError("its header breaks off")
        return self._stream.read(count)
