"""The engine's process. It adds requests, aborts them and steps; text is left to the HTTP process."""

import contextlib
import logging
import multiprocessing
import os
import select
import signal
import socket
import threading
import time
from typing import TYPE_CHECKING

from treedraft.common.collector import short_collections
from treedraft.engine.request import Request, RequestUpdate
from treedraft.errors import RankError, TreedraftError
from treedraft.options import Options
from treedraft.server import wire
from treedraft.server.compiler import Compiler

if TYPE_CHECKING:
    from treedraft.distributed.driver import Driver
    from treedraft.engine.engine import Engine

logger = logging.getLogger(__name__)

_QUIET_SECONDS = 10
_POLL_SECONDS = 0.002  # for compiled grammars, while nothing runs
_BURST_SECONDS = 0.2  # after an idle spell, in which requests count as having come together


def work(model: str, options: Options, channel: socket.socket) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # a terminal signals the whole group, and the parent must drain
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    log_to_stderr()

    # Imported last, since PyTorch takes seconds.
    from treedraft.engine.startup import start_engine
    from treedraft.text.processor import open_model

    try:
        engine = start_engine(open_model(model, options), options)
    except TreedraftError as error:
        channel.sendall(wire.pack(wire.Refused(str(error))))
        return
    engine.vocabulary.warm_up()
    device, dtype = str(engine.runner.device), str(engine.runner.target.stack.dtype).removeprefix("torch.")
    ready = wire.Ready(engine.max_model_len, engine.scheduler.pool.size, device, dtype, list(engine.drafter_names))
    channel.sendall(wire.pack(ready))
    if engine.runner.driver:
        threading.Thread(target=_end_with_ranks, args=(engine.runner.driver,)).start()
    # Either error means that the parent or a rank has gone.
    with contextlib.closing(engine), contextlib.suppress(ConnectionError, RankError), short_collections():
        _Worker(engine, channel).run()


def _end_with_parent() -> None:
    """Works even while weights are loading, or a step hangs."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _end_with_ranks(driver: "Driver") -> None:
    """Works even while there is nothing to run, or a collective hangs."""
    if loss := driver.wait_for_loss():
        logger.error(loss)
        os._exit(1)


class _Worker:
    """Waits on the channel only when it has nothing to run, so a busy HTTP process never holds up a step."""

    def __init__(self, engine: "Engine", channel: socket.socket) -> None:
        self._engine, self._channel = engine, channel
        self._live: dict[int, Request] = {}
        self._compiler = Compiler(engine.vocabulary)
        self._compiling: set[Request] = set()  # live, but not yet in the engine
        self._unpacker, self._unsent = wire.Unpacker(), bytearray()
        self._prefill_costs, self._burst_ends = engine.prefill_costs, 0.0
        channel.setblocking(False)

    def run(self) -> None:
        while True:
            if not self._can_step:
                writers = [self._channel] if self._unsent else []
                select.select([self._channel], writers, [], _POLL_SECONDS if self._compiling else None)
            for request in self._compiler.take():
                self._compiling.remove(request)
                self._engine.add(request)
            if self._receive() or self._can_step:
                self._unsent += wire.pack(wire.Report(self._step() if self._can_step else [], self._status()))
            with contextlib.suppress(BlockingIOError):
                while self._unsent:
                    del self._unsent[: self._channel.send(self._unsent)]

    @property
    def _can_step(self) -> bool:
        return len(self._live) > len(self._compiling) and not self._engine.upkeep.obstacle

    def _receive(self) -> bool:
        """Carries out the messages that have arrived, and returns whether there were any."""
        messages: list[wire.Add | wire.Abort | wire.Order] = []
        with contextlib.suppress(BlockingIOError):
            while data := self._channel.recv(wire.READ_SIZE):
                messages += self._unpacker.feed(data)
            raise ConnectionError
        for message in messages:
            if isinstance(message, wire.Add):
                if not self._live and self._engine.overlap:  # a CPU gains little from full passes, and they are long
                    self._burst_ends = time.monotonic() + _BURST_SECONDS
                for request in message.requests:
                    request.tokens = list(request.tokens)  # samples arrive sharing their prompt's
                    self._live[request.id] = request
                    if request.grammar is None:
                        self._engine.add(request)
                    else:
                        self._compiling.add(request)
                self._compiler.add(request for request in message.requests if request.grammar is not None)
            elif isinstance(message, wire.Order):
                self._unsent += wire.pack(self._carry_out(message))
            else:
                # The others finished while the message was on its way.
                for request in map(self._live.pop, self._live.keys() & message.request_ids):
                    self._compiling.discard(request)
                    self._engine.abort(request)
        return bool(messages)

    def _carry_out(self, order: wire.Order) -> wire.Outcome:
        refusal, upkeep = None, self._engine.upkeep
        try:
            getattr(self._engine, order.method)(*order.arguments)
            logger.info("Carried out %s", order.method)
        except RankError:
            raise
        except TreedraftError as error:
            refusal = str(error)
        return wire.Outcome(refusal, upkeep.is_asleep, upkeep.obstacle)

    def _step(self) -> list[RequestUpdate]:
        """A burst trickles in. Its first requests must not cut the others' prompts into small and dearer chunks."""
        self._engine.prefill_costs = None if time.monotonic() < self._burst_ends else self._prefill_costs
        updates = self._engine.step()
        for update in updates:
            if update.finish_reason:
                del self._live[update.request_id]
        return updates

    def _status(self) -> wire.EngineStatus:
        scheduler, plan = self._engine.scheduler, self._engine.latest_plan
        return wire.EngineStatus(
            len(scheduler.running),
            scheduler.num_waiting + len(self._compiling),
            scheduler.num_held_pages,
            scheduler.num_preemptions,
            *((plan.depth, plan.nodes, plan.budget) if plan else ()),
        )


def log_to_stderr() -> None:
    """For both processes. A program that has set up logging itself keeps its handlers."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for name in ("treedraft", "uvicorn.access"):
        logging.getLogger(name).setLevel(logging.INFO)
    logging.getLogger("treedraft.progress").addFilter(_Seldom())


class _Seldom(logging.Filter):
    """Progress is made for a spinner, and would fill hundreds of lines."""

    _latest = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if is_due := record.created - self._latest >= _QUIET_SECONDS:
            self._latest = record.created
        return is_due
