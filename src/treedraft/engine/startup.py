"""From options to a running engine."""

import logging
from collections.abc import Callable

import torch

from treedraft import checks
from treedraft.drafters.base import Context, Drafter
from treedraft.drafters.loading import open_drafter
from treedraft.drafters.ngram import Ngram
from treedraft.drafters.shape import Shape, parse_tree
from treedraft.engine.engine import Engine
from treedraft.engine.graphs import Graphs
from treedraft.engine.memory import MemoryUse, check_weights_fit, free_memory, size_cache
from treedraft.engine.planner import Planner
from treedraft.engine.prefill import Prefill
from treedraft.engine.round import Round
from treedraft.engine.scheduler import Scheduler
from treedraft.engine.slots import Slots
from treedraft.errors import TreedraftError
from treedraft.kernels.packing import can_pack
from treedraft.kernels.rows import Run, run_rows
from treedraft.limits import MAX_ROUND_ROWS, SCRATCH_SLOT
from treedraft.models.config import DTYPES
from treedraft.models.decoder import Decoder
from treedraft.models.files import ModelFiles
from treedraft.options import Options

progress = logging.getLogger("treedraft.progress")


def start_engine(files: ModelFiles, options: Options) -> Engine:
    device, shape = _choose_device(options), parse_tree(options.tree)
    if options.max_model_len and options.max_model_len > files.config.max_positions:
        raise TreedraftError(
            f"max_model_len is {options.max_model_len:,}, but {files.name} has {files.config.max_positions:,} "
            "positions. Lower it, or extend the model with rope_scaling in config_overrides."
        )
    load_drafter = open_drafter(options, files)
    if shape and load_drafter is None:
        raise TreedraftError(
            f'The tree {options.tree!r} needs a drafter, and draft is "none". Leave out one of the two.'
        )
    try:
        with torch.inference_mode(), torch.cuda.device(device if device.type == "cuda" else -1):
            return _assemble(files, options, device, load_drafter, shape)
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
    files: ModelFiles,
    options: Options,
    device: torch.device,
    load_drafter: Callable[[Context], Drafter] | None,
    shape: Shape | None,
) -> Engine:
    config, on_gpu = files.config, device.type == "cuda"
    dtype = DTYPES.get(options.dtype, config.stored_dtype if on_gpu else torch.float32)
    max_batch_tokens = options.max_batch_tokens or (4096 if on_gpu else 512)
    max_requests = min(options.max_requests or (256 if on_gpu else 32), max_batch_tokens)  # each needs a row
    max_len = options.max_model_len or config.max_positions

    free_at_start = free_memory(device)
    is_packed = not on_gpu and config.stored_dtype.itemsize == 2 and can_pack()
    check_weights_fit(files.name, config, 2 if is_packed else dtype.itemsize, free_at_start)
    allocated_at_start = torch.cuda.memory_reserved(device) if on_gpu else 0
    slots = Slots(max_requests, max_len, config.vocab_size, device)
    target = Decoder(files.checkpoint(device, dtype, config.stored_dtype), config, slots.sequences.pages)
    drafter = load_drafter(Context(target, slots.sequences, slots.sampling, device, dtype)) if load_drafter else None
    is_auto = shape is None
    if drafter and is_auto:
        shape = _default_shape(drafter, on_gpu)
    planner = Planner(shape, is_auto, max_requests, min(max_batch_tokens, MAX_ROUND_ROWS), on_gpu)
    round_ = Round(target, drafter, slots, max_requests, planner.max_nodes, max_len)
    prefill = Prefill(target, drafter, slots, round_)

    stacks = [target.stack, *(drafter.stacks if drafter else ())]
    taken = free_at_start - free_memory(device)
    if on_gpu:
        for stack in stacks:
            stack.allocate(1)
        settled = torch.cuda.memory_reserved(device)
        taken = (
            settled - allocated_at_start + _warm_up(prefill, round_, planner, drafter, slots, max_batch_tokens, max_len)
        )
    use = MemoryUse(free_at_start, taken, sum(stack.page_bytes for stack in stacks))
    num_pages, max_len = size_cache(options, device, use, max_requests, max_len)
    for stack in stacks:
        stack.allocate(1 + num_pages)
    if on_gpu and options.cuda_graphs is not False:
        round_.graphs, plans = Graphs(), planner.all_plans()
        for index, plan in enumerate(plans):
            progress.info("Compiling kernels and capturing graphs: %d of %d", index + 1, len(plans))
            round_.capture(round_.graphs, plan)
    scheduler = Scheduler(num_pages, max_requests, max_batch_tokens, options.prefix_cache)
    return Engine(target, drafter, slots, scheduler, planner, prefill, round_, max_len, max_batch_tokens, on_gpu)


def _default_shape(drafter: Drafter, on_gpu: bool) -> Shape:
    if on_gpu:
        return Shape(8, 4, 32) if isinstance(drafter, Ngram) else Shape(6, 8, 32)
    return Shape(5, 2, 6) if isinstance(drafter, Ngram) else Shape(4, 2, 6)


def _warm_up(
    prefill: Prefill,
    round_: Round,
    planner: Planner,
    drafter: Drafter | None,
    slots: Slots,
    num_tokens: int,
    max_len: int,
) -> int:
    """Runs the largest steps on the scratch slot, and returns the GPU memory to keep for their scratch."""

    def peak_of(work: Callable[[], object]) -> int:
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        work()
        return torch.cuda.memory_reserved() - before

    def read_prompts() -> None:
        runs = [Run(SCRATCH_SLOT, 0, min(max_len, num_tokens - done)) for done in range(0, num_tokens, max_len)]
        prefill.draw(prefill.read(runs), [(SCRATCH_SLOT, 0)] * max(plan.num_requests for plan in plans))
        slots.sequences.lengths[SCRATCH_SLOT].zero_()
        if drafter and drafter.reads_text:
            drafter.catch_up(run_rows(slots.sequences, runs))

    progress.info("Compiling kernels and measuring memory")
    plans = planner.all_plans()
    largest = plans[0]
    # Graphs keep a pool of their own, so the two peaks add up.
    scratch = peak_of(read_prompts) + peak_of(
        lambda: round_.launch([], largest, largest.shape.depth + 1 if largest.shape else 1)
    )
    torch.cuda.empty_cache()
    return scratch
