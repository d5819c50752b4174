"""Compiles every kernel for a GPU that need not be present, and fails if one would not fit its shared memory.

Usage: python compile_for.py TARGET [DTYPE] [SAMPLE]
With a SAMPLE of n, it takes only every n-th of the dense products' tilings; with 0, only the kernels in Gluon.
"""

import functools
import itertools
import json
import math
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from grouped_support import random_grouped
from triton.backends.compiler import GPUTarget
from twins import random_weight, twin

from treedraft import LLM, SamplingParams, kernels
from treedraft.bench.shapes import CONFIGS
from treedraft.kernels import dispatch, packing
from treedraft.kernels.cpu import library
from treedraft.kernels.gpu import streaming, tilings
from treedraft.kernels.gpu.attention import Attention
from treedraft.kernels.gpu.experts import mix_experts
from treedraft.kernels.tables import SWIGLU, AttentionSpec, Experts, Routing, Rows, Weight

# The KiB of shared memory that one program may use
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163),
    "sm_89": (GPUTarget("cuda", 89, 32), 99),
    "sm_90": (GPUTarget("cuda", 90, 32), 227),
    "sm_100": (GPUTarget("cuda", 100, 32), 227),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64),
}

KINDS = "q6_k", "int4", "q4_k", "nvfp4", "q5_k", "iq4_xs"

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
# Likewise DeepSeek-V3's attention and routing
LATENT = CONFIGS["deepseek-v3-7-layers"] | {
    **{
        "vocab_size": 128256,
        "hidden_size": 128,
        "q_lora_rank": 128,
        "moe_intermediate_size": 16,
        "n_routed_experts": 64,
    },
    **{"num_hidden_layers": 1, "first_k_dense_replace": 0, "quantization_config": None},
}
# And Qwen3.5-35B-A3B's heads and routing
HYBRID = CONFIGS["qwen3.5-35b-a3b"] | {
    **{"vocab_size": 128256, "hidden_size": 128, "num_hidden_layers": 2, "full_attention_interval": 2},
    **{"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
}


def compile_instead_of_launching(target, limit):
    """Returns the dictionary that will hold each kernel's largest use of shared memory."""
    needs = {}
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
        utils=SimpleNamespace(get_device_properties=lambda index: {"max_shared_mem": limit, "multiprocessor_count": 1}),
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


def compile_tilings(dtype, sample):
    def weight(outputs, kind):
        if kind is None:
            return Weight(torch.empty(outputs, 2048, dtype=dtype))
        codes = random_weight(16, 2048, dtype, (16, 128))[0].matrix if kind == "fp8" else random_grouped(kind, 16, 2048)
        cells, _, scales, _, form = twin(kernels.pack_grouped)(codes, dtype)
        return Weight(cells.new_empty(outputs, cells.shape[1]), scales=scales, form=form)

    for table, kinds in (
        (tilings.DENSE_16_BITS, [None]),
        (tilings.DENSE_CODES, KINDS),
        (tilings.DENSE_8_BITS, ["q8_0"]),
        (tilings.DENSE_FP8, ["fp8"]),
    ):
        cases = itertools.product([*table, 383], (*tilings.WIDTHS, 16384))
        for (rows, outputs), kind in zip(list(cases)[::-sample], itertools.cycle(kinds)):
            x = torch.empty(min(rows, 2048), 2048, dtype=dtype)
            twin(kernels.linear)(x, weight(outputs, kind), gated=SWIGLU if outputs > 8192 else None, float32=True)
    twin(kernels.look_up)(torch.zeros(1, dtype=torch.int32), weight(16, "q6_k"), dtype)
    for table, kind in (tilings.GROUPED_16_BITS, None), (tilings.GROUPED_CODES, "q4_k"):
        for rows in 1, *table:
            x, routing = torch.empty(min(rows, 2048), 2048, dtype=dtype), Routing(2, 2, True)
            experts = Experts(x.new_empty(2, 2048), None, [weight(8192, kind)], [weight(4096, kind)], [2], routing)
            mix_experts(x, experts, torch.zeros(2, dtype=torch.int32), x)


def compile_gluon(dtype):
    x, matrix = torch.empty(64, 2048, dtype=dtype), torch.empty(256, 2048, dtype=dtype)
    streaming.launch(x[:, :128], x, Weight(matrix, x[0]), None, SWIGLU, tilings.DENSE_STREAMED[16][-1])
    streaming.launch(x[:, :256], x, Weight(matrix), x[:, :256], None, *tilings.parse("160/64/64/4/7s"))
    rows, spec = Rows.blank(64, torch.zeros(2, dtype=torch.int32)), AttentionSpec(1, 4, 128, 128, 128, 0.1)
    for each in rows, rows._replace(paths=None):
        Attention(each, rows.paths, spec)(x[:, :512].reshape(64, 4, 128), matrix.view(1, -1, 256))
    latent = AttentionSpec(1, 2, 576, 512, 0, 0.1, first_key=1)
    Attention(rows._replace(paths=None), rows.paths, latent)(x.new_empty(64, 2, 576), x.new_empty(1, 64, 576))


def compile_all(dtype, sample):
    compile_tilings(getattr(torch, dtype), sample)
    twin(kernels.add_parts)(torch.empty(8, 7168, dtype=getattr(torch, dtype)))
    dispatch.uses_triton, library.is_available = lambda tensor: True, lambda: False
    packing._LEAST_TO_ROUND = math.inf  # the definitions cannot read a GPU's codes
    for operation in (getattr(kernels, name) for name in kernels.__all__):
        operation.twins["gpu"] = functools.partial(compile_then_define, twin(operation), operation.reference)
    with tempfile.TemporaryDirectory() as folder:
        for config, options in (
            (LATENT, {"draft": "mtp", "tree": "chain:2", "kv_cache_dtype": "fp8"}),
            (HYBRID, {"draft": "suffix", "tree": "chain:2", "max_requests": 1}),
            (CONFIG, {"draft": "ngram", "tree": "dynamic:16,16,256"}),
            (CONFIG, {"draft": [folder, "ngram"], "tree": "dynamic:2,8,16", "accept_threshold_acc": 0.5}),
            (CONFIG, {"draft": "ngram", "tree": "auto", "verify_budget": 4, "max_requests": 1}),
        ):
            Path(folder, "config.json").write_text(json.dumps(config))
            with LLM(folder, dtype=dtype, device="cpu", load_format="dummy", max_model_len=512, **options) as llm:
                llm.generate([[1] * 9], SamplingParams(max_tokens=3, seed=0, prediction=[1, 2, 3]))


def main(name, dtype="bfloat16", sample=1):
    target, shared_kib = TARGETS[name]
    needs = compile_instead_of_launching(target, shared_kib * 1024)
    if int(sample):
        compile_all(dtype, int(sample))
    else:
        compile_gluon(getattr(torch, dtype))
    print(json.dumps(needs))
    if too_large := [name for name, size in needs.items() if size > shared_kib * 1024]:
        sys.exit(f"Over {shared_kib} KiB of shared memory: {too_large}")


if __name__ == "__main__":
    main(*sys.argv[1:])
