"""From options to a running engine."""

import logging
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch

from treedraft.common import checks
from treedraft.common.constants import MAX_CHILDREN, MAX_DEPTH, MAX_NODES, MAX_ROUND_ROWS, pages_for, window_pages
from treedraft.distributed.driver import Driver
from treedraft.distributed.group import ALONE
from treedraft.distributed.torchrun import place_among
from treedraft.distributed.worker import Worker
from treedraft.drafters.base import Context, DrafterSpec
from treedraft.drafters.draft_model import check_same_tokenizer
from treedraft.drafters.mtp import why_no_mtp
from treedraft.drafters.ngram import Ngram
from treedraft.drafters.registry import open_drafters, pin_drafters
from treedraft.drafters.shape import TreeShape, parse_tree
from treedraft.engine.engine import Engine
from treedraft.engine.profiler import Profiler
from treedraft.engine.scheduler import Scheduler
from treedraft.errors import TreedraftError
from treedraft.kernels.tables import BudgetRule, Thresholds
from treedraft.kernels.transfer import working_on
from treedraft.layers.attention import HeadsSpec
from treedraft.models.config import ModelConfig
from treedraft.models.decoder import Decoder
from treedraft.models.files import ModelFiles
from treedraft.options import Options
from treedraft.planner.auto import AutoPlanner, PlanAheadPlanner
from treedraft.planner.plan import Buckets, PinnedPlanner, Planner
from treedraft.planner.search_space import most_planned_rows
from treedraft.planner.stepwise import StepwisePlanner
from treedraft.runner.memory import (
    MemoryUse,
    check_weights_fit,
    count_states,
    free_memory,
    mtp_fits,
    share_states,
    size_cache,
)
from treedraft.runner.runner import Runner
from treedraft.runner.slots import Slots
from treedraft.runner.upkeep import Upkeep
from treedraft.runner.warm_up import WarmUp, capture_graphs, compiler_threads
from treedraft.weights.checkpoint import DTYPES
from treedraft.weights.parts import Manifest

logger = logging.getLogger(__name__)
progress = logging.getLogger("treedraft.progress")

T = TypeVar("T")

_AMPLE_BYTES = 40 * 10**9  # of a GPU, beside the weights


class _Parts(NamedTuple):
    """What every rank has. Only rank 0 uses more than the upkeep and its runner."""

    upkeep: Upkeep
    planner: Planner
    profiler: Profiler
    num_pages: int
    max_len: int
    max_batch_tokens: int


def start_engine(files: ModelFiles, options: Options, driver: Driver | None = None) -> Engine:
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
    options = pin_drafters(_with_named_drafters(options, files, device))
    drafters = open_drafters(options, files, shape)
    for drafter in drafters:
        if drafter.model:
            check_same_tokenizer(drafter.model, files)  # the other ranks read no tokenizer
    if shape and not drafters:
        logger.info('With draft="none", the tree applies only to requests that bring a prediction.')

    driver = driver or (Driver() if count > 1 else None)

    def start() -> Engine:
        if driver:
            progress.info("Waiting for %d ranks", count)
            driver.gather(files.name, options, device)
        return _lead(files, options, _assemble(files, options, device, drafters, shape, driver), driver)

    if driver is None:
        return _on_device(files, device, start)
    try:
        with driver.guarding():
            return _on_device(files, device, start)
    except BaseException:
        driver.close()
        raise


def start_runner(files: ModelFiles, options: Options, device: torch.device, worker: Worker) -> Upkeep:
    """On every other rank."""
    shape = parse_tree(options.tree)
    drafters = open_drafters(options, files, shape)
    return _on_device(files, device, lambda: _assemble(files, options, device, drafters, shape, worker)).upkeep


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


def choose_dtype(options: Options, files: ModelFiles, device: torch.device) -> torch.dtype:
    return DTYPES.get(options.dtype, files.config.stored_dtype if device.type == "cuda" else torch.float32)


def _with_named_drafters(options: Options, files: ModelFiles, device: torch.device) -> Options:
    """Settles `draft="auto"`."""
    if options.drafters != ["auto"]:
        return options
    if why_no_mtp(files):
        return replace(options, draft="suffix")
    if not mtp_fits(options, files, device, choose_dtype(options, files, device)):
        logger.info(
            'The MTP layer of %s would leave little memory, so only suffix drafts. See draft="mtp".', files.name
        )
        return replace(options, draft="suffix")
    return replace(options, draft=["mtp", "suffix"])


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
    drafters: Sequence[DrafterSpec],
    shape: TreeShape | None,
    member: Driver | Worker | None,
) -> _Parts:
    """Every rank runs this by itself. Which passes it makes follows from the options alone."""
    config, on_gpu, ranks = files.config, device.type == "cuda", member.ranks if member else ALONE
    dtype = choose_dtype(options, files, device)
    max_batch_tokens = options.max_batch_tokens or (4096 if on_gpu else 512)
    max_len = options.max_model_len or config.max_positions

    free_at_start = free_memory(device)
    sharing = member.local_count if member and not on_gpu else 1  # ranks that use this device's memory
    weights = check_weights_fit(files, device, dtype, ranks.count, sharing, "mtp" in options.drafters)
    wanted = options.max_requests or _default_requests(device, weights, member)
    max_requests = min(wanted, max_batch_tokens)  # each needs a row
    num_states, max_rows = 0, min(max_batch_tokens, MAX_ROUND_ROWS)
    if state_bytes := config.state_bytes(dtype.itemsize if on_gpu else 4) * sharing // ranks.count:
        token_bytes = config.token_bytes(dtype.itemsize if options.kv_cache_dtype == "auto" else 1)
        keys = (options.kv_cache_tokens or options.max_model_len or 0) * token_bytes * sharing / ranks.count
        count = count_states(options, device, free_at_start, weights + keys, state_bytes)
        max_requests, num_states = share_states(options, max_requests, member.all_min(count) if member else count)
        if not shape and options.verify_budget is None and options.min_verify_len <= 1:
            max_rows = min(max_rows, most_planned_rows(max_requests))  # each row has records in every layer
    reserved_at_start = torch.cuda.memory_reserved(device) if on_gpu else 0
    slots = Slots(max_requests, max_len, config.vocab_size, device)
    target = Decoder(files.checkpoint(device, dtype, config.stored_dtype, ranks), config, slots.sequences.pages)
    target.stack.free_windows(_windows(config, max_len))
    context = Context(target, slots.sequences, slots.sampling, device, dtype, slots.scopes)
    loaded = []
    for drafter in drafters:
        if drafter.model:
            check_weights_fit(drafter.model, device, dtype, ranks.count, sharing)
        loaded.append(drafter.load(context))
    loaded.append(Ngram(context, slots.predictions))
    buckets = Buckets(
        max_requests,
        max_rows,
        _is_padded(device),
        _budget_rule(options, shape),
        options.verify_budget,
        options.max_draft_depth or MAX_DEPTH,
        options.max_draft_topk or MAX_CHILDREN,
        config.has_experts,
        ranks.count > 1,
    )
    policy = PlanAheadPlanner if buckets.is_padded else StepwisePlanner  # padded steps are launched ahead
    planner = PinnedPlanner(loaded, buckets, shape) if shape else policy(loaded, buckets)
    runner = Runner(
        target,
        loaded,
        slots,
        planner.largest,
        buckets.rule,
        buckets.max_rows,
        max_batch_tokens,
        planner.calibration,
        _thresholds(options),
    )
    rounds = [plan.sizes for plan in planner.all_plans] if buckets.is_padded else []
    warm_up, stacks = WarmUp(runner, rounds, max_batch_tokens, buckets.max_mixed_rows, max_len), runner.stacks
    for stack in stacks if options.kv_cache_dtype != "auto" else ():
        stack.cache.hold_in_fp8()
    if member:
        member.all_min(0)  # loading may take one rank far longer than a collective would wait
    taken = max(free_at_start - free_memory(device), 0)  # other processes may have freed some
    if states := target.stack.states:
        states.allocate(1 + num_states, buckets.max_rows)
        taken += sharing * states.nbytes  # a CPU gives it only as it is written
    if on_gpu:
        for stack in stacks:
            stack.cache.allocate(1)
        taken = torch.cuda.memory_reserved(device) - reserved_at_start
        progress.info("Compiling kernels and measuring memory")
        if (threads := member.all_min(compiler_threads()) if member else compiler_threads()) > 1:
            warm_up.compile(threads)
        taken += warm_up.measure_scratch()
    cache, page_bytes = target.stack.cache, sum(stack.cache.bytes_per_page for stack in stacks)
    use = MemoryUse(free_at_start, taken, sharing * page_bytes, sharing * cache.bytes_per_window_page, cache.window)
    sizes = size_cache(options, device, use, max_requests, max_len, max_batch_tokens)
    num_pages, num_window_pages, max_len = member.all_min(sizes) if member else sizes
    for stack in stacks:
        stack.cache.allocate(1 + num_pages, 1 + num_window_pages)
    if not files.random_weights:
        warm_up.check_logits(files.name)
    if has_graphs := buckets.is_padded and options.cuda_graphs is not False:
        capture_graphs(runner, rounds)
        torch.cuda.empty_cache()  # the scratch of the runs that compiled them
    profiler = Profiler(planner, runner, num_pages, max_len)
    if member:
        member.all_min(0)  # so that a rank that has failed is not taken to have started
    upkeep = Upkeep(runner, options, _manifests(options, runner), rounds if has_graphs else None, member)
    return _Parts(upkeep, planner, profiler, num_pages, max_len, max_batch_tokens)


def _lead(files: ModelFiles, options: Options, parts: _Parts, driver: Driver | None) -> Engine:
    """Adds all that decides. From here on the other ranks only repeat the runner's calls, the profiler's among them."""
    upkeep, planner, profiler, num_pages, max_len, max_batch_tokens = parts
    runner = upkeep.runner
    runner.driver = driver
    if isinstance(planner, AutoPlanner):
        planner.costs = profiler.measure_rounds(planner)
    prefill_costs = profiler.measure_prefill(max_batch_tokens) if runner.slots.max_requests > 1 else None
    num_states = states.num_states - 1 if (states := runner.target.stack.states) else 0
    windows = runner.target.stack.cache.num_window_pages - 1, runner.target.stack.cache.window
    scheduler = Scheduler(num_pages, runner.slots.max_requests, options.prefix_cache, num_states, *windows)
    overlap = planner.buckets.is_padded
    engine = Engine(
        runner, upkeep, scheduler, planner, prefill_costs, files.vocabulary, max_len, max_batch_tokens, overlap
    )
    engine.drafter_names = [os.fspath(name) for name in options.drafters]
    if driver:
        weakref.finalize(engine, runner.close)  # if it is dropped, or open when Python exits
    return engine


def _default_requests(device: torch.device, weights: float, member: Driver | Worker | None) -> int:
    """Each takes a megabyte or two of tables, which is lost unless the cache can hold its text."""
    if device.type == "cpu":
        return 32
    count = 512 if torch.cuda.get_device_properties(device).total_memory - weights >= _AMPLE_BYTES else 256
    return member.all_min(count) if member else count


def _windows(config: ModelConfig, max_len: int) -> list[int | None]:
    """Each layer's, if a request can outgrow it."""
    windows = (spec.attention.window if isinstance(spec.attention, HeadsSpec) else None for spec in config.specs)
    return [window if window and window_pages(window) < pages_for(max_len) else None for window in windows]


def _manifests(options: Options, runner: Runner) -> dict[str | None, tuple[Manifest, ...]]:
    named = zip(options.drafters, runner.drafters, strict=False)  # the last follows predictions
    own: dict[str | None, tuple[Manifest, ...]]
    own = {os.fspath(name): (drafter.manifest,) for name, drafter in named if drafter.manifest}
    return {None: (runner.target.manifest, *own.pop("mtp", ())), **own}


def _is_padded(device: torch.device) -> bool:
    """Whether steps have a few fixed shapes, and so can be captured and launched ahead."""
    return device.type == "cuda"


def _budget_rule(options: Options, shape: TreeShape | None) -> BudgetRule:
    default_eps = 0.0 if shape else 1e-6  # a pinned tree is verified whole
    eps = default_eps if options.survival_eps is None else float(options.survival_eps)
    return BudgetRule(options.min_verify_len, min(options.max_verify_len or MAX_NODES, MAX_NODES), eps)


def _thresholds(options: Options) -> Thresholds | None:
    thresholds = Thresholds(options.accept_threshold_single, options.accept_threshold_acc)
    if thresholds == (1, 1):
        return None
    logger.warning("An accept threshold is below 1: sampled output will change, and will depend on the drafts.")
    return thresholds
