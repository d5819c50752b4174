"""A prompt's rows stop at their last keys, unless they are scored or a drafter reads further."""

from dataclasses import replace

import pytest

from harness import COUNTING, STORY, acceptance, assert_speculated, greedy, prompt_of
from random_models import FAMILIES, eager_llm, random_prompt, save_random_model
from support import DATA, TARGET, assert_same, engine_of, make_llm
from treedraft.kernels.cpu.library import library
from treedraft.layers.mlp import MLP

SCORED = greedy(6, logprobs=3, prompt_logprobs=0)
UNSCORED = replace(SCORED, prompt_logprobs=None)


def assert_scoring_changes_nothing(llm, prompts, max_tokens=6):
    """Scored prompts go through every layer whole."""
    stopped, whole = (llm.generate(prompts, replace(each, max_tokens=max_tokens)) for each in (UNSCORED, SCORED))
    assert_same(stopped, [replace(each, prompt_logprobs=None) for each in whole])
    assert acceptance(stopped) == acceptance(whole)
    return stopped


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_keeps_its_bits(tmp_path, family):
    with eager_llm(save_random_model(tmp_path, **FAMILIES[family]), max_batch_tokens=45, prefix_cache=False) as llm:
        assert_scoring_changes_nothing(llm, [random_prompt(length) for length in (100, 1, 30, 70)])


@pytest.mark.parametrize(
    ("target", "draft"),
    [
        *((TARGET, DATA / name) for name in ("llama-small", "eagle1", "eagle3", "dflash-zlab")),
        *((DATA / name, "mtp") for name in ("deepseek-v3", "qwen3.5")),
        (DATA / "qwen3.5", DATA / "dflash2"),
    ],
    ids=lambda each: getattr(each, "name", each),
)
def test_every_drafter_guesses_as_well(target, draft):
    with make_llm(target, draft=draft, tree="chain:3", max_batch_tokens=64, prefix_cache=False) as llm:
        assert_speculated(assert_scoring_changes_nothing(llm, [prompt_of(150), STORY, COUNTING], 16))


@pytest.fixture
def rows_of_mlps(monkeypatch):
    """For each pass of a prompt, how many rows each of the target's MLPs sees."""
    monkeypatch.setattr("treedraft.layers.stack.c_loop", lambda layers: None)

    def watch(llm, length, params):
        seen, call, layers = [], MLP.__call__, engine_of(llm).runner.target.stack.layers
        ours = [part for layer in layers for part in vars(layer).values()]

        def counting(mlp, x, *others):
            seen.extend(len(x) for part in ours if part is mlp)
            return call(mlp, x, *others)

        with monkeypatch.context() as patch:
            patch.setattr(MLP, "__call__", counting)
            llm.generate([prompt_of(length)], replace(params, max_tokens=1))
        return [seen[first : first + len(layers)] for first in range(0, len(seen), len(layers))]

    return watch


@pytest.mark.parametrize(("draft", "last"), [("none", 1), (DATA / "eagle3", 1), (DATA / "eagle1", 40)])
def test_the_last_mlp_sees_only_the_rows_that_are_read(rows_of_mlps, draft, last):
    with eager_llm(TARGET, draft=draft, tree="chain:2", prefix_cache=False) as llm:
        earlier = [40] * (engine_of(llm).runner.target.config.num_layers - 1)
        assert rows_of_mlps(llm, 40, UNSCORED)[0] == [*earlier, last]
        assert rows_of_mlps(llm, 40, SCORED)[0] == [*earlier, 40]


def test_prompts_skip_the_layers_that_share_keys(tmp_path, rows_of_mlps):
    with eager_llm(save_random_model(tmp_path, **FAMILIES["gemma4"]), max_batch_tokens=64) as llm:
        assert rows_of_mlps(llm, 100, UNSCORED)[:2] == [[64, 64, 1, 1, 1], [36, 36, 1, 1, 1]]


@pytest.mark.cpu
def test_the_loop_in_c_stops_them_too(tmp_path, monkeypatch):
    calls, run_layers = [], library().run_layers
    with eager_llm(save_random_model(tmp_path), device="cpu") as llm:
        monkeypatch.setattr(library(), "run_layers", lambda *args: calls.append(args[7:10]) or run_layers(*args))
        llm.generate([random_prompt(200)], greedy(1))
    assert calls == [(1, 200, 200), (1, 200, 1)]
