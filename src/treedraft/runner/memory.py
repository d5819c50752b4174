"""How large the KV cache can be, and how many recurrent states fit."""

import logging
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from treedraft.common.constants import PAGE_SIZE, pages_for, window_pages
from treedraft.distributed.group import ALONE
from treedraft.errors import TreedraftError
from treedraft.kernels.transfer import working_on
from treedraft.models.files import ModelFiles
from treedraft.models.footprint import Footprint, mtp_bytes
from treedraft.options import Options

logger = logging.getLogger(__name__)

_GPU_FRACTION, _STRETCHED_FRACTION = 0.9, 0.95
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
    """What there is, and what pages cost. The *windows* are the target's layers whose pages are freed behind one."""

    free_at_start: int
    taken: int  # by weights, tables and scratch
    page_bytes: int  # over the drafters and the target's other layers
    window_page_bytes: int = 0
    window: int = 0

    @property
    def least_window_pages(self) -> int:
        """For one request, whose prompt then runs a few pages at a time."""
        return window_pages(self.window) + 2

    def least_bytes(self, num_pages: int) -> int:
        """For one request of so many pages."""
        return num_pages * self.page_bytes + min(num_pages, self.least_window_pages) * self.window_page_bytes

    def most_pages(self, size: float) -> float:
        """The inverse of `least_bytes`."""
        if size < self.least_bytes(self.least_window_pages):
            return size / (self.page_bytes + self.window_page_bytes)
        rest = size - self.least_window_pages * self.window_page_bytes
        return rest / self.page_bytes if self.page_bytes else sys.maxsize

    def balance(self, max_len: int) -> float:
        """Pages for each of the windows'. Short requests need one, and the longest many more.

        At this ratio both get the same part, at least half, of what the best ratio for them would hold.
        """
        even = 1 + self.window_page_bytes / self.page_bytes if self.page_bytes else math.inf
        return min(even, pages_for(max_len) / window_pages(self.window)) if self.window else 1

    def balanced_pages(self, size: float, max_len: int) -> float:
        return min(size / (self.page_bytes + self.window_page_bytes / self.balance(max_len)), self.most_pages(size))


def size_cache(
    options: Options, device: torch.device, use: MemoryUse, max_requests: int, max_len: int, max_batch_tokens: int
) -> tuple[int, int, int]:
    """The number of pages, that of the windows' pages, and the longest request that they can hold."""
    fraction = _fraction(options, device)
    available = fraction * use.free_at_start - use.taken
    least = pages_for(options.kv_cache_tokens or options.max_model_len or 1)
    if options.max_model_len and not options.memory_fraction:  # the default gives way to one request, in whole chunks
        needed = use.least_bytes(1) + use.least_bytes(least) + pages_for(max_batch_tokens) * use.window_page_bytes
        available = max(available, min(needed, _STRETCHED_FRACTION * use.free_at_start - use.taken))
    share = available - use.least_bytes(1)  # less the scratch page
    if share < use.least_bytes(least):
        setting = "kv_cache_tokens" if options.kv_cache_tokens else "max_model_len"
        has_some = share >= use.least_bytes(1)
        remedy = f"Lower {setting}" if has_some else "Free some, or lower max_requests or max_batch_tokens"
        raise TreedraftError(
            f"Too little memory: a KV cache of {least * PAGE_SIZE:,} tokens needs {gigabytes(use.least_bytes(least))}, "
            f"and {gigabytes(available)} is left after weights and scratch. "
            f"{remedy}{', or raise memory_fraction' if fraction < 1 else ''}."
        )
    most = least if options.kv_cache_tokens else max_requests * (pages_for(max_len) + 2)
    if options.kv_cache_tokens:
        share -= (1 - _GPU_FRACTION) * use.free_at_start  # windows that are only wanted must not take the last of it
    elif device.type == "cpu" and options.memory_fraction is None:
        share = min(share, _CPU_CACHE_BYTES)
    num_pages = num_window_pages = min(max(int(use.balanced_pages(share, max_len)), least), most)
    if use.window:
        # Enough for all that the other pages can run. A chunk's pages serve the prefix cache in between.
        # That keeps a window for each long request, since a next turn may part from it at its prompt's end.
        cached = window_pages(use.window) + max(num_pages - pages_for(max_len), 0) / use.balance(max_len)
        spare = max(pages_for(max_batch_tokens), options.prefix_cache * cached)
        fitting = (share - num_pages * use.page_bytes) / use.window_page_bytes
        wanted = min(max_requests * window_pages(use.window) + spare, fitting)
        num_window_pages = min(max(int(wanted), use.least_window_pages), num_pages)
        rest = share - num_window_pages * use.window_page_bytes
        if use.page_bytes and num_window_pages >= use.least_window_pages:
            num_pages = min(max(int(rest // use.page_bytes), num_pages), most)
        sizes = (count * PAGE_SIZE for count in (num_window_pages, window_pages(use.window)))
        logger.info("Layers with a window hold %d tokens. A long request takes %d of them.", *sizes)

    capacity = num_pages * PAGE_SIZE
    if capacity < max_len:
        if options.max_model_len:
            raise TreedraftError(
                f"A KV cache of {capacity:,} tokens cannot hold max_model_len={max_len:,}. "
                "Raise kv_cache_tokens, or lower max_model_len."
            )
        logger.info("The KV cache holds %d tokens, so requests are limited to that instead of %d.", capacity, max_len)
    return num_pages, num_window_pages, min(capacity, max_len)


def _fraction(options: Options, device: torch.device) -> float:
    return options.memory_fraction or (1.0 if options.kv_cache_tokens or device.type == "cpu" else _GPU_FRACTION)
