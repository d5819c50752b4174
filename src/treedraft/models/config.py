"""The numbers that define a decoder, and the sizes that follow from them."""

from dataclasses import dataclass, replace

import torch

from treedraft.errors import TreedraftError
from treedraft.kernels.tables import AttentionSpec, Rope, Routing
from treedraft.limits import SCALE_GRAIN


@dataclass(frozen=True)
class LatentConfig:
    """Attention whose heads all derive their keys and values from one short vector for each token."""

    query_rank: int | None  # None if queries are projected directly
    rank: int
    nope_dim: int  # of the part of a head's key that is not rotated
    value_size: int
    interleaved: bool  # whether rotated pairs are neighbours
    scale: float


@dataclass(frozen=True)
class ExpertsConfig:
    routing: Routing
    inner_size: int
    dense_layers: frozenset[int]  # those that have an ordinary MLP instead


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int  # with latent attention, of the rotated part alone
    windows: tuple[int | None, ...]  # one for each layer
    rope: Rope
    max_positions: int
    eps: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_head: bool
    stored_dtype: torch.dtype
    is_fp8: bool = False  # the layers' matrices
    latent: LatentConfig | None = None
    experts: ExpertsConfig | None = None
    num_mtp_layers: int = 0  # stored after the others

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    def with_window(self, window: int | None) -> "ModelConfig":
        """With this window in every layer, if one is given."""
        return self if window is None else replace(self, windows=(window,) * self.num_layers)

    def experts_of(self, layer: int) -> ExpertsConfig | None:
        return self.experts if self.experts and layer not in self.experts.dense_layers else None

    def attention_spec(self, layer: int, first_key: int = 0, num_ranks: int = 1) -> AttentionSpec:
        """Of one rank's heads."""
        kv_heads, size = max(self.num_kv_heads // num_ranks, 1), self.head_size
        group, window = self.num_heads // num_ranks // kv_heads, self.windows[layer]
        if latent := self.latent:
            return AttentionSpec(1, group, latent.rank + size, latent.rank, 0, latent.scale, window, first_key)
        return AttentionSpec(kv_heads, group, size, size, size, size**-0.5, window, first_key)

    def check_divides(self, num_ranks: int) -> None:
        """Refuses a number of ranks among which some size cannot be shared."""
        grain = 2 * SCALE_GRAIN if self.is_fp8 and num_ranks > 1 else 1
        sizes = {"num_attention_heads": (self.num_heads, 1), "vocab_size": (self.vocab_size, 1)}
        if num_ranks % self.num_kv_heads:  # or else each is replicated
            sizes["num_key_value_heads"] = self.num_kv_heads, 1
        if not all(map(self.experts_of, range(self.num_layers))):
            sizes["intermediate_size"] = self.intermediate_size, grain
        if self.experts:
            sizes["moe_intermediate_size"] = self.experts.inner_size, grain
        for key, (size, unit) in sizes.items():
            check_shared(key, size, num_ranks, unit)

    def layer_bytes(self, layer: int, itemsize: int, fp8_size: int = 1, num_rows: int | None = None) -> float:
        """Of its matrices: all of them, or those that a pass of so many rows reads if experts are equally likely."""
        hidden, heads, head = self.hidden_size, self.num_heads, self.head_size
        count: float = 2 * (heads + self.num_kv_heads) * head * hidden
        if latent := self.latent:
            count = (latent.query_rank or 0) * hidden
            count += (latent.query_rank or hidden) * heads * (latent.nope_dim + head)
            count += (latent.rank + head) * hidden + latent.rank * heads * (latent.nope_dim + latent.value_size)
            count += heads * latent.value_size * hidden
        inner, router = float(self.intermediate_size), 0
        if experts := self.experts_of(layer):
            routing = experts.routing
            unused = 0 if num_rows is None else (1 - routing.chosen / routing.routed) ** num_rows
            inner, router = (routing.routed * (1 - unused) + routing.shared) * experts.inner_size, routing.routed
        return (count + 3 * inner * hidden) * (fp8_size if self.is_fp8 else itemsize) + router * hidden * itemsize

    def bytes_per_step(self, itemsize: int, fp8_size: int = 1, num_rows: int = 1) -> float:
        """Of the weights that a pass must read."""
        layers = sum(self.layer_bytes(layer, itemsize, fp8_size, num_rows) for layer in range(self.num_layers))
        return layers + self.vocab_size * self.hidden_size * itemsize


def check_shared(key: str, size: int, num_ranks: int, unit: int = 1) -> None:
    if size % (num_ranks * unit):
        shares = "equally" if unit == 1 else f"in multiples of {unit}, as FP8 needs,"
        raise TreedraftError(
            f"{key} is {size}, which cannot be shared {shares} among {num_ranks} ranks. Change tensor_parallel."
        )
