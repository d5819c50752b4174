"""Filling the templates. Every value is escaped, and no template has a script."""

import re
from typing import Any

import jinja2

from treedraft.bench.units import figure, seconds

# Controls, which XML forbids, surrogates, which UTF-8 does, and the marks that would reorder the text around them.
_UNSHOWABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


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
