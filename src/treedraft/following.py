"""The life of every rank but the first. Rank 0 runs this module for each rank that it starts."""

import logging
import os
import socket
import sys
from dataclasses import fields
from typing import NoReturn

import torch

from treedraft.engine.startup import choose_device, follow_engine
from treedraft.errors import TreedraftError
from treedraft.jobs import open_model
from treedraft.options import Options
from treedraft.ranks import rendezvous
from treedraft.ranks.follower import Follower
from treedraft.ranks.line import Assignment, Line
from treedraft.ranks.torchrun import Place, place_among


def follow_torchrun(model: str | os.PathLike[str], options: Options) -> NoReturn:
    """For a process that torchrun has started. It exits when rank 0 is done."""
    place, store = place_among(options.tensor_parallel), rendezvous.torchrun_store()
    assert place is not None
    follower = Follower(rendezvous.await_call(store, place.rank))
    try:
        _check_same(follower.assignment, os.fspath(model), options)
        _follow(follower, store, place)
    except BaseException as error:
        follower.fail(error)


def _follow_parent(descriptor: int) -> NoReturn:
    follower = Follower(Line(socket.socket(fileno=descriptor)))
    _, options, index, _, port, num_threads = follower.assignment
    try:
        assert port is not None
        torch.set_num_threads(num_threads)
        _follow(follower, rendezvous.local_store(port), Place(index, index, options.tensor_parallel))
    except BaseException as error:
        follower.fail(error)


def _follow(follower: Follower, store: torch.distributed.Store, place: Place) -> NoReturn:
    logging.getLogger("treedraft").setLevel(logging.ERROR)  # rank 0 says the same
    model, options, _, first_device, _, _ = follower.assignment
    device = choose_device(first_device, place.local_rank)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    follower.join(store, device, place.local_count)
    follow_engine(open_model(model, options), options, device, follower)


def _check_same(assignment: Assignment, model: str, options: Options) -> None:
    pairs = {
        each.name: (getattr(options, each.name), getattr(assignment.options, each.name)) for each in fields(options)
    }
    for name, (ours, theirs) in ({"the model": (model, assignment.model)} | pairs).items():
        if ours != theirs:
            raise TreedraftError(f"{name} is {ours!r} here, and {theirs!r} on rank 0. Give every node the same.")


if __name__ == "__main__":
    _follow_parent(int(sys.argv[1]))
