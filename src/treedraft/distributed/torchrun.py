"""What torchrun tells the processes that it starts."""

import os
from typing import NamedTuple

from treedraft.errors import TreedraftError


class Place(NamedTuple):
    rank: int
    local_rank: int  # among the ranks on this machine
    local_count: int


def place_among(count: int) -> Place | None:
    """This process's place among `count` ranks, if torchrun has started them. A lone rank has no use for it."""
    if count == 1 or not {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        return None
    if (started := int(os.environ["WORLD_SIZE"])) != count:
        raise TreedraftError(
            f"tensor_parallel is {count}, and torchrun's WORLD_SIZE is {started}. Start one process for each rank."
        )
    return Place(int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def is_worker(count: int) -> bool:
    place = place_among(count)
    return place is not None and place.rank > 0
