"""Times tilings of the matrix kernel on an 8B model's shapes, for the table in kernels/gpu/linear.py."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import torch
import triton

from treedraft.kernels.gpu.linear import Tiling, tiled_linear
from treedraft.kernels.tables import Weight

SHAPES = {
    "qkv": (6144, 4096),
    "o": (4096, 4096),
    "down": (4096, 14336),
    "gate_up": (28672, 4096),
    "head": (128256, 4096),
}
TILINGS = {
    16: [
        (16, 16, 256, 2, 6),
        (16, 32, 256, 4, 5),
        (16, 32, 256, 2, 8),
        (16, 32, 512, 4, 4),
        (16, 64, 256, 4, 4),
        (16, 64, 128, 4, 6),
        (16, 32, 128, 2, 6),
        (16, 128, 128, 4, 5),
    ],
    32: [
        (32, 32, 256, 4, 5),
        (32, 32, 256, 4, 3),
        (16, 64, 256, 4, 5),
        (32, 64, 256, 4, 4),
        (32, 64, 128, 4, 4),
        (32, 64, 128, 4, 6),
        (32, 128, 128, 4, 4),
        (64, 64, 128, 4, 6),
    ],
    64: [
        (64, 32, 256, 4, 4),
        (64, 32, 128, 4, 8),
        (64, 64, 128, 4, 6),
        (64, 128, 128, 4, 4),
        (64, 128, 64, 4, 4),
        (32, 64, 256, 4, 4),
    ],
    128: [
        (64, 64, 128, 4, 6),
        (128, 32, 128, 4, 5),
        (128, 64, 128, 4, 4),
        (64, 128, 128, 4, 4),
        (128, 128, 64, 8, 3),
        (128, 128, 64, 8, 5),
        (128, 256, 64, 8, 4),
    ],
    256: [
        (64, 128, 128, 4, 4),
        (128, 64, 128, 4, 4),
        (128, 128, 64, 8, 3),
        (128, 128, 64, 8, 5),
        (128, 256, 64, 8, 4),
        (256, 128, 64, 8, 4),
    ],
    512: [(128, 64, 128, 4, 4), (128, 128, 64, 8, 3), (128, 128, 64, 8, 5), (128, 256, 64, 8, 4), (256, 128, 64, 8, 4)],
    4096: [(128, 128, 64, 8, 3), (128, 256, 64, 8, 3), (128, 256, 64, 8, 4), (256, 128, 64, 8, 4)],
}


def microseconds(multiply, weights):
    return (
        triton.testing.do_bench_cudagraph(lambda: [multiply(weight) for weight in weights], rep=10) * 1e3 / len(weights)
    )


def main():
    for (name, (outputs, inputs)), (rows, tilings) in itertools.product(SHAPES.items(), TILINGS.items()):
        copies = 1 + 2**27 // (outputs * inputs)  # more than the L2 cache holds
        weights = [torch.randn(outputs, inputs, device="cuda", dtype=torch.bfloat16) * 0.02 for _ in range(copies)]
        x = torch.randn(1 if rows == 16 else rows, inputs, device="cuda", dtype=torch.bfloat16)
        kernels = {
            tiling: lambda weight, x=x, tiling=tiling, gated=name == "gate_up": tiled_linear(
                x, Weight(weight), Tiling(*tiling), None, gated, False
            )
            for tiling in tilings
        }
        with ThreadPoolExecutor() as pool:  # compiles them side by side
            for future in [pool.submit(kernel, weights[0]) for kernel in kernels.values()]:
                future.result()
        times = sorted((microseconds(kernel, weights), tiling) for tiling, kernel in kernels.items())
        library = microseconds(lambda weight, x=x: x @ weight.T, weights)
        print(
            f"{name} {len(x)} cuBLAS {library:.1f}",
            *(f"{'/'.join(map(str, tiling))} {time:.1f}" for time, tiling in times),
            sep=" | ",
            flush=True,
        )


if __name__ == "__main__":
    main()
