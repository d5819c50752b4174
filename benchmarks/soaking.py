"""What the two soaks share: tiny models of every family and weight format, and processes that take one at a time."""

import contextlib
import functools
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

import transformers
from common import DATA, DEVICE, command_line, sized

sys.path.append(str(DATA.parent))  # the tests make the models

import format_support
import random_models

ON_GPU = DEVICE.type == "cuda"
LENGTH = 512
# The same in both soaks and for all models, so that they share most kernels.
OPTIONS = {"max_model_len": LENGTH, "max_requests": sized(64, 8), "dtype": "bfloat16" if ON_GPU else "float32"}

# Trained models, each with its format and drafters. Families that are not named here have random weights.
_TRAINED = {
    "qwen3": ("qwen3", None, "eagle3", "dflash-zlab"),
    "qwen3-awq": ("qwen3", "awq", "eagle1", "dspark-deepspec"),
    "qwen3-gguf": ("qwen3", "gguf", "llama-small", "eagle3-speculators"),
    "qwen3.5": ("qwen3.5", None, "mtp", "dflash2"),
    "deepseek-v3": ("deepseek-v3", "fp8-blocks", "mtp"),
    "llama": ("llama-small", "lora", "llama-small"),
}
_FORMATS = {
    **{"qwen3.5-moe": "compressed-tensors", "qwen3-moe": "modelopt", "muse-glimmer": "gptq", "gpt-oss": "mxfp4"},
    **{"qwen2": "int4", "granite": "int8", "smollm3": "fp8", "mistral": "fp8-cache"},
}
# Heads of published sizes have kernels of their own.
_HEADS = {
    "ministral3": {"head_dim": 128},
    "qwen3.5-moe": {"head_dim": 256},
    "gemma4-unified": {"head_dim": 256, "global_head_dim": 512},
    "latent": {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64},
}
_RANDOM = random_models.FAMILIES | {"latent": random_models.FAMILIES["deepseek-v3"]}
NAMES = list(dict.fromkeys([*_TRAINED, *_FORMATS, *_HEADS, *_RANDOM]))  # the slowest to compile come first


class Model(NamedTuple):
    path: Path
    options: dict
    drafters: list  # that have weights


def save_model(name, folder):
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    path = folder / "model"
    if name in _TRAINED:
        source, kind, *drafters = _TRAINED[name]
        random_models.copy_model(path, DATA / source)
        drafters = [each if each == "mtp" else DATA / each for each in drafters]
    else:
        settings, kind = _RANDOM[name] | _HEADS.get(name, {}), _FORMATS.get(name)
        random_models.save_random_model(path, **settings)
        for file in "tokenizer.json", "tokenizer_config.json", "generation_config.json":
            shutil.copyfile(random_models.SMALL / file, path / file)
        drafters = [] if name.startswith("qwen3.5") else [path]  # a recurrent model cannot draft
        if name == "gemma4":
            from assistants import save_gemma_assistant

            save_gemma_assistant(folder / "assistant", path)
            drafters.append(folder / "assistant")
    path, options = _in_format(path, kind)
    return Model(path, OPTIONS | options, drafters)


def _in_format(path, kind):
    """The model, and the options that it needs."""
    if kind in format_support.SETTINGS:
        format_support.save_quantised(path, kind)
    elif kind == "mxfp4":
        format_support.save_mxfp4(path)
    elif kind == "fp8-blocks":
        random_models.quantise(path, [32, 32])
    elif kind == "fp8-cache":
        return path, {"kv_cache_dtype": "fp8"}
    elif kind == "gguf":
        from weights.gguf_support import convert

        return convert(path, path.with_suffix(".gguf")), {}
    elif kind == "lora":
        from support import reference
        from weights.lora_support import save_adapter

        case = reference("formats", "lora.json")["plain"]
        return path, {"lora": save_adapter(path.with_name("lora"), case["config"], case["shapes"])}
    elif kind:
        return path, {"quantization": kind}
    return path, {}


def soak_command_line(description, cores_each):
    parser = command_line(description)
    parser.add_argument("models", nargs="*", default=sized(NAMES, ["qwen3.5"]), help=f"of {', '.join(NAMES)}")
    parser.add_argument("--processes", type=int, default=sized(max(os.cpu_count() // cores_each, 1), 1))
    parser.add_argument("--seconds", type=float, default=float("inf"), help="after which no more work is begun")
    return parser


def over_models(soak, arguments, meanwhile=lambda: None):
    """Calls `soak(name, model, arguments, deadline)`, which returns counts and its checks by name, for each model.

    Returns the sum of the counts, and the models that failed. `meanwhile` runs while the processes start.
    """
    if unknown := set(arguments.models) - set(NAMES):
        sys.exit(f"Unknown models: {', '.join(unknown)}")
    os.environ["OMP_NUM_THREADS"] = "1"
    began, totals, failed = time.monotonic(), Counter(), []
    run = functools.partial(_run, soak, arguments, began + arguments.seconds)
    with contextlib.ExitStack() as stack:
        results = map(run, arguments.models)
        if arguments.processes > 1:
            pool = stack.enter_context(ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn")))
            results = (each.result() for each in as_completed([pool.submit(run, name) for name in arguments.models]))
            meanwhile()
        for name, counts, faults in results:
            figures = ", ".join(f"{count:,.0f} {what}" for what, count in counts.items())
            print(f"{time.monotonic() - began:4.0f} s  {name}: {figures}", *faults, sep="\n  FAILED: ", flush=True)
            totals.update(counts)
            failed += [name] * bool(faults)
    print("In all:", ", ".join(f"{count:,.0f} {what}" for what, count in totals.items()))
    return totals, failed


def _run(soak, arguments, deadline, name):
    if time.monotonic() > deadline:
        return name, {}, ["no time was left for it"]
    try:
        with tempfile.TemporaryDirectory() as folder:
            counts, checks = soak(name, save_model(name, Path(folder)), arguments, deadline)
    except Exception:  # the other models go on
        return name, {}, [traceback.format_exc()]
    return name, counts, [check for check, holds in checks.items() if not holds]
