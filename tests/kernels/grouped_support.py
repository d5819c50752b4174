"""Random matrices of each kind of `Grouped` that files give."""

import torch

from treedraft.kernels.grouped import Grouped, Scales

KINDS = (
    *("int4", "int4-zeros", "int4-by-output", "int8", "int8-zeros", "nvfp4", "mxfp4"),
    *("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs"),
)


def random_grouped(kind, outputs, inputs, seed=0, device="cpu"):
    """Its weights are about 0.02. The kinds with factors for 256 inputs need a multiple of that."""
    generator = torch.Generator(device).manual_seed(seed)

    def integers(low, high, size, dtype=torch.uint8):
        return torch.randint(low, high, (outputs, inputs // size), generator=generator, device=device).to(dtype)

    def floats(about, size, dtype=torch.float16):
        return (about * (0.5 + torch.rand(outputs, inputs // size, generator=generator, device=device))).to(dtype)

    def signed(about, size):
        return floats(about, size) * (1 - 2 * integers(0, 2, size, torch.int8))

    def two_levels(low, high, size, about):
        return Scales(integers(low, high, size, torch.int8), floats(about, 256))

    bits, scales, more = {
        "int4": lambda: (4, Scales(floats(0.004, 128, torch.bfloat16)), {"zeros": 8}),
        "int4-zeros": lambda: (4, Scales(floats(0.004, 64)), {"zeros": integers(0, 17, 64)}),
        "int4-by-output": lambda: (4, Scales(floats(0.004, inputs, torch.float32)), {"zeros": 8}),
        "int8": lambda: (8, Scales(floats(3e-4, inputs, torch.bfloat16)), {"zeros": 128}),
        "int8-zeros": lambda: (8, Scales(floats(3e-4, 128)), {"zeros": integers(100, 156, 128)}),
        "nvfp4": lambda: (
            4,
            Scales(floats(100, 16, torch.float8_e4m3fn), floats(7e-5, inputs, torch.float32)),
            {"table": "e2m1"},
        ),
        "mxfp4": lambda: (4, Scales(2 ** integers(-9, -5, 32, torch.bfloat16)), {"table": "e2m1"}),
        "q4_0": lambda: (4, Scales(signed(0.004, 32)), {"zeros": 8}),
        "q4_1": lambda: (4, Scales(floats(0.004, 32)), {"mins": Scales(floats(0.03, 32))}),
        "q5_0": lambda: (5, Scales(signed(0.002, 32)), {"zeros": 16}),
        "q5_1": lambda: (5, Scales(floats(0.002, 32)), {"mins": Scales(floats(0.03, 32))}),
        "q8_0": lambda: (8, Scales(floats(3e-4, 32)), {"zeros": 128}),
        "iq4_nl": lambda: (4, Scales(signed(3e-4, 32)), {"table": "iq4_nl"}),
        "q2_k": lambda: (4, two_levels(0, 16, 16, 4e-4), {"mins": two_levels(0, 16, 16, 3e-3)}),
        "q3_k": lambda: (4, two_levels(-32, 32, 16, 2e-4), {"zeros": 4}),
        "q4_k": lambda: (4, two_levels(0, 64, 32, 1e-4), {"mins": two_levels(0, 64, 32, 7e-4)}),
        "q5_k": lambda: (5, two_levels(0, 64, 32, 5e-5), {"mins": two_levels(0, 64, 32, 7e-4)}),
        "q6_k": lambda: (6, two_levels(-128, 128, 16, 1.5e-5), {"zeros": 32}),
        "iq4_xs": lambda: (4, two_levels(-32, 32, 32, 1.5e-5), {"table": "iq4_nl"}),
    }[kind]()
    return Grouped(integers(0, 2**bits, 1), bits, scales, **more)
