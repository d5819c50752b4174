"""From options to a running engine."""

import logging
from collections.abc import Callable, Sequence

import torch

from treedraft import checks
from treedraft.drafters.base import Context
from treedraft.drafters.loading import Opened, open_drafters
from treedraft.drafters.ngram import Ngram
from treedraft.drafters.shape import Shape, parse_tree
from treedraft.engine.engine import Engine
from treedraft.engine.grammar import Vocabulary
from treedraft.engine.graphs import Graphs
from treedraft.engine.memory import MemoryUse, check_weights_fit, free_memory, size_cache
from treedraft.engine.planning.auto import AutoPlanner
from treedraft.engine.planning.pinned import PinnedPlanner
from treedraft.engine.planning.plan import Limits, Plan
from treedraft.engine.prefill import Prefill
from treedraft.engine.rehearsal import Rehearsal
from treedraft.engine.round import Round
from treedraft.engine.scheduler import Scheduler
from treedraft.engine.slots import Slots
from treedraft.errors import TreedraftError
from treedraft.kernels.rows import Run, run_rows
from treedraft.kernels.tables import BudgetRule, Thresholds
from treedraft.limits import MAX_CHILDREN, MAX_DEPTH, MAX_NODES, MAX_ROUND_ROWS, SCRATCH_SLOT
from treedraft.models.config import DTYPES
from treedraft.models.decoder import Decoder
from treedraft.models.files import ModelFiles
from treedraft.options import Options

logger = logging.getLogger(__name__)
progress = logging.getLogger("treedraft.progress")


def start_engine(files: ModelFiles, options: Options) -> Engine:
    device, shape = _choose_device(options), parse_tree(options.tree)
    if options.max_model_len and options.max_model_len > files.config.max_positions:
        raise TreedraftError(
            f"max_model_len is {options.max_model_len:,}, but {files.name} has {files.config.max_positions:,} "
            "positions. Lower it, or extend the model with rope_scaling in config_overrides."
        )
    if shape and (options.max_draft_depth or options.max_draft_topk):
        raise TreedraftError(
            'max_draft_depth and max_draft_topk are ceilings for tree="auto". Leave them out, or the tree.'
        )
    drafters = open_drafters(options, files, shape)
    if shape and not drafters:
        logger.info('With draft="none", the tree applies only to requests that bring a prediction.')
    try:
        with torch.inference_mode(), torch.cuda.device(device if device.type == "cuda" else -1):
            return _assemble(files, options, device, drafters, shape)
    except torch.OutOfMemoryError:
        pass  # leaves the block, so that the tensors in the traceback are freed
    raise TreedraftError(
        f"{device} ran out of memory while starting {files.name}. "
        "Free some, or lower memory_fraction, kv_cache_tokens, max_requests or max_batch_tokens."
    )


def _choose_device(options: Options) -> torch.device:
    name = str(options.device)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        if options.cuda_graphs:
            raise TreedraftError("cuda_graphs needs a GPU, and the device is the CPU. Leave the option out.")
        return torch.device(name)
    kind, _, index = name.partition(":")
    if kind != "cuda" or not (name == kind or index.isdecimal()):
        checks.refuse("device", name, '"auto", "cpu", "cuda" or "cuda:N"')
    if int(index or 0) >= torch.cuda.device_count():
        raise TreedraftError(
            f"The device is {name}, and PyTorch sees {torch.cuda.device_count()} GPUs. "
            'Use device="cpu", or check the driver and the PyTorch build.'
        )
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def _assemble(
    files: ModelFiles, options: Options, device: torch.device, drafters: Sequence[Opened], shape: Shape | None
) -> Engine:
    config, on_gpu = files.config, device.type == "cuda"
    dtype = DTYPES.get(options.dtype, config.stored_dtype if on_gpu else torch.float32)
    max_batch_tokens = options.max_batch_tokens or (4096 if on_gpu else 512)
    max_requests = min(options.max_requests or (256 if on_gpu else 32), max_batch_tokens)  # each needs a row
    max_len = options.max_model_len or config.max_positions

    free_at_start = free_memory(device)
    check_weights_fit(files.name, config, device, dtype)
    reserved_at_start = torch.cuda.memory_reserved(device) if on_gpu else 0
    slots = Slots(max_requests, max_len, config.vocab_size, device)
    target = Decoder(files.checkpoint(device, dtype, config.stored_dtype), config, slots.sequences.pages)
    context = Context(target, slots.sequences, slots.sampling, device, dtype)
    sources = []
    for drafter in drafters:
        if drafter.model:
            check_weights_fit(*drafter.model, device, dtype)
        sources.append(drafter.load(context))
    sources.append(Ngram(context, slots.predictions))
    limits = Limits(
        max_requests,
        min(max_batch_tokens, MAX_ROUND_ROWS),
        on_gpu,
        _budget_rule(options, shape),
        options.verify_budget,
        options.max_draft_depth or MAX_DEPTH,
        options.max_draft_topk or MAX_CHILDREN,
    )
    planner = PinnedPlanner(sources, limits, shape) if shape else AutoPlanner(sources, limits)
    round_ = Round(target, planner, slots, max_len, _thresholds(options))
    prefill = Prefill(target, slots, round_)

    stacks = [target.stack, *(stack for source in sources for stack in source.stacks)]
    taken = free_at_start - free_memory(device)
    if on_gpu:
        for stack in stacks:
            stack.allocate(1)
        taken = torch.cuda.memory_reserved(device) - reserved_at_start
        taken += _warm_up(prefill, round_, planner.all_plans, slots, max_batch_tokens, max_len, max_requests)
    use = MemoryUse(free_at_start, taken, sum(stack.page_bytes for stack in stacks))
    num_pages, max_len = size_cache(options, device, use, max_requests, max_len)
    for stack in stacks:
        stack.allocate(1 + num_pages)

    if on_gpu and options.cuda_graphs is not False:
        round_.graphs = Graphs()
        for index, plan in enumerate(planner.all_plans):
            progress.info("Compiling kernels and capturing graphs: %d%%", 100 * index // len(planner.all_plans))
            round_.capture(round_.graphs, plan)
    if isinstance(planner, AutoPlanner):
        planner.costs = Rehearsal(planner, round_, slots, stacks, max_len).measure()
    scheduler = Scheduler(num_pages, max_requests, max_batch_tokens, options.prefix_cache)
    vocabulary = Vocabulary(files.tokenizer, config.vocab_size, files.eos_token_ids())
    return Engine(target, slots, scheduler, planner, prefill, round_, vocabulary, max_len, max_batch_tokens, on_gpu)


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


def _warm_up(
    prefill: Prefill,
    round_: Round,
    plans: Sequence[Plan],
    slots: Slots,
    num_tokens: int,
    max_len: int,
    max_requests: int,
) -> int:
    """Runs the largest steps on the scratch slot, and returns the GPU memory to keep for their scratch."""

    def peak_of(work: Callable[[], object]) -> int:
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        work()
        return torch.cuda.memory_reserved() - before

    def read_prompts() -> None:
        runs = [Run(SCRATCH_SLOT, 0, min(max_len, num_tokens - done)) for done in range(0, num_tokens, max_len)]
        prefill.draw(prefill.read(runs), [(SCRATCH_SLOT, 0)] * max_requests)
        slots.sequences.lengths[SCRATCH_SLOT].zero_()
        round_.drafting.catch_up(run_rows(slots.sequences, runs))

    def run_rounds() -> None:
        for plan in plans[0], max(plans, key=lambda plan: plan.num_requests * plan.depth):
            round_.launch([], [], plan, plan.depth + 1)

    progress.info("Compiling kernels and measuring memory")
    # Graphs keep a pool of their own, so the two peaks add up.
    scratch = peak_of(read_prompts) + peak_of(run_rounds)
    torch.cuda.empty_cache()
    return scratch
