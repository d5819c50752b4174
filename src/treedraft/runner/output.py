"""What a step sends back to the host."""

from typing import NamedTuple

from torch import Tensor

from treedraft.completion import Logprobs
from treedraft.kernels.transfer import download
from treedraft.limits import MAX_DEPTH, MAX_PATH


class Scores(NamedTuple):
    """The result of `kernels.top_logprobs`."""

    ids: Tensor
    values: Tensor

    def downloaded(self) -> "Scores":
        return Scores(download(self.ids), download(self.values))

    def at(self, row: int, count: int) -> Logprobs:
        return dict(zip(self.ids[row, : 1 + count].tolist(), self.values[row, : 1 + count].tolist(), strict=True))


class RequestStep(NamedTuple):
    """One request's share of a step."""

    tokens: list[int]
    rows: list[int]  # that drew them
    num_drafts: int
    drafts_by_depth: bytes  # [MAX_DEPTH] from depth 1; bytes are cheap to slice and send, and MAX_NODES fits


class StepOutput(NamedTuple):
    report: Tensor  # as `Committed.report`
    scores: Scores | None

    def downloaded(self, with_scores: bool) -> "StepOutput":
        return StepOutput(download(self.report), self.scores.downloaded() if with_scores and self.scores else None)

    def gains(self) -> list[RequestStep]:
        report = self.report.numpy()
        by_depth = report[:, -MAX_DEPTH:].astype("uint8", order="C").view(f"V{MAX_DEPTH}")[:, 0].tolist()
        return [
            RequestStep(row[2 : 2 + row[0]], row[2 + MAX_PATH : 2 + MAX_PATH + row[0]], row[1] - 1, drafts)
            for row, drafts in zip(report[:, :-MAX_PATH].tolist(), by_depth, strict=True)
        ]
