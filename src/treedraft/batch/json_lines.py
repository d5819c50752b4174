"""Completions as lines of JSON, in results and for `--json`."""

import dataclasses
import json
import math
from typing import Any

from treedraft.completion import Completion


def as_record(completion: Completion) -> dict[str, Any]:
    record = dataclasses.asdict(completion)
    record["speculation"]["accepted"] = completion.speculation.accepted
    return record


def json_line(record: dict[str, Any]) -> str:
    return json.dumps(_finite(record)) + "\n"


def _finite(value: Any) -> Any:
    """JSON has no infinity, so the logprob of an impossible token is null."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
