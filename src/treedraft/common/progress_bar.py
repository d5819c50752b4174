"""The bar that a call of the Python API shows once it has proved to be long."""

import time
from collections.abc import Callable

from tqdm import tqdm

_PATIENCE, _REDRAW = 2.0, 0.5  # seconds before it appears, and between its updates


class ProgressBar:
    def __init__(self, num_samples: int, count: Callable[[], tuple[int, int]]) -> None:
        """`count` gives the finished samples, and the tokens of all."""
        self._count, self._due = count, time.monotonic()
        self._bar = tqdm(total=num_samples, unit="sample", delay=_PATIENCE, miniters=0, mininterval=0, leave=False)

    def show(self) -> None:
        if time.monotonic() >= self._due:  # counting takes longer than a step, if there are very many
            num_finished, num_tokens = self._count()
            self._bar.set_postfix_str(f"{num_tokens:,} tokens", refresh=False)
            self._bar.update(num_finished - self._bar.n)
            self._due = time.monotonic() + _REDRAW

    def close(self) -> None:
        self._bar.close()
