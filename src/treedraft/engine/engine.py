from collections.abc import Sequence
from dataclasses import dataclass

import torch

from treedraft.drafters.base import Drafter
from treedraft.engine.backlog import in_passes, note_drafted, plan_catch_up
from treedraft.engine.outcome import Gain, Outcome
from treedraft.engine.planner import Plan, Planner
from treedraft.engine.prefill import Prefill, PromptScores
from treedraft.engine.request import Request
from treedraft.engine.round import Round
from treedraft.engine.scheduler import Scheduler, Seat
from treedraft.engine.slots import Slots
from treedraft.kernels.rows import run_rows
from treedraft.models.decoder import Decoder


@dataclass
class _Step:
    """A launched prefill or round, whose results the host has not read."""

    seats: Sequence[Seat]  # those that gain tokens, in the outcome's order
    outcome: Outcome | None
    plan: Plan | None = None  # None for a prefill
    prompt_scores: Sequence[PromptScores] = ()
    done: torch.cuda.Event | None = None


@dataclass(eq=False)
class Engine:
    """Runs requests a step at a time. On a GPU it launches each step before it reads the one before."""

    target: Decoder
    drafter: Drafter | None
    slots: Slots
    scheduler: Scheduler
    planner: Planner
    prefill: Prefill
    round: Round
    max_model_len: int
    max_batch_tokens: int
    overlap: bool
    _in_flight: _Step | None = None
    _prefilled_last: bool = False

    def add(self, request: Request) -> None:
        self.scheduler.waiting.append(request)

    def abort(self, request: Request) -> None:
        if request.finish_reason is None:
            request.finish_reason = "abort"
            self.scheduler.remove(request)

    def step(self) -> None:
        """Advances the requests. If it is interrupted or fails, they are all aborted and the engine is as new."""
        device = self.slots.device
        try:
            with torch.inference_mode(), torch.cuda.device(device if device.type == "cuda" else -1):
                step = self._launch()
                if step and device.type == "cuda":
                    step.done = torch.cuda.Event()
                    step.done.record()
                if self.overlap:
                    step, self._in_flight = self._in_flight, step
                if step:
                    self._read(step)
        except BaseException:
            # The prefix cache goes too: it may list pages whose pass never ran.
            broken, self.scheduler, self._in_flight = self.scheduler, self.scheduler.emptied(), None
            for request in [*broken.waiting, *(seat.request for seat in broken.running)]:
                request.finish_reason, request.residence = request.finish_reason or "abort", None
            raise

    def _launch(self) -> _Step | None:
        """Prefills and rounds take turns, so that neither starves the other."""
        if self._prefilled_last:
            step = self._launch_round() or self._launch_prefill()
        else:
            step = self._launch_prefill() or self._launch_round()
        self._prefilled_last = step is not None and step.plan is None
        return step

    def _launch_prefill(self) -> _Step | None:
        if not (chunks := self.scheduler.next_prefill()):
            return None
        outcome, prompt_scores = self.prefill.launch(chunks)
        seats = [chunk.seat for chunk in chunks if chunk.draws_token]
        return _Step(seats, outcome and outcome.downloaded(_want_logprobs(seats)), prompt_scores=prompt_scores)

    def _launch_round(self) -> _Step | None:
        if not (seats := self.scheduler.next_round()):
            return None
        speculating = [seat for seat in seats if seat.request.params.speculate]
        plan = self.planner.plan(len(seats), bool(speculating))
        for seat in speculating if plan.shape else ():
            self.scheduler.reserve(seat, plan.room)
        for seat in seats:
            self.slots.list_pages(seat)
        outcome = self.round.launch(seats, plan, self._catch_up(speculating, plan))
        for request, residence in seats:
            residence.is_drafting = plan.shape is not None and request.params.speculate
            residence.unread += _most_gained(request, plan)
        return _Step(seats, outcome.downloaded(_want_logprobs(seats)), plan)

    def _catch_up(self, seats: Sequence[Seat], plan: Plan) -> int:
        """Returns how many tokens of a request the drafter may still not have read."""
        if not (plan.shape and self.drafter and self.drafter.reads_text):
            return 1
        runs, num_fresh = plan_catch_up(seats, self.scheduler.pool, plan.shape.depth + 1)
        for batch in in_passes(runs, self.max_batch_tokens):
            self.drafter.catch_up(run_rows(self.slots.sequences, batch))
        return num_fresh

    def _read(self, step: _Step) -> None:
        if step.done is not None:
            step.done.synchronize()  # the one place where the host waits
        for seat, first, scores in step.prompt_scores:
            if seat.is_current:
                count = seat.request.params.prompt_logprobs or 0
                seat.request.prompt_logprobs[first:] = [scores.at(row, count) for row in range(len(scores.ids))]
        if step.outcome is not None:
            for seat, gain in zip(step.seats, step.outcome.gains(), strict=False):  # the rest is padding
                if seat.is_current:
                    self._deliver(seat, gain, step.outcome, step.plan)

    def _deliver(self, seat: Seat, gain: Gain, outcome: Outcome, plan: Plan | None) -> None:
        request, residence = seat
        before, wanted = len(request.tokens), request.params.logprobs
        for token, row in zip(gain.tokens, gain.rows, strict=True):
            request.append(token, outcome.scores.at(row, wanted) if outcome.scores and wanted is not None else None)
            if request.finish_reason:
                break
        if plan is not None:
            request.speculation.drafted += gain.num_drafts
            request.speculation.accepted_per_round.append(min(len(gain.tokens) - 1, len(request.tokens) - before))
            if plan.shape and request.params.speculate:
                note_drafted(residence, self.scheduler.pool, residence.length + 1)
            residence.length = min(residence.length + len(gain.tokens), request.end - 1)
            residence.unread -= _most_gained(request, plan)
            self.scheduler.publish(seat)
        if request.finish_reason:
            self.scheduler.remove(request)


def _most_gained(request: Request, plan: Plan) -> int:
    return plan.shape.depth + 1 if plan.shape and request.params.speculate else 1


def _want_logprobs(seats: Sequence[Seat]) -> bool:
    return any(seat.request.params.logprobs is not None for seat in seats)
