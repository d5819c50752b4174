"""Several drafters in one tree, predictions, the window that a drafter sees, and its rounding."""

from dataclasses import replace

import pytest

from harness import (
    COPYING,
    COUNTING,
    JSON,
    SMALL,
    STORY,
    acceptance,
    assert_idle,
    assert_speculated,
    both_modes,
    greedy,
    plain,
    prompt_of,
    sampled,
    with_overlap,
)
from support import DATA, ON_GPU, assert_same, engine_of, make_llm, tokens_per_round
from treedraft.errors import TreedraftError

EAGLE1, EAGLE3, DFLASH, DSPARK = (DATA / name for name in ("eagle1", "eagle3", "dflash-zlab", "dspark-deepspec"))
TEAMS = {
    "eagle-ngram": [EAGLE3, "ngram"],
    "ngram-model": ["ngram", SMALL],
    "different-taps": [EAGLE1, DSPARK],
    "model-eagle": [SMALL, EAGLE3],
    "three": [DFLASH, EAGLE3, "ngram"],
}
PROMPTS = [COPYING, STORY]
PARAMS = [greedy(16, logprobs=1), sampled(16, seed=5, logprobs=1)]
ERRATIC = sampled(41, seed=11, temperature=3.0, logprobs=1)  # no drafter but a prediction can follow it


def start(draft, tree, **options):
    return make_llm(draft=draft, tree=tree, **({"max_requests": 2} | options))


def first_tree(llm, prompt):
    """The chance of each path of tokens in the tree of a greedy request's only round."""
    with_overlap(llm, False).generate([prompt], greedy(2))
    tokens, parents, _, _, chances = (table[0, 1:].tolist() for table in engine_of(llm).runner.drafting.trees)
    paths, found = [()], {}
    for token, parent, chance in zip(tokens, parents, chances, strict=True):
        if token >= 0:
            paths.append((*paths[parent], token))
            assert paths[-1] not in found, "siblings hold the same token"
            found[paths[-1]] = chance
    return found


def predicting(llm, prediction, prompt=STORY, params=ERRATIC):
    completions = llm.generate([prompt], replace(params, prediction=prediction))
    assert_same(completions, plain([prompt], params))
    return completions


def truth(prompt=STORY, params=ERRATIC):
    return plain([prompt], params)[0].token_ids


@pytest.mark.parametrize("tree", ["dynamic:4,2,10", "auto"])
@pytest.mark.parametrize("team", TEAMS)
def test_several_drafters_give_the_plain_output(team, tree):
    with with_overlap(start(TEAMS[team], tree), True) as llm:
        completions = llm.generate(PROMPTS, PARAMS)
        assert first_tree(llm, COPYING)
    assert_same(completions, plain(PROMPTS, PARAMS))
    assert tokens_per_round(completions) > 1.3


def test_a_drafter_with_a_short_block_joins_a_deeper_tree():
    with start([DSPARK, "ngram"], "chain:12") as llm:
        assert_speculated(predicting(llm, None, COPYING, PARAMS[0]))
        assert max(acceptance(predicting(llm, truth()))[0]) > 7


@pytest.mark.parametrize("team", ["eagle-ngram", "different-taps", "model-eagle"])
def test_a_merged_tree_with_room_gains_as_much_as_each_chain(team):
    trees, rates = [], []
    for draft, tree in [*((name, "chain:3") for name in TEAMS[team]), (TEAMS[team], "dynamic:3,4,37")]:
        with start(draft, tree) as llm:
            trees.append(first_tree(llm, COPYING))
            rates.append(tokens_per_round(llm.generate(PROMPTS, PARAMS)))
    *alone, merged = trees
    assert {path for tree in alone for path in tree if len(path) == 1} <= merged.keys()
    assert rates[-1] >= max(rates[:-1])


@pytest.mark.parametrize(
    "draft",
    [
        [],
        ["ngram", "ngram"],
        [EAGLE3, str(EAGLE3)],
        ["ngram", "none"],
        [EAGLE3, 3],
        [["ngram"]],
        [*TEAMS["three"], SMALL],
    ],
)
def test_a_bad_list_of_drafters_is_refused(draft):
    with pytest.raises(TreedraftError, match=r"draft must be .*list of"):
        make_llm(draft=draft)


@pytest.mark.parametrize("tree", ["dynamic:7,2,16", "auto"])
@pytest.mark.parametrize(
    "draft", ["none", "ngram", SMALL, EAGLE3, DSPARK], ids=lambda name: getattr(name, "name", name)
)
def test_a_right_prediction_is_accepted(draft, tree):
    with with_overlap(start(draft, tree, max_requests=1), True) as llm:
        assert tokens_per_round(predicting(llm, truth())) >= 6.5


@pytest.fixture(scope="module", params=["chain:7", "auto"])
def follower(request):
    with start("none", request.param, max_requests=3, max_model_len=256) as llm:
        yield llm


def test_a_prediction_may_be_text(follower):
    params = greedy(33, ignore_eos=False)
    assert tokens_per_round(predicting(follower, plain([JSON], params)[0].text, JSON, params)) > 5


@pytest.mark.parametrize(("removed", "added"), [(0, 5), (5, 0), (2, 2)], ids=["deletion", "insertion", "replacement"])
def test_a_prediction_finds_its_place_after_an_edit(follower, removed, added):
    tokens = truth()
    prediction = [*tokens[:12], *range(300, 300 + added), *tokens[12 + removed :]]
    [completion] = predicting(follower, prediction)
    assert len(completion.speculation.accepted_per_round) <= 8 + removed


@pytest.mark.parametrize("prediction", ["", [], "Nothing like it.", [7], list(range(200))], ids=lambda each: len(each))
def test_a_wrong_prediction_changes_nothing(follower, prediction):
    assert tokens_per_round(predicting(follower, prediction, params=replace(ERRATIC, max_tokens=10))) < 1.5


@both_modes
def test_a_prediction_serves_only_its_own_request(follower, overlap):
    short = replace(ERRATIC, max_tokens=17)
    params = [short, replace(short, prediction=truth()), replace(short, prediction=truth(), speculate=False)]
    for order in (params, params[::-1]):  # so that slots pass between requests with and without one
        completions = with_overlap(follower, overlap).generate([STORY] * 3, order)
        assert_same(completions, plain([STORY] * 3, short))
        assert [each.speculation.drafted > 0 for each in completions] == [False, True, False]
        assert tokens_per_round(completions[1:2]) > 5


@both_modes
def test_a_prediction_survives_preemption(overlap):
    prompts = [prompt_of(length, variant=length) for length in (40, 41, 42)]
    params = [replace(ERRATIC, prediction=truth(prompt)) for prompt in prompts]
    with with_overlap(start("none", "chain:4", max_requests=3, kv_cache_tokens=192), overlap) as llm:
        completions = llm.generate(prompts, params)
        assert engine_of(llm).scheduler.num_preemptions > 0
    assert_same(completions, plain(prompts, ERRATIC))
    assert min(tokens_per_round([each]) for each in completions) > 3.5


def test_the_longest_prediction_is_followed(follower):
    assert tokens_per_round(predicting(follower, truth() + [5] * (255 - len(truth())))) > 5


@pytest.mark.parametrize("prediction", [[5] * 256, "word " * 300, [512], [-1], [1.5], ["a"], [[1]], 7])
def test_a_bad_prediction_is_refused(follower, prediction):
    with pytest.raises(TreedraftError, match="prediction"):
        predicting(follower, prediction)
    assert_idle(follower)


@pytest.mark.parametrize("draft", [SMALL, EAGLE1, EAGLE3, DFLASH, DSPARK], ids=lambda path: path.name)
def test_a_window_hides_older_text(draft):
    """The target gets a window too, or its features would carry the older text to the drafter."""
    myopic = {"use_sliding_window": True, "sliding_window": 3, "layer_types": ["sliding_attention"] * 8}
    prompts = [prompt_of(30, variant)[:10] + COPYING for variant in (1, 2)]
    for window in (8, None):
        with start(draft, "dynamic:2,3,8", draft_window=window, config_overrides=myopic, max_requests=1) as llm:
            one, other = (first_tree(llm, prompt) for prompt in prompts)
        assert (one == pytest.approx(other, rel=1e-5, abs=0)) == (window is not None)


def test_a_window_does_not_change_the_output():
    with start([SMALL, EAGLE3, DSPARK], "dynamic:3,2,8", draft_window=5) as llm:
        assert_speculated(predicting(llm, None, COUNTING, PARAMS[0]))


@pytest.mark.parametrize(
    ("draft", "overrides", "option", "window"),
    [
        (EAGLE3, {"max_position_embeddings": 8192}, None, 2048),
        (EAGLE1, {"max_position_embeddings": 512}, None, 512),
        (EAGLE3, {"sliding_window": 100}, None, 100),
        (EAGLE3, {"sliding_window": 100}, 4096, 4096),
        (DFLASH, None, None, None),
        (DFLASH, {"sliding_window": 100, "layer_types": ["sliding_attention"] * 2}, None, 100),
        (SMALL, None, None, None),
    ],
)
def test_the_default_window(draft, overrides, option, window):
    with start(draft, "chain:1", draft_config_overrides=overrides, draft_window=option, cuda_graphs=False) as llm:
        [stack] = engine_of(llm).planner.drafters[0].stacks
        assert {layer.spec.attention.window for layer in stack.layers} == {window}


def test_a_window_needs_a_neural_drafter():
    with pytest.raises(TreedraftError, match="draft_window needs a neural drafter"):
        make_llm(draft="ngram", draft_window=64)


@pytest.mark.parametrize("draft", [EAGLE1, EAGLE3, DFLASH, DSPARK, SMALL], ids=lambda draft: draft.name)
def test_a_drafter_in_8_bits_guesses_as_well_and_leaves_the_output_alone(draft, monkeypatch):
    def run():
        with start(draft, "dynamic:4,2,12", max_requests=8) as llm:
            drafter, target = engine_of(llm).planner.drafters[0], engine_of(llm).runner.target
            head = (drafter._model if draft == SMALL else drafter._vocabulary).head  # the target's, if it has none
            weights = drafter.stacks[0].layers[0].mlp.down, head.weight
            weights += target.stack.layers[0].mlp.down, target.head.weight
            completions = llm.generate(PROMPTS, sampled(32, seed=0, n=4, logprobs=1))
            return completions, [weight.scales is not None for weight in weights]

    stored, were_rounded = run()
    monkeypatch.setattr("treedraft.kernels.packing._LEAST_TO_ROUND", 0)
    rounded, are_rounded = run()
    assert not any(were_rounded)
    assert are_rounded == [not (ON_GPU and draft == SMALL)] * 2 + [False] * 2
    assert_same(rounded, stored)
    assert tokens_per_round(rounded) > max(0.9 * tokens_per_round(stored), 2)
