"""Every drafter grows every kind of tree, and none of them changes the output."""

import itertools
import json
import random

import pytest
from draft_layouts import Saved

from harness import COUNTING, JSON, PYTHON, STORY, SUM, assert_idle, greedy, plain, sampled, with_overlap
from support import DATA, TARGET, assert_same, engine_of, make_llm, tokens_per_round
from treedraft.drafters.shape import parse_tree
from treedraft.errors import TreedraftError

BLOCKS = ["dflash-deepspec", "dflash-zlab", "dspark-deepspec"]
NEURAL = ["eagle1", "eagle3", "eagle3-deepspec", "eagle3-speculators", *BLOCKS, "llama-small"]
FAMILIES = ["eagle1", "eagle3", "dflash-zlab", "dspark-deepspec", "llama-small"]

NARROW = [[0], [1], [0, 0], [0, 1], [1, 0], [0, 0, 0], [0, 0, 0, 0]]
GAPPED = [[0], [3], [7], [0, 2], [3, 0], [3, 5], [3, 5, 1], [0, 2, 4], [3, 5, 1, 0]]
WIDE = [
    list(path)
    for depth, most in enumerate((9, 6, 3, 1), 1)
    for path in itertools.product(range(10), repeat=depth)
    if sum(path) <= most
]
TREES = {"chain": "chain:4", "static": NARROW, "dynamic": "dynamic:4,3,10", "auto": "auto"}

PROMPTS = [COUNTING, JSON, STORY]
PARAMS = [greedy(14, logprobs=2), sampled(14, seed=1, logprobs=2), sampled(14, seed=2, temperature=0.7, top_p=0.9)]


def verified_paths(llm, prompt):
    """The root of a greedy request's only round, and the tokens on the way to each draft that it verified."""
    [completion] = with_overlap(llm, False).generate([prompt], greedy(2))
    trees, paths = engine_of(llm).runner.drafting.trees, [()]
    for node in range(1, 1 + completion.speculation.drafted):
        paths.append((*paths[int(trees.parents[0, node])], int(trees.tokens[0, node])))
    return completion.token_ids[0], paths[1:]


def outline(paths, at=()):
    """A tree without its labels."""
    return sorted(outline(paths, tuple(path)) for path in paths if tuple(path[:-1]) == at)


@pytest.mark.parametrize("tree", TREES)
@pytest.mark.parametrize("name", NEURAL)
def test_output_equals_plain_decoding(name, tree):
    with with_overlap(make_llm(draft=DATA / name, tree=TREES[tree], max_requests=3), True) as llm:
        completions = llm.generate(PROMPTS, PARAMS)
        assert_idle(llm)
    assert_same(completions, plain(PROMPTS, PARAMS))
    assert tokens_per_round(completions[:1]) > 1.3
    assert tokens_per_round(completions[1:]) > 1.3


def assert_plain_on_the_hybrid(draft, tree, least, **options):
    model, dtype = DATA / "qwen3.5", options.get("dtype", "auto")
    with with_overlap(make_llm(model, draft=draft, tree=tree, max_requests=3, **options), True) as llm:
        completions = llm.generate(PROMPTS, PARAMS)
        assert_idle(llm)
    assert_same(completions, plain(PROMPTS, PARAMS, model, dtype))
    assert tokens_per_round(completions) > least


@pytest.mark.parametrize("tree", TREES)
@pytest.mark.parametrize("draft", ["mtp", DATA / "dflash2"], ids=["mtp", "dflash2"])
def test_a_hybrids_output_equals_plain_decoding(draft, tree):
    assert_plain_on_the_hybrid(draft, TREES[tree], 2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_dflash2_drafts_in_16_bits(dtype):
    assert_plain_on_the_hybrid(DATA / "dflash2", "dynamic:7,4,16", 2, dtype=dtype)


@pytest.mark.parametrize("name", ["eagle3-deepspec", "dflash-deepspec", "dspark-deepspec"])
def test_every_family_can_tap_a_hybrid(name, tmp_path):
    """They were trained on another model's features, so they need a wide tree to guess right."""
    ids = [0, 0, 1, 1, 2] if name.startswith("eagle") else [0, 1, 2]
    saved = Saved.read(name).set(target_layer_ids=ids, num_target_layers=3)
    assert_plain_on_the_hybrid(saved.write(tmp_path), "dynamic:2,16,48", 1.3)


@pytest.mark.parametrize("name", BLOCKS)
def test_a_tree_from_one_backbone_pass_beats_the_chain(name, monkeypatch):
    prompts, params = [STORY, SUM, JSON, PYTHON], [sampled(24, seed) for seed in range(4)]
    with make_llm(draft=DATA / name, tree="chain:7", max_requests=4, cuda_graphs=False) as llm:
        chains = llm.generate(prompts, params)
    with with_overlap(make_llm(draft=DATA / name, tree="dynamic:7,4,24", cuda_graphs=False), False) as llm:
        [backbone], passes = engine_of(llm).planner.drafters[0].stacks, []
        run = backbone.forward
        monkeypatch.setattr(backbone, "forward", lambda *arguments: passes.append(1) or run(*arguments))
        trees = llm.generate(prompts, params)
    assert_same(trees, chains)
    assert tokens_per_round(trees) > 1.05 * tokens_per_round(chains)
    assert len(passes) == max(len(each.speculation.accepted_per_round) for each in trees)


@pytest.mark.parametrize("paths", [NARROW, GAPPED, WIDE], ids=["narrow", "gapped", "wide"])
def test_paths_come_in_any_order_and_as_json(paths):
    shuffled = random.Random(0).sample(paths, len(paths))
    forms = [paths[::-1], shuffled, tuple(map(tuple, shuffled)), json.dumps(shuffled, indent=1)]
    assert {parse_tree(form) for form in forms} == {parse_tree(paths)}


@pytest.mark.parametrize("paths", [GAPPED, WIDE], ids=["gapped", "wide"])
def test_the_verified_nodes_have_the_named_ranks(paths):
    """The target drafts for itself, so plain decoding's logprobs tell each rank's token."""
    with make_llm(draft=TARGET, tree=json.dumps(paths[::-1]), max_requests=1) as llm:
        root, verified = verified_paths(llm, STORY)
    named = {(): ()}
    for *parent, rank in sorted(paths, key=len):
        above = named[tuple(parent)]
        [logprobs] = plain([[*STORY, root, *above]], greedy(1, logprobs=10))[0].logprobs
        named[*parent, rank] = (*above, sorted(logprobs, key=lambda token: (-logprobs[token], token))[rank])
    assert sorted([(), *verified]) == sorted(named.values())


@pytest.mark.parametrize("paths", [GAPPED, WIDE], ids=["gapped", "wide"])
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_verifies_the_whole_static_tree(name, paths):
    with make_llm(draft=DATA / name, tree=paths, max_requests=1) as llm:
        assert_same(llm.generate([JSON], PARAMS[1]), plain([JSON], PARAMS[1]))
        _, verified = verified_paths(llm, STORY)
    assert len(set(verified)) == len(paths)
    assert outline(verified) == outline(paths)


@pytest.mark.parametrize("limit", [3, 7, 20])
def test_a_static_tree_shrinks_to_fit_a_pass(limit):
    with make_llm(draft=DATA / "eagle3", tree=WIDE, max_requests=3, max_batch_tokens=limit) as llm:
        assert_same(llm.generate(PROMPTS, PARAMS), plain(PROMPTS, PARAMS))
        _, verified = verified_paths(llm, COUNTING)
    assert len(verified) == limit - 1


@pytest.mark.parametrize("paths", [NARROW, GAPPED, WIDE], ids=["narrow", "gapped", "wide"])
def test_a_shrunken_static_tree_is_part_of_the_whole(paths):
    whole = parse_tree(paths)
    for nodes, depth in itertools.product(range(2, len(paths) + 2), range(1, 5)):
        part = whole.within(nodes, depth, width=256)
        assert parse_tree(part.paths) == part
        assert set(part.paths) <= set(whole.paths)
        assert sum(part.named) == min(nodes - 1, sum(len(path) <= depth for path in paths))
        assert part.num_expanded <= whole.num_expanded


@pytest.mark.parametrize(
    ("tree", "cause"),
    [
        ([[0], [1, 0]], r"path \[1, 0\] lacks its parent, \[1\]"),
        ("[[0], [0, 0, 0]]", r"path \[0, 0, 0\] lacks its parent, \[0, 0\]"),
        ([[0], [0, 1], (0, 1)], r"duplicate path, \[0, 1\]"),
        ([], "tree must be"),
        ([0, 1], "tree must be"),
        ("[[0], [1]", "tree must be"),
        ("[[1 0]]", "tree must be"),
        ("chain:1 2", "tree must be"),
        ([[], [0]], "root is implied"),
        ([[-1]], r"rank in the tree's path \[-1\]"),
        ([[16]], "from 0 to 15, not 16"),
        ([[0.0]], "rank .* not 0.0"),
        ("[[true]]", "rank .* not True"),
        ([[[0]]], r"rank .* not \[0\]"),
        ([[0] * depth for depth in range(1, 33)], "length of a tree's path .* not 32"),
        (list(itertools.product(range(16), repeat=2)), "number of paths .* not 256"),
        ([[0] * depth for depth in range(1, 9)], "depth 8, and the drafter's block holds 7"),
    ],
)
def test_a_malformed_tree_is_refused_by_name(tree, cause):
    with pytest.raises(TreedraftError, match=cause):
        make_llm(draft=DATA / "dflash-zlab", tree=tree)


def test_spaces_may_surround_numbers():
    assert parse_tree(" dynamic: 4, 3 ,10\n") == parse_tree("dynamic:4,3,10")


def test_a_static_tree_needs_a_neural_drafter():
    with pytest.raises(TreedraftError, match="static tree needs a neural drafter"):
        make_llm(draft="ngram", tree=NARROW)
