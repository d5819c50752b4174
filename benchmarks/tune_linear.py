"""Finds the tilings in kernels/gpu/tilings.py, by timing whole passes of a few layers of a model with random weights.

A product is timed among its neighbours because they overlap. Each entry of the table is tried in turn, and keeps its
best tiling while the next is tried. A "!" marks a tiling that changed the bits of the result.
"""

import contextlib
import dataclasses
import functools
import statistics
import timeit
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
import triton
from common import DEVICE, command_line, folder, require_gpu, sized

from treedraft.bench.shapes import CONFIGS
from treedraft.kernels import chain_rows, dispatch
from treedraft.kernels.cpu import library
from treedraft.kernels.gpu import common, tilings
from treedraft.kernels.rows import Segment, segment_rows
from treedraft.models.decoder import Decoder
from treedraft.models.files import ModelFiles
from treedraft.runner.slots import Slots
from treedraft.weights.repo import ModelRepo

DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16  # Triton's interpreter has no bfloat16
_LARGE = "128/128/64/8/3 128/128/64/8/5 128/256/64/8/4 128/128/64/4/4p 128/128/64/8/5p 128/256/64/8/3p 128/256/64/8/4p"
_CODES = {
    8: "8/16/512/1/4sw 8/32/256/2/4sw 8/32/512/2/3sw 8/32/512/2/4sw 8/32/256/1/4sw 8/64/256/4/4sw 8/64/256/2/4sw "
    "8/128/256/8/4sw 8/32/512/2/3s 8/64/512/4/3s 8/64/512/4/4sw",
    16: "16/32/256/2/4sw 16/32/256/1/4sw 16/64/256/4/4sw 16/64/256/2/4sw 16/128/256/8/4sw",
    32: "32/32/256/2/4sw 32/64/256/4/3sw 32/64/256/4/4sw 32/64/256/2/4sw 32/128/256/8/3sw 32/128/256/8/5sw "
    "32/256/256/16/4sw 16/64/256/4/4sw",
    64: "32/64/256/4/4sw 32/128/256/8/3sw 64/64/256/4/2sw 64/128/256/8/2sw 64/128/256/8/4sw 64/256/256/8/3sw "
    "64/256/256/16/3sw",
    128: "64/128/256/8/2sw 64/128/256/8/4sw 64/256/256/16/3sw 128/128/256/8/2sw 128/128/256/8/3sw 128/256/256/16/2sw "
    "128/256/256/16/3sw 128/256/256/16/3s",
    256: "64/128/256/8/4s 64/256/256/16/3s 128/128/256/8/2s 128/128/256/8/3sw 128/256/256/16/2s 128/256/256/16/3s "
    "128/256/256/16/3sw",
}
CANDIDATES = {
    ("DENSE_16_BITS", 16): "16/16/256/2/6 16/16/512/2/4 16/32/256/4/5 16/32/256/2/4 16/32/512/4/4 16/32/128/2/6 "
    "16/64/256/4/4 16/64/256/4/3 16/64/128/4/5 16/128/128/4/4 16/32/256/2/5s 16/64/128/4/6s 16/64/256/4/4s "
    "16/64/128/4/5s 16/64/128/4/8s",
    ("DENSE_16_BITS", 32): "16/32/256/4/5 32/32/256/4/5 32/32/256/4/3 16/64/256/4/5 32/64/256/4/4 32/64/128/4/4 "
    "32/128/128/4/4 64/64/128/4/6 32/64/128/4/5s 32/64/256/4/4s 32/128/128/4/4s 16/64/256/4/4s "
    "32/64/128/4/8s 32/64/128/4/3s",
    ("DENSE_16_BITS", 64): "32/32/256/4/5 64/32/128/4/8 64/64/128/4/6 64/128/128/4/4 64/128/64/4/4 32/64/256/4/4s",
    ("DENSE_16_BITS", 128): "64/32/128/4/8 64/64/128/4/6 64/128/128/4/4 128/128/64/8/5 128/256/64/8/4 "
    "64/64/128/4/6p 128/64/128/4/4p 128/128/64/8/5p 128/256/64/8/4p",
    ("DENSE_16_BITS", 192): f"64/64/128/4/6 64/64/128/4/6p 64/128/128/4/4p 64/256/64/4/4p {_LARGE}",
    ("DENSE_16_BITS", 256): f"64/64/128/4/6 64/128/128/4/4 64/128/128/4/4p 128/64/128/4/4p {_LARGE}",
    ("DENSE_16_BITS", 512): f"64/128/128/4/4 128/64/128/4/4p {_LARGE}",
    ("DENSE_16_BITS", tilings.ANY): _LARGE,
    ("DENSE_STREAMED", 8): "- 8/64/128/4/6s 8/64/128/4/10s 8/64/256/4/5s",
    ("DENSE_STREAMED", 16): "- 16/64/128/4/5s 16/64/128/4/10s 16/64/256/4/5s",
    ("DENSE_STREAMED", 32): "- 32/64/128/4/4s 32/64/128/4/8s 32/64/256/4/4s 32/128/128/8/5s",
    ("DENSE_STREAMED", 64): "- 64/64/128/4/6s 64/64/128/4/6 64/32/128/4/8 64/128/128/4/4 64/128/128/8/4s",
    **{
        (name, size): _CODES[min(size, 256)]
        for name in ("DENSE_CODES", "DENSE_8_BITS", "DENSE_FP8")
        for size in getattr(tilings, name)
    },
    ("FEW_16_BITS", tilings.ANY): "16/32/128/2/4s 16/64/128/4/3s 16/64/128/4/4s 16/128/64/4/5s",
    **{("FEW_CODES", size): "8/32/128/2/8s 8/32/256/2/4s 8/64/256/4/4s 8/64/512/4/3s" for size in tilings.FEW_CODES},
    ("GROUPED_16_BITS", 1): "16/64/128/4/3s 16/64/128/4/4s 16/128/128/4/3s",
    ("GROUPED_CODES", 8): "16/64/256/4/4s 16/64/512/4/3s 16/32/256/2/4s 16/32/512/2/3s 16/128/256/4/4s",
    ("GROUPED_CODES", 48): "32/64/256/4/3s 64/64/256/4/3s 64/128/256/8/3s",
    ("GROUPED_CODES", tilings.ANY): "64/128/256/8/3s 128/128/256/8/2s",
    ("GROUPED_16_BITS", 8): "16/32/128/2/4 16/32/256/4/3 16/32/256/2/5 16/64/128/4/4 "
    "16/64/256/4/3 16/128/128/4/3 16/64/128/4/4s 16/64/128/4/6s",
    ("GROUPED_16_BITS", 48): "32/128/64/4/4 64/64/64/4/4 64/128/64/4/4 64/256/64/4/3",
    ("GROUPED_16_BITS", tilings.ANY): "64/256/64/4/3 128/128/64/4/3 128/128/64/8/3 128/256/64/8/3",
}


def candidates(name, size):
    plain = tilings.parse_some(CANDIDATES[name, size])
    if name == "DENSE_STREAMED":
        return plain
    early = [dataclasses.replace(each, early=True) for each in plain if "DENSE" in name and size <= 64]
    return sized(plain + early, plain[:1])


def passes(shape, num_layers):
    """Returns a function that gives the pass over so many rows: decoding after 1,024 tokens, or else a prefill."""
    device, overrides = DEVICE, {"num_hidden_layers": num_layers, "vocab_size": 4096}
    overrides |= {"first_k_dense_replace": 1} if "first_k_dense_replace" in CONFIGS[shape] else {}
    files, sequences = (
        ModelFiles.open(ModelRepo(folder(shape)), overrides, True),
        Slots(32, 4096, 4096, device).sequences,
    )
    model = Decoder(files.checkpoint(device, DTYPE, DTYPE), files.config, sequences.pages)
    sequences.tokens.random_(4096)
    sequences.pages.view(-1).copy_(torch.arange(sequences.pages.numel()))
    model.stack.cache.allocate(sequences.pages.numel())
    model.stack.cache.tensors[0].normal_()
    if states := model.stack.states:
        states.allocate(1, 1024)  # all slots share the scratch state, so only one request's bits are steady

    @functools.cache
    def pass_of(count):
        slots = torch.arange(1, 1 + -(-count // 32), dtype=torch.int32, device=device)
        if count > 1024:
            rows = segment_rows(sequences, [Segment(1, 0, count)])
        else:
            rows = chain_rows(sequences, slots, torch.full_like(slots, sized(1024, 8)), min(count, 32))

        def run():
            if states:
                states.clear(1)
            return model.forward(rows)[0]

        return run

    return pass_of


def microseconds(run):
    """Under graph replay. Also returns the result."""
    if DEVICE.type == "cpu":
        return 1e6 * timeit.timeit(run, number=1), run()
    torch.cuda.empty_cache()
    run()
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph.capture_begin()
        result = run()
        graph.capture_end()
    while len(times) < 3 or (len(times) < 15 and sum(times) < 20):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # so that the launch is not timed
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times) * 1e3, result.clone()


@contextlib.contextmanager
def compiling_side_by_side():
    """Within it, kernels are compiled in threads and not launched."""
    run = triton.JITFunction.run
    with (
        mock.patch.object(triton.JITFunction, "run", lambda *args, warmup, **more: run(*args, warmup=True, **more)),
        ThreadPoolExecutor() as pool,
        triton.AsyncCompileMode(pool, ignore_errors=True),
    ):
        yield


def entries_used(run):
    """The table's name, size and index of each tiling that a pass looks up."""
    with mock.patch.object(tilings, "_look_up", wraps=tilings._look_up) as spy:
        run()
    names = {id(getattr(tilings, name)): name for name, _ in CANDIDATES}
    calls = (call.args for call in spy.call_args_list)
    return sorted({(names[id(table)], min(size for size in table if rows <= size), int(i)) for table, rows, i in calls})


def tune(pass_of, counts):
    for count in counts:
        pass_of(count)  # its rows come from a kernel, which must be launched
    with compiling_side_by_side():
        entries = {count: entries_used(pass_of(count)) for count in counts}
        for count in counts:
            for name, size, index in entries[count]:
                row = getattr(tilings, name)[size]
                for row[index] in [*candidates(name, size), row[index]]:  # noqa: B020
                    pass_of(count)()
    for count in counts:
        before, expected = microseconds(pass_of(count))
        print(f"{count} rows: {before:.0f} us")
        for name, size, index in entries[count]:
            row, results = getattr(tilings, name)[size], {}
            for row[index] in dict.fromkeys([row[index], *candidates(name, size)]):  # noqa: B020
                time, result = microseconds(pass_of(count))
                results[row[index]] = time, "" if torch.equal(result, expected) else "!"
            ranked = sorted(results, key=results.get)
            row[index] = ranked[0]
            times = (f"{tilings.spell(each)}{results[each][1]} {results[each][0]:.0f}" for each in ranked)
            print(f"  {name}[{min(size, 9999)}][{index}]", *times, sep=" | ", flush=True)


def main():
    parser = command_line(__doc__)
    parser.add_argument("shape", choices=CONFIGS)
    parser.add_argument("rows", type=int, nargs="+")
    parser.add_argument("--layers", type=int, default=sized(4, 1))
    arguments = parser.parse_args()
    if any(32 < count <= 1024 and count % 32 for count in arguments.rows):
        parser.error("from 33 to 1,024, rows must be a multiple of 32, since each request has 32")
    require_gpu()
    if DEVICE.type == "cpu":
        if not triton.knobs.runtime.interpret:
            parser.error("without a GPU, set TRITON_INTERPRET=1")
        dispatch.uses_triton, library.is_available = lambda tensor: True, lambda: False
        common.shared_memory, common.processors = lambda device: 227 * 1024, lambda device: 4
    with torch.inference_mode():
        tune(passes(arguments.shape, arguments.layers), arguments.rows)


if __name__ == "__main__":
    main()
