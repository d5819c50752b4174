"""A speculative engine and a plain one over the same weights. The one place here that reaches inside `LLM`."""

import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from treedraft.bench.figures import TimedReply, Wave
from treedraft.bench.prompts import Prompt
from treedraft.common.constants import PAGE_SIZE, pages_for, window_pages
from treedraft.engine.engine import Engine
from treedraft.engine.observer import Observer
from treedraft.errors import TreedraftError
from treedraft.kernels.transfer import working_on
from treedraft.llm import LLM
from treedraft.params import SamplingParams
from treedraft.planner.plan import PinnedPlanner
from treedraft.protocols.effort import Efforts
from treedraft.runner.warm_up import capture_graphs
from treedraft.text.processor import Job

progress = logging.getLogger("treedraft.progress")

_WARM_UP_TOKENS = 16


class Task(NamedTuple):
    """One request, as any engine can run it."""

    tokens: list[int]
    params: SamplingParams  # with a seed

    def cut(self, max_tokens: int) -> "Task":
        limit = min(max_tokens, self.params.max_tokens or max_tokens)
        return Task(self.tokens, replace(self.params, max_tokens=limit, min_tokens=min(self.params.min_tokens, limit)))

    def within(self, scope: object) -> "Task":
        """It shares cached pages, and the memory of replies, only with tasks of the same scope."""
        return Task(self.tokens, replace(self.params, cache_salt=repr((self.params.cache_salt, scope))))


class Engines:
    """They share the slots and the KV cache too, so only one runs at a time, and each wave starts on an empty cache."""

    def __init__(self, llm: LLM, *, paces_prompts: bool = False) -> None:
        """A server paces prompts, so that streams flow. A wave is timed once all of it decodes, so its own go first."""
        self._llm, self.encoder = llm, llm._encoder
        self.speculative = llm._open_engine()
        if not paces_prompts:
            self.speculative.prefill_costs = None
        self.device = self.speculative.runner.device
        with working_on(self.device):
            self.plain = without_drafters(self.speculative)

    @property
    def caveats(self) -> list[str]:
        if not self.plain.runner.drafting.taps:
            return []
        return ["With several ranks, plain decoding still stores the drafter's keys, which slows it a little."]

    def task(self, prompt: Prompt) -> Task:
        try:
            task = self._encoded(prompt)
            self._jobs([task])  # checks the settings against the model
        except TreedraftError as error:
            if prompt.origin is None:
                raise
            raise TreedraftError(f"{prompt.origin}: {error}") from None
        return task

    def job(self, engine: Engine, prompt: Prompt) -> Job:
        """For a request that comes by itself."""
        tokens, params = task = self.task(prompt).within(prompt.scope)
        self.check([task])
        return self._jobs([Task(tokens, replace(params, speculate=False)) if engine is self.plain else task])[0]

    def check(self, tasks: Sequence[Task]) -> None:
        """Refuses a wave that could not run all at once and to its end."""
        engine, count = self.speculative, len(tasks)
        if count > (most := engine.planner.buckets.max_requests):
            raise TreedraftError(
                f"The concurrency is {count}, and {most} requests can run at once. "
                "Lower it, or raise max_requests and max_batch_tokens."
            )
        ends = [len(tokens) + (params.max_tokens or 0) for tokens, params in tasks]
        if max(ends) > engine.max_model_len:
            raise TreedraftError(
                f"A prompt and its output need {max(ends):,} tokens, and max_model_len is {engine.max_model_len:,}. "
                "Shorten the prompt, or lower max_tokens."
            )
        # The scheduler admits a request only if a page is spare for each of the others.
        if (needed := sum(map(pages_for, ends)) + count - 1) > engine.scheduler.pool.size:
            raise TreedraftError(
                f"{count} requests at once need a KV cache of {needed * PAGE_SIZE:,} tokens, and it holds "
                f"{engine.scheduler.pool.size * PAGE_SIZE:,}. Raise kv_cache_tokens, or lower the concurrency."
            )
        if windows := engine.scheduler.windows:
            needed = sum(min(pages_for(end), window_pages(windows.window)) for end in ends)
            if needed > windows.pool.size:
                raise TreedraftError(
                    f"{count} requests at once need {needed * PAGE_SIZE:,} tokens of windows, and the KV cache holds "
                    f"{windows.pool.size * PAGE_SIZE:,}. Lower the concurrency or max_model_len."
                )

    def warm_up(self, waves: Sequence[Sequence[Task]]) -> None:
        """A GPU compiles kernels for the sizes of prefills as it meets them. A CPU need only have run once."""
        for tasks in waves if self.device.type == "cuda" else [waves[0][:1]]:
            for engine in self.plain, self.speculative:
                self.run(engine, [task.cut(_WARM_UP_TOKENS) for task in tasks])

    def race(self, waves: Sequence[Sequence[Task]]) -> tuple[list[Wave], list[Wave]]:
        """Plain and speculative results. The engines take turns to go first, so that drift falls on both alike."""
        results: dict[Engine, list[Wave]] = {self.plain: [], self.speculative: []}
        for index, tasks in enumerate(waves):
            progress.info("Concurrency %d: wave %d of %d", len(tasks), index + 1, len(waves))
            for engine in list(results)[:: -1 if index % 2 else 1]:
                results[engine].append(self.run(engine, tasks))
        return results[self.plain], results[self.speculative]

    def run(self, engine: Engine, tasks: Sequence[Task], with_trees: bool = False) -> Wave:
        if engine is self.plain:
            tasks = [Task(tokens, replace(params, speculate=False)) for tokens, params in tasks]
        laps: defaultdict[tuple[int, ...], Iterator[int]] = defaultdict(itertools.count)  # no twin drafts from another
        jobs = self._jobs([task.within(next(laps[tuple(task.tokens)])) for task in tasks])
        observer = Observer(with_trees)
        arrivals: dict[int, list[float]] = {job.request.id: [] for job in jobs}
        engine.observer, num_running, start = observer, len(jobs), time.perf_counter()
        try:
            for job in jobs:
                engine.add(job.request)
            while num_running:
                updates = engine.step()
                now = time.perf_counter() - start
                for update in updates:
                    arrivals[update.request_id] += [now] * len(update.tokens)
                    num_running -= update.finish_reason is not None
                    if update.prefill:
                        observer.rounds.clear()
            engine.observer = None
            engine.step()  # waits for a round that was launched ahead, which would otherwise delay the next wave
        finally:
            engine.observer = None
            engine.abort_all()  # forgets the replies, and the prefix cache, whose pages the other engine will overwrite
        completions = [job.completion() for job in jobs]
        for completion in completions:
            if completion.finish_reason == "abort":
                raise TreedraftError(f"A request was aborted. {completion.error}")
        replies = [
            TimedReply(each.token_ids, times) for each, times in zip(completions, arrivals.values(), strict=True)
        ]
        return Wave(replies, completions, observer.rounds)

    @cached_property
    def _efforts(self) -> Efforts:
        return Efforts(self.encoder.tokenizer)

    def _encoded(self, prompt: Prompt) -> Task:
        processor, params, effort = self._llm._processor, prompt.params, prompt.reasoning_effort
        encoder = processor.encoder_for(params)
        if prompt.messages is None:
            return Task(processor.truncated(encoder.prompt(prompt.text), params), params)
        variables = self._efforts.variables(effort) | dict(prompt.template_kwargs or {})
        chat = encoder.conversation(prompt.messages, prompt.tools, variables)
        if chat.expected_reasoning != "none" and self._efforts.must_cut(effort):
            params = replace(params, thinking_token_budget=params.thinking_token_budget or 0)
        return Task(processor.truncated(chat, params), params)

    def _jobs(self, tasks: Sequence[Task]) -> list[Job]:
        return self._llm._jobs([task.tokens for task in tasks], [task.params for task in tasks])


def without_drafters(engine: Engine) -> Engine:
    """What `draft="none"` would have started, over the same weights, slots and cache."""
    runner = engine.runner
    # `speculate=False` alone would flatter a drafter that stores keys for every token. Other ranks have one runner.
    if runner.drafting.taps and runner.driver is None:
        runner = replace(
            runner, drafters=[each for each in runner.drafters if each.follows_predictions], calibration=None
        )
    planner = PinnedPlanner(runner.drafters, engine.planner.buckets, engine.planner.largest)
    if engine.runner.graphs and not runner.graphs:
        capture_graphs(runner, [plan.sizes for plan in planner.all_plans if not plan.depth])
    return replace(engine, scheduler=engine.scheduler.emptied(), planner=planner, runner=runner)
