"""The Python API."""

import gc
import itertools
import logging
import os
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from numbers import Number
from typing import Any, Self, Unpack

import torch

from treedraft.common import checks, vllm_keywords
from treedraft.common.fair_lock import FairLock
from treedraft.common.progress_bar import ProgressBar
from treedraft.completion import Completion
from treedraft.distributed.torchrun import is_worker
from treedraft.engine.engine import Engine
from treedraft.engine.request import Request, RequestUpdate
from treedraft.engine.startup import start_engine
from treedraft.engine.worker import work_under_torchrun
from treedraft.errors import RankError, TreedraftError
from treedraft.options import Name, OptionKeywords, Options
from treedraft.params import SamplingParams
from treedraft.text.processor import Job, Processor, open_model
from treedraft.text.prompts import Conversation
from treedraft.weights.update import NamedTensors

logger = logging.getLogger(__name__)

Params = SamplingParams | Sequence[SamplingParams] | None
Prompt = str | Sequence[int] | Mapping[str, Any]

_PORTION = 256  # samples that a call queues at a time, since a compiled grammar can hold megabytes
_CUT = "The reply was cut short: the LLM was closed, or a step was interrupted or failed. Send the request again."


class LLM:
    """A model, loaded and ready to generate. Calls from several threads, and open streams, are batched together.

    `model` is a hub name, a folder or a GGUF file. docs/usage.md lists the options; the main ones are `draft` ("auto",
    "suffix", "none", "mtp", a drafter's hub name or folder, or a list of drafters) and `tree` ("auto", "chain:K",
    "dynamic:DEPTH,TOPK,NODES", or a list of child-rank paths).

    A call without `params` samples as the model's generation_config.json says.

    Under torchrun, with `tensor_parallel`, it returns on rank 0 alone. The others exit when it is closed.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Unpack[OptionKeywords]) -> None:
        settings = Options.from_keywords(options)
        if is_worker(settings.tensor_parallel):
            work_under_torchrun(model, settings)
        files = open_model(model, settings)
        _ = files.eos_token_ids  # a bad tokenizer or id is refused before the weights are read
        self._engine: Engine | None = start_engine(files, settings)
        self.max_model_len: int = self._engine.max_model_len
        self._vocabulary = self._engine.vocabulary
        self._processor = Processor(files, self.max_model_len, settings.seed)
        self._files, self._encoder = files, self._processor.encoder
        self._groups = itertools.count(1)
        self._has_lost_rank = False
        self._lock = FairLock()
        self._abandoned: deque[Request] = deque()
        if self._engine.runner.device.type == "cuda":
            gc.collect()  # start-up leaves a full collection nearly due, which takes as long as dozens of rounds

    @property
    def tokenizer(self) -> Any:
        """The model's transformers tokenizer."""
        return self._encoder.tokenizer

    def get_tokenizer(self) -> Any:
        """vLLM's name for `tokenizer`."""
        return self.tokenizer

    def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None, *, use_tqdm: bool = True, **vllm: Any
    ) -> list[Completion]:
        """Continues a text or a list of token ids, or each of several. Returns `n` completions for each.

        With `use_tqdm`, a long call shows its progress if standard error is a terminal.
        """
        params = vllm_keywords.params_of("generate", params, vllm)
        if not isinstance(prompts, str | list | tuple | Mapping):
            checks.refuse("prompts", prompts, "a string, a list of token ids, or a list of either")
        is_one = isinstance(prompts, str | Mapping) or (len(prompts) > 0 and isinstance(prompts[0], Number))
        batch: Any = [prompts] if is_one else prompts
        encoder = self._processor.encoder_for(params)
        return self._complete([encoder.prompt(vllm_keywords.prompt_of(each)) for each in batch], params, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = True,
        **vllm: Any,
    ) -> list[Completion]:
        """Answers one conversation, or each of several, through the model's chat template."""
        chat_template_kwargs = vllm_keywords.template_kwargs_of(chat_template_kwargs, vllm)
        params = vllm_keywords.params_of("chat", params, vllm)
        is_batch = isinstance(messages, list | tuple) and len(messages) > 0 and isinstance(messages[0], list | tuple)
        batch = messages if is_batch else [messages]
        encoder = self._processor.encoder_for(params)
        prompts = [encoder.conversation(each, tools, chat_template_kwargs) for each in batch]
        return self._complete(prompts, params, use_tqdm)

    def stream(
        self,
        prompt: str | Sequence[int] | Conversation,
        params: SamplingParams | None = None,
        *,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> "Stream":
        """Starts one text, list of token ids or conversation, and returns an iterator over its reply's text."""
        encoder = self._processor.encoder_for(params)
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            tokens: list[int] = encoder.conversation(prompt, tools, chat_template_kwargs)
        elif tools is not None or chat_template_kwargs is not None:
            raise TreedraftError("tools and chat_template_kwargs need a conversation. Give a list of messages.")
        else:
            tokens = encoder.prompt(prompt)
        job, *others = self._jobs([tokens], params)
        if others:
            raise TreedraftError("A stream has one sample, and n is above 1. Open a stream for each sample.")
        self._submit([job])
        return Stream(self, job)

    def update_weights(self, weights: NamedTensors | Name, *, drafter: Name | None = None) -> None:
        """Replaces some or all weights: from tensors under their checkpoint names, or from a model's folder.

        `drafter` is one of the names given as `draft`; without it the target is updated. The prefix cache is emptied,
        and running requests go on under the new weights. If the update is refused, nothing has changed.
        """
        if not isinstance(drafter, str | os.PathLike | None):
            checks.refuse("drafter", drafter, "one of the names given as draft")
        if isinstance(weights, Iterator):  # outside the lock and inference mode, since it runs the trainer's code
            weights = list(weights)
        with self._lock:
            self._open_engine().update_weights(weights, None if drafter is None else os.fspath(drafter))

    def sleep(self, level: int = 1) -> None:
        """Frees the GPU until `wake_up`. Level 1 keeps the weights on the host; level 2 drops them."""
        with self._lock:
            self._open_engine().sleep(level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """With `tags=["weights"]` it takes back only the weights' memory, and sleeps on."""
        with self._lock:
            self._open_engine().wake_up(tags)

    def is_sleeping(self) -> bool:
        with self._lock:
            return self._open_engine().upkeep.is_asleep

    def reset_prefix_cache(self) -> None:
        """Forgets all cached text. Running requests read theirs again."""
        with self._lock:
            self._open_engine().reset_prefix_cache()

    def close(self) -> None:
        """Aborts what is running, and frees the weights and the cache, and ends the other ranks."""
        with self._lock:
            engine, self._engine = self._engine, None
            if engine is not None:
                engine.close()
        if engine is not None:
            device = engine.runner.device
            del engine
            if device.type == "cuda":
                torch.cuda.synchronize(device)
                gc.collect()
                torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _complete(self, prompts: Sequence[list[int]], params: Params, use_tqdm: bool = False) -> list[Completion]:
        jobs = self._jobs(prompts, params)
        for job in jobs:
            job.request.bulk = job.request.group
        is_shown = checks.flag("use_tqdm", use_tqdm) and sys.stderr and sys.stderr.isatty()

        def count() -> tuple[int, int]:
            requests = [job.request for job in jobs]
            return sum(each.finish_reason is not None for each in requests), sum(each.num_output for each in requests)

        bar = ProgressBar(len(jobs), count) if is_shown else None

        def advance(request: Request) -> None:
            self._advance(request)
            if bar:
                bar.show()

        try:
            for start in range(0, len(jobs), _PORTION):
                self._submit(jobs[start : start + _PORTION])
                first = jobs[start].request
                while not (first.allocation or first.num_output or first.finish_reason):
                    advance(first)
                self._check_not_cut(first)
            for job in jobs:
                while job.request.finish_reason is None:
                    advance(job.request)
                self._check_not_cut(job.request)
        finally:
            self._abandon(jobs)
            if bar:
                bar.close()
        for index, job in enumerate(jobs):
            if job.request.error is not None:
                logger.warning("Completion %d was aborted. %s", index, job.request.error)
        return [job.completion() for job in jobs]

    def _check_not_cut(self, request: Request) -> None:
        """Raises if it was aborted with all the others. A failure of its own is left to its `Completion`."""
        if request.finish_reason != "abort":
            return
        with self._lock:  # another thread's step may still be failing
            if request.error is None or self._has_lost_rank:
                raise RankError(request.error) if request.error else TreedraftError(_CUT)

    def _jobs(self, prompts: Sequence[list[int]], params: Params) -> list[Job]:
        """Checks every request before any of them runs."""
        if params is None:
            params = SamplingParams(**self._files.sampling_defaults)
        each = [params] * len(prompts) if isinstance(params, SamplingParams) else params
        if (
            not isinstance(each, list | tuple)
            or len(each) != len(prompts)
            or not all(isinstance(one, SamplingParams) for one in each)
        ):
            checks.refuse("params", params, f"one SamplingParams, or a list of {len(prompts)} (one for each prompt)")
        jobs = [job for prompt, one in zip(prompts, each, strict=True) for job in self._processor.samples(prompt, one)]
        group = next(self._groups)
        for job in jobs:
            job.request.group = group
        return jobs

    def _submit(self, jobs: Sequence[Job]) -> None:
        for job in jobs:  # outside the lock, so that other threads' requests run meanwhile
            job.request.compile_grammar(self._vocabulary)
        with self._lock:
            engine = self._open_engine()
            engine.check_can_run()
            for job in jobs:
                engine.add(job.request)

    def _advance(self, request: Request) -> None:
        with self._lock:
            if request.finish_reason is None:  # another thread may have finished it
                self._step()

    def _step(self) -> list[RequestUpdate]:
        """The caller holds the lock, or is the only one."""
        try:
            return self._open_engine().step()
        except RankError:
            self._has_lost_rank = True
            raise

    def _abandon(self, jobs: Sequence[Job]) -> None:
        """Never blocks: the garbage collector may close a stream in the middle of a step."""
        self._abandoned.extend(job.request for job in jobs if job.request.finish_reason is None)
        if self._lock.acquire(blocking=False):
            try:
                self._abort_abandoned()
            finally:
                self._lock.release()

    def _abort_abandoned(self) -> None:
        """The caller holds the lock."""
        while self._engine is not None and self._abandoned:
            self._engine.abort(self._abandoned.popleft())

    def _open_engine(self) -> Engine:
        """The engine, rid of abandoned requests. The caller holds the lock."""
        if self._engine is None:
            raise TreedraftError("This LLM is closed. Create a new one.")
        self._abort_abandoned()
        return self._engine


class Stream(Iterator[str]):
    """Pieces of a reply's text, as they arrive. Closing it, or dropping it, aborts the request.

    If anything else aborts the request, the stream raises after its last piece.
    """

    def __init__(self, llm: LLM, job: Job) -> None:
        self._llm, self._job = llm, job
        self._completion: Completion | None = None
        self._is_closed = False

    @property
    def completion(self) -> Completion | None:
        """Set once the stream has ended or been closed."""
        if self._completion is None and self._is_closed:
            with self._llm._lock:
                self._llm._abort_abandoned()
                self._completion = self._job.completion()
        return self._completion

    def __next__(self) -> str:
        request, detokenizer = self._job
        while self.completion is None:
            with self._llm._lock:  # another thread's step may be writing the reply
                if request.finish_reason is not None:
                    self._completion = self._job.completion()
                piece = "" if detokenizer is None else detokenizer.take()
            if piece:
                return piece
            if self.completion is None:
                self._llm._advance(request)
        if not self._is_closed:
            self._llm._check_not_cut(request)
        if request.error is not None:
            raise TreedraftError(request.error)
        raise StopIteration

    def close(self) -> None:
        self._is_closed = True
        self._llm._abandon([self._job])

    def __del__(self) -> None:
        self._llm._abandon([self._job])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
