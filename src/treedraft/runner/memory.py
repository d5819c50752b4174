"""How large the KV cache can be, and how many recurrent states fit."""

import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from treedraft.common.constants import PAGE_SIZE, pages_for
from treedraft.distributed.group import ALONE
from treedraft.errors import TreedraftError
from treedraft.kernels.transfer import working_on
from treedraft.models.files import ModelFiles
from treedraft.models.footprint import Footprint, mtp_bytes
from treedraft.options import Options

logger = logging.getLogger(__name__)

_GPU_FRACTION = 0.9
_CPU_CACHE_BYTES = 4 * 2**30
_MTP_FRACTION, _STATES_FRACTION = 1 / 3, 0.4  # of the memory that the weights leave
_GPU_SCRATCH = 2e9  # about what passes and graphs will take, which is measured only after the states are allocated
_SLOTS_FRACTION = 0.75  # of the states; the others are snapshots even under full load


def free_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return min(psutil.virtual_memory().available, _free_in_container())
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def _free_in_container() -> int:
    try:
        limit, usage = (Path("/sys/fs/cgroup", name).read_text() for name in ("memory.max", "memory.stat"))
        return int(limit) - int(dict(line.split() for line in usage.splitlines())["anon"])
    except (OSError, ValueError, KeyError):  # no cgroup, or no limit
        return sys.maxsize


def gigabytes(count: float) -> str:
    return f"{max(count, 0) / 1e9:,.2f} GB"


def mtp_fits(options: Options, files: ModelFiles, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the MTP layer and its 8-bit head would leave most of the memory that the model does."""
    config, share = files.config, 1 / options.tensor_parallel if device.type == "cuda" else 1
    footprint, mtp = next(_estimates(files, device, dtype, options.tensor_parallel, with_mtp=True))
    head = config.vocab_size * config.hidden_size
    extra = mtp + (head if footprint.head >= 2 * head else 0)  # a quantised head is shared
    return share * extra <= _MTP_FRACTION * (_fraction(options, device) * free_memory(device) - share * footprint.total)


def _estimates(
    files: ModelFiles, device: torch.device, dtype: torch.dtype, num_ranks: int, *, with_mtp: bool
) -> Iterator[tuple[Footprint, float]]:
    """The model and the bytes of its MTP layer: as the config has them, and then as a quantised model's tensors do."""
    ranks = replace(ALONE, count=num_ranks)
    for each in files.stand_ins():
        settings = device, dtype, files.config.stored_dtype, ranks
        with working_on(device):  # samples are packed there
            footprint = Footprint(each.checkpoint(*settings), files.config)
            mtp = mtp_bytes(each.unaltered.checkpoint(*settings), files.config) if with_mtp else 0
        yield footprint, mtp


def check_weights_fit(
    files: ModelFiles,
    device: torch.device,
    dtype: torch.dtype,
    num_ranks: int,
    sharing: int,
    with_mtp: bool = False,
) -> float:
    """Returns the bytes that so many `sharing` ranks need of this memory. On a CPU, running out would be fatal."""
    for footprint, mtp in _estimates(files, device, dtype, num_ranks, with_mtp=with_mtp):
        size, free = (footprint.total + mtp) * sharing / num_ranks, free_memory(device)
        if size > free:
            where = "" if num_ranks == 1 else " on each rank" if sharing == 1 else f" for {sharing} ranks"
            raise TreedraftError(
                f"The weights of {files.name}{' with its MTP layer' if with_mtp else ''} "
                f"need {gigabytes(size)}{where}, and {gigabytes(free)} of memory is free. "
                "Free some, raise tensor_parallel, or use quantization, a smaller model or a 16-bit dtype."
            )
    return size


def count_states(options: Options, device: torch.device, free: int, needed: float, state_bytes: int) -> int:
    """So many recurrent states are worth their memory, beside the weights and keys that are `needed` in any case."""
    share = _STATES_FRACTION * (_fraction(options, device) * free - needed - _GPU_SCRATCH * (device.type == "cuda"))
    if device.type == "cpu" and options.memory_fraction is None:
        share = min(share, _CPU_CACHE_BYTES)
    return max(int(share // state_bytes), 0)


def share_states(options: Options, max_requests: int, count: int) -> tuple[int, int]:
    """The most requests, lowered to fit so many states unless the user has set it, and the states to allocate."""
    if not options.max_requests:
        max_requests = min(max_requests, max(int(_SLOTS_FRACTION * count), 1))
    if not options.prefix_cache:
        return max_requests, max_requests
    return max_requests, min(max(count, max_requests + 2), 2 * max_requests + 32)


@dataclass(frozen=True)
class MemoryUse:
    free_at_start: int
    taken: int  # by weights, tables and scratch
    page_bytes: int  # over the target and the drafter


def size_cache(
    options: Options, device: torch.device, use: MemoryUse, max_requests: int, max_len: int
) -> tuple[int, int]:
    """The number of pages, and the longest request that they can hold."""
    fraction = _fraction(options, device)
    available = fraction * use.free_at_start - use.taken
    fitting = int(available // use.page_bytes) - 1  # less the scratch page
    least = pages_for(options.kv_cache_tokens or options.max_model_len or 1)
    if fitting < least:
        setting = "kv_cache_tokens" if options.kv_cache_tokens else "max_model_len"
        remedy = f"Lower {setting}" if fitting > 0 else "Free some, or lower max_requests or max_batch_tokens"
        raise TreedraftError(
            f"Too little memory: a KV cache of {least * PAGE_SIZE:,} tokens needs {gigabytes(least * use.page_bytes)}, "
            f"and {gigabytes(available)} is left after weights and scratch. "
            f"{remedy}{', or raise memory_fraction' if fraction < 1 else ''}."
        )
    num_pages = min(fitting, max_requests * (pages_for(max_len) + 2))
    if options.kv_cache_tokens:
        num_pages = least
    elif device.type == "cpu" and options.memory_fraction is None:
        num_pages = min(num_pages, max(least, _CPU_CACHE_BYTES // use.page_bytes))

    capacity = num_pages * PAGE_SIZE
    if capacity < max_len:
        if options.max_model_len:
            raise TreedraftError(
                f"A KV cache of {capacity:,} tokens cannot hold max_model_len={max_len:,}. "
                "Raise kv_cache_tokens, or lower max_model_len."
            )
        logger.info("The KV cache holds %d tokens, so requests are limited to that instead of %d.", capacity, max_len)
    return num_pages, min(capacity, max_len)


def _fraction(options: Options, device: torch.device) -> float:
    return options.memory_fraction or (1.0 if options.kv_cache_tokens or device.type == "cpu" else _GPU_FRACTION)
