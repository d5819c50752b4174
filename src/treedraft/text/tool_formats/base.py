"""What the parser, the grammars and the history need to know of a way of writing calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from treedraft.text.parts import Parts
from treedraft.text.scanner import Scanner, Step
from treedraft.text.schema.rules import Writer

CALL, END_CALL = "<tool_call>", "</tool_call>"  # several formats share them


class ToolFormat(Protocol):
    name: str  # for --tool-call-parser
    aliases: Sequence[str]  # other engines' names
    title: str  # for messages
    markers: Sequence[str]  # they may be special tokens; the first opens a call
    call_start: str  # what follows that marker, and any space, in a real call
    needs_marker: bool  # if not, a call may start the answer without one, and a grammar allows only one call
    writer: type[Writer]  # of the rule for a call's arguments

    def fits(self, template: str) -> bool:
        """Whether a chat template, given as its source, asks for calls in this format."""

    def for_tools(self, functions: Sequence[Mapping[str, Any]]) -> "ToolFormat":
        """The format that parses calls to one request's tools, if that depends on them."""
        return self

    def parse(self, scanner: Scanner, parts: Parts) -> Step[None]:
        """Reads all of the reply that follows its reasoning."""

    def grammar(self, names: Mapping[str, Sequence[str]], marker: Callable[[str], str]) -> str:
        """The rule `block`, for all that follows a call's first marker.

        `names` has the tools by the rule for their arguments, and `marker` spells a marker in Lark.
        """

    def written(self, name: str, arguments: Mapping[str, Any] | str) -> str:
        """A call as the model would write it. `arguments` is a string if it is no JSON object."""
