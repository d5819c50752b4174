from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "abort"]
Logprobs = dict[int, float]
"""The raw model's logprobs at one position, by token id: the actual token first, then the likeliest in order."""


@dataclass
class Speculation:
    """What drafting did for one request."""

    drafted: int = 0
    """Drafts that the target verified."""
    accepted_per_round: list[int] = field(default_factory=list)
    """Drafts that became output, for each round after prefill."""

    @property
    def accepted(self) -> int:
        return sum(self.accepted_per_round)


@dataclass
class Completion:
    """One sample for one prompt."""

    text: str
    """Ends before any stop string or stop token."""
    token_ids: list[int]
    """Includes the stop token, or the token that completed a stop string."""
    finish_reason: FinishReason
    logprobs: list[Logprobs] | None
    prompt_logprobs: list[Logprobs | None] | None
    """One entry for each prompt token; the first is None."""
    seed: int
    cached_tokens: int
    """Prompt tokens found in the prefix cache."""
    speculation: Speculation
    error: str | None = None
    """Why the finish reason is "abort", if a grammar or the model failed while running."""
