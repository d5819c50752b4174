"""Collecting a grammar's definitions, within a bound on the work."""

import re
from collections.abc import Iterable

from treedraft.errors import TreedraftError
from treedraft.models.vocabulary import DEAD_END, compiled, error_of

_MAX_STEPS = 1_500_000  # each is about a microsecond or two
_CHARS_PER_STEP = 2
_STEPS_PER_TRIAL = 2_000
_NAME = re.compile(r"\b[Tr]_\d+\b")


class TooComplex(TreedraftError):
    """The bound on the work has been reached."""


class Unenforceable(TreedraftError):
    """One part of a schema is at fault, and the rest could do without it."""


class Lark:
    """Terminals are regular expressions, which can be joined with & and negated with ~. Rules may be recursive."""

    def __init__(self) -> None:
        self._bodies: dict[str, str] = {}
        self._terminals: dict[str, str] = {}  # names, by body
        self._trials: dict[str, bool] = {}
        self._num_names = self._steps = 0

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise TooComplex("it takes too much work to compile. Use fewer or simpler choices, patterns or properties.")

    def name(self, prefix: str = "r") -> str:
        self._num_names += 1
        return f"{prefix}_{self._num_names}"

    def define(self, name: str, body: str) -> str:
        self.spend(10 + len(body) // _CHARS_PER_STEP)
        self._bodies[name.removesuffix("::_")] = f"{name}: {body}"
        return name

    def terminal(self, body: str) -> str:
        if body not in self._terminals:
            self._terminals[body] = body if _NAME.fullmatch(body) else self.define(self.name("T"), body)
        return self._terminals[body]

    def is_terminal(self, body: str) -> bool:
        return body.startswith("T") and _NAME.fullmatch(body) is not None

    def any_of(self, terminals: Iterable[str | None]) -> str | None:
        """None stands for a terminal that matches nothing."""
        body = " | ".join(filter(None, terminals))
        return self.terminal(body) if body else None

    def if_possible(self, body: str, *, is_rule: bool = False) -> str | None:
        """A terminal, unless no text matches it: the model would be led into a dead end."""
        from llguidance import LLTokenizer

        if is_rule and body not in self._terminals:
            self._terminals[body] = self.define(self.name(), body)
        name = self.terminal(body)
        if name not in self._trials:
            grammar = f"start: {name}\n{self.text(name)}"
            self.spend(_STEPS_PER_TRIAL + len(grammar) // _CHARS_PER_STEP)
            matcher = compiled(LLTokenizer("byte"), grammar)
            matcher.compute_bitmask()
            if error_of(matcher) not in ("", DEAD_END):
                self.spend(50 * _STEPS_PER_TRIAL)
                raise Unenforceable("a pattern, with its length limits, is too complex. Simplify it.")
            self._trials[name] = not matcher.is_error()
        return name if self._trials[name] else None

    def text(self, start: str) -> str:
        """The definitions that `start` needs."""
        lines, names = {}, _NAME.findall(start)
        while names:
            if (name := names.pop()) in self._bodies and name not in lines:
                lines[name] = self._bodies[name]
                names += _NAME.findall(lines[name])
        return "\n".join(lines.values())


def repeat(what: str, least: int, most: int | None) -> str:
    return '""' if most == 0 else f"{what}{{{least},{'' if most is None else most}}}"
