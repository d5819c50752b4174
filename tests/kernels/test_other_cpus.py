"""The C products for other instruction sets, beside this CPU's: Arm's under QEMU, and x86's wider ones through SIMDe.

They need Debian's qemu-user, gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and libsimde-dev, or are skipped.
"""

import platform
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
from grouped_support import KINDS, random_grouped
from twins import relative_error

from treedraft import kernels
from treedraft.kernels.cpu import codes, library
from treedraft.kernels.cpu.linear import CMatrix
from treedraft.kernels.packing import make_weight, pack_fp8

pytestmark = pytest.mark.cpu

ARM, SIMDE = "aarch64-linux-gnu-gcc -static", "cc -mavx2 -mfma -mf16c -Wno-psabi"
TARGETS = {
    "arm": (ARM, "qemu-aarch64 -cpu cortex-a53"),
    "arm-dotprod": (f"{ARM} -march=armv8.2-a+dotprod", "qemu-aarch64 -cpu cortex-a76"),
    "avx-vnni": (f"{SIMDE} -DEMULATED=256", ""),
    "avx512": (f"{SIMDE} -DEMULATED=512", ""),
    "avx512-vnni": (f"{SIMDE} -DEMULATED=513", ""),
}


@pytest.fixture(params=TARGETS)
def program(request, tmp_path):
    compiler, emulator = map(str.split, TARGETS[request.param])
    has_simde = platform.machine() == "x86_64" and Path("/usr/include/simde").exists()
    if not (shutil.which(compiler[0]) and (shutil.which(emulator[0]) if emulator else has_simde)):
        pytest.skip("needs a cross-compiler and QEMU, or SIMDe")
    source, built = Path(__file__).with_name("other_cpu.c"), tmp_path / "program"
    flags = *library.FLAGS, "-O0", "-I", Path(library.__file__).parent  # optimising would take five times as long
    subprocess.run([*compiler, *flags, source, "-o", built, "-lm"], check=True)
    with subprocess.Popen([*emulator, built], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process


def test_products_and_rows_are_as_on_this_cpu(program, monkeypatch):
    names = "panel_size", "num_streams", "turn_size", "coded_panel_size"
    sizes, x = dict(zip(names, map(int, program.stdout.readline().split()), strict=True)), torch.randn(3, 256)
    x[2] = x[2].sign()  # the largest integers

    def read(*shape):
        return torch.frombuffer(bytearray(program.stdout.read(4 * shape[0] * shape[1])), dtype=torch.float).view(shape)

    def check(pack, *args, cells=None):
        expected = kernels.linear(x, pack(*args))
        with monkeypatch.context() as patch:
            patch.setattr(library, "constant", sizes.get)
            patch.setattr(codes, "constant", sizes.get)
            patch.setattr(codes, "library", mock.Mock())  # the program packs the codes
            weight = pack(*args)
        tensors = weight.matrix.panels, weight.scales, cells, x
        arrays = [b"" if each is None else each.view(torch.uint8).numpy().tobytes() for each in tensors]
        for array in bytes(CMatrix(weight)), *arrays:
            program.stdin.write(len(array).to_bytes(8, "little") + array)
        program.stdin.flush()
        assert relative_error(read(*expected.shape), expected) < 2e-6

    for kind in KINDS:
        matrix = random_grouped(kind, 70, 256)
        check(kernels.pack_grouped, matrix, torch.float32, cells=matrix.codes)
        assert torch.equal(read(70, 256), matrix.widened()), kind
    check(make_weight, torch.randn(70, 256).half(), None, torch.float32)
    check(pack_fp8, torch.randn(70, 256).to(torch.float8_e4m3fn), None, torch.rand(70, 2), (1, 128), torch.float32)
