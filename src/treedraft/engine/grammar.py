"""Following a grammar along a request's output and through its trees. llguidance is imported at first use."""

import contextlib
import re
import textwrap
import threading
import weakref
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

from treedraft.errors import TreedraftError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_LONGEST_ERROR = 400  # characters
_QUOTATION = re.compile(r"^at \d+\(\d+\): |\n *\d+ \| .*|<non-verbose/>", re.DOTALL)  # of Lark that no user wrote
_DEAD_END = "no text can complete it"
_OWN_FAILURES = "Parser Error", "NoExtensionBias"  # any other may have broken the lexer, which copies share
_WRITTEN = "// after the tokens "  # a last line, which Lark takes for a comment
_STACK_BYTES = 2**29  # several times what the longest chain of $refs needs; touched only as it is used

# One takes about a second to build, so the engine shares it with whoever makes the grammars.
_tries: "weakref.WeakKeyDictionary[Any, dict[tuple[int, frozenset[int]], LLTokenizer]]" = weakref.WeakKeyDictionary()
_building, _sizing_stack = threading.Lock(), threading.Lock()


class Vocabulary:
    """A model's tokens as llguidance sees them. Ids past the tokenizer's have no text, and no grammar allows them."""

    def __init__(self, tokenizer: Any | None, size: int, eos_ids: Collection[int]) -> None:
        self.size, self.eos_ids, self._tokenizer = size, frozenset(eos_ids), tokenizer

    @property
    def trie(self) -> "LLTokenizer":
        from llguidance.hf import from_tokenizer

        if self._tokenizer is None or not self.eos_ids:
            lacking = "tokenizer" if self._tokenizer is None else "end-of-sequence token"
            raise TreedraftError(f"This model has no {lacking}, which structured output needs. Add one to its files.")
        with _building:
            tries, key = _tries.setdefault(self._tokenizer, {}), (self.size, self.eos_ids)
            if key not in tries:
                size = max(self.size, 1 + max(self._tokenizer.get_vocab().values()))
                try:
                    tries[key] = from_tokenizer(self._tokenizer, size, sorted(self.eos_ids))
                except ValueError as error:
                    raise TreedraftError(f"Structured output cannot use this model's tokenizer: {error}") from None
            return tries[key]

    def warm_up(self) -> None:
        """Builds the trie, for which the first grammar would wait. A model that has none says so when it is asked."""
        with contextlib.suppress(TreedraftError):
            _ = self.trie

    def matcher(self, grammar: str) -> "LLMatcher":
        """Compiles in a thread of its own: llguidance recurses along $refs, and can overflow an ordinary stack."""
        from llguidance import LLMatcher, LLParserLimits

        trie, limits = self.trie, LLParserLimits(verbose_errors=False)
        with ThreadPoolExecutor(1) as compiler:
            with _sizing_stack:
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    compiling = compiler.submit(LLMatcher, trie, grammar, log_level=0, limits=limits)
                finally:
                    threading.stack_size(usual)
            matcher = compiling.result()
        if (last_line := grammar.rpartition("\n")[2]).startswith(_WRITTEN):
            matcher.consume_tokens([int(token) for token in last_line.removeprefix(_WRITTEN).split()])
        return matcher

    def mask_of(self, tokens: Collection[int]) -> np.ndarray:
        """A mask is uint32 [V / 32, rounded up], with token t at bit t % 32 of word t // 32."""
        bits = np.zeros(-(-self.size // 32) * 32, bool)
        bits[list(tokens)] = True
        return np.packbits(bits, bitorder="little").view(np.uint32)


class GrammarState:
    """A request's place in its grammar. Once it has an `error`, it takes no more tokens.

    Each compiles the grammar for itself: copies of a matcher share a lexer, so one request could break another's.
    """

    def __init__(self, vocabulary: Vocabulary, grammar: str, output: Sequence[int], stop_ids: frozenset[int]) -> None:
        self.error: str | None = None
        self.takes_drafts = True
        self._vocabulary, self._grammar, self._output, self._stop_ids = vocabulary, grammar, list(output), stop_ids
        self._stops, self._text = vocabulary.mask_of(stop_ids), ~vocabulary.mask_of(vocabulary.eos_ids)
        self._text[-1] &= 2**32 - 1 >> -vocabulary.size % 32  # the tokenizer may have more ids than the model
        self._restart()

    def take(self, token: int) -> bool:
        """Moves past an output token, and returns whether the grammar allows it."""
        if self.error is None and not (token in self._stop_ids and self._matcher.is_accepting()):
            self._output.append(token)
            if not self._matcher.consume_token(token):
                self._fail()
        return self.error is None

    def masks(self, tokens: Sequence[int], parents: Sequence[int]) -> dict[int, np.ndarray] | None:
        """What may follow each node of a tree, by node; the arguments are as in `Trees`.

        A node that no allowed draw leads to gets no mask. Returns None if a draft broke the matcher: plain decoding
        might never have gone there, so the request goes on, without drafts.
        """
        if self.error is not None or (root := self._mask(self._matcher)) is None:
            self._fail()
            return {}
        # Copies cost less than masks do, and each has the very history that plain decoding would give it.
        matchers, masks = {0: self._matcher}, {0: root}
        for node in range(1, len(tokens)):
            token, parent = tokens[node], parents[node]
            if parent in masks and masks[parent][token // 32] >> token % 32 & 1 and token not in self._stop_ids:
                matcher = matchers[node] = matchers[parent].deep_copy()
                if not matcher.consume_token(token) or (mask := self._mask(matcher)) is None:
                    self.takes_drafts = False
                    if matcher.is_error() and not matcher.get_error().startswith(_OWN_FAILURES):
                        self._restart()
                    return None
                masks[node] = mask
        return masks

    def _mask(self, matcher: "LLMatcher") -> np.ndarray | None:
        """None at a dead end. Stop tokens are added exactly where the text is complete."""
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint32, len(self._text)) & self._text
        if matcher.is_accepting():
            mask |= self._stops
        return mask if mask.any() and not matcher.is_error() else None

    def _restart(self) -> None:
        self._matcher = self._vocabulary.matcher(self._grammar)
        if self._output:
            self._matcher.consume_tokens(self._output)

    def _fail(self) -> None:
        reason = error_of(self._matcher) or _DEAD_END
        self.error = self.error or f"The grammar failed while generating: {reason}"


def after(grammar: str, tokens: Sequence[int]) -> str:
    """The grammar of what may follow `tokens`."""
    return f"{grammar}\n{_WRITTEN}{' '.join(map(str, tokens))}"


def error_of(matcher: "LLMatcher") -> str:
    """On one line; empty if there is none."""
    error = _QUOTATION.sub("", matcher.get_error()).replace("NoExtensionBias", _DEAD_END)
    return textwrap.shorten(error, _LONGEST_ERROR, placeholder=" ...")
