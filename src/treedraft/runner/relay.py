"""How the ranks stay in step. Rank 0 alone has an `Engine`; the others have the parts that touch the device.

Every change to those parts that a pass depends on, and every pass, is a `relayed` call: rank 0 sends its arguments,
and the others make the same call. What is decided on the device is overwritten by `TPGroup.broadcast`.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeVar, cast

from treedraft.distributed.channel import Call
from treedraft.distributed.driver import Driver

Method = TypeVar("Method", bound=Callable[..., Any])


class Relaying:
    driver: Driver | None = None  # on rank 0 of several, once the others are waiting for orders


def relayed(method: Method) -> Method:
    """Its arguments are plain data, given by position. It calls no other such method."""

    @functools.wraps(method)
    def call(self: Relaying, *arguments: Any) -> Any:
        if self.driver is None:
            return method(self, *arguments)
        with self.driver.ordering(Call(type(self).__name__, method.__name__, arguments)):
            return method(self, *arguments)

    return cast(Method, call)


def carry_out(orders: Iterable[Call], parts: Sequence[Relaying]) -> NoReturn:
    by_name = {type(part).__name__: part for part in parts}
    for part, method, arguments in orders:
        getattr(by_name[part], method)(*arguments)
    raise AssertionError("Orders end only with the process.")
