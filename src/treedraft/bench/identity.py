"""Whether speculation left the output as it was."""

from collections.abc import Sequence
from dataclasses import dataclass

from treedraft.bench.figures import Wave


@dataclass(frozen=True)
class Difference:
    """The first token at which a reply left plain decoding's."""

    request: int  # from 0, as is the position in the reply
    position: int
    plain_token: int
    speculative_token: int


def differences(plain: Sequence[Wave], speculative: Sequence[Wave]) -> list[Difference]:
    outputs = [[reply.token_ids for wave in run for reply in wave.replies] for run in (plain, speculative)]
    found = []
    for request, replies in enumerate(zip(*outputs, strict=True)):
        # The tokens alone decide where a reply ends, so neither is a prefix of the other.
        for position, (expected, actual) in enumerate(zip(*replies, strict=False)):
            if expected != actual:
                found.append(Difference(request, position, expected, actual))
                break
    return found
