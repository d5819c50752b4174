"""A report as bars, in one SVG."""

import math

from treedraft.bench.rendering import render
from treedraft.bench.report import Report

_PANELS = {"Tokens/s per user": "tokens_per_second_per_user", "Tokens/s in total": "tokens_per_second"}


def plot(report: Report) -> str:
    panels = []
    for title, name in _PANELS.items():
        groups = [{mode: getattr(speed, name) for mode, speed in result.speeds.items()} for result in report.results]
        largest = max((value for group in groups for value in group.values() if not math.isnan(value)), default=1)
        panels.append((title, groups, largest))
    return render("plot.svg", report=report, panels=panels)
