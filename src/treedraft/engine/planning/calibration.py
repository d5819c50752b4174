"""Turning drafters' confidence into probabilities, so that all sources' drafts can compete for one budget."""

import numpy as np

from treedraft.engine.planning.evidence import Evidence
from treedraft.kernels.plain.merging import CURVE_DEPTHS, CURVE_SIZE, SUREST

NUM_KINDS = 3
_MEMORY = 150  # rounds, idle ones included: after a pause, a little evidence counts for much
_SLOPES = 0.05, 3.0  # a curve never turns a drafter's own order around


def kind_of(temperature: float) -> int:
    return (temperature > 0.1) + (temperature > 0.85)


def _prior_precision() -> np.ndarray:
    covariance = np.diag([0.1, 0.1] + [0.2] * CURVE_DEPTHS)
    covariance[2:, 2:] += 2.0  # what one depth shows is mostly true of the others
    return np.linalg.inv(covariance)


class Calibration:
    """A logistic curve for each kind of temperature and each set of agreeing sources, fitted by online Newton steps."""

    def __init__(self, num_sources: int) -> None:
        self.curves = np.zeros((NUM_KINDS, 2**num_sources, CURVE_SIZE), np.float32)
        self.curves[..., :2] = 1
        self._prior = _prior_precision()
        self._learned = np.zeros((*self.curves.shape, CURVE_SIZE))  # precision beyond the prior's

    def forget(self) -> None:
        self._learned *= 1 - 1 / _MEMORY

    def learn(self, evidence: Evidence) -> None:
        tried = evidence.tried
        raw = evidence.raw_chances[tried].clip(SUREST, 1 - SUREST)
        odds, depths = np.log(raw / (1 - raw)), evidence.depths[tried].clip(max=CURVE_DEPTHS)
        features = np.column_stack([odds.clip(max=0), odds.clip(min=0), np.eye(CURVE_DEPTHS)[depths - 1]])
        kinds, sources, hits = evidence.kinds[tried], evidence.sources[tried], evidence.hit[tried]
        for group in set(zip(kinds.tolist(), sources.tolist(), strict=True)):
            members = (kinds == group[0]) & (sources == group[1])
            x, curve = features[members], self.curves[group]
            chances = 1 / (1 + np.exp(-(x @ curve).clip(-30, 30)))
            self._learned[group] += x.T * (chances * (1 - chances)) @ x
            step = np.linalg.solve(self._prior + self._learned[group], x.T @ (hits[members] - chances))
            curve += step / max(1, np.abs(step).max())  # far from the optimum, Newton's step overshoots
            curve[:2] = curve[:2].clip(*_SLOPES)
