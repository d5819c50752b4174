"""An engine's costliest kernels, from PyTorch's profiler."""

import gzip
import json
import math
import shutil
from collections import defaultdict

_ON_GPU = "kernel", "gpu_memcpy", "gpu_memset"
_LISTED = 30


def trace(engine, load):
    """Chrome's trace events for one call of the load."""
    shutil.rmtree(engine.traces, ignore_errors=True)
    engine.traces.mkdir()
    load.prime(engine)
    with engine.tracing():
        load.run_once(engine)
    [path] = engine.traces.rglob("*.json*")
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        return json.load(file)["traceEvents"]


def top_kernels(events):
    """As Markdown. A kernel may start early and wait, so each is charged only from the end of the one before."""
    spans = sorted(
        (each["ts"] + each["dur"], each["dur"], each["name"]) for each in events if each.get("cat") in _ON_GPU
    )
    times, before = defaultdict(list), -math.inf
    for end, duration, name in spans:
        times[name].append(min(duration, end - before))
        before = end
    busy, whole = sum(map(sum, times.values())), before - (spans[0][0] - spans[0][1]) if spans else 0
    lines = [f"The GPU was busy for {busy / 1e3:.2f} of {whole / 1e3:.2f} ms.", ""]
    lines += ["| ms | Calls | Mean, us | Kernel |", "|---|---|---|---|"]
    for name, each in sorted(times.items(), key=lambda item: -sum(item[1]))[:_LISTED]:
        lines.append(f"| {sum(each) / 1e3:.2f} | {len(each)} | {sum(each) / len(each):.1f} | `{name[:200]}` |")
    return "\n".join(lines) + "\n"
