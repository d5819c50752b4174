"""Shared by the tests of tensor parallelism. Their ranks run on the CPU, even where there is a GPU."""

import contextlib
import ipaddress
import time

import psutil

from support import make_llm

DEADLINE = 30  # seconds within which the death of a rank must be known


def cpu_llm(model, num_ranks, **options):
    return make_llm(model, **({"device": "cpu", "dtype": "float32", "tensor_parallel": num_ranks} | options))


def workers(parent=None):
    """The live ranks that a process has started, oldest first."""
    children = [child for child in (parent or psutil.Process()).children() if not has_ended(child)]
    return sorted(
        (child for child in children if "treedraft.engine.worker" in child.cmdline()), key=lambda one: one.pid
    )


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def assert_all_end(processes):
    deadline = time.monotonic() + DEADLINE
    while left := [process for process in processes if not has_ended(process)]:
        assert time.monotonic() < deadline, left
        time.sleep(0.02)


def assert_on_loopback(processes):
    listening = [each for one in processes for each in one.net_connections() if each.status == psutil.CONN_LISTEN]
    assert listening
    assert all(ipaddress.ip_address(each.laddr.ip).is_loopback for each in listening), listening


def token_ids(completions):
    return [completion.token_ids for completion in completions]
