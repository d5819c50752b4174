import functools
import gc
import inspect
import json
import math
import os
import random
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from threading import current_thread
from unittest import mock

import pytest
import torch
from compile_for import TARGETS
from twins import DEVICE, HALF, random_weight, twin

from harness import acceptance, prompt_of, sampled
from support import DATA, ON_GPU, assert_same, engine_of, make_llm, tokens_per_round
from treedraft import kernels
from treedraft.kernels.gpu.launching import Kernel, compile_ahead
from treedraft.kernels.rows import Segment
from treedraft.kernels.tables import Rows
from treedraft.runner.mixed import LONG_CONTEXT
from treedraft.runner.records import PADDING, PromptChunk
from treedraft.runner.warm_up import WarmUp

triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")


def compiled_for(target, sample):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("compile_for.py"), target, "bfloat16", str(sample)],
        env=environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.skipif(ON_GPU, reason="the other tests compile the kernels for this GPU")
def test_the_kernels_in_gluon_compile_for_hopper():
    """The interpreter cannot run them, and Gluon changes between releases."""
    compiled = compiled_for("sm_90", 0)
    assert {"_stream", "attend_runs", "attend_wide"} <= compiled.keys()
    assert 90_000 < compiled["attend_tiles"] <= 113 * 1024  # three pages, and room for two programs on a processor


@pytest.mark.skipif(ON_GPU, reason="the other tests compile the kernels for this GPU")
def test_every_kernel_compiles_for_a_consumer_gpu():
    compiled = compiled_for("sm_89", 5)
    assert {
        "_split_budget",
        "_match_ngrams",
        "_match_suffixes",
        "_remember_suffixes",
        "_merge_trees",
        "_relax",
        "_expert_linear",
        "recur",
        "_add_splits",
    } <= compiled.keys()


def test_a_dry_run_launches_nothing_and_its_results_are_zeros():
    x, weight = torch.randn(5, 64, device=DEVICE).to(HALF), random_weight(96, 64, HALF, device=DEVICE)[0]
    results = [twin(kernels.linear)(x, weight)]
    results.pop().fill_(1)  # the allocator hands this memory out next
    compile_ahead(lambda: results.append(twin(kernels.linear)(x, weight)), DEVICE, 2)
    assert not results[0].any()
    assert twin(kernels.linear)(x, weight).all()


def _fill(out, VALUE: tl.constexpr):
    tl.store(out, VALUE)


@pytest.mark.parametrize("failing", ["compiler", "work"])
def test_a_dry_run_that_fails_ends_at_once_and_harms_no_later_launch(failing, monkeypatch):
    def compile_slowly(source, **options):
        compiled.append(source.constants[1,])
        if is_first_try:
            time.sleep(0.2)
            if failing == "compiler" and source.constants[1,] == 0:
                raise OSError("failed")
        kernel = mock.MagicMock(run=lambda *args: launched.append(args[-1]))
        del kernel.result  # by which Triton 3.6 knows a promise
        return kernel

    def work():
        for value in range(40):
            fill[(1,)](torch.zeros(1), value)
        if is_first_try and failing == "work":
            raise OSError("failed")

    driver = mock.Mock(get_current_device=lambda: 0, get_current_target=lambda: TARGETS["sm_90"][0])
    monkeypatch.setattr("triton.runtime.jit.driver", mock.Mock(active=driver))
    monkeypatch.setattr("triton.compiler.compile", compile_slowly)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    fill, compiled, launched, is_first_try = Kernel(triton.JITFunction(_fill)), [], [], True
    with pytest.raises(OSError, match="failed"):
        compile_ahead(work, DEVICE, 2)
    assert len(compiled) < 40
    is_first_try = False
    work()
    assert launched == list(range(40))


@pytest.fixture
def launched(monkeypatch):
    """The variants of kernels that an engine on the CPU would launch on a GPU, told apart by their constants."""
    if ON_GPU:
        pytest.skip("there the last test sees the compiler itself")

    def note(kernel, *arguments, **options):
        function = kernel.jitted.fn
        given = dict(zip(inspect.signature(function).parameters, arguments, strict=False)) | options
        constants = [given.get(name) for name, kind in function.__annotations__.items() if "constexpr" in str(kind)]
        constants += [each.paths is None for each in arguments if isinstance(each, Rows)]
        constants += [each is None for each in arguments]
        launched.add((function.__name__, repr((constants, options.get("num_warps"), options.get("num_stages")))))

    launched = set()
    monkeypatch.setattr(Kernel, "__getitem__", lambda kernel, grid: functools.partial(note, kernel))
    monkeypatch.setattr("treedraft.kernels.dispatch.uses_triton", lambda tensor: True)
    monkeypatch.setattr("treedraft.kernels.cpu.library.is_available", lambda: False)
    monkeypatch.setattr("treedraft.engine.startup._is_padded", lambda device: True)
    return launched


@pytest.mark.parametrize("draft", ["llama-small", "eagle3"])
def test_the_dry_run_meets_every_variant_that_prompts_and_backlogs_launch(draft, launched):
    """Any other would be compiled in the middle of a request."""
    rng = random.Random(0)
    options = {"max_requests": 128, "max_batch_tokens": 1024, "max_model_len": 1024, "draft": DATA / draft}
    with make_llm(load_format="dummy", dtype="float16", tree="chain:2", cuda_graphs=False, **options) as llm:
        runner, planner = engine_of(llm).runner, engine_of(llm).planner
        rounds, most_rows = [plan.sizes for plan in planner.all_plans], planner.buckets.max_mixed_rows

        def random_passes():
            for _ in range(100):
                size, count = rng.choice(planner.buckets.request_buckets), rng.choice([1, 5, 63, 64, 65, 128])
                num_rows = min(size * rng.randint(1, 4), most_rows)
                length = math.ceil(((1024 - num_rows) // count) ** rng.random())
                runner.verify(size, num_rows, [PromptChunk(Segment(0, 0, length))] * count)
                runner.prefill_drafters([Segment(0, 0, length)] * count)
                runner.drafting.expect([PADDING] * size, has_arrivals=False)
                for _ in range(rng.randint(0, 3)):  # a drafter that rests in these ingests them before the next prompts
                    runner.verify(size, size, ())

        with torch.inference_mode():
            WarmUp(runner, rounds, 1024, most_rows, 1024).compile(1)
            compiled = set(launched)
            launched.clear()
            compile_ahead(random_passes, DEVICE, 1)
    assert len({constants for name, constants in launched if name == "_list_tasks"}) >= 3
    assert launched - compiled == set()


@pytest.mark.parametrize(
    ("head_dim", "kv_heads", "group", "most"),
    [(256, 1, 4, 1024), (512, 2, 4, 512), (256, 2, 2, 256), (128, 2, 4, 1024)],
)
def test_it_also_meets_those_of_many_prompts_beside_a_long_one(head_dim, kv_heads, group, most, launched, monkeypatch):
    """On Hopper, where the number of their pages decides whether attention's tasks merge spans."""
    monkeypatch.setattr("treedraft.kernels.gpu.attention.is_hopper", lambda device: True)
    monkeypatch.setattr("treedraft.kernels.gpu.common.processors", lambda device: 132)
    monkeypatch.setattr("treedraft.kernels.gpu.common.shared_memory", lambda device: 227 * 1024)
    heads = {"head_dim": head_dim, "num_key_value_heads": kv_heads, "num_attention_heads": kv_heads * group}
    sizes = {"max_requests": 32, "max_batch_tokens": most, "max_model_len": 8192, "kv_cache_tokens": 8192}
    overrides, rng = heads | {"max_position_embeddings": 8192, "num_hidden_layers": 2}, random.Random(0)
    options = {"load_format": "dummy", "dtype": "float16", "draft": "none", "cuda_graphs": False}
    with make_llm(config_overrides=overrides, **options, **sizes) as llm, torch.inference_mode():
        runner, planner = engine_of(llm).runner, engine_of(llm).planner

        def random_passes():
            for _ in range(60):
                count = rng.randint(1, 32)
                length = rng.randint(1, (most - 1) // count)
                starts = [LONG_CONTEXT + 60, *(rng.randrange(500) for _ in range(count - 1))]
                runner.verify(1, 1, [PromptChunk(Segment(0, start, start + length)) for start in starts])

        rounds = [plan.sizes for plan in planner.all_plans]
        WarmUp(runner, rounds, most, planner.buckets.max_mixed_rows, 8192).compile(1)
        compiled = set(launched)
        compile_ahead(random_passes, DEVICE, 1)
    assert any(name == "attend_wide" for name, _ in launched) == (head_dim > 128)
    assert launched - compiled == set()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "drafts"),
    [
        ("qwen3", ["eagle3", "dspark-deepspec"]),
        ("qwen3", ["llama-small", "dflash-zlab"]),
        ("deepseek-v3", []),
        ("qwen3.5", []),
        ("qwen3.5", ["dflash2"]),
    ],
)
def test_start_up_compiles_on_its_threads_all_that_requests_need(model, drafts, monkeypatch):
    prompts = [prompt_of(length) for length in (1, 40, 150, 400)]
    params = sampled(24, seed=1, temperature=0.3, top_p=0.9, logprobs=2)

    def run():
        with make_llm(DATA / model, draft=[DATA / each for each in drafts] or "mtp", max_requests=72) as llm:
            llm.generate([[token, 5, 6] for token in range(70)], replace(params, max_tokens=4))
            return [llm.generate([prompt], params)[0] for prompt in prompts]

    monkeypatch.setattr("treedraft.engine.startup.compiler_threads", lambda: 1)
    expected, compiled = run(), []
    for each in [each.jitted for each in gc.get_objects() if type(each) is Kernel]:
        monkeypatch.setattr(each, "device_caches", defaultdict(each.create_binder))
    monkeypatch.setattr("treedraft.engine.startup.compiler_threads", lambda: 4)
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.listener = lambda src, **_: compiled.append((src.name, current_thread()))
        completions = run()
    assert len(compiled) > 30
    assert [name for name, thread in compiled if thread is current_thread()] == []
    assert_same(completions, expected)
    assert acceptance(completions) == acceptance(expected)
    assert tokens_per_round(completions) > 1.2
