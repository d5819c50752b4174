"""Turning drafters' confidence into probabilities, so that all drafters' drafts can compete for one budget."""

import numpy as np

from treedraft.common.constants import CURVE_DEPTHS, CURVE_SIZE, CURVE_SLOPES
from treedraft.kernels.reference.merging import curve_features
from treedraft.planner.feedback import NUM_TEMPERATURE_BINS, DraftFeedback

_MEMORY = 150  # rounds, idle ones included: after a pause, a little evidence counts for much
_SLOPE_RANGE = 0.02, 3.0  # a curve never turns a drafter's own order around
_EVIDENCE, _ENOUGH_EVIDENCE = 3.0, 6.0  # nats, between which a fitted curve takes over from the raw chances


def _prior_precision() -> np.ndarray:
    covariance = np.diag([0.1] * CURVE_SLOPES + [0.2] * CURVE_DEPTHS)
    covariance[CURVE_SLOPES:, CURVE_SLOPES:] += 2.0  # what one depth shows is mostly true of the others
    return np.linalg.inv(covariance)


class Calibration:
    """A logistic curve for each temperature bin and each set of agreeing drafters, fitted by online Newton steps.

    A fit has noise of its own, so it is used only once it has foretold the hits clearly better than the raw chances.
    """

    def __init__(self, num_drafters: int) -> None:
        self.curves = np.zeros((NUM_TEMPERATURE_BINS, 2**num_drafters, CURVE_SIZE), np.float32)
        self.curves[..., :CURVE_SLOPES] = 1
        self._fitted, self._identity = self.curves.copy(), self.curves[0, 0].copy()
        self._evidence = np.zeros(self.curves.shape[:2])
        self._prior = _prior_precision()
        self._learned = np.zeros((*self.curves.shape, CURVE_SIZE))  # precision beyond the prior's

    def forget(self) -> None:
        self._learned *= 1 - 1 / _MEMORY

    def learn(self, feedback: DraftFeedback) -> None:
        reached = feedback.reached
        features = curve_features(feedback.raw_chances[reached], feedback.depths[reached])
        bins, drafters = feedback.temperature_bins[reached], feedback.drafters[reached]
        hits, weights = feedback.accepted[reached], feedback.weights[reached]
        for group in set(zip(bins.tolist(), drafters.tolist(), strict=True)):
            members = (bins == group[0]) & (drafters == group[1])
            x, weight, curve = features[members], weights[members], self._fitted[group]
            odds = (x @ np.stack([curve, self._identity], 1)).clip(-30, 30)
            loss, raw_loss = weight @ (np.logaddexp(0, odds) - odds * hits[members, None])
            evidence = min(max(self._evidence[group] + raw_loss - loss, -_EVIDENCE), 2 * _ENOUGH_EVIDENCE)
            self._evidence[group], chances = evidence, 1 / (1 + np.exp(-odds[:, 0]))
            self._learned[group] += x.T * (weight * chances * (1 - chances)) @ x
            gradient = x.T @ (weight * (hits[members] - chances))
            curve += _bounded_step(curve, self._prior + self._learned[group], gradient)
            share = min(max((evidence - _EVIDENCE) / (_ENOUGH_EVIDENCE - _EVIDENCE), 0), 1)
            self.curves[group] = self._identity + share * (curve - self._identity)


def _bounded_step(curve: np.ndarray, precision: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Newton's step with the slopes kept in range. The shifts make up for what the slopes may not do."""
    slopes, shifts = slice(CURVE_SLOPES), slice(CURVE_SLOPES, None)
    step = np.linalg.solve(precision, gradient)
    step[slopes] = (curve[slopes] + step[slopes]).clip(*_SLOPE_RANGE) - curve[slopes]
    step[shifts] = np.linalg.solve(
        precision[shifts, shifts], gradient[shifts] - precision[shifts, slopes] @ step[slopes]
    )
    return step / max(1, np.abs(step).max())  # far from the optimum, it overshoots
