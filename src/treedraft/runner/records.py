"""What the host tells the runner, as plain data that can be sent to every rank, and what a step sends back."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from treedraft.common.constants import MAX_DEPTH, MAX_PATH, SCRATCH_SLOT
from treedraft.completion import Logprobs
from treedraft.kernels.rows import Segment
from treedraft.kernels.transfer import download
from treedraft.params import SamplingParams


class NewRequest(NamedTuple):
    slot: int
    tokens: Sequence[int]  # the prompt, and any output from before a preemption
    num_prompt: int
    end: int
    params: SamplingParams
    seed: int = 0
    stop_ids: Collection[int] = ()
    prediction: Sequence[int] = ()
    has_grammar: bool = False
    scope: int = 0  # as in `Allocation`
    state: int = 0  # of the recurrent layers
    snapshot: int = 0  # that the state starts from, if any


class PageEdit(NamedTuple):
    """A slot's page table, from entry `first` on."""

    slot: int
    first: int
    pages: Sequence[int]
    snapshots: Mapping[int, int] = {}  # newly planned, by page
    window: tuple[int, Sequence[int]] | None = None  # `first` and `pages` for layers with a window, if they differ


class Decode(NamedTuple):
    """One request's part in a round."""

    slot: int
    drafter_bits: int
    temperature_bin: int
    capacity: int  # tokens that its pages hold; 0 for padding
    max_nodes: int


PADDING = Decode(SCRATCH_SLOT, 0, 0, 0, 0)


class PromptChunk(NamedTuple):
    segment: Segment
    num_logprobs: int | None = None  # if the tokens that follow its rows are to be scored


class Scores(NamedTuple):
    """The result of `kernels.top_logprobs`."""

    ids: Tensor
    values: Tensor

    def downloaded(self) -> "Scores":
        return Scores(download(self.ids), download(self.values))

    def at(self, row: int, count: int) -> Logprobs:
        return dict(zip(self.ids[row, : 1 + count].tolist(), self.values[row, : 1 + count].tolist(), strict=True))


class PromptScores(NamedTuple):
    """Logprobs on their way to the host, for the prompt of one chunk from position `first` on."""

    chunk: int
    first: int
    scores: Scores


class RequestStep(NamedTuple):
    """One request's share of a step.

    It holds tuples, which Python recycles. With lists, every large step would set the garbage collector off, and those
    that it found alive would add up to a full collection.
    """

    tokens: tuple[int, ...]
    rows: tuple[int, ...]  # that drew them
    num_drafts: int
    drafts_by_depth: bytes  # [MAX_DEPTH] from depth 1; bytes are cheap to slice and send, and MAX_NODES fits


class StepOutput(NamedTuple):
    report: Tensor | None  # as `Committed.report`; None if the pass held only prompts
    scores: Scores | None
    prompt_scores: Sequence[PromptScores] = ()

    def downloaded(self, with_scores: bool) -> "StepOutput":
        if self.report is None or self.scores is None:
            return self
        return StepOutput(download(self.report), self.scores.downloaded() if with_scores else None, self.prompt_scores)

    def requests(self) -> list[RequestStep]:
        if self.report is None:
            return []
        report = self.report.numpy()
        by_depth = report[:, -MAX_DEPTH:].astype("uint8", order="C").view(f"V{MAX_DEPTH}")[:, 0].tolist()
        rows = zip(*report[:, :-MAX_PATH].T.tolist(), strict=True)
        return [
            RequestStep(row[2 : 2 + row[0]], row[2 + MAX_PATH : 2 + MAX_PATH + row[0]], row[1] - 1, drafts)
            for row, drafts in zip(rows, by_depth, strict=True)
        ]
