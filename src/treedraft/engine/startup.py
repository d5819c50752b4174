"""From options to a running engine."""

import logging
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn, TypeVar

import torch

from treedraft import checks
from treedraft.distributed.driver import Driver
from treedraft.distributed.group import ALONE
from treedraft.distributed.torchrun import place_among
from treedraft.distributed.worker import Worker
from treedraft.drafters.base import Context
from treedraft.drafters.loading import Opened, open_drafters, pin_drafters
from treedraft.drafters.ngram import Ngram
from treedraft.drafters.shape import Shape, parse_tree
from treedraft.drafters.vocabulary import check_same_tokenizer
from treedraft.engine.engine import Engine, dismiss
from treedraft.engine.profiler import Profiler
from treedraft.engine.scheduler import Scheduler
from treedraft.errors import TreedraftError
from treedraft.kernels.tables import BudgetRule, Thresholds
from treedraft.kernels.transfer import working_on
from treedraft.limits import MAX_CHILDREN, MAX_DEPTH, MAX_NODES, MAX_ROUND_ROWS
from treedraft.models.decoder import Decoder
from treedraft.models.files import ModelFiles
from treedraft.models.registry import DTYPES
from treedraft.options import Options
from treedraft.planner.auto import AutoPlanner
from treedraft.planner.pinned import PinnedPlanner
from treedraft.planner.plan import Buckets, Planner
from treedraft.runner.graphs import Graphs
from treedraft.runner.memory import MemoryUse, check_weights_fit, free_memory, size_cache
from treedraft.runner.prefill import Prefill
from treedraft.runner.relay import Relaying, carry_out
from treedraft.runner.round import Round
from treedraft.runner.slots import Slots
from treedraft.runner.trial import check_logits
from treedraft.runner.warm_up import WarmUp, compiler_threads

logger = logging.getLogger(__name__)
progress = logging.getLogger("treedraft.progress")

T = TypeVar("T")


class _Parts(NamedTuple):
    """What every rank has."""

    target: Decoder
    slots: Slots
    planner: Planner
    prefill: Prefill
    round: Round
    profiler: Profiler | None
    num_pages: int
    max_len: int
    max_batch_tokens: int

    @property
    def relaying(self) -> list[Relaying]:
        return [self.slots, self.prefill, self.round, self.round.inputs]


def start_engine(files: ModelFiles, options: Options) -> Engine:
    """On rank 0. Whatever can be refused without the other ranks is refused before they are started."""
    count, shape = options.tensor_parallel, parse_tree(options.tree)
    place, device = place_among(count), choose_device(str(options.device))
    if device.type == "cpu" and options.cuda_graphs:
        raise TreedraftError("cuda_graphs needs a GPU, and the device is the CPU. Leave the option out.")
    choose_device(str(device), (place.local_count if place else count) - 1)  # this machine's last rank has one too
    files.config.check_divides(count)
    if options.max_model_len and options.max_model_len > files.config.max_positions:
        raise TreedraftError(
            f"max_model_len is {options.max_model_len:,}, but {files.name} has {files.config.max_positions:,} "
            "positions. Lower it, or extend the model with rope_scaling in config_overrides."
        )
    if shape and (options.max_draft_depth or options.max_draft_topk):
        raise TreedraftError(
            'max_draft_depth and max_draft_topk are ceilings for tree="auto". Leave them out, or the tree.'
        )
    options = pin_drafters(options)
    drafters = open_drafters(options, files, shape)
    for drafter in drafters:
        if drafter.model:
            check_same_tokenizer(drafter.model, files)  # the other ranks read no tokenizer
    if shape and not drafters:
        logger.info('With draft="none", the tree applies only to requests that bring a prediction.')

    def start(driver: Driver | None) -> Engine:
        if driver:
            progress.info("Waiting for %d ranks", count)
            driver.gather(files.name, options, device)
        return _lead(files, options, _assemble(files, options, device, drafters, shape, driver), driver)

    if (driver := _driver_for(count)) is None:
        return _on_device(files, device, lambda: start(None))
    try:
        with driver.guarding():
            return _on_device(files, device, lambda: start(driver))
    except BaseException:
        driver.close()
        raise


def follow_engine(files: ModelFiles, options: Options, device: torch.device, worker: Worker) -> NoReturn:
    """On every other rank."""
    shape = parse_tree(options.tree)
    drafters = open_drafters(options, files, shape)
    parts = _on_device(files, device, lambda: _assemble(files, options, device, drafters, shape, worker))
    with torch.inference_mode():
        carry_out(worker.orders(), parts.relaying)


def choose_device(name: str, local_index: int = 0) -> torch.device:
    """The ranks of a machine take consecutive GPUs, from the one named."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device(name)
    kind, _, index = name.partition(":")
    if kind != "cuda" or not (name == kind or index.isdecimal()):
        checks.refuse("device", name, '"auto", "cpu", "cuda" or "cuda:N"')
    num_gpus = torch.cuda.device_count()
    if int(index or 0) >= num_gpus:
        raise TreedraftError(
            f"The device is {name}, and PyTorch sees {num_gpus} GPUs. "
            'Use device="cpu", or check the driver and the PyTorch build.'
        )
    first = int(index) if index else torch.cuda.current_device()
    if first + local_index >= num_gpus:
        raise TreedraftError(
            f"tensor_parallel needs {local_index + 1} GPUs on this machine, from cuda:{first} on, and PyTorch sees "
            f"{num_gpus}. Lower it, or spread the ranks over several machines with torchrun."
        )
    return torch.device("cuda", first + local_index)


def _driver_for(count: int) -> Driver | None:
    """Tests give one to a lone rank, to run NCCL on a single GPU."""
    return Driver() if count > 1 else None


def _on_device(files: ModelFiles, device: torch.device, start: Callable[[], T]) -> T:
    try:
        with working_on(device):
            return start()
    except torch.OutOfMemoryError:
        pass  # leaves the block, so that the tensors in the traceback are freed
    raise TreedraftError(
        f"{device} ran out of memory while starting {files.name}. "
        "Free some, or lower memory_fraction, kv_cache_tokens, max_requests or max_batch_tokens."
    )


def _assemble(
    files: ModelFiles,
    options: Options,
    device: torch.device,
    drafters: Sequence[Opened],
    shape: Shape | None,
    member: Driver | Worker | None,
) -> _Parts:
    """Every rank runs this by itself. Which passes it makes follows from the options alone."""
    config, on_gpu, ranks = files.config, device.type == "cuda", member.ranks if member else ALONE
    dtype = DTYPES.get(options.dtype, config.stored_dtype if on_gpu else torch.float32)
    max_batch_tokens = options.max_batch_tokens or (4096 if on_gpu else 512)
    max_requests = min(options.max_requests or (256 if on_gpu else 32), max_batch_tokens)  # each needs a row
    max_len = options.max_model_len or config.max_positions

    free_at_start = free_memory(device)
    sharing = member.local_count if member and not on_gpu else 1  # ranks that use this device's memory
    check_weights_fit(files.name, config, device, dtype, ranks.count, sharing, "mtp" in options.drafters)
    reserved_at_start = torch.cuda.memory_reserved(device) if on_gpu else 0
    slots = Slots(max_requests, max_len, config.vocab_size, device)
    target = Decoder(files.checkpoint(device, dtype, config.stored_dtype, ranks), config, slots.sequences.pages)
    context = Context(target, slots.sequences, slots.sampling, device, dtype)
    sources = []
    for drafter in drafters:
        if drafter.model:
            check_weights_fit(drafter.model.name, drafter.model.config, device, dtype, ranks.count, sharing)
        sources.append(drafter.load(context))
    sources.append(Ngram(context, slots.predictions))
    limits = Buckets(
        max_requests,
        min(max_batch_tokens, MAX_ROUND_ROWS),
        on_gpu,
        _budget_rule(options, shape),
        options.verify_budget,
        options.max_draft_depth or MAX_DEPTH,
        options.max_draft_topk or MAX_CHILDREN,
        config.experts is not None,
        ranks.count > 1,
    )
    planner = PinnedPlanner(sources, limits, shape) if shape else AutoPlanner(sources, limits)
    round_ = Round(target, planner, slots, max_len, _thresholds(options), ranks)
    prefill = Prefill(target, slots, round_)

    stacks = [target.stack, *(stack for source in sources for stack in source.stacks)]
    if member:
        member.all_min(0)  # loading may take one rank far longer than a collective would wait
    taken = max(free_at_start - free_memory(device), 0)  # other processes may have freed some
    if on_gpu:
        for stack in stacks:
            stack.allocate(1)
        taken = torch.cuda.memory_reserved(device) - reserved_at_start
        progress.info("Compiling kernels and measuring memory")
        warm_up = WarmUp(prefill, round_, slots, planner.all_plans, max_batch_tokens, max_len, max_requests)
        if (threads := member.all_min(compiler_threads()) if member else compiler_threads()) > 1:
            warm_up.compile(stacks, threads)
        taken += warm_up.measure_scratch()
    use = MemoryUse(free_at_start, taken, sharing * sum(stack.page_bytes for stack in stacks))
    sizes = size_cache(options, device, use, max_requests, max_len)
    num_pages, max_len = member.all_min(sizes) if member else sizes
    for stack in stacks:
        stack.allocate(1 + num_pages)
    if not files.random_weights:
        check_logits(files.name, target, slots.sequences)

    if on_gpu and options.cuda_graphs is not False:
        round_.graphs = Graphs()
        for index, plan in enumerate(planner.all_plans):
            progress.info("Capturing graphs: %d%%", 100 * index // len(planner.all_plans))
            round_.capture(round_.graphs, plan)
        torch.cuda.empty_cache()  # the scratch of the runs that compiled them
    profiler = Profiler(planner, round_, slots, stacks, max_len) if isinstance(planner, AutoPlanner) else None
    if member:
        member.all_min(0)  # so that a rank that has failed is not taken to have started
    return _Parts(target, slots, planner, prefill, round_, profiler, num_pages, max_len, max_batch_tokens)


def _lead(files: ModelFiles, options: Options, parts: _Parts, driver: Driver | None) -> Engine:
    """Adds all that decides. From here on the other ranks only carry out orders, the rehearsal's among them."""
    target, slots, planner, prefill, round_, profiler, num_pages, max_len, max_batch_tokens = parts
    for part in parts.relaying:
        part.driver = driver
    if profiler and isinstance(planner, AutoPlanner):
        planner.costs = profiler.measure()
    scheduler = Scheduler(num_pages, planner.limits.max_requests, max_batch_tokens, options.prefix_cache)
    vocabulary = files.vocabulary
    overlap = slots.device.type == "cuda"
    engine = Engine(
        target, slots, scheduler, planner, prefill, round_, vocabulary, max_len, max_batch_tokens, overlap, driver
    )
    if driver:
        weakref.finalize(engine, dismiss, driver, round_)  # if it is dropped, or open when Python exits
    return engine


def _budget_rule(options: Options, shape: Shape | None) -> BudgetRule:
    default_eps = 0.0 if shape else 1e-6  # a pinned tree is verified whole
    eps = default_eps if options.survival_eps is None else float(options.survival_eps)
    return BudgetRule(options.min_verify_len, min(options.max_verify_len or MAX_NODES, MAX_NODES), eps)


def _thresholds(options: Options) -> Thresholds | None:
    thresholds = Thresholds(options.accept_threshold_single, options.accept_threshold_acc)
    if thresholds == (1, 1):
        return None
    logger.warning("An accept threshold is below 1: sampled output will change, and will depend on the drafts.")
    return thresholds
