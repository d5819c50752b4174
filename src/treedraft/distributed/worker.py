"""The other end of `Driver`."""

import os
import queue
import signal
import sys
import threading
from typing import Any, NoReturn, TypeVar

import torch

from treedraft.distributed import rendezvous
from treedraft.distributed.channel import Assignment, Call, Channel, Failure, Shutdown
from treedraft.distributed.group import ALONE

T = TypeVar("T")


class Worker:
    """It ends its process as soon as rank 0 hangs up, even while weights are loading or a collective hangs."""

    def __init__(self, channel: Channel) -> None:
        self.ranks = ALONE
        self.local_count = 1
        self._channel = channel
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):  # a supervisor signals every process, and rank 0 must drain
                signal.signal(number, signal.SIG_IGN)
        threading.Thread(target=self._listen, daemon=True).start()
        self.assignment: Assignment = self._messages.get()

    def join(self, store: torch.distributed.Store, device: torch.device, local_count: int) -> None:
        index, count = self.assignment.rank, self.assignment.options.tensor_parallel
        self.all_min(0)
        self.ranks = rendezvous.join_ranks(store, index, count, device, is_local=self.assignment.port is not None)
        self.local_count = local_count

    def all_min(self, value: T) -> T:
        """As `Driver.all_min`."""
        self._channel.send(value)
        return self._messages.get()

    def next_call(self) -> Call:
        return self._messages.get()

    def fail(self, error: BaseException) -> NoReturn:
        """Leaves the telling to rank 0, which knows whether this is the cause or only an effect."""
        self._channel.send(Failure.of(self.assignment.rank, error))
        while True:
            self._messages.get()

    def _listen(self) -> None:
        while not isinstance(message := self._channel.receive(), Shutdown | None):
            self._messages.put(message)
        try:
            sys.stdout.flush()
        finally:
            os._exit(0 if message else 1)
