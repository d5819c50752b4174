"""Blocks and headers, against the `gguf` package's own readers."""

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Kind
from gguf_support import CONVERTED, edited, random_blocks, read

from support import ON_GPU
from treedraft import kernels
from treedraft.weights.gguf import blocks
from treedraft.weights.gguf.header import read_header
from treedraft.weights.matrix import Matrix

DEVICE = "cuda" if ON_GPU else "cpu"


def both_ways(kind, monkeypatch):
    monkeypatch.setattr(blocks, "_PIECE", 1024)  # so pieces end within rows, and the last is short
    stored = random_blocks(kind, 45, 768)
    return blocks.decode(torch.from_numpy(stored).to(DEVICE), kind), torch.from_numpy(gguf.dequantize(stored, kind))


@pytest.mark.parametrize("kind", blocks.PACKED, ids=lambda kind: kind.name)
def test_packed_types_lose_nothing(kind, monkeypatch):
    ours, theirs = both_ways(kind, monkeypatch)
    assert torch.equal(ours.widened().cpu(), theirs)
    assert int(ours.codes.max()) < 2**ours.bits
    assert ours.bits == {"5": 5, "6": 6, "8": 8}.get(kind.name[1], 4)
    assert ours.scales.values.itemsize == (1 if gguf.GGML_QUANT_SIZES[kind][0] == 256 else 2)


@pytest.mark.parametrize("kind", blocks.PACKED, ids=lambda kind: kind.name)
def test_the_kernels_take_each_packed_type(kind, monkeypatch):
    ours, theirs = both_ways(kind, monkeypatch)
    x, dtype = (
        torch.randn(3, 768, generator=torch.Generator().manual_seed(0)),
        torch.bfloat16 if ON_GPU else torch.float32,
    )
    y = kernels.linear(x.to(DEVICE, dtype), Matrix(ours).weight(dtype), float32=True).cpu()
    assert ((y - x @ theirs.T).abs() < 0.03 * theirs.norm(dim=1)).all()


@pytest.mark.parametrize("kind", blocks.WIDENED, ids=lambda kind: kind.name)
def test_other_types_are_widened(kind, monkeypatch):
    ours, theirs = both_ways(kind, monkeypatch)
    assert torch.equal(ours.cpu(), theirs.half())


@pytest.mark.parametrize("exponent", [0, 1, 2, 127, 250])
def test_the_ends_of_mxfp4s_scales(exponent):
    stored = random_blocks(Kind.MXFP4, 1, 32)
    stored[0, 0] = exponent
    ours = blocks.decode(torch.from_numpy(stored), Kind.MXFP4).widened()
    assert torch.equal(ours, torch.from_numpy(gguf.dequantize(stored, Kind.MXFP4)))


def test_the_header_is_read_as_the_package_reads_it(tmp_path):
    more = {"a.texts": ["", "é 你好"], "a.flags": [True, False], "a.negative": -3, "general.sampling.temp": 0.6}
    for path in [CONVERTED / "qwen35moe-fused.gguf", edited(tmp_path / "more.gguf", metadata=more)]:
        with path.open("rb") as file:
            ours = read_header(file, path.name, path.name)
        theirs = read(path)[0]
        assert ours.metadata == {
            key: pytest.approx(each) if type(each) is float else each for key, each in theirs.items()
        }
        assert {name: (each.kind, each.shape, each.start, each.num_bytes) for name, each in ours.entries.items()} == {
            each.name: (each.tensor_type, tuple(each.shape[::-1]), each.data_offset, each.n_bytes)
            for each in gguf.GGUFReader(path).tensors
        }
    assert ours.metadata["general.sampling.temp"] == 0.6
