import math
import random
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from interpreter import hasten

from support import ON_GPU
from treedraft import TreedraftError
from treedraft.tree import accept, build_tree, schedule_verify_lens

DEVICE = "cuda" if ON_GPU else "cpu"
SEEDS = range(8)
# Their products are exact in any order, and often tie.
CHANCES = [1, 1, 1, 1, 0.5, 0.5, 0.5, 0.25, 0.25, 0, math.nan, -1, math.inf]


@pytest.fixture(params=["cpu", "triton"])
def tensor(request, monkeypatch):
    """Makes tensors that go to the definitions, or to the kernels: on the GPU, or else in Triton's interpreter."""
    if request.param == "triton" and not ON_GPU:
        hasten(monkeypatch)
        monkeypatch.setattr("treedraft.kernels.dispatch.uses_triton", lambda tensor: True)
    return lambda values, dtype=None: torch.tensor(
        values, dtype=dtype, device=DEVICE if request.param == "triton" else "cpu"
    )


def clamped(chance):
    return min(chance, 1) if chance > 0 else 0


def random_drafts(rng, num_requests=3, count=24):
    """Tokens, parents and chances as lists. A few tokens and parents are bad."""
    cells = (
        lambda index: rng.choice([0, 1, 2] * 6 + [-1, 2**32 + 1]),
        lambda index: rng.choice([index, 2**32 - 1]) if rng.random() < 0.05 else rng.randrange(-1, index) // 2,
        lambda index: rng.choice(CHANCES),
    )
    return [[[cell(index) for index in range(count)] for _ in range(num_requests)] for cell in cells]


def paths_by_hand(drafts, num_nodes, budget):
    """For each request, its nodes in order: the candidates on the path to each, and its survival."""
    entrants = []
    for request, tables in enumerate(zip(*drafts, strict=True)):
        nodes = {-1: (1, ())}
        for index, (token, parent, chance) in enumerate(zip(*tables, strict=True)):
            if parent in nodes and 0 <= token < 2**31:
                nodes[index] = nodes[parent][0] * clamped(chance), (*nodes[parent][1], index)
        ranked = sorted((-survival, len(path), request, path[-1:], path) for survival, path in nodes.values())
        entrants += ranked[1:num_nodes]
    trees = [{(): 1} for _ in drafts[0]]
    for negated, _, request, _, path in sorted(entrants)[:budget]:
        trees[request][path] = -negated
    return trees


@pytest.mark.parametrize("seed", SEEDS)
def test_trees_hold_the_best_candidates(tensor, seed):
    rng = random.Random(seed)
    drafts, width, budget = random_drafts(rng), rng.choice([2, 7, 30]), [None, 0, 5, 20][seed % 4]
    roots, prefixes = [7, 8, 9], [0, 50, 3]
    tree = build_tree(
        *map(tensor, drafts), width, root_tokens=tensor(roots), prefix_lens=tensor(prefixes), budget=budget
    )
    for request, survivals in enumerate(paths_by_hand(drafts, width, budget)):
        paths, unused = list(survivals), width - len(survivals)
        parents = [paths.index(path[:-1]) if path else -1 for path in paths]
        children = [[node for node, above in enumerate(parents) if above == parent] for parent in range(width)]
        siblings = [[other for other in children[above] if other > node] for node, above in enumerate(parents)]
        mask = torch.eye(width, dtype=torch.bool)
        for node, path in enumerate(paths):
            mask[node, [paths.index(path[:depth]) for depth in range(len(path))]] = True
        assert {name: table[request].tolist() for name, table in tree._asdict().items()} == {
            "tokens": [roots[request]] + [drafts[0][request][path[-1]] for path in paths[1:]] + [-1] * unused,
            "parents": parents + [-1] * unused,
            "positions": [prefixes[request] + len(path) for path in paths + [()] * unused],
            "mask": mask.tolist(),
            "first_child": [min(nodes, default=-1) for nodes in children],
            "next_sibling": [min(nodes, default=-1) for nodes in siblings] + [-1] * unused,
            "survivals": [*survivals.values()] + [0] * unused,
            "counts": len(paths),
        }


@pytest.mark.parametrize("seed", SEEDS)
def test_accepting_follows_the_draws(tensor, seed):
    rng, width = random.Random(seed), [12, 40][seed % 2]
    tree = build_tree(*map(tensor, random_drafts(rng)), width, budget=25)
    draws = [[rng.choice([0, 1, 2, 0, 1, 2, -1]) for _ in range(width)] for _ in range(3)]
    accepted = accept(tree, tensor(draws))
    for request, drawn in enumerate(draws):
        path, node = [0], int(tree.first_child[request, 0])
        while node >= 0:
            is_drawn = tree.tokens[request, node] == drawn[path[-1]]
            path += [node] if is_drawn else []
            node = int((tree.first_child if is_drawn else tree.next_sibling)[request, node])
        rest = [-1] * (width - len(path))
        expected = [path + rest, [drawn[node] for node in path] + rest, len(path)]
        assert [table[request].tolist() for table in accepted] == expected


def test_a_chain_is_cut_at_the_greatest_depth(tensor):
    tree = build_tree(tensor([[5] * 40]), tensor([list(range(-1, 39))]), tensor([[1.0] * 40]), 41)
    assert tree.counts.tolist() == accept(tree, tensor([[5] * 41])).counts.tolist() == [32]
    assert tree.tokens[0, :2].tolist() == [-1, 5]
    assert tree.mask[0].sum(1).tolist() == [*range(1, 33)] + [1] * 9


@pytest.mark.parametrize("seed", SEEDS)
def test_lengths_equal_a_sort_of_the_whole_batch(tensor, seed):
    rng = random.Random(seed)
    num_requests, depth = rng.choice([1, 6, 70]), rng.choice([1, 7, 64])
    confidence = [rng.choices(CHANCES, k=depth) for _ in range(num_requests)]
    for budget in (0, rng.randint(1, 3 * num_requests), 2**40):
        most, eps = rng.choice([None, 2, 5, 1000]), rng.choice([0, 1e-6, 0.25])
        least = rng.randint(0, 2)
        entrants = sorted(
            (-survival, level, request)
            for request, chances in enumerate(confidence)
            for level in range(depth)[:most]
            if (survival := math.prod(map(clamped, chances[: level + 1]))) >= eps
        )
        wins = Counter(request for *_, request in entrants[:budget])
        lengths = schedule_verify_lens(
            tensor(confidence, torch.float32), budget, min_verify_len=least, max_verify_len=most, survival_eps=eps
        )
        cap = min(most or math.inf, depth + 1)
        assert lengths.tolist() == [min(max(least + wins[request], 1), cap) for request in range(num_requests)]


def test_lengths_agree_with_sglang(tensor):
    confidence = tensor([[0.9] * 4, [0.5] * 4])
    for budget in (3, tensor(3), tensor([3], torch.int32)):
        assert schedule_verify_lens(confidence, budget, min_verify_len=1, max_verify_len=3).tolist() == [3, 1]


def test_ties_go_to_the_shallower_then_the_earlier(tensor):
    assert schedule_verify_lens(tensor([[1.0] * 4] * 3), 5).tolist() == [3, 3, 2]


def every_result(tokens, parents, chances, draws, budget):
    tree = build_tree(
        tokens, parents, chances, draws.shape[1], root_tokens=draws[:, 0], prefix_lens=draws[:, -1], budget=budget
    )
    return *tree, *accept(tree, draws), schedule_verify_lens(chances, budget)


def random_inputs(tensor, seed):
    tokens, parents, chances = map(tensor, random_drafts(random.Random(seed)))
    return tokens.clamp(max=2), parents.clamp(max=99), chances, tokens[:, :8].clamp(0, 2), tensor(9 + seed)


@pytest.mark.parametrize("integers", [torch.int32, torch.int64])
@pytest.mark.parametrize("floats", [torch.bfloat16, torch.float32, torch.float64])
def test_dtypes_and_strides_change_nothing(tensor, integers, floats):
    *tables, budget = random_inputs(tensor, 0)
    strided = [table.to(floats if table.is_floating_point() else integers).T.contiguous().T for table in tables]
    strided[2].requires_grad_()
    results = every_result(*strided, budget)
    torch.testing.assert_close(results, every_result(*tables, budget), rtol=0, atol=0)
    torch.testing.assert_close(strided, tables, check_dtype=False, equal_nan=True)
    assert {result.dtype for result in results} == {torch.int32, torch.float32, torch.bool}


@pytest.mark.parametrize(("num_requests", "count", "width"), [(0, 5, 4), (0, 0, 1), (2, 0, 4), (2, 5, 1)])
def test_batches_without_drafts(tensor, num_requests, count, width):
    zeros = tensor([0]).expand(num_requests, count)
    tree = build_tree(zeros, zeros - 1, zeros.float(), width, budget=3)
    accepted = accept(tree, zeros.new_zeros(num_requests, width))
    assert tree.mask.shape == (num_requests, width, width)
    assert accepted.nodes.shape == accepted.tokens.shape == (num_requests, width)
    for counts in (tree.counts, accepted.counts, schedule_verify_lens(zeros.float(), 3)):
        assert counts.tolist() == [1] * num_requests


IDS, FLOATS = torch.zeros(2, 3, dtype=torch.int64), torch.zeros(2, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": [[1]]}, "tokens must be a tensor"),
        ({"tokens": IDS[0]}, "tokens must have the shape [requests, candidates], not [3]"),
        ({"tokens": IDS.new_zeros(2, 4096)}, "at most 4095 candidates"),
        ({"tokens": IDS.to("meta")}, "on a CPU or a CUDA GPU"),
        ({"tokens": FLOATS}, "tokens must be int32 or int64, not torch.float32"),
        ({"parents": IDS.T}, "parents must have the shape [2, 3], not [3, 2]"),
        ({"parents": IDS.to("meta")}, "parents must be on cpu"),
        ({"chances": IDS}, "chances must be floating-point"),
        ({"chances": None}, "chances must be a tensor"),
        ({"num_nodes": 0}, "num_nodes must be an integer from 1 to 256"),
        ({"num_nodes": 257}, "num_nodes must be an integer from 1 to 256"),
        ({"root_tokens": IDS}, "root_tokens must have the shape [2]"),
        ({"prefix_lens": 5}, "prefix_lens must be a tensor"),
        ({"budget": -1}, "budget must be an integer of at least 0"),
        ({"budget": IDS[0]}, "budget must have the shape [1]"),
    ],
)
def test_building_refuses(change, message):
    with pytest.raises(TreedraftError, match=re.escape(message)):
        build_tree(**({"tokens": IDS, "parents": IDS, "chances": FLOATS, "num_nodes": 4} | change))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"confidence": IDS}, "confidence must be floating-point"),
        ({"confidence": torch.zeros(1, 256)}, "at most 255 drafts"),
        ({"confidence": torch.zeros(1).expand(2**15 + 1, 255)}, "Split the batch"),
        ({"budget": 1.5}, "budget must be an integer"),
        ({"min_verify_len": 5}, "min_verify_len must be an integer from 0 to 4"),
        ({"min_verify_len": 3, "max_verify_len": 2}, "min_verify_len must be an integer from 0 to 2"),
        ({"max_verify_len": 0}, "max_verify_len must be an integer of at least 1"),
        ({"survival_eps": math.nan}, "survival_eps must be a number from 0 to 1"),
    ],
)
def test_scheduling_refuses(change, message):
    with pytest.raises(TreedraftError, match=message):
        schedule_verify_lens(**({"confidence": FLOATS, "budget": 2} | change))


def test_accepting_refuses():
    with pytest.raises(TreedraftError, match="the result of build_tree"):
        accept(IDS, IDS)
    with pytest.raises(TreedraftError, match=re.escape("draws must have the shape [2, 4], not [2, 3]")):
        accept(build_tree(IDS, IDS, FLOATS, 4), IDS)


@pytest.mark.gpu
@pytest.mark.parametrize("budget_is_tensor", [False, True])
def test_a_graph_replays_every_step_on_new_values(budget_is_tensor):
    def run(*inputs):
        return every_result(*inputs[:-1], inputs[-1] if budget_is_tensor else 7)

    buffers, graph = [table.cuda() for table in random_inputs(torch.tensor, 0)], torch.cuda.CUDAGraph()
    run(*buffers)
    with torch.cuda.graph(graph):
        results = run(*buffers)
    for seed in (1, 2):
        inputs = random_inputs(torch.tensor, seed)
        for buffer, table in zip(buffers, inputs, strict=True):
            buffer.copy_(table)
        graph.replay()
        torch.testing.assert_close(results, run(*inputs), check_device=False, rtol=0, atol=0)


def test_the_documented_example_runs():
    page = (Path(__file__).parents[1] / "docs" / "trees.md").read_text(encoding="utf-8")
    [example], names = re.findall(r"```python\n(.*?)```", page, re.DOTALL), {}
    exec(example, names)
    assert names["path"].counts.tolist() == [3]
