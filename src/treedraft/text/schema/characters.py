"""Every way in which JSON spells a character: as itself, by a short escape, or by one or two \\u escapes."""

import functools
import json
import re
import sys
from collections.abc import Iterable

Ranges = tuple[tuple[int, int], ...]  # of code points, inclusive

ALL: Ranges = ((0, sys.maxunicode),)
# No JSON writer escapes these. Where nothing else is allowed, a backslash could only lead a model astray.
_PLAIN = r"0-9A-Za-z_ .\-"
_PLAIN_RANGES = tuple((code, code) for code in range(128) if re.match(f"[{_PLAIN}]", chr(code)))
_PIECE = re.compile(f"([{_PLAIN}]+)|(.)", re.DOTALL)
_SHORT = {'"': '"', "\\": r"\\", "/": r"\/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_AS_ITSELF = (0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, sys.maxunicode)
_ONE_ESCAPE, _TWO_ESCAPES = ((0, 0xD7FF), (0xE000, 0xFFFF)), ((0x10000, sys.maxunicode),)


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Sorted and merged, even if `ranges` are not."""
    gaps, start = [], 0
    for low, high in sorted(ranges):
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return (*gaps, (start, sys.maxunicode)) if start <= sys.maxunicode else tuple(gaps)


def spellings(ranges: Ranges) -> str:
    """A regex for any one of these characters."""
    if not complement((*complement(ranges), *_PLAIN_RANGES)):
        return _class(ranges)
    return _all_spellings(ranges)


def strings(texts: Iterable[str], *, even_plain: bool = False) -> str:
    """A terminal for any of these JSON strings."""
    return f'/"({"|".join(_spelled(text, even_plain) for text in texts)})"/'


def bare_spellings(ranges: Ranges) -> str:
    """As `spellings`, outside JSON, where a character is only itself."""
    return _class(_within(ranges, _ONE_ESCAPE + _TWO_ESCAPES))


def bare_strings(texts: Iterable[str]) -> str:
    """A terminal for any of these texts, as they are."""
    return f"/({'|'.join(''.join(map(_itself, text)) for text in texts)})/"


def _itself(character: str) -> str:
    return character if character.isalnum() else rf"\x{{{ord(character):x}}}"


def _spelled(text: str, even_plain: bool) -> str:
    """An underscore gets brackets, so that no text looks like the name of a definition."""
    if even_plain:
        return "".join(map(_character, text))
    return "".join(
        plain.replace(".", r"\.").replace("_", "[_]") or _character(other) for plain, other in _PIECE.findall(text)
    )


@functools.lru_cache(maxsize=4096)
def _character(character: str) -> str:
    units = character.encode("utf-16-be").hex(" ", 2).split()
    escape = "".join(r"\\u" + re.sub("[a-f]", lambda digit: f"[{digit[0]}{digit[0].upper()}]", unit) for unit in units)
    ways = [rf"\\{_SHORT[character]}"] if character in _SHORT else []
    if json.dumps(character, ensure_ascii=False)[1] != "\\":
        ways.append(_itself(character))
    return f"({'|'.join([*ways, escape])})"


def _all_spellings(ranges: Ranges) -> str:
    ways = [_class(_within(ranges, _AS_ITSELF))] if _within(ranges, _AS_ITSELF) else []
    ways += [rf"\\{letter}" for each, letter in _SHORT.items() if any(a <= ord(each) <= b for a, b in ranges)]
    escapes = [_hex(low, high) for low, high in _within(ranges, _ONE_ESCAPE)]
    for low, high in _within(ranges, _TWO_ESCAPES):
        for (a, b), (c, d) in _blocks(low - 0x10000, high - 0x10000, 0x400):
            escapes.append(rf"{_hex(0xD800 + a, 0xD800 + b)}\\(?-i:u){_hex(0xDC00 + c, 0xDC00 + d)}")
    if escapes:
        ways.append(rf"\\u(?i:{'|'.join(escapes)})")
    return "|".join(ways) or r"[^\s\S]"


def _within(ranges: Ranges, others: Ranges) -> Ranges:
    return complement((*complement(ranges), *complement(others)))


def _class(ranges: Ranges) -> str:
    return "[" + ("".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in ranges) or r"^\s\S") + "]"


def _hex(low: int, high: int, width: int = 4) -> str:
    if low == high:
        return f"{low:0{width}x}"
    if width == 1:
        return f"[{'0123456789abcdef'[low : high + 1]}]"
    blocks = _blocks(low, high, 16 ** (width - 1))
    return f"({'|'.join(_hex(*first, 1) + _hex(*rest, width - 1) for first, rest in blocks)})"


def _blocks(low: int, high: int, base: int) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """Splits a range into up to three, each a range of quotients by `base` with a range of remainders."""
    (first, start), (last, end) = divmod(low, base), divmod(high, base)
    if first == last:
        return [((first, last), (start, end))]
    blocks = [((first, first), (start, base - 1))] if start else []
    if (whole := (first + (start > 0), last - (end < base - 1)))[0] <= whole[1]:
        blocks.append((whole, (0, base - 1)))
    return [*blocks, ((last, last), (0, end))] if end < base - 1 else blocks
