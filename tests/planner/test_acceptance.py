"""What the planner expects of a drafter follows its hits."""

from dataclasses import replace

import numpy as np
from planner_support import BLOCK, MODEL, PREDICTOR, chain_feedback, planner_with_costs

from treedraft.kernels.tables import BudgetRule
from treedraft.planner.cost_model import LatencyTable
from treedraft.planner.plan import BatchStats, Buckets, Timing


def depths_of_a_drafter(is_right, num_rounds):
    """It says 60% whatever calibration finds. `is_right` tells by the round's number whether its guesses hit."""
    planner, depths = planner_with_costs([MODEL, PREDICTOR], Buckets(8, 64, True, BudgetRule(), None), 16, 0.1), []
    for number in range(num_rounds):
        plan = planner.plan(BatchStats(1, 1))
        depths.append(plan.shapes[0].depth if plan.shapes[0] else 0)
        if feedback := chain_feedback(depths[-1], [0.6], 1):
            feedback = replace(feedback, accepted=np.full(depths[-1], is_right(number)))
        planner.observe(plan, Timing(0.1, 1, 16), feedback)
    return depths


def test_a_sure_drafter_that_never_hits_is_dropped_without_calibration():
    assert np.count_nonzero(depths_of_a_drafter(lambda number: False, 80)[16:]) <= 3


def test_a_little_bad_luck_changes_no_plan():
    assert depths_of_a_drafter(lambda number: number % 5 > 2, 20) == depths_of_a_drafter(lambda number: True, 20)


def test_one_good_probe_brings_back_a_drafter_with_a_bad_record():
    depths = depths_of_a_drafter(lambda number: not 60 <= number < 260, 320)
    probe = next(number for number in range(260, 320) if depths[number])
    assert np.count_nonzero(depths[230:260]) <= 2
    assert all(depths[probe:])
    assert min(depths[probe + 8 :]) == depths_of_a_drafter(lambda number: True, 20)[-1]


def test_a_depth_that_proved_too_dear_is_seldom_tried_again():
    """Extrapolated from the first level, a third one seems to pay. The times are an H100's."""
    planner = planner_with_costs([BLOCK, PREDICTOR], Buckets(128, 1024, True, BudgetRule(), None), 1, 0.45)
    planner.costs.rows, depths = LatencyTable({128: 8.4, 192: 10.7, 256: 10.8, 384: 14.5, 512: 17.0, 1024: 29}), []
    for _ in range(200):
        plan = planner.plan(BatchStats(128, 128))
        planner.observe(plan, Timing(1, 10, plan.num_rows), chain_feedback(plan.depth, [0.7, 0.1, 0.04, 0.02], 32))
        depths.append(plan.depth)
    assert 0.85 < np.mean(np.array(depths) == 1) < 1
