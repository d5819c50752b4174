"""Rank 0's hold on the other ranks: it starts them, gives them orders, watches them and ends them."""

import contextlib
import logging
import queue
import signal
import subprocess
import threading
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from treedraft.distributed import rendezvous
from treedraft.distributed.channel import Assignment, Call, Channel, Failure, Shutdown
from treedraft.distributed.group import ALONE
from treedraft.distributed.torchrun import place_among
from treedraft.errors import RankError, TreedraftError
from treedraft.options import Options

logger = logging.getLogger(__name__)

T = TypeVar("T")

_NEWS_SECONDS = 1  # by which a collective may fail before the line tells why
_ABORT_SECONDS = 10
_CLOSED = Failure("The ranks have been closed.")


class Driver:
    """Ranks are either in step or gone: whatever fails on one of them ends them all, and every later call raises."""

    _has_led_torchrun = False

    def __init__(self) -> None:
        self.ranks = ALONE
        self.local_count = 1
        self._channels: list[Channel] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._failure: Failure | None = None
        self._failing, self._has_ended = threading.RLock(), threading.Event()
        self._num_threads = 0  # that this process had, if it has shared them out
        self._aborter = threading.Thread(target=self._abort_collectives, daemon=True)

    def gather(self, model: str, options: Options, device: torch.device) -> None:
        """Starts the other ranks, or under torchrun finds them, and forms their group."""
        count, place = options.tensor_parallel, place_among(options.tensor_parallel)
        if place is None:
            store: Any = rendezvous.host_store()
            port, self.local_count = store.port, count
            if device.type == "cpu":
                self._num_threads = torch.get_num_threads()
                torch.set_num_threads(max(self._num_threads // count, 1))
        elif Driver._has_led_torchrun:
            raise TreedraftError("Under torchrun the other ranks end with the first LLM. Run torchrun for each.")
        else:
            store, port, self.local_count = rendezvous.torchrun_store(), None, place.local_count
            Driver._has_led_torchrun = True
        for index in range(1, count):
            if place is None:
                process, channel = rendezvous.start_worker()
                self._processes.append(process)
            else:
                channel = rendezvous.call(store, index)
            self._channels.append(channel)
            channel.send(Assignment(model, options, index, str(device), port, torch.get_num_threads()))
        for index, channel in enumerate(self._channels, 1):
            threading.Thread(target=self._listen, args=(index, channel), daemon=True).start()
        self.all_min(0)  # a group that is forming would not notice that a rank has died
        self.ranks = rendezvous.join_ranks(store, 0, count, device, is_local=place is None)
        self._aborter.start()

    def all_min(self, value: T) -> T:
        """Of the values that the ranks give. It waits for them all, however long they take."""
        values = [value]
        for _ in self._channels:
            values.append(self._answers.get())
            self.check()
        value = min(values)  # type: ignore[type-var]
        self._send(value)
        return value

    @contextlib.contextmanager
    def ordering(self, order: Call) -> Iterator[None]:
        """Has the others make the call that the block makes here. Ctrl-C waits for its end, so they stay in step."""
        with _interrupts_held(), self.guarding():
            self.check()
            self._send(order)
            yield

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """For work that the ranks do together: if it is cut short here, there is no telling where the others are."""
        try:
            yield
        except BaseException as error:
            if isinstance(error, TreedraftError) or not isinstance(error, Exception):
                self._end(Failure(f"Rank 0 was stopped in the middle of a pass ({type(error).__name__})."))
                raise
            self._has_ended.wait(_NEWS_SECONDS)
            if self._end(Failure.of(0, error)._replace(trace="")):
                raise
            raise RankError(self.loss) from None

    @property
    def loss(self) -> str | None:
        """Why the ranks have ended, if they have."""
        return self._failure and self._failure.reason

    def check(self) -> None:
        if self._failure is not None:
            raise RankError(self.loss)

    def wait_for_loss(self) -> str | None:
        """Returns None if the ranks are closed first."""
        self._has_ended.wait()
        return None if self._failure is _CLOSED else self.loss

    def close(self) -> None:
        """Graphs that hold collectives must be freed first: NCCL waits for that."""
        with self._failing:  # or a rank that leaves at once would be taken for dead
            self._send(Shutdown())
            self._end(_CLOSED)
        if self._aborter.is_alive() and self._aborter is not threading.current_thread():
            self._aborter.join(_ABORT_SECONDS)
        self.ranks = ALONE
        if self._num_threads > torch.get_num_threads():  # engines may close in any order
            torch.set_num_threads(self._num_threads)
        self._num_threads = 0

    def _send(self, message: object) -> None:
        for channel in self._channels:
            channel.send(message)

    def _listen(self, index: int, channel: Channel) -> None:
        while not isinstance(message := channel.receive(), Failure | None):
            self._answers.put(message)
        died = f"Rank {index} has died. If it logged no error, it was killed, perhaps for lack of memory."
        self._end(message or Failure(died))

    def _end(self, failure: Failure) -> bool:
        """Returns whether this was the first failure. Either way, no rank that it started is left."""
        with self._failing:
            if self._failure is not None:
                return False
            self._failure = failure
            if failure.trace:
                logger.error("%s\n%s", failure.reason, failure.trace)
            for channel in self._channels:
                channel.hang_up()
            for process in self._processes:
                process.kill()
            for process in self._processes:
                process.wait()
            self._answers.put(None)
            self._has_ended.set()
            return True

    def _abort_collectives(self) -> None:
        """NCCL's kernels would wait for a dead rank for ever. It has a thread of its own, since it may block."""
        group = self.ranks.group
        self._has_ended.wait()
        if group is not None:
            group.abort()


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    handler, held = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if held:
        handler(*held[0])
