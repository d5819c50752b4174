"""Compiles every kernel for a GPU that need not be present, and fails if one would not fit its shared memory.

Usage: python compile_for.py CAPABILITY SHARED_KIB [DTYPE]
"""

import functools
import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from twins import twin

from treedraft import LLM, SamplingParams, kernels
from treedraft.kernels import dispatch
from treedraft.kernels.tables import Weight

# Llama-3.1-8B's attention and vocabulary in a model that is quick to run
CONFIG = {
    "model_type": "qwen3",
    "vocab_size": 128256,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 5,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}


def compile_instead_of_launching(capability, limit):
    """Returns the dictionary that will hold each kernel's largest use of shared memory."""
    needs = {}
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        utils=SimpleNamespace(get_device_properties=lambda index: {"max_shared_mem": limit}),
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def compile_only(function, *args, grid, warmup, **options):
        kernel = run(function, *args, grid=grid, warmup=True, **options)
        needs[kernel.name] = max(needs.get(kernel.name, 0), kernel.metadata.shared)

    triton.JITFunction.run = compile_only
    return needs


def compile_then_define(kernel, definition, *args, **keywords):
    compiled, result = kernel(*args, **keywords), definition(*args, **keywords)
    return functools.partial(compile_then_define, compiled, result) if callable(result) else result


def main(capability, shared_kib, dtype="bfloat16"):
    needs = compile_instead_of_launching(int(capability), int(shared_kib) * 1024)
    for outputs in (4096, 6144, 28672):
        weight = Weight(torch.empty(outputs, 4096, dtype=getattr(torch, dtype)))
        for rows in (16, 32, 64, 128, 256, 512, 1024):
            twin(kernels.linear)(weight.matrix[:rows], weight, gated=outputs > 8192, float32=True)
    twin(kernels.add_parts)(torch.empty(8, 7168, dtype=getattr(torch, dtype)))

    dispatch.uses_triton = lambda tensor: True
    for operation in (getattr(kernels, name) for name in kernels.__all__):
        shadow = functools.partial(compile_then_define, twin(operation), operation.__wrapped__)
        setattr(sys.modules[twin(operation).__module__], operation.__name__, shadow)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        for options in (
            {"draft": "ngram", "tree": "dynamic:16,16,256"},
            {"draft": [folder, "ngram"], "tree": "dynamic:2,8,16", "accept_threshold_acc": 0.5},
            {"draft": "ngram", "tree": "auto", "verify_budget": 4, "max_requests": 1},
        ):
            with LLM(folder, dtype=dtype, device="cpu", load_format="dummy", max_model_len=512, **options) as llm:
                llm.generate([[1] * 9], SamplingParams(max_tokens=3, seed=0, prediction=[1, 2, 3]))

    print(json.dumps(needs))
    if too_large := [name for name, size in needs.items() if size > int(shared_kib) * 1024]:
        sys.exit(f"Over {shared_kib} KiB of shared memory: {too_large}")


if __name__ == "__main__":
    main(*sys.argv[1:])
