"""Chances are corrected from made-up feedback, and applied by the engine's own kernel."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from planner_support import feedback_of

from treedraft import kernels
from treedraft.kernels.tables import Merged, Trees
from treedraft.planner.calibration import Calibration


def calibrated(curves, raw_chances, depth):
    """What the engine makes of a chain of drafts from the first source, at this depth."""
    count = len(raw_chances)
    chains = Trees.roots(2 * count, 8, torch.device("cpu"))
    for node in range(1, depth + 1):
        chains.tokens[:, node], chains.parents[:, node], chains.depths[:, node] = 5, node - 1, node
        chains.chances[:count, node] = torch.tensor(raw_chances)
    ones = torch.ones(count, dtype=torch.int32)
    return Merged.of(kernels.merge_trees(chains, ones, torch.tensor(curves), ones - 1, 2)).chances[:, depth].numpy()


TRUE_CHANCES = {
    "worse-with-depth": lambda raw, depths: raw ** (2 + depths / 2),
    "never-sure": lambda raw, depths: raw**1.5 * (0.9 - 0.1 * depths),
}


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("truth", TRUE_CHANCES.values(), ids=TRUE_CHANCES)
def test_calibration_corrects_an_overconfident_source(truth, depth):
    def error(chances):
        bins = (chances * 10).astype(int)
        return np.abs(np.bincount(bins, chances - truth(fresh, depth))).sum() / len(chances)

    rng, calibration = np.random.default_rng(0), Calibration(2)
    untouched, fresh = calibration.curves.copy(), rng.beta(1, 0.7, 1000)
    for _ in range(300):
        raw, depths = rng.beta(1, 0.7, 24), rng.integers(1, 4, 24)
        calibration.forget()
        calibration.learn(feedback_of(raw, truth(raw, depths), rng, depths))
    assert error(calibrated(untouched, fresh, depth)) > 0.15
    assert error(calibrated(calibration.curves, fresh, depth)) < 0.03
    assert (calibration.curves != untouched).any(-1).sum() == 1  # other sources and temperatures have their own


def test_a_source_that_tells_the_truth_is_left_alone():
    rng, calibration = np.random.default_rng(0), Calibration(1)
    untouched = calibration.curves.copy()
    for _ in range(200):
        raw, depths = rng.beta(1, 0.7, 8), rng.integers(1, 4, 8)
        calibration.forget()
        calibration.learn(feedback_of(raw, raw, rng, depths))
        assert (calibration.curves == untouched).all()


@pytest.mark.parametrize(("worths", "expected"), [((1, 1), 0.5), ((0.1, 1.9), 0.14), ((1.9, 0.1), 0.86)])
def test_chances_follow_the_requests_that_are_worth_most(worths, expected):
    rng, calibration, raw = np.random.default_rng(0), Calibration(2), np.full(24, 0.7)
    for _ in range(100):
        feedback = feedback_of(raw, np.repeat([0.9, 0.1], 12), rng, np.ones(24, int))
        calibration.learn(replace(feedback, worths=np.repeat(worths, 12)))
    assert calibrated(calibration.curves, [0.7], 1)[0] == pytest.approx(expected, abs=0.04)


def test_one_request_that_has_all_the_worth_is_the_evidence_of_one():
    feedback = feedback_of(np.ones(4), np.ones(4), np.random.default_rng(0), np.ones(4, int))
    assert feedback.weights.tolist() == [1, 1, 1, 1]
    assert replace(feedback, worths=np.array([4.0, 0, 0, 0])).weights.tolist() == [1, 0, 0, 0]
