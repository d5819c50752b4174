"""Figures as people read them: three digits or so, and a dash for one that is missing."""

import math


def figure(value: float, unit: str = "") -> str:
    if math.isnan(value):
        return "-"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}{unit}"


def seconds(value: float) -> str:
    return figure(value, " s") if value >= 1 else figure(1000 * value, " ms")
