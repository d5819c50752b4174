"""The tensors that kernels exchange. Triton kernels take these tuples whole.

Index spaces: a *slot* is a request's row in the long-lived tables (S of them), a *request* its place in this batch
(B), a *row* one token of a pass (N), a *node* a place in one request's tree (M), and an *address* a place in the KV
cache (page * PAGE_SIZE + offset). V is the target's vocabulary. Integers are int32 unless noted.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from treedraft.common.constants import MAX_NODES, MAX_PATH, PAGE_SIZE
from treedraft.kernels.grouped import Grouped

# Sampling.marks holds two flags and, above them, how often the token occurs in the output.
IN_PROMPT, IS_STOP, ONE_OUTPUT = 1, 2, 4


class Sequences(NamedTuple):
    """Each slot's text. Tokens past the root belong to this round's nodes, at the same offsets as their keys."""

    tokens: Tensor  # [S, width]
    pages: Tensor  # [S, width / PAGE_SIZE]; the scratch page where none is reserved
    lengths: Tensor  # [S] tokens whose keys are committed; the token at this position is the root
    ends: Tensor  # [S] most tokens that the request may reach
    width: int

    def addresses(self, slots: Tensor, places: Tensor) -> Tensor:
        return self.pages[slots, places // PAGE_SIZE] * PAGE_SIZE + places % PAGE_SIZE


class Sampling(NamedTuple):
    """Each slot's sampling settings, [S] unless noted."""

    seeds: Tensor  # int64
    temperature: Tensor  # 0 is greedy
    top_p: Tensor
    log_min_p: Tensor
    presence: Tensor
    frequency: Tensor
    repetition: Tensor
    top_k: Tensor  # 0 keeps all
    first_stop: Tensor  # the first position that may hold a stop token
    logprobs: Tensor  # alternatives to report, or -1 for no logprobs
    processed: Tensor  # whether they are those that tokens are drawn by
    adjusted: Tensor  # whether marks and bias apply; if not, they are uninitialised
    constrained: Tensor  # whether `allowed` applies
    marks: Tensor  # [S, V]
    bias: Tensor  # [S, V]
    allowed: Tensor  # [N, V / 32 rounded up] a grammar's bit for each token, by the target's row; not for drafters
    vocab_size: int


class Part(NamedTuple):
    """The rows of a pass that one launch of a GPU's attention takes: those from its first start to its last."""

    starts: Tensor
    paths: Tensor | None  # as in `Rows`, as far as its rows may go


class Rows(NamedTuple):
    """The tokens of one pass, flat and ragged; [N] unless noted. Padding rows are all zeros and follow the rest.

    A row sees its request's first `prefixes` keys, then the `depths + 1` keys that its path names.
    """

    tokens: Tensor
    slots: Tensor
    prefixes: Tensor
    depths: Tensor
    positions: Tensor  # for RoPE and windows
    addresses: Tensor  # where the row's key and value go
    parents: Tensor  # the row that holds the token before this one, or -1
    starts: Tensor  # [B + 1] each request's first row
    paths: Tensor | None  # [N, MAX_PATH] offsets past the prefix, root first; None for runs of text of any length
    parts: tuple[Part, Part] | None = None  # of a pass with trees and prompts, whose `starts` are then [0, N]

    @staticmethod
    def blank(num_rows: int, starts: Tensor, *, is_zeroed: bool = True) -> "Rows":
        stride = -(-num_rows // 4) * 4  # 16-byte alignment, or Triton compiles a variant for each remainder
        cells = (torch.zeros if is_zeroed else torch.empty)(
            7 + MAX_PATH, stride, dtype=torch.int32, device=starts.device
        )
        tokens, slots, prefixes, depths, positions, addresses, parents = cells[:7, :num_rows]
        paths = cells[7:].view(stride, MAX_PATH)[:num_rows]
        return Rows(tokens, slots, prefixes, depths, positions, addresses, parents, starts, paths)


class Candidates(NamedTuple):
    """A drafter's guesses, [B, C]. One with a bad token or parent is dropped, along with its descendants."""

    tokens: Tensor
    parents: Tensor  # an earlier candidate, or -1 for the root
    chances: Tensor  # float32: of being accepted, given that the parent is

    @staticmethod
    def empty(num_requests: int, count: int, device: torch.device) -> "Candidates":
        tokens = torch.empty(num_requests, count, dtype=torch.int32, device=device)
        return Candidates(tokens, torch.empty_like(tokens), torch.empty_like(tokens, dtype=torch.float32))


class Frontier(NamedTuple):
    """One level of growing trees: the nodes to find children for, the same number for each request."""

    rows: Rows  # `parents` index the rows of the level above
    candidates: Tensor  # [N] each row's index among its request's candidates; -1 for a root
    survivals: Tensor  # [N] float32


class Trees(NamedTuple):
    """Each request's nodes, [B, M], root first and then best first, so that every prefix is a tree."""

    tokens: Tensor  # -1 for the root, whose token the slot holds, and for unused nodes
    parents: Tensor  # -1 likewise
    depths: Tensor
    survivals: Tensor  # float32: the product of the chances on the node's path; -1 for unused nodes
    chances: Tensor  # float32

    @staticmethod
    def roots(num_requests: int, width: int, device: torch.device) -> "Trees":
        tokens = torch.full((num_requests, width), -1, dtype=torch.int32, device=device)
        survivals = tokens.float()
        survivals[:, 0].fill_(1.0)
        return Trees(tokens, tokens.clone(), torch.zeros_like(tokens), survivals, torch.zeros_like(survivals))

    def part(self, start: int, stop: int) -> "Trees":
        return Trees(*(table[start:stop] for table in self))


class Merged(NamedTuple):
    """The nodes of several sources' trees as one set of candidates, [B, sources * M]."""

    tokens: Tensor  # -1 for roots, unused nodes and repeats, whose other fields are 0
    parents: Tensor  # as in `Candidates`
    chances: Tensor  # calibrated
    raw_chances: Tensor
    depths: Tensor
    sources: Tensor  # a bit for each source that proposed the node

    @staticmethod
    def of(cells: Tensor) -> "Merged":
        """Views of one int32 tensor [6, B, sources * M], which can go to the host in one copy."""
        tokens, parents, chances, raw_chances, depths, sources = cells.unbind()
        return Merged(tokens, parents, chances.view(torch.float32), raw_chances.view(torch.float32), depths, sources)


class BudgetRule(NamedTuple):
    """A request enters its best `max_len` drafts. With w winners it verifies `min_len + w` nodes, 1 to `max_len`."""

    min_len: int = 1
    max_len: int = MAX_NODES
    min_survival: float = 0.0

    def within(self, rows_each: int) -> "BudgetRule":
        return self._replace(min_len=min(self.min_len, rows_each))


class Thresholds(NamedTuple):
    """Of lossy acceptance; (1, 1) is exact."""

    single: float
    cumulative: float


class Predictions(NamedTuple):
    """Text that each slot's output is expected to resemble, led by the end of its prompt."""

    tokens: Tensor  # [S, width], as wide as Sequences.tokens
    lengths: Tensor  # [S]
    shifts: Tensor  # [S] how much later a token would stand in the slot's text, if nothing were edited


class Accepted(NamedTuple):
    """The path that each request's draws take through its tree."""

    nodes: Tensor  # [B, MAX_PATH], root first; 0 past the path's end
    counts: Tensor  # [B] nodes on the path, which is also tokens gained; 0 for padding


class Committed(NamedTuple):
    """What a commit leaves for the steps after it."""

    # [B, 2 + 3 * MAX_PATH]: tokens gained, nodes verified, the tokens, the rows that drew them, nodes at each depth
    report: Tensor
    addresses: Tensor  # [N] where each row's keys now belong; the scratch page if it was rejected
    logprobs_wanted: Tensor  # [N] as Sampling.logprobs; -1 if the row was rejected
    last_rows: Tensor  # [B] the row that drew the next root


class Packed(NamedTuple):
    """A matrix in the order in which the CPU's kernel reads it. A matrix for each head adds a first dimension."""

    panels: Tensor  # [streams, panels, cycles, turn, panel size] as in cpu/floats_product.c, padded with zeros
    outputs: int
    inputs: int


class CodeFormat(NamedTuple):
    """As in cpu/matrix.h, whose enums give the numbers of tables and types."""

    bits: int
    table: int
    zero: int  # of all groups
    span: int  # groups that share a factor, or 0
    scale_type: int
    factor_type: int
    has_mins: int
    has_zeros: int
    panel_bytes: int  # of scales


class Coded(NamedTuple):
    """A `Grouped` in the order in which the CPU's kernel reads it (cpu/codes.c). Its weight's scales are bytes."""

    panels: Tensor  # [streams, panels, blocks, bits, lanes]
    outputs: int
    inputs: int
    format: CodeFormat


class Joined(NamedTuple):
    """Matrices one above the other that cannot share a product, since their formats or orders of inputs differ."""

    parts: tuple["Weight", ...]  # without biases
    orders: tuple[Tensor | None, ...]  # [in] the input that each of a part's columns multiplies, if not its own


@dataclass(frozen=True)
class CodeForm:
    """How a GPU holds a quantised matrix; see gpu/codes.py."""

    inputs: int
    bits: int
    table: str  # empty for whole numbers
    planes: int  # of a block
    width: int  # of a plane
    group: int  # inputs that share a scale
    has_offsets: bool

    @property
    def block(self) -> int:
        return self.planes * self.width

    @property
    def plane_groups(self) -> int:
        return max(self.width // self.group, 1)


class Weight(NamedTuple):
    """A linear layer: matrix [out, in] and bias [out]."""

    matrix: Tensor | Packed | Coded | Grouped | Joined
    bias: Tensor | None = None
    scales: Tensor | None = None  # in its back end's layout
    block: tuple[int, int] = (1, 1)  # rows and columns
    form: CodeForm | None = None  # if the matrix and the scales are cells and words


@dataclass(frozen=True)
class Activation:
    """Of a gate g and what it scales, u: `g * sigmoid(slope * g + cubic * g^3) * (u + offset)`."""

    slope: float = 1.0
    cubic: float = 0.0
    offset: float = 0.0
    limit: float = 0.0  # if there is one, g is first cut to it from above, and u from both sides


SWIGLU = Activation()
GEGLU = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))  # GELU in its tanh form


@dataclass(frozen=True)
class Routing:
    """How a row's experts are chosen. The shared ones follow the routed ones, and serve every row with weight 1."""

    routed: int
    chosen: int
    normalised: bool  # whether the chosen experts' weights are made to sum to 1
    softmax: bool = True  # or else each expert's score is a sigmoid
    shared: int = 0
    groups: int = 1
    kept_groups: int = 1  # those with the highest sums of their best two scores
    scale: float = 1.0
    gates: int = 0  # if 1, the router's last row gives the shared experts' weight, through a sigmoid


class Experts(NamedTuple):
    """A weight stacks a *run* of neighbouring experts that have one format. On a CPU each expert is a run."""

    router: Tensor  # [routed + gates, size]
    router_bias: Tensor | None  # [routed] float32, added to the scores for choosing but not for weighing
    gate_up: Sequence[Weight]
    down: Sequence[Weight]
    runs: Sequence[int]  # the experts in each
    routing: Routing
    activation: Activation = SWIGLU
    logit_bias: Tensor | None = None  # [routed] float32, added to the router's outputs
    scales: Tensor | None = None  # [routed] float32, by which each expert's weight is multiplied


class Rope(NamedTuple):
    frequencies: Tensor  # [head size / 2] float32
    gain: float  # YaRN scales cosines and sines


class QKNorm(NamedTuple):
    """RMS norms over each query and key head, [head size]."""

    query: Tensor
    key: Tensor
    eps: float
    of_values: bool = False  # whether value heads are normalised too, with no gains


class LatentNorm(NamedTuple):
    """The RMS norm over a latent vector, [rank]."""

    gains: Tensor
    eps: float


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's geometry. Its cache is [kv_heads, addresses, width]: a key, and a value at `value_offset`."""

    kv_heads: int
    group: int  # query heads for each KV head
    key_size: int
    value_size: int
    value_offset: int  # key_size if values follow the keys, less if they are a slice of them
    scale: float
    window: int | None = None  # a row sees this many positions, its own included
    first_key: int = 0  # positions before this hold nothing

    @property
    def width(self) -> int:
        return max(self.key_size, self.value_offset + self.value_size)


@dataclass(frozen=True)
class DeltaSpec:
    """A Gated DeltaNet layer's geometry. Its *channels* are the heads of queries, then of keys, then of values."""

    key_heads: int
    value_heads: int  # a multiple
    size: int  # of every head

    @property
    def channels(self) -> int:
        return (2 * self.key_heads + self.value_heads) * self.size

    @property
    def record_size(self) -> int:
        """The channels, then each value head's decay, then its beta; in whole cache lines."""
        return self.channels + -(-self.value_heads // 16) * 32


class DeltaWeights(NamedTuple):
    """In float32."""

    taps: Tensor  # [CONV_TAPS, channels]; the first is for the token itself
    rates: Tensor  # [value heads] -exp(A_log)
    dt_bias: Tensor  # [value heads]
    norm: Tensor  # [size]
    eps: float


class States(NamedTuple):
    """A recurrent layer's P states: those of slots, and the prefix cache's snapshots. State 0 is scratch.

    For all layers at once, each of the first four has one more dimension in front.
    """

    matrices: Tensor  # [P, value heads, size of values, size of keys] float32
    tails: Tensor  # [P, CONV_TAPS, channels] the convolution's latest inputs, each at its position % CONV_TAPS
    inputs: Tensor  # [N, channels] likewise, of this round's nodes
    records: Tensor  # [N, record size] float32, of this round's nodes; a CPU puts a value's update in its place
    indices: Tensor  # [S] each slot's state
    snapshots: Tensor  # [S, pages] the state that is to be a copy of the slot's after SNAPSHOT_AT in that page, or 0
