"""Turning what users give into token ids."""

import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from treedraft.common import checks
from treedraft.errors import ContextLengthError, TreedraftError
from treedraft.text.message import markers_for
from treedraft.text.quoting import Quoter
from treedraft.text.style import ReasoningMode, Style, ThinkTags, reasoning_after
from treedraft.text.template import Rendering
from treedraft.text.tool_formats.base import ToolFormat
from treedraft.weights.tokenizer import Tokenizer

Conversation = Sequence[Mapping[str, Any]]

_SLICE = 2**16  # characters


class ChatPrompt(list[int]):
    """A conversation's token ids, and where they leave the reply."""

    reasoning: ReasoningMode  # as the prompt invites it, which is what a grammar allows
    expected_reasoning: ReasoningMode  # as the reply is read: a model may think though its prompt says not to
    think: ThinkTags
    begun: str  # what a continued message holds of its open thought, or else of its answer
    tools: Sequence[Any]
    tool_style: ToolFormat | None  # in which strict tools are enforced

    @property
    def markers(self) -> list[str]:
        """Those that a reply cannot be read without, and so stay in its text even if they are special tokens."""
        style = self.tool_style if self.tools and self.tool_style and self.tool_style.needs_marker else None
        return markers_for(style, self.expected_reasoning, self.think)


class Encoder:
    def __init__(self, tokenizer: Tokenizer | None, name: str, vocab_size: int, max_model_len: int) -> None:
        self._tokenizer, self._name, self._vocab_size, self._max_model_len = tokenizer, name, vocab_size, max_model_len
        # No token is longer than this, which lets a huge text be refused without tokenising it.
        self._longest_token = max(map(len, tokenizer.get_vocab())) if tokenizer is not None else 0

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise TreedraftError(
                f"{self._name} has no tokenizer, so it works with token ids only. Add its tokenizer.json."
            )
        return self._tokenizer

    def prompt(self, prompt: Any, add_special_tokens: bool = True) -> list[int]:
        """From text or token ids."""
        if isinstance(prompt, str):
            if not prompt:
                raise TreedraftError("The prompt is empty. Give at least one token.")
            return self._encode("prompt", prompt, add_special_tokens)
        if not isinstance(prompt, list | tuple):
            checks.refuse("A prompt", prompt, "a string or a list of token ids")
        return self._checked("prompt", prompt)

    def conversation(
        self,
        messages: Any,
        tools: Sequence[Any] | None,
        template_kwargs: Mapping[str, Any] | None,
        *,
        add_special_tokens: bool = False,
        style: Style | None = None,
    ) -> ChatPrompt:
        """`style` overrules the template on how the model writes calls and reasoning."""
        try:
            rendering = Rendering(
                self.tokenizer, self._name, messages, tools, template_kwargs, style, self._max_model_len
            )
            self._check_text("prompt", rendering.text)
            marked = rendering.marked(self._quoter)
        except RecursionError:
            raise TreedraftError("The conversation or its tools are nested too deeply. Flatten them.") from None
        tokens = self._tokenise(rendering.text) if marked is None else self._quoter.encode(marked)
        prompt = ChatPrompt(self._checked("prompt", self._with_special(tokens) if add_special_tokens else tokens))
        prompt.begun, prompt.tools, prompt.tool_style = rendering.begun, rendering.tools, rendering.style.tools
        prompt.think = rendering.style.think
        prompt.reasoning = prompt.expected_reasoning = "none"
        if rendering.is_thinking:
            prompt.reasoning = prompt.expected_reasoning = "open"
        elif rendering.style.reasoning and not prompt.begun:
            mode = reasoning_after(prompt, self.tokenizer, prompt.think)
            prompt.expected_reasoning = "optional" if mode == "none" and not prompt.think.messages else mode
            prompt.reasoning = mode if rendering.knows_thoughts else prompt.expected_reasoning
        return prompt

    def prediction(self, prediction: str | Sequence[int]) -> list[int]:
        if isinstance(prediction, str):
            return self._encode("prediction", prediction, add_special_tokens=False)
        return self._checked("prediction", prediction) if prediction else []

    def token_id(self, name: str, token: Any) -> int:
        return checks.integer(name, token, 0, self._vocab_size - 1)

    @cached_property
    def _quoter(self) -> Quoter:
        return Quoter(self.tokenizer)

    @cached_property
    def _surroundings(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before and after a text: for most, a BOS or nothing."""
        probe = self.tokenizer("a", return_special_tokens_mask=True)
        tokens, is_added = probe["input_ids"], probe["special_tokens_mask"]
        start = is_added.index(0) if 0 in is_added else len(tokens)
        return tokens[:start], tokens[start + is_added.count(0) :]

    def _with_special(self, tokens: list[int]) -> list[int]:
        before, after = self._surroundings
        return (tokens if tokens[: len(before)] == before else before + tokens) + after

    def _encode(self, what: str, text: str, add_special_tokens: bool) -> list[int]:
        self._check_text(what, text)
        tokens = self._tokenise(text)
        return self._checked(what, self._with_special(tokens) if add_special_tokens else tokens)

    def _tokenise(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _check_text(self, what: str, text: str) -> None:
        """Tokenising takes over 100 bytes a character, so a text that may be far too long is counted in slices."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise TreedraftError(
                f"The {what} is not valid Unicode at character {error.start}. Save it as UTF-8."
            ) from None
        is_too_long = self._tokenizer is not None and len(text) > self._longest_token * self._max_model_len
        if not is_too_long and len(text) > max(8 * self._max_model_len, _SLICE):
            counts = (len(self._tokenise(text[start : start + _SLICE])) for start in range(0, len(text), _SLICE))
            is_too_long = any(count > 2 * self._max_model_len for count in itertools.accumulate(counts))
        if is_too_long:
            raise self._too_long(what, f"{len(text):,} characters")

    def _checked(self, what: str, tokens: Sequence[Any]) -> list[int]:
        if not tokens:
            raise TreedraftError(f"The {what} is empty. Give at least one token.")
        if len(tokens) >= self._max_model_len:
            raise self._too_long(what, f"{len(tokens):,} tokens")
        if set(map(type, tokens)) == {int} and min(tokens) >= 0 and max(tokens) < self._vocab_size:
            return list(tokens)
        return [self.token_id(f"A {what}'s token id", token) for token in tokens]

    def _too_long(self, what: str, size: str) -> ContextLengthError:
        return ContextLengthError(
            f"The {what} has {size}, which leaves no room {'for output' if what == 'prompt' else 'for a prompt'} "
            f"within max_model_len={self._max_model_len:,} tokens. Shorten it, or raise max_model_len."
        )
