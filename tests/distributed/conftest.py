import os

import pytest


@pytest.fixture(autouse=True, scope="module")
def _cheap_ranks():
    """Where ranks outnumber cores, gloo's threads interrupt the holder of a lock and then spin on it.

    Linux's batch policy, which the ranks inherit, lets no waking thread interrupt another, and halves their time.
    """
    is_usual = hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER
    if is_usual:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("treedraft.engine.profiler._CPU_SECONDS", 0)  # each kind of pass still runs
        yield
    if is_usual:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
