"""What a `Stack` asks of a layer, and what it gives it."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

from torch import Tensor

from treedraft import kernels
from treedraft.kernels.reference.attention import Attend
from treedraft.kernels.tables import AttentionSpec, DeltaSpec, Rows
from treedraft.layers.cache import KVSpec, SharedKV

T = TypeVar("T")


class ForwardBatch:
    """One pass's rows, and what layers prepare from them and can share.

    All `rows` write their keys or states. Attention takes them to be `view`, which may be only the first of them.
    """

    layer_input: Tensor  # [N, size] for the layer that is running, if the model has such inputs

    def __init__(self, rows: Rows, page_table: Tensor, view: Rows | None = None) -> None:
        self.rows, self._page_table, self.view = rows, page_table, view or rows
        self._prepared: dict[Hashable, Any] = {}

    def once(self, key: Hashable, prepare: Callable[[], T]) -> T:
        if (prepared := self._prepared.get(key)) is None:
            prepared = self._prepared[key] = prepare()
        return prepared

    def attention(self, spec: AttentionSpec) -> Attend:
        return self.once(spec, lambda: kernels.prepare_attention(self.view, self._page_table, spec))

    def onward(self, x: Tensor) -> Tensor:
        """The rows of x that go on from attention."""
        return x if self.view is self.rows else x[: len(self.view.tokens)]


class Layer(Protocol):
    """It owns its norms, residuals and RoPE."""

    @property
    def spec(self) -> Hashable:
        """Layers with equal specs launch the same kernels."""

    @property
    def cache_spec(self) -> KVSpec | SharedKV | DeltaSpec: ...

    def __call__(self, hidden: Tensor, batch: ForwardBatch, cache: Any) -> Tensor:
        """The residual stream [N, size] after this layer, on every rank, of the rows that go `onward`.

        As its `cache_spec` says, `cache` is a tensor [kv_heads, addresses, width] or its `States`.
        """
