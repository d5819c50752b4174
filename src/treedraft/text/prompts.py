"""Turning what users give into token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

from treedraft import checks
from treedraft.errors import ContextLengthError, TreedraftError
from treedraft.text.history import normalised

Conversation = Sequence[Mapping[str, Any]]


class Encoder:
    def __init__(self, tokenizer: Any | None, name: str, vocab_size: int, max_model_len: int) -> None:
        self._tokenizer, self._name, self._vocab_size, self._max_model_len = tokenizer, name, vocab_size, max_model_len
        # No token is longer than this, which lets a huge text be refused without tokenising it.
        self._longest_token = max(map(len, tokenizer.get_vocab())) if tokenizer is not None else 0

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise TreedraftError(
                f"{self._name} has no tokenizer, so it works with token ids only. Add its tokenizer.json."
            )
        return self._tokenizer

    def prompt(self, prompt: Any) -> list[int]:
        """From text or token ids."""
        if isinstance(prompt, str):
            if not prompt:
                raise TreedraftError("The prompt is empty. Give at least one token.")
            return self._encode("prompt", prompt, add_special_tokens=True)
        if not isinstance(prompt, list | tuple):
            checks.refuse("A prompt", prompt, "a string or a list of token ids")
        return self._checked("prompt", prompt)

    def conversation(
        self, messages: Any, tools: Sequence[Any] | None, template_kwargs: Mapping[str, Any] | None
    ) -> list[int]:
        if not isinstance(template_kwargs, Mapping | None):
            checks.refuse("chat_template_kwargs", template_kwargs, "a mapping")
        tokenizer, settings = self.tokenizer, dict(template_kwargs or {})
        settings.setdefault("add_generation_prompt", not settings.get("continue_final_message"))
        template = settings.get("chat_template") or tokenizer.chat_template
        if template is None:
            raise TreedraftError(f"{self._name} has no chat template. Use generate, or an instruction-tuned model.")
        if not isinstance(settings.get("chat_template"), str | None):
            checks.refuse("chat_template", template, "a string")
        messages = normalised(messages, template)
        tools = tools or None  # given an empty list, Llama 3's template still asks for a call
        try:
            text = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **settings)
            if tools and text == tokenizer.apply_chat_template(messages, tokenize=False, **settings):
                raise ValueError("it has no place for tools")
        except Exception as error:  # a template can raise anything
            raise TreedraftError(f"The chat template of {self._name} refused the conversation: {error}") from error
        return self._encode("prompt", text, add_special_tokens=False)  # the template has put them in

    def prediction(self, prediction: str | Sequence[int]) -> list[int]:
        if isinstance(prediction, str):
            return self._encode("prediction", prediction, add_special_tokens=False)
        return self._checked("prediction", prediction) if prediction else []

    def token_id(self, name: str, token: Any) -> int:
        return checks.integer(name, token, 0, self._vocab_size - 1)

    def _encode(self, what: str, text: str, add_special_tokens: bool) -> list[int]:
        tokenizer = self.tokenizer
        if len(text) > self._longest_token * self._max_model_len:
            raise self._too_long(what, f"{len(text):,} characters")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise TreedraftError(
                f"The {what} is not valid Unicode at character {error.start}. Save it as UTF-8."
            ) from None
        return self._checked(what, tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _checked(self, what: str, tokens: Sequence[Any]) -> list[int]:
        if not tokens:
            raise TreedraftError(f"The {what} is empty. Give at least one token.")
        if len(tokens) >= self._max_model_len:
            raise self._too_long(what, f"{len(tokens):,} tokens")
        if all(type(token) is int and 0 <= token < self._vocab_size for token in tokens):
            return list(tokens)
        return [self.token_id(f"A {what}'s token id", token) for token in tokens]

    def _too_long(self, what: str, size: str) -> ContextLengthError:
        return ContextLengthError(
            f"The {what} has {size}, which leaves no room {'for output' if what == 'prompt' else 'for a prompt'} "
            f"within max_model_len={self._max_model_len:,} tokens. Shorten it, or raise max_model_len."
        )
