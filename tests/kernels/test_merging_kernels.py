import math
import random

import pytest
import torch
from twins import CPU, assert_twins_agree, ints, random_candidates

from treedraft import kernels
from treedraft.common.constants import CURVE_DEPTHS, CURVE_SIZE, KNEE, SUREST
from treedraft.kernels.tables import Candidates, Merged, Trees


def paths_of(tokens, parents, root):
    """The tokens on the path to each node, by its index."""
    paths = {root: ()}
    for index, (token, parent) in enumerate(zip(tokens.tolist(), parents.tolist(), strict=True)):
        if token >= 0:
            paths[index] = (*paths[parent], token)
    del paths[root]
    return paths


def proposals(drafter_trees, rows):
    """For each path, the highest chance that each source gives it. `rows` maps sources to their trees."""
    found = {}
    for source, row in rows.items():
        for node, path in paths_of(drafter_trees.tokens[row], drafter_trees.parents[row], root=0).items():
            chances = found.setdefault(path, {})
            chances[source] = max(chances.get(source, 0), float(drafter_trees.chances[row, node]))
    return found


def calibrated(chance, depth, curve):
    chance = min(max(chance, SUREST), 1 - SUREST)
    odds = math.log(chance / (1 - chance))
    sloped = odds * curve[odds >= 0] if odds < KNEE else KNEE * curve[1] + (odds - KNEE) * curve[2]
    return 1 / (1 + math.exp(-sloped - curve[2 + min(depth, CURVE_DEPTHS)]))


@pytest.mark.parametrize("num_drafters", [1, 2, 3, 4])
@pytest.mark.parametrize("width", [16, 48])
@pytest.mark.parametrize("with_curves", [False, True])
def test_merging_keeps_each_path_once(num_drafters, width, with_curves):
    rng, stride = random.Random(num_drafters * width + with_curves), 5
    drafter_trees = Trees.roots(num_drafters * stride, width, CPU)
    candidates = random_candidates(rng, num_drafters * stride, width + 8, 2)  # two tokens, so that paths often repeat
    kernels.rank_candidates(candidates, drafter_trees, 7, width, 2)
    masks, temperature_bins = (
        [2**num_drafters - 1, 0, 2 ** (num_drafters - 1), rng.randrange(2**num_drafters)],
        [2, 0, 1, 0],
    )
    calibration = torch.rand(3, 2**num_drafters, CURVE_SIZE) if with_curves else None
    cells, _ = assert_twins_agree(
        kernels.merge_trees,
        drafter_trees,
        ints(masks),
        calibration,
        ints(temperature_bins),
        num_drafters,
        view=Merged.of,
    )

    for request, mask in enumerate(masks):
        merged = Merged(*(table[request] for table in cells))
        expected = proposals(drafter_trees, {s: s * stride + request for s in range(num_drafters) if mask >> s & 1})
        paths = paths_of(merged.tokens, merged.parents, root=-1)
        assert sorted(paths.values()) == sorted(expected)
        for index, path in paths.items():
            sources = sum(1 << source for source in expected[path])
            chance = raw = 1 - math.prod(1 - chance for chance in expected[path].values())
            if with_curves:
                chance = calibrated(raw, len(path), calibration[temperature_bins[request], sources].tolist())
            actual = [float(table[index]) for table in merged[2:]]
            assert actual == pytest.approx([chance, raw, len(path), sources], abs=1e-4)


def test_a_branch_of_one_source_grows_from_a_node_of_another():
    drafter_trees = Trees.roots(2, 16, CPU)
    chains = Candidates(ints([[7, 8], [7, 9]]), ints([[-1, 0], [-1, 0]]), torch.full((2, 2), 0.5))
    kernels.rank_candidates(chains, drafter_trees, 2, 16, 10)
    merged, _ = assert_twins_agree(kernels.merge_trees, drafter_trees, ints([0b11]), None, ints([0]), 2, view=Merged.of)
    kept = merged.tokens >= 0
    assert merged.tokens[kept].tolist() == [7, 8, 9]
    assert merged.parents[kept].tolist() == [-1, 1, 1]
    assert merged.chances[kept].tolist() == [0.75, 0.5, 0.5]
    assert merged.sources[kept].tolist() == [0b11, 0b01, 0b10]
