"""Starting and ending the engine's process."""

import multiprocessing
import socket

from treedraft.errors import TreedraftError
from treedraft.options import Options
from treedraft.server import wire
from treedraft.server.worker import work

_EXIT_SECONDS = 5


class EngineProcess:
    def __init__(self, model: str, options: Options) -> None:
        self.channel, theirs = socket.socketpair()
        with theirs:  # once only the child holds that end, its death closes the channel
            self._process = multiprocessing.get_context("spawn").Process(target=work, args=(model, options, theirs))
            self._process.start()
        self._is_ready = False

    def wait_until_ready(self) -> wire.Ready:
        unpacker = wire.Unpacker()
        while data := self.channel.recv(wire.READ_SIZE):
            for message in unpacker.feed(data):
                if isinstance(message, wire.Refused):
                    raise TreedraftError(message.reason)
                self._is_ready = True
                return message
        self._process.join(_EXIT_SECONDS)
        raise TreedraftError(
            f"The engine's process ended with code {self._process.exitcode} while starting. "
            "If it logged no error, it was probably killed for lack of memory."
        )

    def close(self) -> None:
        self.channel.close()  # which a running engine takes as the sign to leave
        self._process.join(_EXIT_SECONDS if self._is_ready else 0)
        self._process.kill()
        self._process.join()
