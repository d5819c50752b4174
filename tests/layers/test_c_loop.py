"""Dense layers in one call of C, beside the same kernels called one by one from Python."""

from dataclasses import replace

import pytest

from random_models import SCORED, complete, random_prompt, save_random_model
from support import DATA, TARGET, assert_same, reference, tokens_per_round
from treedraft.kernels.cpu.library import library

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
    monkeypatch.setattr(library(), "run_layers", lambda *args: made.append(args[6:8]) or run_layers(*args))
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


def test_a_long_prompt_returns_to_python_after_each_layer(tmp_path, calls):
    """Or Ctrl-C would wait for the whole pass."""
    complete(save_random_model(tmp_path), [random_prompt(200)], device="cpu")
    assert {call for call in calls if call[1] in (1, 200)} == {(1, 200), (2, 1)}
