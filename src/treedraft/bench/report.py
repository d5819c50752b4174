"""The results of a benchmark. Its JSON is these records, field for field."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from treedraft.bench.figures import Difference, Phases, Speed

if TYPE_CHECKING:
    from treedraft.bench.machine import Memory


@dataclass
class EngineResult:
    speed: Speed
    phases: Phases
    tokens_per_round: float
    floor_bytes: float  # that the target's pass must read
    floor_seconds: float = 0.0  # to read them at the measured bandwidth
    times_floor: float = 0.0  # the round's time over that


@dataclass
class PeerResult:
    mode: str  # the fastest of `modes`
    speed: Speed
    modes: dict[str, Speed]
    same_replies: int | None  # as our plain decoding's; None where sampling or random weights rule that out


@dataclass
class Result:
    concurrency: int
    requests: int
    plain: EngineResult
    speculative: EngineResult
    speed_up: float  # in decoding tokens a second, in total
    differences: list[Difference]
    transformers: PeerResult | None = None
    llama_cpp: PeerResult | None = None

    @property
    def peers(self) -> dict[str, PeerResult]:
        named = {"transformers": self.transformers, "llama.cpp": self.llama_cpp}
        return {name: peer for name, peer in named.items() if peer}

    @property
    def speeds(self) -> dict[str, Speed]:
        speeds = {"plain": self.plain.speed, "speculative": self.speculative.speed}
        return speeds | {name: peer.speed for name, peer in self.peers.items()}


@dataclass
class BenchReport:
    model: str
    drafters: list[str]
    tree: str
    workload: str
    device: str
    dtype: str
    versions: dict[str, str]
    random_weights: bool
    start_up_seconds: float
    memory: "Memory"
    results: list[Result]
    identical: bool
    read_bytes_per_second: float = 0.0
    notes: list[str] = field(default_factory=list)
    peer_error: str | None = None

    @property
    def title(self) -> str:
        return f"{self.model}, draft {' + '.join(self.drafters) or 'none'}, tree {self.tree}"

    @property
    def machine(self) -> str:
        return ", ".join([self.device, self.dtype, *(f"{name} {number}" for name, number in self.versions.items())])
