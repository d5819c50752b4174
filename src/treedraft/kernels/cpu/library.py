"""Compiles this folder's C for the CPU at hand on first use, as Triton does its kernels, and keeps the result."""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import shutil
import struct
import subprocess
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from treedraft.common import constants
from treedraft.common.constants import CONV_TAPS, MAX_PATH, PAGE_SIZE, SNAPSHOT_AT
from treedraft.kernels import tables
from treedraft.kernels.reference import scores

logger = logging.getLogger(__name__)

_FOLDER = Path(__file__).parent
_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "f": ctypes.c_double}
_SIGNATURES = {  # pointers, integers and floats; a result says that memory ran out
    "multiply": "ppppip",
    "multiply_heads": "pppiii",
    "pack_floats": "ppiiiii",
    "pack_codes": "pp",
    "look_up": "pppi",
    **dict.fromkeys(["add_children", "next_frontier", "chain_rows", "sample", "rank_candidates"], "p"),
    **dict.fromkeys(["merge_trees", "flatten_trees", "accept_paths", "commit_paths", "compact_kv"], "p"),
    "split_budget": "pf",
    "find_turns": "pf",
    "remember_suffixes": "pppppi",
    "match_suffixes": "pppppiiii",
    "rms_norm": "pppppiif",
    "rotate_and_store": "pppppppiiiiifi",
    "attend": "pppppiii",
    "run_layers": "pppppppiiiif",
    "gated_delta": "p",
    "commit_states": "pppi",
}
FLAGS = (
    *("-O2", "-ftree-vectorize", "-ffp-contract=off", "-fPIC", f"-DPAGE_SIZE={PAGE_SIZE}", f"-DMAX_PATH={MAX_PATH}"),
    *(f"-DCONV_TAPS={CONV_TAPS}", f"-DSNAPSHOT_AT={SNAPSHOT_AT}"),
    *(f"-D{name}={getattr(tables, name)}" for name in ("IN_PROMPT", "IS_STOP", "ONE_OUTPUT")),
    *(f"-D{name}={getattr(scores, name):#x}" for name in ("GOLDEN", "MIX_1", "MIX_2")),
    f"-DLARGEST_SCORE={scores.LARGEST_SCORE}f",
    *(f"-D{name}={str(value).strip('()')}" for name, value in vars(constants).items() if name.startswith("SUFFIX_")),
    *(f"-D{name}={getattr(constants, name)}" for name in ("KNEE", "SUREST", "CURVE_SLOPES", "CURVE_DEPTHS")),
)


@functools.cache
def is_available() -> bool:
    try:
        library()
    except (OSError, ValueError, AttributeError, subprocess.CalledProcessError) as error:
        lines = (getattr(error, "stderr", None) or str(error)).splitlines()
        logger.warning(
            "The CPU's kernels could not be compiled (%s). They need AVX2 or 64-bit Arm, and GCC or Clang, which CC "
            "may name. Without them a model runs many times slower, and its weights may take twice the memory.",
            next((line for line in lines if "error" in line), lines[-1]).strip(),
        )
        return False
    return True


@functools.cache
def library() -> ctypes.CDLL:
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_target(), *FLAGS, "-x", "c", "-"]
    # A compiler's own macros tell its version and the CPU's features, so machines can share a home folder.
    identity = [*command, _run([*command, "-dM", "-E"], ""), *map(Path.read_text, sorted(_FOLDER.glob("*.[ch]")))]
    name = f"kernels-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.so"
    with suppress(OSError, RuntimeError):  # not compiled yet
        return _open(_cache() / name)
    source = "".join(f'#include "{path.name}"\n' for path in sorted(_FOLDER.glob("*.c")))
    with TemporaryDirectory() as scratch:
        built = Path(scratch, name)
        _run([*command, "-shared", "-I", str(_FOLDER), "-o", str(built), "-lm"], source)
        with suppress(OSError, RuntimeError):  # no home, or one that is read-only, full or noexec: each start compiles
            _cache().mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=_cache()) as beside:  # other processes must see all of the file or none
                return _open(Path(shutil.copy(built, beside)).replace(_cache() / name))
        return _open(built)


def _target() -> list[str]:
    if platform.machine() not in ("aarch64", "arm64"):
        # x86 reorders instructions by itself, and GCC 13 would spend over 20 s on that for Intel's.
        return ["-march=native", "-fno-schedule-insns2"]
    # Not every compiler for Arm knows "native". Apple's assumes dot products, and Linux tells of them.
    with suppress(OSError):
        if "asimddp" in Path("/proc/cpuinfo").read_text().split():
            return ["-march=armv8.2-a+dotprod"]
    return []


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "treedraft")


def _run(command: list[str], source: str) -> str:
    return subprocess.run(command, input=source, capture_output=True, errors="replace", check=True).stdout


def _open(path: Path) -> ctypes.CDLL:
    opened = ctypes.CDLL(str(path))
    for name, letters in _SIGNATURES.items():
        getattr(opened, name).argtypes = [_TYPES[letter] for letter in letters]
    for name in "parallel_for", "get_num_threads":
        theirs = getattr(ctypes.CDLL(torch._C.__file__), f"torch_{name}")
        ctypes.c_void_p.in_dll(opened, name).value = ctypes.cast(theirs, ctypes.c_void_p).value
    return opened


def constant(name: str) -> int:
    return ctypes.c_int64.in_dll(library(), name).value


def address(tensor: torch.Tensor | None) -> int | None:
    """Of a contiguous tensor, which the caller keeps alive."""
    assert tensor is None or tensor.is_contiguous()
    return None if tensor is None else tensor.data_ptr()


def words(*fields: torch.Tensor | int | None) -> bytes:
    """A struct of integers and pointers. The caller keeps the tensors alive, which hold int32 or float32 in order."""
    values = []
    for field in fields:
        if isinstance(field, torch.Tensor):
            assert field.is_contiguous() and field.itemsize == 4  # noqa: PT018
            field = field.data_ptr()
        values.append(field or 0)
    return struct.pack(f"{len(values)}q", *values)


def integers(*shape: int) -> torch.Tensor:
    """For C to fill."""
    return torch.empty(shape, dtype=torch.int32)


def floats(tensor: torch.Tensor) -> torch.Tensor:
    """As C reads it: contiguous and in float32. A tensor that is so already is not copied."""
    return tensor if tensor.dtype is torch.float32 and tensor.is_contiguous() else tensor.float().contiguous()


def int32s(tensor: torch.Tensor) -> torch.Tensor:
    """Likewise."""
    return tensor if tensor.dtype is torch.int32 and tensor.is_contiguous() else tensor.int().contiguous()


def narrowed(result: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """From float32, rounded once."""
    return result if like.dtype is torch.float32 else result.to(like.dtype)
