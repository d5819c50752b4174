"""Terminals for the strings and numbers of a shape. None stands for there being none."""

import json
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction
from typing import Any

from treedraft.text.schema.characters import bare_spellings, bare_strings, spellings, strings
from treedraft.text.schema.lark import Lark, Unenforceable, repeat
from treedraft.text.schema.numbers import NO_BOUND, Bound, is_between, numbers
from treedraft.text.schema.patterns import FORMATS, Patterns
from treedraft.text.schema.shapes import Document, Shape, type_of

QUOTE = r'"\""'
_NO_SPACE = {"whitespace_flexible": False}
_BOUNDS = "minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"


class Scalars:
    def __init__(self, lark: Lark, *, is_bare: bool = False) -> None:
        """A bare string has neither quotes nor escapes."""
        self._lark, self._is_bare = lark, is_bare
        self._patterns = Patterns(lark, bare_spellings if is_bare else spellings)
        self.any_string = self._quoted(self._patterns.anything)

    def literals(self, texts: Iterable[str], *, even_plain: bool = False) -> str | None:
        texts = list(texts)
        self._lark.spend(2 * len(texts))
        if not texts:
            return None
        return self._lark.terminal(bare_strings(texts) if self._is_bare else strings(texts, even_plain=even_plain))

    def matching(self, pattern: str) -> str:
        return self._quoted(self._patterns.search(pattern))

    def string(self, shape: Shape, document: Document) -> str | None:
        (least, most), terminals = shape.limits("Length"), []
        if most is not None and least > most:
            return None
        if least or most is not None:
            terminals.append(self._quoted(repeat(self._patterns.character, least, most)))
        if shape.values is not None:
            if not (listed := self.literals(each for each in shape.values.values() if isinstance(each, str))):
                return None
            terminals.append(listed)
        patterns = [*shape.all("pattern"), *(f"^({FORMATS[each]})$" for each in shape.all("format") if each in FORMATS)]
        string = " & ".join(terminals) or self.any_string
        for pattern in dict.fromkeys(patterns):
            try:
                narrower = " & ".join([*terminals, self.matching(pattern)])
                if not self._lark.if_possible(narrower):
                    return None
                string, terminals = narrower, [narrower]
            except Unenforceable as error:
                document.complain(str(error))
        return self._lark.if_possible(string) if len(terminals) > 1 else self._lark.terminal(string)

    def number(self, shape: Shape, document: Document) -> str | None:
        """With multipleOf it is a rule, since only llguidance's own schemas can say that."""
        lows, highs = [-NO_BOUND], [-NO_BOUND]
        for keyword, bounds in zip(_BOUNDS, (lows, lows, highs, highs), strict=True):
            for value in shape.all(keyword):
                bound = Bound(_decimal(value), keyword.startswith("exclusive"))
                bounds.append(bound if bounds is lows else -bound)
        low, high, divisors = max(lows), -max(highs), shape.all("multipleOf")
        if shape.values is not None:
            has_floats = any(isinstance(each, float) for each in shape.values.values())
            return self._lark.any_of(
                numbers(self._lark, Bound(value), Bound(value), not has_floats or "integer" in shape.all("type"))
                for each in shape.values.values()
                if type_of(each) in shape.types & {"integer", "number"}
                and is_between(value := _decimal(each), low, high)
                and all(Fraction(value) % Fraction(_decimal(divisor)) == 0 for divisor in divisors)
            )
        is_integer = "number" not in shape.types
        if not (plain := numbers(self._lark, low, high, is_integer)) or not divisors:
            return plain
        parts = [{keyword: each} for keyword in (*_BOUNDS, "multipleOf") for each in shape.all(keyword)]
        schema = {"type": "integer" if is_integer else "number", "allOf": parts, "x-guidance": _NO_SPACE}
        try:
            return self._lark.if_possible(f"%json {json.dumps(schema)}", is_rule=True)
        except Unenforceable:
            document.complain("a multipleOf is too fine, or its bounds are too wide or hold no multiple. Change them.")
            return plain

    def _quoted(self, terminal: str) -> str:
        return self._lark.terminal(terminal if self._is_bare else f"{QUOTE} {terminal} {QUOTE}")


def _decimal(number: Any) -> Decimal:
    """As it was written, not as the nearest float."""
    return Decimal(repr(number))
