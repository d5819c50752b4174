"""After `update_weights`, an engine gives what a fresh one gives on the same weights."""

import re
import runpy
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from test_architectures import MODELS as VARIANTS

import random_models
from format_support import save_quantised
from harness import PROMPTS, STORY, acceptance, assert_speculated, drain, prompt_of, sampled
from random_models import (
    EMBEDDING,
    SCORED,
    SMALL,
    copy_model,
    edit_json,
    edit_tensors,
    load_oracle,
    random_prompt,
    save_random_model,
)
from support import DATA, ON_GPU, TARGET, assert_same, engine_of, make_llm, request_of, tokens_per_round
from treedraft import TreedraftError
from treedraft.models.decoder import Decoder
from treedraft.models.files import ModelFiles
from treedraft.models.registry import ARCHITECTURES
from treedraft.options import Options
from treedraft.weights.matrix import are_equal
from treedraft.weights.parts import tensors_of
from treedraft.weights.update import Update, named_tensors

DEVICE = "cuda" if ON_GPU else "cpu"
PROMPT = [random_prompt(70, 64)]
KEY = "model.layers.1.self_attn.k_proj.weight"
MODELS = random_models.FAMILIES | VARIANTS
FAMILIES = [
    "gemma4-moe",
    "gemma4-shared-keys-layer-inputs",
    "gemma4-unified-published-heads",
    "gpt-oss",
    "muse-glimmer",
    *("gemma3-wrapped", "mistral-wrapped", "ministral3", "phi4-mini", "smollm3", "granite", "granite4", "glm4"),
    *("llama-biases", "llama-tied-sharded", "mistral", "qwen2", "head-80-no-group", "qwen3-moe"),
    *("qwen3.5-interval-yarn", "qwen3.5-moe", "deepseek-biases-halves"),
]


def start(model, **options):
    return make_llm(model, **({"draft": "none", "max_requests": 1, "max_batch_tokens": 128} | options))


def fresh(model, prompts=PROMPT, params=SCORED, **options):
    with start(model, **({"cuda_graphs": False} | options)) as llm:
        return llm.generate(prompts, params)


def moved(tensors, by=0.2, seed=0):
    """Each value by about that share of itself."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: (each.float() * (1 + by * torch.randn(each.shape, generator=generator))).clamp(-448, 448).to(each.dtype)
        for name, each in tensors.items()
        if each.is_floating_point()
    }


def weights_of(folder):
    return {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}


def saved(folder, source, changes):
    """A copy of a model, in one file, with these tensors replaced."""
    tensors = {name: each.detach().cpu().clone() for name, each in (weights_of(source) | dict(changes)).items()}
    for path in copy_model(folder, source).glob("model*.safetensors*"):
        path.unlink()
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_every_architecture_is_tried():
    tried = {
        name
        for name in ARCHITECTURES
        for each in FAMILIES
        if name.startswith(MODELS[each].get("family", "Llama") + "For")
    }
    assert tried == set(ARCHITECTURES)


@pytest.mark.parametrize(
    ("family", "quantization"),
    [(name, None) for name in FAMILIES]
    + [("head-80-no-group", method) for method in ("int4", "int8", "fp8")]
    + [("llama-tied-sharded", "int4"), ("qwen3.5-interval-yarn", "int8"), ("qwen3-moe", "fp8")],
)
def test_all_of_a_trainers_tensors_and_then_each_alone(family, quantization, tmp_path):
    first = save_random_model(tmp_path / "first", **MODELS[family])
    trainer = load_oracle(first, "auto")
    trainer.load_state_dict(moved(dict(trainer.named_parameters())), strict=False)
    trainer.save_pretrained(tmp_path / "trained")
    second = saved(tmp_path / "second", first, weights_of(tmp_path / "trained"))
    with start(first, quantization=quantization) as llm:
        before, graphs = llm.generate(PROMPT, SCORED), engine_of(llm).runner.graphs
        llm.update_weights(trainer.to(DEVICE).state_dict(keep_vars=True))
        after = llm.generate(PROMPT, SCORED)
        assert_same(after, fresh(second, quantization=quantization))
        assert after[0].logprobs != before[0].logprobs
        tensors = weights_of(first)
        alone = [name for name in tensors if not re.search(r"experts\.(?!1\.)\d|vision|audio|multi_modal", name)]
        alone = {re.sub(r"layers\.\d+", "", name): name for name in alone[1:]}.values()  # in the last layer that has it
        llm.update_weights({name: tensors[name] for name in tensors.keys() - alone})
        for name in alone:
            llm.update_weights({name: tensors[name]})
        assert_same(llm.generate(PROMPT, SCORED), before)
        assert engine_of(llm).runner.graphs is graphs


@pytest.mark.skipif(ON_GPU, reason="there the test above has these layouts")
@pytest.mark.parametrize("quantization", [None, "int4", "int8", "fp8"])
def test_a_gpus_layouts_take_some_tensors_and_keep_the_others(quantization, tmp_path, monkeypatch):
    monkeypatch.setattr("treedraft.kernels.dispatch.uses_triton", lambda tensor: True)  # which pack in PyTorch
    monkeypatch.setattr("treedraft.kernels.cpu.library.is_available", lambda: False)
    first, settings = (
        save_random_model(tmp_path / "first", **MODELS["qwen3.5-moe"]),
        (torch.device("cpu"), torch.bfloat16),
    )
    changes = dict(sorted(moved(weights_of(first)).items())[::2])

    def load(folder):
        files = ModelFiles.of(folder, Options(quantization=quantization))
        return Decoder(files.checkpoint(*settings, torch.float32), files.config, torch.zeros(1, 1, dtype=torch.int32))

    def cells(model):
        return tuple(tensor for part in model.manifest.parts for tensor in tensors_of(part.leaves))

    ours, theirs = load(first), load(saved(tmp_path / "second", first, changes))
    assert not are_equal(cells(ours), cells(theirs))
    Update((ours.manifest,), *settings, ours.ranks, None).load(
        named_tensors(changes, ours.config.split), is_trial=False
    )
    assert are_equal(cells(ours), cells(theirs))


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_float32_weights_replace_16_bit_ones_and_stay_the_callers(dtype, tmp_path):
    tensors = moved({name: each.float() for name, each in weights_of(SMALL).items()})
    folder, given = (
        saved(tmp_path, SMALL, tensors),
        {name: each.to(DEVICE, copy=True) for name, each in tensors.items()},
    )
    with start(SMALL, dtype=dtype) as llm:
        before = llm.generate(PROMPT, SCORED)
        llm.update_weights(pair for pair in given.items())
        for name, each in given.items():
            assert each.cpu().equal(tensors[name])
            each.zero_()
        assert_same(llm.generate(PROMPT, SCORED), fresh(folder, dtype=dtype))
        llm.update_weights(SMALL)
        assert_same(llm.generate(PROMPT, SCORED), before)


def test_random_weights_make_way_for_real_ones():
    with start(TARGET, load_format="dummy") as llm:
        llm.update_weights(TARGET)
        assert_same(llm.generate(PROMPT, SCORED), fresh(TARGET))


def test_either_name_of_a_tied_pair_changes_both(tmp_path):
    first = save_random_model(tmp_path / "first", tie_word_embeddings=True)
    table = moved(weights_of(first))[EMBEDDING]
    with start(first) as llm:
        with pytest.raises(TreedraftError, match="are tied, but are not equal"):
            llm.update_weights({EMBEDDING: table, "lm_head.weight": 2 * table})
        llm.update_weights({"lm_head.weight": table})
        assert_same(llm.generate(PROMPT, SCORED), fresh(saved(tmp_path / "second", first, {EMBEDDING: table})))


@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_a_quantised_checkpoint_takes_whole_layers_in_its_own_format(method, tmp_path):
    first, second = copy_model(tmp_path / "first"), saved(tmp_path / "second", SMALL, moved(weights_of(SMALL)))
    save_quantised(first, method), save_quantised(second, method)
    with start(first) as llm:
        with pytest.raises(TreedraftError, match="only whole layers"):
            llm.update_weights({"model.layers.0.input_layernorm.weight": torch.ones(1)})
        with pytest.raises(TreedraftError, match="was refused"):
            llm.update_weights(SMALL)
        llm.update_weights(second)
        assert_same(llm.generate(PROMPT, SCORED), fresh(second))


def test_a_gguf_file_replaces_its_like():
    path = DATA / "gguf" / "qwen3.gguf"
    with start(path) as llm:
        before = llm.generate(PROMPT, SCORED)
        llm.sleep(level=2)
        llm.update_weights(path)
        llm.wake_up()
        assert_same(llm.generate(PROMPT, SCORED), before)


@pytest.mark.parametrize(
    ("model", "draft", "is_own"),
    [(DATA / name, "mtp", False) for name in ("qwen3.5", "deepseek-v3")]
    + [(TARGET, DATA / name, False) for name in ("eagle1", "dflash-zlab")]
    + [(TARGET, DATA / name, True) for name in ("eagle3", "dspark-deepspec", "llama-small")],
    ids=lambda each: getattr(each, "name", str(each)),
)
def test_drafters_guess_as_fresh_ones(model, draft, is_own, tmp_path, monkeypatch):
    """From spoilt weights of their own or of the target, whose head they may have rounded."""
    monkeypatch.setattr("treedraft.kernels.packing._LEAST_TO_ROUND", 0)
    source, params = draft if is_own else model, sampled(24, seed=0, logprobs=1)
    spoilt = saved(tmp_path, source, moved(weights_of(source), by=2))
    expected = fresh(model, PROMPTS[:3], params, draft=draft, tree="chain:3", cuda_graphs=None)
    with start(model if is_own else spoilt, draft=spoilt if is_own else draft, tree="chain:3") as llm:
        before = llm.generate(PROMPTS[:3], params)
        tensors = [pair for pair in weights_of(source).items() if pair[1].is_floating_point()]
        is_quantised = any(each.itemsize == 1 for _, each in tensors)
        for some in [tensors] if is_quantised else [tensors[::2], tensors[1::2]]:
            llm.update_weights(some, drafter=spoilt if is_own else None)
        after = llm.generate(PROMPTS[:3], params)
    assert_same(after, expected)
    assert acceptance(after) == acceptance(expected) != acceptance(before)
    assert tokens_per_round(after) > 1.2


@pytest.mark.parametrize("model", [TARGET, DATA / "qwen3.5"], ids=["attention", "hybrid"])
def test_nothing_cached_outlives_an_update_and_running_requests_go_on(model, tmp_path):
    changes, prompt = moved(weights_of(model), by=0.05), prompt_of(200)
    second, params = saved(tmp_path, model, changes), sampled(30, seed=3, logprobs=1)
    [expected] = fresh(second, [prompt], [params])
    with start(model, draft="ngram", tree="chain:2", max_requests=2) as llm:
        llm.generate(prompt, params)
        assert llm.generate(prompt, params)[0].cached_tokens
        stream = llm.stream(STORY, params)
        next(stream)
        begun = list(request_of(stream).tokens)
        llm.update_weights(changes)
        [again] = llm.generate(prompt, replace(params, prediction=expected.token_ids))
        list(stream)
    count = len(begun) - len(STORY)
    [rest] = fresh(second, [begun], [sampled(30 - count, seed=3, logprobs=1)])
    assert_same([again], [expected])
    assert_speculated([again])
    assert (again.cached_tokens, stream.completion.logprobs[count:]) == (0, rest.logprobs)


def test_reset_prefix_cache():
    with start(SMALL) as llm:
        params = sampled(8, seed=0, logprobs=1)
        first, second = (llm.generate(prompt_of(200), params) for _ in range(2))
        stream = llm.stream(STORY, params)
        llm.reset_prefix_cache()
        third = llm.generate(prompt_of(200), params)
        assert [each[0].cached_tokens for each in (first, second, third)] == [0, 192, 0]
        assert_same(third + drain([stream]), first + llm.generate(STORY, params))


def test_a_bad_update_changes_nothing(tmp_path):
    good = moved(weights_of(SMALL))
    last = "model.norm.weight"
    cut, lacking, other = (saved(tmp_path / name, SMALL, good) for name in ("cut", "lacking", "other"))
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:-100])
    edit_tensors(lacking, lambda tensors: tensors.pop(KEY))
    edit_json(other / "config.json", rms_norm_eps=0.1)
    cases = [
        (good | {f"module.{KEY}": good[KEY]}, f"no tensor module.{KEY}"),
        (good | {KEY: good[KEY][1:]}, "has the shape"),
        (good | {last: good[last].long()}, "is torch.int64"),
        (good | {last: good[last] * torch.nan}, f"{last} of the update holds NaN or infinity.$"),
        (good | {KEY: good[KEY].to("meta")}, "not whole and dense"),
        ([*good.items(), (KEY, good[KEY])], "given twice"),
        (list(good.values()), "a name and a tensor"),
        ({}, "none of the model's tensors"),
        (None, "weights must be"),
        (cut, "truncated"),
        (lacking, f"lacks {KEY}"),
        (other, "not that of the model"),
        (tmp_path / "absent", "no folder"),
    ]
    with start(SMALL) as llm:
        before = llm.generate(PROMPT, SCORED)
        for weights, cause in cases:
            with pytest.raises(TreedraftError, match=f"no weight has changed.*{cause}"):
                llm.update_weights(weights)
        with pytest.raises(TreedraftError, match="must name a drafter"):
            llm.update_weights(good, drafter="ngram")
        assert llm.generate(PROMPT, sampled(1, seed=0))[0].cached_tokens == 64
        assert_same(llm.generate(PROMPT, SCORED), before)


def test_an_interrupted_update_must_be_repeated(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with start(SMALL) as llm:
        before = llm.generate(PROMPT, SCORED)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr("treedraft.weights.update._overwrite", interrupt)
            llm.update_weights(moved(weights_of(SMALL)))
        with pytest.raises(TreedraftError, match="cut short"):
            llm.generate(PROMPT, SCORED)
        llm.update_weights(SMALL)
        assert_same(llm.generate(PROMPT, SCORED), before)


@pytest.mark.cpu
def test_every_rank_takes_an_update_or_none_does(tmp_path):
    changes, options = moved(weights_of(SMALL)), {"tensor_parallel": 2, "device": "cpu"}
    spoilt = changes[KEY].clone()
    spoilt[-1, -1] = torch.nan  # which only the last rank reads
    with start(saved(tmp_path, SMALL, changes), **options) as llm:
        expected = llm.generate(PROMPT, SCORED)
        llm.update_weights(SMALL)
        before = llm.generate(PROMPT, SCORED)
        assert before[0].logprobs != expected[0].logprobs
        with pytest.raises(TreedraftError, match="NaN"):
            llm.update_weights(changes | {KEY: spoilt})
        assert_same(llm.generate(PROMPT, SCORED), before)
        llm.sleep(level=2)
        llm.update_weights({KEY: changes.pop(KEY)})
        llm.update_weights(changes)
        llm.wake_up()
        assert_same(llm.generate(PROMPT, SCORED), expected)


@pytest.mark.cpu
def test_the_example_trains_on_rollouts_whose_logprobs_repeat(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["example", f"--model={SMALL}", "--steps=2"])
    runpy.run_path(str(DATA.parents[1] / "examples" / "train_on_rollouts.py"), run_name="__main__")
    assert len(re.findall(r"; ([1-9]\d*) of \1 logprobs equal", capsys.readouterr().out)) == 2
