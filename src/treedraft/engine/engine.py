import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakSet

import torch

from treedraft.distributed.driver import Driver
from treedraft.engine.draft_lag import backlog, in_passes, note_drafted, plan_catch_up
from treedraft.engine.grammar import Vocabulary
from treedraft.engine.observer import Observer
from treedraft.engine.request import Request
from treedraft.engine.scheduler import ScheduledRequest, Scheduler
from treedraft.kernels.rows import Segment
from treedraft.kernels.tables import Trees
from treedraft.kernels.transfer import working_on
from treedraft.models.decoder import Decoder
from treedraft.planner.feedback import SAMPLE, DraftFeedback
from treedraft.planner.plan import BatchStats, Plan, Planner, Timing
from treedraft.runner.output import RequestStep, StepOutput
from treedraft.runner.prefill import Prefill, PromptScores
from treedraft.runner.round import Launched, Round
from treedraft.runner.slots import Slots
from treedraft.runner.stopwatch import Stopwatch


@dataclass
class _Step:
    """A launched prefill or round, whose results the host has not read."""

    seats: Sequence[ScheduledRequest]  # those that gain tokens, in the outcome's order
    outcome: StepOutput | None
    done: torch.cuda.Event | None = None
    # Of a prefill:
    prompt_scores: Sequence[PromptScores] = ()
    # Of a round:
    plan: Plan | None = None
    masks: Sequence[int] = ()
    launched: Launched | None = None
    catch_up: Stopwatch | None = None
    snapshot: Sequence[Trees] = ()  # for the observer


@dataclass(eq=False)
class Engine:
    """Runs requests a step at a time. On a GPU it launches each step before it reads the one before."""

    target: Decoder
    slots: Slots
    scheduler: Scheduler
    planner: Planner
    prefill: Prefill
    round: Round
    vocabulary: Vocabulary
    max_model_len: int
    max_batch_tokens: int
    overlap: bool
    driver: Driver | None = None  # of the other ranks
    latest_plan: Plan | None = None  # of the last round that was read
    observer: Observer | None = None  # change it only while no step is in flight
    _requests: WeakSet[Request] = field(default_factory=WeakSet)
    _in_flight: _Step | None = None
    _prefilled_last: bool = False
    _random: random.Random = field(default_factory=lambda: random.Random(0))

    def add(self, request: Request) -> None:
        self._requests.add(request)
        self.scheduler.waiting.append(request)

    def abort(self, request: Request) -> None:
        if request.finish_reason is None:
            request.finish_reason, request.cursor = "abort", None
            self.scheduler.remove(request)

    def abort_all(self) -> None:
        """Trusts none of the scheduler's state, not even the prefix cache: it may list pages whose pass never ran."""
        self.scheduler, self._in_flight = self.scheduler.emptied(), None
        for request in list(self._requests):
            if self.driver and request.finish_reason is None:
                request.error = self.driver.loss
            request.finish_reason, request.allocation, request.cursor = request.finish_reason or "abort", None, None

    def close(self) -> None:
        self.abort_all()
        if self.driver:
            dismiss(self.driver, self.round)

    def step(self) -> None:
        """Advances the requests. If it is interrupted or fails, they are all aborted and the engine is as new."""
        device = self.slots.device
        try:
            with working_on(device):
                step = self._launch()
                if step and device.type == "cuda":
                    step.done = torch.cuda.Event()
                    step.done.record()
                if self.overlap:
                    step, self._in_flight = self._in_flight, step
                if step:
                    self._read(step)
        except BaseException:
            self.abort_all()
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
        for request, allocation in (chunk.seat for chunk in chunks if chunk.is_first):
            allocation.cursor = request.compile_grammar(self.vocabulary)
        outcome, prompt_scores = self.prefill.launch(chunks)
        seats = [chunk.seat for chunk in chunks if chunk.draws_token]
        return _Step(seats, outcome and outcome.downloaded(_want_logprobs(seats)), prompt_scores=prompt_scores)

    def _launch_round(self) -> _Step | None:
        if self._in_flight and any(seat.is_current and seat.allocation.cursor for seat in self._in_flight.seats):
            step, self._in_flight = self._in_flight, None
            self._read(step)  # a grammar's masks depend on every token so far
        if not (seats := self.scheduler.next_round()):
            return None
        drafting, plan = self.round.drafting, self.planner.plan(self._load(seats))
        # The planner learns from the first requests, so they are a fair sample; for probes, the same ones each time.
        if len(seats) > SAMPLE and plan.depth and not plan.is_probe and self.planner.curves is not None:
            self._random.shuffle(seats)
        seats.sort(key=lambda seat: not seat.request.params.speculate)
        masks, room = drafting.masks(seats, plan), drafting.room(plan)
        for seat, mask in zip(seats, masks, strict=True):
            if mask:
                self.scheduler.reserve(seat, room)
            self.slots.list_pages(seat)

        readers = [seat for seat, mask in zip(seats, masks, strict=True) if mask & drafting.reading]
        runs, num_fresh = plan_catch_up(readers, self.scheduler.pool, plan.depth + 1)
        catch_up = self._catch_up(runs) if runs else None

        launched = self.round.launch(seats, masks, plan, num_fresh)
        plan = launched.plan
        for seat, mask in zip(seats, masks, strict=True):
            seat.allocation.is_drafting = bool(mask & drafting.reading)
            seat.allocation.unread += _most_gained(mask, plan)
        return _Step(
            seats,
            launched.outcome.downloaded(_want_logprobs(seats)),
            plan=plan,
            masks=masks,
            launched=launched,
            catch_up=catch_up,
            snapshot=self.observer.snapshot(drafting, plan) if self.observer else (),
        )

    def _catch_up(self, runs: Sequence[Segment]) -> Stopwatch:
        stopwatch = Stopwatch(self.slots.device)
        for batch in in_passes(runs, self.max_batch_tokens):
            self.round.catch_up(batch)
        stopwatch.lap()
        return stopwatch

    def _load(self, seats: Sequence[ScheduledRequest]) -> BatchStats:
        speculating = [seat for seat in seats if seat.request.params.speculate]
        return BatchStats(
            num_requests=len(seats),
            num_speculating=len(speculating),
            has_predictions=any(seat.request.prediction for seat in speculating),
            context=sum(seat.allocation.length for seat in seats),
            matching=self.round.drafting.matching(speculating) if speculating and self.planner.wants_matching else 0,
            backlog=backlog(speculating) if self.round.drafting.reading else 0,
        )

    def _read(self, step: _Step) -> None:
        if step.done is not None:
            step.done.synchronize()  # the one place where the host waits, but for the trees under a grammar
        if self.driver:
            self.driver.check()  # an aborted collective ends as if it had worked
        for seat, first, scores in step.prompt_scores:
            if seat.is_current:
                count = seat.request.params.prompt_logprobs or 0
                seat.request.prompt_logprobs[first:] = [scores.at(row, count) for row in range(len(scores.ids))]
        if step.outcome is None:
            return
        self.latest_plan = step.plan or self.latest_plan
        gains = step.outcome.gains()[: len(step.seats)]  # the rest is padding
        if self.observer and step.plan and step.launched:
            shares = list(zip(step.seats, step.masks, gains, strict=True))
            self.observer.record(step.plan, _timing(step, step.plan, step.launched, gains), shares, step.snapshot)
        for index, (seat, gain) in enumerate(zip(step.seats, gains, strict=True)):
            if seat.is_current:
                num_delivered = _deliver(seat.request, gain, step.outcome)
                if step.plan:
                    self._advance(seat, gain, num_delivered, step.masks[index], step.plan)
                if seat.request.finish_reason:
                    self.scheduler.remove(seat.request)
        if step.plan and step.launched and self.planner.curves is not None:
            self._report(step, step.plan, step.launched, gains)

    def _advance(self, seat: ScheduledRequest, gain: RequestStep, num_delivered: int, mask: int, plan: Plan) -> None:
        """Brings the host's view of a request up to the end of a round."""
        request, allocation = seat
        request.speculation.drafted += gain.num_drafts
        request.speculation.delivered += num_delivered
        request.drafts_by_depth = gain.drafts_by_depth
        request.speculation.accepted_per_round.append(min(len(gain.tokens) - 1, num_delivered))
        if mask & self.round.drafting.reading:
            note_drafted(allocation, self.scheduler.pool, allocation.length + 1)
        allocation.length = min(allocation.length + len(gain.tokens), request.end - 1)
        allocation.unread -= _most_gained(mask, plan)
        self.scheduler.publish(seat)

    def _report(self, step: _Step, plan: Plan, launched: Launched, gains: Sequence[RequestStep]) -> None:
        feedback = None
        if launched.candidates is not None:
            requests, gained = [seat.request for seat in step.seats[:SAMPLE]], [gain.tokens for gain in gains[:SAMPLE]]
            feedback = DraftFeedback.gather(launched.candidates, step.masks[:SAMPLE], requests, gained)
        self.planner.observe(plan, _timing(step, plan, launched, gains), feedback)


def _timing(step: _Step, plan: Plan, launched: Launched, gains: Sequence[RequestStep]) -> Timing:
    num_rows = plan.num_rows or sum(1 + gain.num_drafts for gain in gains)
    catch_up = step.catch_up.seconds(0) if step.catch_up else 0.0
    return Timing(launched.stopwatch.seconds(0), launched.stopwatch.seconds(1), num_rows, catch_up)


def dismiss(driver: Driver, round_: Round) -> None:
    """Ends the other ranks, once the passes that need them have run."""
    try:
        if round_.inputs.slots.is_cuda:
            torch.cuda.synchronize(round_.inputs.slots.device)
    finally:
        round_.graphs = None
        driver.close()


def _deliver(request: Request, gain: RequestStep, outcome: StepOutput) -> int:
    """Appends the gained tokens until the request ends, and returns how many that was."""
    before, wanted = len(request.tokens), request.params.logprobs
    for token, row in zip(gain.tokens, gain.rows, strict=True):
        request.append(token, outcome.scores.at(row, wanted) if outcome.scores and wanted is not None else None)
        if request.finish_reason:
            break
    return len(request.tokens) - before


def _most_gained(mask: int, plan: Plan) -> int:
    return plan.depth + 1 if mask else 1


def _want_logprobs(seats: Sequence[ScheduledRequest]) -> bool:
    return any(seat.request.params.logprobs is not None for seat in seats)
