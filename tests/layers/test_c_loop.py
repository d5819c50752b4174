"""Dense layers in one call of C, beside the same kernels called one by one from Python."""

import json
from dataclasses import dataclass, replace

import pytest
import torch

from random_models import SCORED, SIZES, complete, random_prompt, save_random_model
from support import DATA, TARGET, assert_same, reference, tokens_per_round
from treedraft.kernels.cpu.library import library
from treedraft.layers.c_loop import _FOLLOWED, c_loop
from treedraft.layers.llama import LlamaLayer
from treedraft.layers.mlp import MLPSpec
from treedraft.models.keys import with_overrides
from treedraft.models.llama import Llama
from treedraft.weights.checkpoint import RandomCheckpoint

pytestmark = pytest.mark.cpu

MODELS = {
    "biases": {"attention_bias": True, "mlp_bias": True},
    "wide heads, narrow MLP": {"family": "Qwen3", "head_dim": 80, "intermediate_size": 40, "rms_norm_eps": 0.01},
    "narrow heads, wide MLP": {"head_dim": 10, "intermediate_size": 1000},
    "a window in one layer": {
        **{"family": "Qwen2", "num_hidden_layers": 3, "max_window_layers": 2},
        **{"use_sliding_window": True, "sliding_window": 32},
    },
}


@pytest.fixture
def calls(monkeypatch):
    """The layers and rows of each call."""
    made, run_layers = [], library().run_layers
    monkeypatch.setattr(library(), "run_layers", lambda *args: made.append(args[7:9]) or run_layers(*args))
    return made


def assert_same_both_ways(monkeypatch, calls, *args, **options):
    together = complete(*args, device="cpu", **options)
    assert max(layers for layers, _ in calls) > 1
    calls.clear()
    monkeypatch.setattr("treedraft.layers.stack.c_loop", lambda layers: None)
    apart = complete(*args, device="cpu", **options)
    assert not calls
    assert_same(together, apart)
    assert [each.speculation for each in together] == [each.speculation for each in apart]
    assert tokens_per_round(together) > 2


@pytest.mark.parametrize("settings", MODELS.values(), ids=MODELS)
def test_prompts_and_trees_get_the_same_bits(tmp_path, monkeypatch, calls, settings):
    folder, prompts = save_random_model(tmp_path, **settings), [random_prompt(length) for length in (3, 40, 60)]
    params = replace(SCORED, max_tokens=12)
    assert_same_both_ways(monkeypatch, calls, folder, prompts, params, draft=folder, tree="dynamic:3,2,7")


@pytest.mark.parametrize("drafter", ["eagle3", "dspark-deepspec"])
def test_drafters_get_the_same_features(monkeypatch, calls, drafter):
    prompts, params = [case["prompt_ids"] for case in reference("qwen3")["cases"][:2]], replace(SCORED, max_tokens=24)
    assert_same_both_ways(monkeypatch, calls, TARGET, prompts, params, draft=DATA / drafter, tree="chain:4")


def test_features_take_no_further_calls(calls):
    """Each costs a small model's step about 1%."""
    complete(TARGET, [[5]], replace(SCORED, max_tokens=4), device="cpu", draft=DATA / "eagle3", tree="chain:2")
    depth = json.loads((TARGET / "config.json").read_text())["num_hidden_layers"]
    assert {layers for layers, rows in calls if rows <= 3} == {depth}


def test_a_long_prompt_returns_to_python_after_each_layer(tmp_path, calls):
    """Or Ctrl-C would wait for the whole pass."""
    complete(save_random_model(tmp_path), [random_prompt(200)], device="cpu")
    assert {call for call in calls if call[1] in (1, 200)} == {(1, 200), (2, 1)}


def layers_of(*specs):
    checkpoint = RandomCheckpoint("model", torch.device("cpu"), torch.float32, torch.float32)
    return [LlamaLayer(checkpoint, f"layers.{index}", spec) for index, spec in enumerate(specs)]


@dataclass(frozen=True)
class ActivatedSpec(MLPSpec):
    activation: str = "silu"


def test_a_new_field_of_a_spec_keeps_a_layer_out_of_c_unless_it_has_its_default(monkeypatch):
    spec = Llama().parse(SIZES).specs[0]
    silu, gelu = (replace(spec, mlp=ActivatedSpec(256, activation=name)) for name in ("silu", "gelu"))
    assert c_loop(layers_of(spec))
    assert not c_loop(layers_of(silu))
    monkeypatch.setitem(_FOLLOWED, ActivatedSpec, _FOLLOWED[MLPSpec])  # as though `MLPSpec` itself had gained the field
    assert c_loop(layers_of(silu))
    assert not c_loop(layers_of(gelu))


@pytest.mark.parametrize("part", ["layer", "attention", "mlp"])
def test_a_subclass_keeps_a_stack_out_of_c(part):
    layers = layers_of(*Llama().parse(SIZES).specs)
    assert c_loop(layers)
    changed = getattr(layers[1], part, layers[1])
    changed.__class__ = type("Changed", (type(changed),), {})
    assert not c_loop(layers)


@pytest.mark.parametrize("other", [{"intermediate_size": 512}, {"rms_norm_eps": 0.1}, {"rope_theta": 50.0}])
def test_layers_that_differ_are_kept_out_of_c(other):
    spec, second = (Llama().parse(with_overrides(SIZES, each, "")).specs[0] for each in ({}, other))
    if "rope_theta" not in other:
        second = second.with_attention(rope=spec.attention.rope)
    assert not c_loop(layers_of(spec, second))
    assert c_loop(layers_of(spec, spec.with_attention(window=8)))
