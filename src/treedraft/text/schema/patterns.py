"""From a pattern, which speaks of a string's characters, to a terminal for their spellings in JSON."""

import functools
import re
import sys
from collections.abc import Callable
from re import _parser as sre  # type: ignore[attr-defined]  # the standard library's only parser of regexes
from typing import Any

from treedraft.text.schema.characters import ALL, Ranges, complement
from treedraft.text.schema.lark import Lark, Unenforceable, repeat
from treedraft.text.schema.limits import MAX_REGEX_CHARS

_Items = list[tuple[Any, Any]]  # operators and their arguments, as `sre` parses them

_MAX_ASSERTIONS = 200
_STEPS_PER_SCAN = 20_000
_SPACE = (9, 13), (32, 32), (0xA0, 0xA0), (0x1680, 0x1680), (0x2000, 0x200A), (0x2028, 0x2029), (0x202F, 0x202F)
_CATEGORIES = {
    "DIGIT": ((48, 57),),
    "WORD": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "SPACE": (*_SPACE, (0x205F, 0x205F), (0x3000, 0x3000)),
}
# What JavaScript and Rust have and Python lacks. Any other escape is matched too, so that it is passed over whole.
_FOREIGN = re.compile(
    r"(?P<property>\\[pP](?:\{[\w =:^-]{1,60}\}|\w)|\[:\^?[a-z]{4,6}:\](?=.*\]))|\\[ux]\{(?P<code>[0-9a-fA-F]{1,6})\}"
    r"|\(\?<\w{1,99}>|\\.|\[\^?|\]",
    re.DOTALL,
)

_OCTET, _HEX = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)", "[0-9a-fA-F]"
_IPV4, _GROUP = rf"{_OCTET}(\.{_OCTET}){{3}}", f"{_HEX}{{1,4}}"
_IPV6 = "|".join(
    [f"({_GROUP}:){{6}}({_GROUP}:{_GROUP}|{_IPV4})"]
    + [
        (f"({_GROUP}:){{{before}}}:" if before else "::")
        + (f"(({_GROUP}:){{0,{6 - before}}}{_GROUP}" if before < 7 else "(")
        + (f"|({_GROUP}:){{0,{5 - before}}}{_IPV4})?" if before < 6 else ")?")
        for before in range(8)
    ]
)
_LEAP = "(0[48]|[2468][048]|[13579][26])"
_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = rf"((?!0000)\d{{4}}-({_DAY})|(\d\d{_LEAP}|{_LEAP}00)-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d+)?([zZ]|[+-]{_MINUTE})"
_LABEL, _ATOM = "[0-9A-Za-z]([0-9A-Za-z-]{0,61}[0-9A-Za-z])?", r"[\w!#$%&'*+/=?^`{|}~-]+"
_IN_URI = r"([\w.~!$&'()*+,;=%s-]|%%" + _HEX + "{2})"
_SCHEME = "[A-Za-z][0-9A-Za-z+.-]*"
_AUTHORITY = rf"({_IN_URI % ':'}*@)?(\[({_IPV6})\]|{_IN_URI % ''}*)(:\d*)?"
_PATH, _QUERY = _IN_URI % ":@/" + "*", _IN_URI % ":@/?" + "*"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": r"P(\d+W|(?!$)(\d+Y)?(\d+M)?(\d+D)?(T(?!$)(\d+H)?(\d+M)?(\d+(\.\d+)?S)?)?)",
    "email": rf"{_ATOM}(\.{_ATOM})*@({_LABEL}(\.{_LABEL})*|\[{_IPV4}\])",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": rf"{_SCHEME}:(//{_AUTHORITY}(/{_PATH})?|/?({_IN_URI % ':@'}{_PATH})?)(\?{_QUERY})?(#{_QUERY})?",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **{f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}" for n in range(1, 9)},
}


class Patterns:
    """A terminal's text lies between the quotes."""

    def __init__(self, lark: Lark, spellings: Callable[[Ranges], str]) -> None:
        self._lark, self._spellings, self._num_assertions = lark, spellings, 0
        self._characters: dict[Ranges, str] = {}
        self._terminals: dict[str, str] = {}
        self._scanned: dict[str, Ranges] = {}
        self.character = self._one_of(ALL)
        self.anything = lark.terminal(f"{self.character}*")

    def search(self, pattern: str) -> str:
        """The strings in which the pattern is found."""
        if pattern not in self._terminals:
            try:
                if len(pattern) > MAX_REGEX_CHARS:
                    raise re.error(f"it is over the limit of {MAX_REGEX_CHARS:,} characters")
                parsed, self._num_assertions = sre.parse(self._for_python(pattern)), 0
                self._terminals[pattern] = self._sequence(list(parsed), self.anything, parsed.state.flags, "search")
            except (re.error, OverflowError, RecursionError, ValueError) as error:
                reason = (
                    "it is nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", error)
                )
                raise Unenforceable(f"in the pattern {pattern[:80]!r}, {reason}. Change it, or leave it out.") from None
        return self._terminals[pattern]

    def _sequence(self, items: _Items, rest: str, flags: int, place: str) -> str:
        """`items` and then the terminal `rest`, which is all the rest of the string, so that assertions can test it.

        `place` is "start", "inside", or "search" if any text may come first.
        """
        plain: list[str] = []
        for index, (operator, argument) in enumerate(items):
            if self._asserts([(operator, argument)]):
                rest = self._assertion(items[index:], rest, flags, "inside" if plain else place)
                if not plain:
                    return rest
                break
            plain.append(self._plain(operator, argument, flags))
        return self._lark.terminal(" ".join([self.anything] * (place == "search") + [*plain, rest]))

    def _assertion(self, items: _Items, rest: str, flags: int, place: str) -> str:
        """As `_sequence`, for items of which the first is or holds an assertion."""
        (operator, argument), *later = items
        self._num_assertions += 1
        if self._num_assertions > _MAX_ASSERTIONS:
            raise re.error("there are too many anchors and look-aheads")
        if operator is sre.AT and (flags & re.MULTILINE or "BOUNDARY" in argument.name):
            raise re.error("the bounds of words and lines cannot be enforced")
        if operator is sre.AT and "BEGINNING" in argument.name:
            if place == "inside":
                raise re.error("^ can only be enforced at the start")
            return self._sequence(later, rest, flags, "start")
        if operator in (sre.AT, sre.ASSERT, sre.ASSERT_NOT):
            if operator is not sre.AT and argument[0] < 0:
                raise re.error("a look-behind cannot be enforced")
            here = "start" if place == "start" else "inside"
            test = '""' if operator is sre.AT else self._sequence(list(argument[1]), self.anything, flags, here)
            body = f"{self._sequence(later, rest, flags, here)} & {'~' * (operator is sre.ASSERT_NOT)}{test}"
            return self._lark.terminal(f"{self.anything} ({body})" if place == "search" else body)
        rest = self._sequence(later, rest, flags, "inside")
        if operator is sre.SUBPATTERN:
            return self._sequence(list(argument[3]), rest, (flags | argument[1]) & ~argument[2], place)
        if operator is not sre.BRANCH and argument[:2] != (0, 1):
            raise re.error("a repeated anchor or look-ahead cannot be enforced")
        branches: Any = argument[1] if operator is sre.BRANCH else ([], argument[2])
        return self._lark.terminal(" | ".join(self._sequence(list(each), rest, flags, place) for each in branches))

    def _asserts(self, items: _Items) -> bool:
        self._lark.spend(3 * len(items) + 1)
        return any(
            operator in (sre.AT, sre.ASSERT, sre.ASSERT_NOT) or any(map(self._asserts, _inner(operator, argument)))
            for operator, argument in items
        )

    def _plain(self, operator: Any, argument: Any, flags: int) -> str:
        if operator in (sre.LITERAL, sre.NOT_LITERAL, sre.IN, sre.ANY):
            return self._one_of(self._ranges(operator, argument, flags))
        if not (inner := _inner(operator, argument)):
            raise re.error("a back-reference, or a group that never backtracks, cannot be enforced")
        if operator is sre.SUBPATTERN:
            flags = (flags | argument[1]) & ~argument[2]
        branches = (" ".join(self._plain(*item, flags) for item in items) or '""' for items in inner)
        name = self._lark.terminal(" | ".join(branches))
        if operator in (sre.MAX_REPEAT, sre.MIN_REPEAT):
            return repeat(name, argument[0], None if argument[1] is sre.MAXREPEAT else argument[1])
        return name

    def _ranges(self, operator: Any, argument: Any, flags: int) -> Ranges:
        if operator is sre.ANY:
            return ALL if flags & re.DOTALL else complement([(10, 10)])
        ranges: list[tuple[int, int]] = []
        is_negated = operator is sre.NOT_LITERAL
        for kind, value in argument if operator is sre.IN else [(sre.LITERAL, argument)]:
            if kind is sre.NEGATE:
                is_negated = True
            elif kind is sre.CATEGORY:
                category = _CATEGORIES[value.name.rpartition("_")[2]]
                ranges += complement(category) if "NOT" in value.name else category
            else:
                ranges.append((value, value) if kind is sre.LITERAL else value)
        self._lark.spend(3 * len(ranges))
        if flags & re.IGNORECASE:
            ranges += self._scan(f"(?i)[{_listed(tuple(ranges))}]")
        return complement(ranges if is_negated else complement(ranges))

    def _one_of(self, ranges: Ranges) -> str:
        if ranges not in self._characters:
            self._lark.spend(50 + 10 * len(ranges))
            self._characters[ranges] = self._lark.terminal(f"/{self._spellings(ranges)}/")
        return self._characters[ranges]

    def _for_python(self, pattern: str) -> str:
        is_in_class = False

        def rewritten(match: re.Match[str]) -> str:
            nonlocal is_in_class
            if match["property"] and (is_in_class or match[0][0] == "\\"):
                listed = _listed(self._scan(f"[{match[0]}]"))
                self._lark.spend(len(listed))
                return listed if is_in_class else f"[{listed}]"
            if match["code"]:
                return rf"\U{match['code']:0>8}"
            if match[0][0] == "[" and is_in_class:
                return "\\" + match[0]
            if match[0] in ("[", "[^", "]"):
                is_in_class = match[0] != "]"
            return "(" if match[0][0] == "(" and not is_in_class else r"\Z" if match[0] == r"\z" else match[0]

        self._lark.spend(3 * len(pattern))
        return _FOREIGN.sub(rewritten, pattern)

    def _scan(self, characters: str) -> Ranges:
        if characters not in self._scanned:
            self._lark.spend(_STEPS_PER_SCAN)
            self._scanned[characters] = _matching(characters)
        return self._scanned[characters]


def _inner(operator: Any, argument: Any) -> list[_Items]:
    if operator is sre.BRANCH:
        return argument[1]
    return [argument[-1]] if operator in (sre.SUBPATTERN, sre.MAX_REPEAT, sre.MIN_REPEAT) else []


def _listed(ranges: Ranges) -> str:
    return "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in ranges)


def _matching(characters: str) -> Ranges:
    """The code points of a character class, which may name Unicode's properties."""
    import regex

    try:
        return tuple((run.start(), run.end() - 1) for run in regex.finditer(f"{characters}+", _every_character()))
    except regex.error as error:
        raise re.error(error.msg) from None


@functools.cache
def _every_character() -> str:
    import numpy as np  # `--help` imports this module, with the tool formats

    return np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
