"""Terminals for the numbers in a range, exact at any size, with or without trailing zeros or an exponent."""

from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from typing import NamedTuple

from treedraft.text.schema.lark import Lark

_WHOLE, _FRACTION = "(0|[1-9][0-9]*)", r"(\.[0-9]+)?"
_LEAST_EXPONENT, _MOST_EXPONENT = -323, 307  # beyond which a float is 0 or infinite


class Bound(NamedTuple):
    value: Decimal
    is_excluded: bool = False

    def __neg__(self) -> "Bound":
        return Bound(self.value.copy_negate(), self.is_excluded)

    def scaled(self, exponent: int) -> "Bound":
        sign, digits, own = self.value.as_tuple()  # unlike arithmetic, this never rounds
        return Bound(Decimal((sign, digits, own + exponent)), self.is_excluded) if isinstance(own, int) else self


NO_BOUND, _ZERO = Bound(Decimal("inf"), True), Bound(Decimal(0))


def is_between(value: Decimal, low: Bound, high: Bound) -> bool:
    return low <= (value, False) and -high <= (value.copy_negate(), False)


def numbers(lark: Lark, low: Bound, high: Bound, is_integer: bool) -> str | None:
    """An integer is digits alone, since typed clients refuse 1.0 and 1e3 for one."""
    lark.spend(50)
    if is_integer and low.value.is_finite():
        low = Bound(Decimal(_first_integer(low)))
    if is_integer and high.value.is_finite():
        high = Bound(Decimal(-_first_integer(-high)))
    if (low, high) == (-NO_BOUND, NO_BOUND):
        return lark.terminal(f"/-?{_WHOLE}/" if is_integer else f"/-?{_WHOLE}{_FRACTION}([eE][+-]?[0-9]+)?/")
    signs = []
    for sign, least, most in [("", low, high), ('"-" ', -high, -low)][: 1 + (low.value < 0)]:
        least = max(least, _ZERO)
        if plain := _unsigned(lark, least, most, _WHOLE if is_integer else _WHOLE + _FRACTION):
            signs += [sign + each for each in (plain, *(() if is_integer else _scientific(lark, least, most)))]
    return lark.any_of(signs)


def _first_integer(low: Bound) -> int:
    return int(low.value.to_integral_value(ROUND_FLOOR if low.is_excluded else ROUND_CEILING)) + low.is_excluded


def _scientific(lark: Lark, low: Bound, high: Bound) -> list[str]:
    """With one digit before the point. Only in the first and the last decade is the mantissa bounded."""
    if not high.value:
        return []
    first = low.value.adjusted() if low.value else _LEAST_EXPONENT
    last = high.value.adjusted() if high.value.is_finite() else _MOST_EXPONENT
    ways = []
    for start, end in dict.fromkeys([(first, first), (first + 1, last - 1), (last, last)]):
        least = max(low.scaled(-start), Bound(Decimal(1)))
        most = -max(-high.scaled(-end), Bound(Decimal(-10), True))
        if first <= start <= end and (mantissa := _unsigned(lark, least, most, _WHOLE + _FRACTION)):
            for sign, a, b in (r"\+?", start, end), ("-", -end, -start):
                if exponent := _unsigned(lark, Bound(Decimal(max(a, 0))), Bound(Decimal(b)), _WHOLE):
                    ways.append(f"{mantissa} /[eE]{sign}0?/ {exponent}")
    return ways


def _unsigned(lark: Lark, low: Bound, high: Bound, form: str) -> str | None:
    if low.value >= high.value:
        is_one = low.value == high.value and not (low.is_excluded or high.is_excluded)
        return lark.terminal(f"/{form}/ & /{_equal(low.value)}/") if is_one else None
    parts = [f"/{form}/"]
    if low != _ZERO:
        parts.append(f"({_above(low.value, not low.is_excluded)})")
    if high.value.is_finite():
        parts.append(f"~({_above(high.value, high.is_excluded)})")
    return lark.terminal(" & ".join(parts))


def _equal(value: Decimal) -> str:
    whole, _, fraction = f"{value.copy_abs():f}".partition(".")
    return rf"{whole}\.{fraction}0*" if (fraction := fraction.rstrip("0")) else rf"{whole}(\.0+)?"


def _above(value: Decimal, or_equal: bool) -> str:
    """More digits before the point, or as many, and a greater one where the two first differ."""
    text = f"{value.copy_abs():f}"
    width, digits = len(text.partition(".")[0]), text.rstrip("0.")
    greater = [f"{digits[:at]}[{int(digit) + 1}-9]" for at, digit in enumerate(digits) if digit not in "9."]
    starts = "|".join(greater).replace(".", r"\.") + "|" * bool(greater) + digits.replace(".", r"\.") + "[0.]*[1-9]"
    above = f"/[0-9]{{{width + 1},}}{_FRACTION}/ | /[0-9]{{{width}}}{_FRACTION}/ & /({starts})[0-9.]*/"
    return f"{above} | /{_equal(value)}/" if or_equal else above
