"""The loop: schedule, plan, draft, add prompts, verify; then read what the step before it gained."""

import functools
import math
import os
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from weakref import WeakSet

from treedraft.common import checks
from treedraft.common.constants import SAMPLE
from treedraft.engine.draft_lag import draft_lag, in_passes, note_drafted, plan_draft_prefill
from treedraft.engine.grammar import Vocabulary
from treedraft.engine.observer import Observer
from treedraft.engine.request import PrefillResult, Request, RequestUpdate
from treedraft.engine.scheduler import ScheduledRequest, Scheduler
from treedraft.engine.step import Step
from treedraft.errors import TreedraftError
from treedraft.kernels.transfer import working_on
from treedraft.planner.chunking import PrefillCosts
from treedraft.planner.feedback import DraftFeedback, token_worths
from treedraft.planner.plan import BatchStats, Plan, Planner, Timing
from treedraft.runner.records import RequestStep
from treedraft.runner.runner import Runner, most_fresh
from treedraft.runner.stopwatch import Stopwatch
from treedraft.runner.upkeep import Upkeep
from treedraft.weights.update import NamedTensors


@dataclass(eq=False)
class Engine:
    """Runs requests a step at a time. On a GPU it launches each step before it reads the one before."""

    runner: Runner
    upkeep: Upkeep
    scheduler: Scheduler
    planner: Planner
    prefill_costs: PrefillCosts | None  # without them, prompts fill `max_batch_tokens` whoever is decoding
    vocabulary: Vocabulary
    max_model_len: int
    max_batch_tokens: int
    overlap: bool
    drafter_names: Sequence[str] = ()  # in the order of their bits, with `draft="auto"` settled
    latest_plan: Plan | None = None  # of the last round that was read
    observer: Observer | None = None  # change it only while no step is in flight
    _requests: WeakSet[Request] = field(default_factory=WeakSet)
    _in_flight: Step | None = None
    _random: random.Random = field(default_factory=lambda: random.Random(0))

    def add(self, request: Request) -> None:
        request.compile_grammar(self.vocabulary)
        self._requests.add(request)
        self.scheduler.add(request)

    def abort(self, request: Request) -> None:
        if request.finish_reason is None:
            request.finish_reason, request.grammar_state = "abort", None
            self.scheduler.remove(request)

    def abort_all(self) -> None:
        """Trusts none of the scheduler's state, not even the prefix cache: it may list pages whose pass never ran."""
        self.scheduler, self._in_flight = self.scheduler.emptied(), None
        for request in list(self._requests):
            if self.runner.driver and request.finish_reason is None:
                request.error = self.runner.driver.loss
            request.finish_reason = request.finish_reason or "abort"
            request.allocation = request.grammar_state = None

    def reset_prefix_cache(self) -> None:
        """Running requests start again, as if preempted, and whatever is in flight is dropped."""
        old, self.scheduler, self._in_flight = self.scheduler, self.scheduler.emptied(), None
        self.scheduler.num_preemptions = old.num_preemptions
        for request in [*(each.request for each in old.running), *old.waiting]:
            request.allocation = None
            self.scheduler.add(request)

    def update_weights(self, weights: NamedTensors | str | os.PathLike[str], drafter: str | None = None) -> None:
        with working_on(self.runner.device):
            self.upkeep.update(weights, drafter)
        self.reset_prefix_cache()

    def sleep(self, level: int = 1) -> None:
        checks.integer("level", level, 1, 2)
        self.reset_prefix_cache()
        with working_on(self.runner.device):
            self.upkeep.sleep(level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        if tags is not None and not (isinstance(tags, list | tuple) and tags):
            checks.refuse("tags", tags, 'a list of "weights", "kv_cache" or both')
        tags = [checks.choice("A tag", tag, ("weights", "kv_cache")) for tag in tags or ["kv_cache"]]
        with working_on(self.runner.device):
            self.upkeep.wake_up("kv_cache" in tags)

    def check_can_run(self) -> None:
        if obstacle := self.upkeep.obstacle:
            raise TreedraftError(obstacle)

    def close(self) -> None:
        self.abort_all()
        self.runner.close()

    def step(self) -> list[RequestUpdate]:
        """Advances the requests, and returns what they gained. If it is interrupted or fails, they are all aborted."""
        self.check_can_run()
        try:
            with working_on(self.runner.device):
                updates, last = [], self._in_flight
                # A grammar's masks depend on every token so far.
                if last and any(each.is_current and each.request.grammar_state for each in last.batch):
                    self._in_flight, updates = None, self._read(last)
                step = self._launch()
                if self.overlap:
                    step, self._in_flight = self._in_flight, step
                return self._read(step) if step else updates
        except BaseException:
            self.abort_all()
            raise

    def _launch(self) -> Step | None:
        step = self._draft(self.scheduler.schedule_decodes())
        self._add_prompts(step)
        if not (step.batch or step.chunks):
            return None
        step.constrain(self.runner)  # timed with verifying, since its cost too grows with the rows
        output = self.runner.verify(step.plan.num_requests, step.plan.num_rows, step.prompts())
        step.output = output.downloaded(any(each.request.params.logprobs is not None for each in step.batch))
        if self.observer:
            step.snapshot = self.observer.snapshot(self.runner.drafting, step.plan)
        step.stopwatch.lap()
        lazy_bits = self.runner.drafting.lazy_bits
        for index, (_, allocation) in enumerate(step.batch):
            allocation.is_drafting = bool(step.drafter_bits[index] & lazy_bits)
            allocation.num_in_flight += step.most_gained(index)
        return step

    def _draft(self, batch: list[ScheduledRequest]) -> Step:
        """Plans a round for these decodes, and launches their drafters."""
        runner, planner = self.runner, self.planner
        batch.sort(key=_is_plain)
        plan = planner.plan(self._stats(batch)) if batch else planner.plain(BatchStats(0, 0))
        if plan.depth and self.scheduler.is_prefilling and self._nodes_beside_prompts(plan) == 1:
            plan = planner.plain(plan.stats)  # no draft would be verified
        # The planner learns from the first requests, so they are a fair sample; for probes, the same ones each time.
        if len(batch) > SAMPLE and plan.depth and not plan.is_probe and planner.calibration is not None:
            self._random.shuffle(batch)
            batch.sort(key=_is_plain)
        step = Step(batch, self._drafter_bits(batch, plan), plan, Stopwatch(runner.device))
        if not plan.depth:
            step.stopwatch.skip(2)
            return step
        if runner.drafting.backlog:  # the runner would see to it, but within the time of drafting
            runner.catch_up()
        num_fresh = self._prefill_draft_models(step)
        step.stopwatch.lap()
        lookahead = runner.drafting.lookahead(plan.shapes)
        for each, bits in zip(batch, step.drafter_bits, strict=True):
            if bits:
                self.scheduler.reserve(each, lookahead)
        step.send(runner, plan.nodes, self.max_model_len)
        step.candidates = runner.draft(plan.num_requests, plan.shapes, num_fresh)
        step.plan = planner.revise(plan, lambda: runner.survivals(plan.num_requests))
        if step.plan.budget != plan.budget:
            runner.inputs.budget.fill_(step.plan.budget)
        step.stopwatch.lap()
        return step

    def _stats(self, batch: Sequence[ScheduledRequest]) -> BatchStats:
        drafting, speculating = self.runner.drafting, [each for each in batch if each.request.params.speculate]
        has_predictions = any(each.request.prediction for each in speculating)
        slots = [each.allocation.slot for each in speculating] if self.planner.wants_matching else []
        is_closed, worths = not self.scheduler.num_waiting and len({each.request.group for each in batch}) == 1, []
        if is_closed and self.planner.wants_worths and 1 < len(batch) <= SAMPLE:  # a larger one may yet be shuffled
            histories = [request.speculation.accepted_per_round for request, _ in batch]
            worths = token_worths(histories, [request.num_output for request, _ in batch]).tolist()
        return BatchStats(
            num_requests=len(batch),
            num_speculating=len(speculating),
            has_predictions=has_predictions,
            context=sum(each.allocation.length for each in batch),
            match_chance=drafting.match_chance(slots, has_predictions) if slots else 0,
            draft_lag=draft_lag(speculating) if drafting.lazy_bits else 0,
            is_closed=is_closed,
            worths=worths,
        )

    def _drafter_bits(self, batch: Sequence[ScheduledRequest], plan: Plan) -> list[int]:
        drafting, planned = self.runner.drafting, sum(1 << index for index, shape in enumerate(plan.shapes) if shape)
        # To probe a draft model for a request, it must first read all of its text. A few requests will do.
        num_probed = min(len(batch), SAMPLE) // 16 + 1 if plan.is_probe else len(batch)
        return [
            planned
            & ~(drafting.prediction_bits * (not request.prediction) | drafting.lazy_bits * (index >= num_probed))
            if request.params.speculate
            else 0
            for index, (request, _) in enumerate(batch)
        ]

    def _prefill_draft_models(self, step: Step) -> int:
        """Returns the most tokens that they have then yet to read, for a request that they draft for."""
        lazy_bits, room = self.runner.drafting.lazy_bits, math.inf
        readers = [each for each, bits in zip(step.batch, step.drafter_bits, strict=True) if bits & lazy_bits]
        if self.prefill_costs and len(step.batch) > 1:  # a long text is read over several rounds, not to stall others
            room = self.max_batch_tokens
        most = most_fresh(step.plan.shapes)
        segments, num_fresh, behind = plan_draft_prefill(readers, self.scheduler.pool, most, room)
        for batch in in_passes(segments, self.max_batch_tokens):
            self.runner.prefill_drafters(batch)
        for index, (_, allocation) in enumerate(step.batch if behind else ()):
            if allocation in behind:
                step.drafter_bits[index] &= ~lazy_bits
        return most if self.runner.graphs else num_fresh

    def _pacing(self) -> PrefillCosts | None:
        """Prompts are cut so that streams keep flowing. Whole passes are cheaper, if nobody would notice the gaps."""
        bulks = {each.request.bulk for each in self.scheduler.running}
        return None if len(bulks) == 1 and 0 not in bulks else self.prefill_costs

    def _nodes_beside_prompts(self, plan: Plan) -> int:
        """For each tree. Rows are no longer free, so drafts get at most half of those that a pass has to spare."""
        buckets, size, most = self.planner.buckets, plan.stats.num_requests, self.max_batch_tokens
        if not plan.depth:
            return 1
        if self.planner.chooses_sizes and (costs := self._pacing()):
            most = min(costs.most_rows(size), most)
        most_roots = min(len(self.scheduler.running) + self.scheduler.num_waiting, buckets.max_requests)
        spare = min((most - size) // 2, buckets.max_mixed_rows - most_roots)
        return plan.nodes if buckets.most_rows(plan) <= size + spare else 1 + spare // size

    def _add_prompts(self, step: Step) -> None:
        """Fills what the trees leave of the pass."""
        plan, buckets, size = step.plan, self.planner.buckets, len(step.batch)
        if backlog := self.scheduler.backlog:
            costs, max_nodes = self._pacing() if size else None, self._nodes_beside_prompts(plan)
            num_rows = min(buckets.most_rows(plan), size * max_nodes)

            @functools.cache
            def room(position: int) -> int:
                rows = costs.chunk_rows(size, num_rows, position, backlog) if costs else self.max_batch_tokens
                return min(rows, self.max_batch_tokens - num_rows)

            step.chunks = self.scheduler.schedule_prefill(room)
        if step.chunks:
            roots = [chunk.scheduled for chunk in step.chunks if chunk.is_last]
            for request, allocation in roots:
                allocation.grammar_state = request.grammar_state
            step.batch += roots
            step.drafter_bits += [0] * len(roots)
            step.plan = replace(
                plan,
                num_requests=buckets.padded_requests(len(step.batch)),
                num_rows=num_rows + len(roots) if buckets.is_padded else None,
                prefill_rows=sum(chunk.stop - chunk.start + chunk.is_last for chunk in step.chunks),
            )
            step.send(self.runner, max_nodes, self.max_model_len)
        elif step.batch and (backlog or not plan.depth):  # even a refused admission may have taken pages back
            step.send(self.runner, plan.nodes, self.max_model_len)

    def _read(self, step: Step) -> list[RequestUpdate]:
        step.stopwatch.wait()  # the one place where the host waits, but for the trees under a grammar
        if self.runner.driver:
            self.runner.driver.check()  # an aborted collective ends as if it had worked
        for index, first, scores in step.output.prompt_scores:
            request, _ = each = step.chunks[index].scheduled
            if each.is_current:
                count = request.params.prompt_logprobs or 0
                request.prompt_logprobs[first:] = [scores.at(row, count) for row in range(len(scores.ids))]
        plan, gains = step.plan, step.output.requests()[: len(step.batch)]  # the rest is padding
        size = plan.stats.num_requests
        if size and self.observer:
            shares = list(zip(step.batch, step.drafter_bits, gains, strict=True))[:size]
            self.observer.record(plan, _timing(step, gains), shares, step.snapshot)
        updates = [self._deliver(step, index, gain) for index, gain in enumerate(gains) if step.batch[index].is_current]
        if size:
            self.latest_plan = plan
        if size and self.planner.studies(plan):
            self.planner.observe(plan, _timing(step, gains), _feedback(step, gains[: min(size, SAMPLE)]))
        return updates

    def _deliver(self, step: Step, index: int, gain: RequestStep) -> RequestUpdate:
        """Brings the host's view of a request up to the end of a step."""
        request, allocation = each = step.batch[index]
        scores, wanted, prefill = step.output.scores, request.params.logprobs, None
        logprobs = tuple(scores.at(row, wanted) for row in gain.rows) if scores and wanted is not None else ()
        if request.num_output == 0:
            prefill = PrefillResult(request.cached_tokens, request.prompt_logprobs, request.queue_seconds)
        drafts = gain.num_drafts, gain.drafts_by_depth, len(gain.tokens) - 1
        update = request.apply(RequestUpdate(request.id, gain.tokens, logprobs, *drafts, prefill))
        if step.drafter_bits[index] & self.runner.drafting.lazy_bits:
            note_drafted(allocation, self.scheduler.pool, allocation.length + 1)
        allocation.length = min(allocation.length + len(gain.tokens), request.end - 1)
        allocation.num_in_flight -= step.most_gained(index)
        self.scheduler.publish(each)
        if request.finish_reason:
            self.scheduler.remove(request)
        return update


def _is_plain(scheduled: ScheduledRequest) -> bool:
    return not scheduled.request.params.speculate


def _timing(step: Step, gains: Sequence[RequestStep]) -> Timing:
    draft_prefill, draft, verify = map(step.stopwatch.seconds, range(3))
    return Timing(draft, verify, step.plan.num_rows or sum(1 + gain.num_drafts for gain in gains), draft_prefill)


def _feedback(step: Step, gains: Sequence[RequestStep]) -> DraftFeedback | None:
    if step.candidates is None:
        return None
    requests = [each.request for each in step.batch[: len(gains)]]
    return DraftFeedback.gather(
        step.candidates.numpy(),
        step.drafter_bits[: len(gains)],
        [request.params.temperature for request in requests],
        [request.speculation.accepted_per_round for request in requests],
        [gain.tokens for gain in gains],
        [request.num_output for request in requests] if step.plan.stats.is_closed else (),
    )
