"""Splitting a reply into reasoning, content and tool calls as it arrives."""

from treedraft.text.deltas import Delta
from treedraft.text.parts import Parts
from treedraft.text.scanner import Scanner, Step
from treedraft.text.style import DEFAULT_TAGS, ReasoningMode, ThinkTags
from treedraft.text.tool_formats.addressed import Addressed
from treedraft.text.tool_formats.base import ToolFormat


class MessageParser:
    """One reply's parser. The joined deltas do not depend on how the text was cut.

    Text counts as a call once it has shown a name and the start of its arguments, which then stream. What fails to get
    that far, and anything stray after it, is content. Only markup and the space around it are dropped, along with any
    calls beyond `max_calls`.

    With `reasoning="optional"` the reply may start by opening a think block; with "open" the prompt already did.
    `begun` is the start of a continued message. Its text is not given again, but its calls are, so that each is whole.
    `is_enforced` says that a grammar for the calls holds the rest, which lets no thought mention or draft one.
    """

    def __init__(
        self,
        tools: ToolFormat | None,
        reasoning: ReasoningMode,
        max_calls: int | None = None,
        begun: str = "",
        think: ThinkTags = DEFAULT_TAGS,
        is_enforced: bool = False,
    ) -> None:
        self._tools, self._scanner, self._parts = tools, Scanner(), Parts(tools is not None, max_calls)
        self._think, self._is_enforced = think, False
        self._steps = self._message(reasoning)
        self._scanner.add(begun)
        next(self._steps, None)
        self._parts.forget_prose(self._scanner.unread)
        self._is_enforced = is_enforced

    def feed(self, text: str) -> list[Delta]:
        self._scanner.add(text)
        return self._advance()

    def finish(self) -> list[Delta]:
        """Gives up what was held back in case it began a marker or a call."""
        self._scanner.end()
        return self._advance()

    def _advance(self) -> list[Delta]:
        next(self._steps, None)
        return self._parts.take()

    def _message(self, reasoning: ReasoningMode) -> Step[None]:
        scanner, parts = self._scanner, self._parts
        if messages := self._think.messages:
            own = self._tools if isinstance(self._tools, Addressed) else None
            yield from (own or messages).read(scanner, parts, reasoning, takes_calls=own is not None)
        else:
            yield from self._block_and_answer(reasoning)
        parts.end()

    def _block_and_answer(self, reasoning: ReasoningMode) -> Step[None]:
        scanner, parts = self._scanner, self._parts
        if reasoning != "none":
            yield from scanner.space(parts.hold)
            if (yield from scanner.accept(self._think.start.rstrip(), parts.hold)) or reasoning == "open":
                yield from self._reasoning()
        if self._tools is None:
            yield from scanner.until(parts.content)
        else:
            yield from self._tools.parse(scanner, parts)

    def _reasoning(self) -> Step[None]:
        scanner, parts, tools = self._scanner, self._parts, self._tools
        yield from scanner.space(parts.hold)
        parts.drop_markup()
        ends = [self._think.end, *markers_for(tools, "none")[:1]]
        while (yield from scanner.until(parts.reasoning, *ends)) not in (None, self._think.end):
            if tools is not None and (self._is_enforced or (yield from self._call_ends_thought(tools))):
                break
        yield from scanner.accept(self._think.end, parts.hold)
        parts.drop_markup()

    def _call_ends_thought(self, tools: ToolFormat) -> Step[bool]:
        """A thought may mention or draft a call. It is a real one if no closed thought and answer follow."""
        scanner = self._scanner
        call: list[str] = []
        closing: list[str] = []
        yield from scanner.accept(tools.markers[0], call.append)
        yield from scanner.space(call.append)
        if (yield from scanner.sees(tools.call_start)):
            yield from scanner.until(call.append, self._think.end)
            yield from scanner.accept(self._think.end, closing.append)
            yield from scanner.space(closing.append)
            if not (yield from scanner.peek()):
                scanner.put_back("".join(call))
                return True
        self._parts.reasoning("".join(call))
        scanner.put_back("".join(closing))
        return False


def markers_for(tools: ToolFormat | None, reasoning: ReasoningMode, think: ThinkTags = DEFAULT_TAGS) -> list[str]:
    """Those that a parser with these settings looks for."""
    of_calls = [] if tools is None else [*tools.markers]
    return of_calls if reasoning == "none" and not think.messages else [*of_calls, *think.markers]
