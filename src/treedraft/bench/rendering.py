"""Figures, pages and plots as people read them. Every value is escaped, and no template has a script."""

import math
import re
from typing import Any

import jinja2

from treedraft.bench.report import BenchReport

_PANELS = {"Tokens/s per user": "tokens_per_second_per_user", "Tokens/s in total": "tokens_per_second"}
# Controls, which XML forbids, surrogates, which UTF-8 does, and the marks that would reorder the text around them.
_UNSHOWABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def figure(value: float, unit: str = "") -> str:
    """Three digits or so, and a dash for one that is missing."""
    if math.isnan(value):
        return "-"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}{unit}"


def seconds(value: float) -> str:
    return figure(value, " s") if value >= 1 else figure(1000 * value, " ms")


def showable(text: str) -> str:
    return _UNSHOWABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("treedraft", "bench"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: showable(value) if type(value) is str else value,  # not a macro's markup
    )
    environment.filters |= {"figure": figure, "seconds": seconds}
    return environment.get_template(template).render(values)


def plot(report: BenchReport) -> str:
    panels = []
    for title, name in _PANELS.items():
        groups = [{mode: getattr(speed, name) for mode, speed in result.speeds.items()} for result in report.results]
        largest = max((value for group in groups for value in group.values() if not math.isnan(value)), default=1)
        panels.append((title, groups, largest))
    return render("plot.svg", report=report, panels=panels)
