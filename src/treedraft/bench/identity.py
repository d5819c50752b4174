"""Whether speculation left the output as it was."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from treedraft.bench.engines import Engines, Task
from treedraft.bench.figures import Wave
from treedraft.kernels.packing import is_packing

# The most by which rounding on a CPU is taken to move a logit.
_ROUNDING = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.25}


@dataclass(frozen=True)
class Difference:
    """The first token at which a reply left plain decoding's."""

    request: int  # from 0, as is the position in the reply
    position: int
    plain_token: int
    speculative_token: int
    is_near_tie: bool


def differences(
    engines: Engines, waves: Sequence[Sequence[Task]], plain: Sequence[Wave], speculative: Sequence[Wave]
) -> list[Difference]:
    tasks = [task for wave in waves for task in wave]
    outputs = [[reply.token_ids for wave in run for reply in wave.replies] for run in (plain, speculative)]
    found = []
    for request, (task, expected, actual) in enumerate(zip(tasks, *outputs, strict=True)):
        if expected != actual:  # then at some token, since the tokens alone decide where a reply ends
            position, (one, other) = next(
                (position, pair)
                for position, pair in enumerate(zip(expected, actual, strict=False))
                if len({*pair}) > 1
            )
            before = Task(task.tokens + expected[:position], task.params)
            is_near_tie = _may_round(engines) and all(_wins(engines, before, each) for each in (one, other))
            found.append(Difference(request, position, one, other, is_near_tie))
    return found


def _may_round(engines: Engines) -> bool:
    """Whether the target uses PyTorch's products on a CPU, whose rounding depends on the batch's shape."""
    target = engines.plain.target
    is_dense = target.config.experts is None and target.config.latent is None
    return engines.device.type == "cpu" and not (is_dense and is_packing(engines.device, target.stack.cache.dtype))


def _wins(engines: Engines, task: Task, token: int) -> bool:
    """Whether the token is drawn next once a rounding error is added to its logit. Noise depends on place alone."""
    bias = dict(task.params.logit_bias or {})
    bias[token] = min(bias.get(token, 0) + _ROUNDING[engines.plain.target.stack.cache.dtype], 100)
    nudged = Task(task.tokens, replace(task.params, logit_bias=bias, min_tokens=0, max_tokens=1))
    return engines.run(engines.plain, [nudged]).replies[0].token_ids == [token]
