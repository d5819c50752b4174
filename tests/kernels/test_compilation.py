import gc
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from threading import current_thread
from unittest import mock

import pytest
import torch
from compile_for import TARGETS
from twins import DEVICE, HALF, random_weight, twin

from harness import acceptance, prompt_of, sampled
from support import DATA, ON_GPU, assert_same, make_llm, tokens_per_round
from treedraft import kernels
from treedraft.kernels.gpu.launching import Kernel, compile_ahead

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
    assert {"_stream", "attend_runs"} <= compiled.keys()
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
        with make_llm(DATA / model, draft=[DATA / each for each in drafts] or "mtp") as llm:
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
