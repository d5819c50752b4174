"""Checks on values that users give. Each returns the value as a plain Python one, or raises."""

import logging
import math
import numbers
import reprlib
from collections.abc import Collection
from typing import Any, NoReturn

from treedraft.errors import TreedraftError

logger = logging.getLogger(__name__)

_MOST_WARNINGS = 256
_warnings: set[str] = set()


def refuse(name: str, value: object, expected: str) -> NoReturn:
    raise TreedraftError(f"{name} must be {expected}, not {reprlib.repr(value)}.")


def warn_once(message: str) -> None:
    """For what requests cause, which must not fill the log or memory."""
    if message not in _warnings and len(_warnings) < _MOST_WARNINGS:
        _warnings.add(message)
        logger.warning("%s", message)


def integer(name: str, value: Any, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        refuse(
            name, value, f"an integer of at least {least}" if most == math.inf else f"an integer from {least} to {most}"
        )
    return int(value)


def number(name: str, value: Any, least: float, most: float, *, above: bool = False) -> float:
    """`above` excludes `least` itself."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not least <= value <= most or (above and value == least):
        refuse(
            name,
            value,
            f"a number above {least:g} and at most {most:g}" if above else f"a number from {least:g} to {most:g}",
        )
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        refuse(name, value, "True or False")
    return value


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        refuse(name, value, "one of " + ", ".join(choices))
    return value
