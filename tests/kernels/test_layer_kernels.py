import random

import pytest
import torch
from twins import (
    DEVICE,
    HALF,
    TOLERANCE,
    both,
    copied,
    filled_slots,
    on_gpu,
    random_weight,
    relative_error,
    tree_rows,
    twin,
)

from support import ON_GPU
from treedraft import kernels
from treedraft.kernels.gpu import linear as gpu_linear
from treedraft.kernels.gpu.tilings import MANY_ROWS
from treedraft.kernels.packing import fp8_codes, in_8_bits, make_weight
from treedraft.kernels.reference.cells import FP8_CELLS
from treedraft.kernels.tables import GEGLU, SWIGLU, Activation, LatentNorm, QKNorm, Rope, Weight


@pytest.mark.parametrize("dtype", [HALF, torch.float32])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 256, 96), (19, 200, 74), (150, 72, 130), (600, 72, 260)])
@pytest.mark.parametrize("kind", ["plain", "residual", "gated", "float32"])
def test_linear(dtype, rows, inputs, outputs, kind):
    x, matrix, bias = (
        torch.randn(rows, inputs).to(dtype),
        torch.randn(outputs, inputs).to(dtype) / 8,
        torch.randn(outputs).to(dtype),
    )
    residual = torch.randn(rows, outputs).to(dtype) if kind == "residual" else None
    expected = x.double() @ matrix.double().T + bias + (0 if residual is None else residual)
    if kind == "gated":
        expected = torch.nn.functional.silu(expected[:, : outputs // 2]) * expected[:, outputs // 2 :]
    actual = twin(kernels.linear)(
        *copied((x, Weight(matrix, bias))),
        residual=copied(residual),
        gated=SWIGLU if kind == "gated" else None,
        float32=kind == "float32",
    )
    assert actual.dtype == (torch.float32 if kind == "float32" else dtype)
    assert relative_error(actual, expected) < TOLERANCE[actual.dtype]


@pytest.mark.parametrize("dtype", [HALF, torch.float32])
@pytest.mark.parametrize(
    ("rows", "block", "gated"), [(1, (128, 128), None), (19, (16, 32), SWIGLU), (140, (64, 128), GEGLU)]
)
def test_fp8_linear(dtype, rows, block, gated):
    x, (weight, values) = torch.randn(rows, 656).to(dtype), random_weight(160, 656, dtype, block)
    expected = kernels.linear(x.float(), Weight(values), gated=gated)
    actual = twin(kernels.linear)(copied(x), on_gpu(weight, dtype), gated=gated, float32=True)
    assert relative_error(actual, expected) < TOLERANCE[dtype]
    assert relative_error(kernels.linear(x, weight, gated=gated), expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", [HALF, torch.float32])
def test_every_fp8_value_is_widened_exactly(dtype):
    matrix = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num().view(8, 32)
    matrix = torch.cat([matrix, matrix.roll(16, 1)]).repeat(1, 4)  # in every byte of a register
    weight = on_gpu(Weight(fp8_codes(matrix.to(torch.float8_e4m3fn), torch.ones(1, 1), (16, 128))), dtype)
    assert torch.equal(twin(kernels.linear)(*copied((torch.eye(128, dtype=dtype), weight))).cpu().float(), matrix.T)


def test_a_drafters_matrix_is_rounded_to_fp8_where_that_pays(monkeypatch):
    x, weight = torch.randn(2, 256).to(HALF), random_weight(48, 256, HALF)[0]
    weight.matrix[:16] *= 100
    weight.matrix[16:32] = 0
    monkeypatch.setattr("treedraft.kernels.packing._LEAST_TO_ROUND", 40 * 256)
    assert in_8_bits(weight) is weight
    with monkeypatch.context() as patch:
        patch.setattr("treedraft.kernels.dispatch.uses_triton", lambda tensor: True)
        rounded = in_8_bits(weight)
        for other in Weight(weight.matrix.float()), Weight(weight.matrix[:40]), Weight(weight.matrix[:32]), rounded:
            assert in_8_bits(other) is other
    assert rounded.matrix.nbytes == weight.matrix.nbytes // 2
    actual, expected = twin(kernels.linear)(*copied((x, rounded))), kernels.linear(x, weight)
    assert 0 < relative_error(actual[:, 32:], expected[:, 32:]) < 0.05
    assert not actual[:, 16:32].any()


@pytest.mark.parametrize(("rows", "block"), [(3, None), (3, (16, 32)), (70, (32, 64))])
def test_linear_by_head(rows, block):
    x, (weight, values) = torch.randn(rows, 3, 48).to(HALF), random_weight(3 * 80, 32, HALF, block)
    expected = torch.einsum("nhi,hoi->nho", x[..., :32].float(), values.view(3, 80, 32))
    for device, operation, each in (
        (DEVICE, twin(kernels.linear_by_head), on_gpu(weight, HALF)),
        ("cpu", kernels.linear_by_head, weight),
    ):
        out = torch.zeros(rows, 3, 96, dtype=HALF, device=device)
        operation(x.to(device)[..., :32], each, out[..., :80])
        assert relative_error(out[..., :80], expected) < TOLERANCE[HALF]
        assert not out[..., 80:].any()


@pytest.mark.gpu
@pytest.mark.parametrize("block", [None, (128, 128)])
@pytest.mark.parametrize(("outputs", "gated"), [(2048, None), (4096, None), (6144, GEGLU), (28672, SWIGLU)])
@pytest.mark.parametrize("shared_memory", [None, 99 * 1024])
def test_a_row_has_the_same_bits_in_every_batch(monkeypatch, outputs, gated, shared_memory, block):
    x = torch.randn(1100, 4096, device=DEVICE, dtype=HALF)
    weight = on_gpu(random_weight(outputs, 4096, HALF, block, DEVICE)[0], HALF)
    expected = gpu_linear.linear(x, weight, gated=gated, float32=True)
    if shared_memory:
        monkeypatch.setattr("treedraft.kernels.gpu.common.shared_memory", lambda device: shared_memory)
    for count in (1, 9, 17, 50, 128, 150, 200, 500):
        assert torch.equal(
            gpu_linear.linear(x[7 : 7 + count], weight, gated=gated, float32=True), expected[7 : 7 + count]
        )


@pytest.mark.gpu
@pytest.mark.parametrize(("outputs", "gated"), [(4090, None), (6150, None), (17000, GEGLU)])
def test_a_streamed_product_has_the_bits_of_the_others_at_ragged_sizes(monkeypatch, outputs, gated):
    x, bias = torch.randn(1600, 2056, device=DEVICE, dtype=HALF), torch.randn(outputs, device=DEVICE, dtype=HALF)
    weight = random_weight(outputs, 2056, HALF, device=DEVICE)[0]._replace(bias=bias)
    residual = None if gated else torch.randn(1600, outputs, device=DEVICE, dtype=HALF)

    def product(count):
        return gpu_linear.linear(x[:count], weight, gated=gated, residual=None if gated else residual[:count])

    results = [product(count) for count in (3, 16, 27, 64, 65, 100, 129, 161, *(each - 3 for each in MANY_ROWS[:-2]))]
    monkeypatch.setattr("treedraft.kernels.gpu.tilings.streamed", lambda *sizes: None)
    expected = product(1600)
    assert all(torch.equal(each, expected[: len(each)]) for each in results)


@pytest.mark.parametrize("dtype", [HALF, torch.float32])
@pytest.mark.parametrize("size", [7, 64, 576, 4096])
def test_rms_norm(dtype, size):
    x, weight = torch.randn(5, size).to(dtype) * 3, torch.randn(size).to(dtype)
    (actual, _), (expected, _) = both(kernels.rms_norm, x, weight, 0.1)
    assert relative_error(actual, expected) < TOLERANCE[dtype]
    assert relative_error(twin(kernels.rms_norm, "cpu")(x, weight, 0.1), expected) < TOLERANCE[dtype]
    more = x.flip(0), torch.tensor([0.3])
    (actual, _), (defined, _) = both(kernels.rms_norm, x, weight, 0.1, *more)
    for each in actual, defined, twin(kernels.rms_norm, "cpu")(x, weight, 0.1, *more):
        assert relative_error(each, (expected.double() + more[0]) * 0.3) < TOLERANCE[dtype]


@pytest.mark.parametrize("activation", [GEGLU, Activation(1.702, offset=1, limit=7)])
def test_activations_in_a_product_and_alone(activation):
    gates, ups = 6 * torch.randn(2, 9, 48)
    expected = torch.nn.functional.gelu(gates, approximate="tanh") * ups
    if activation.limit:
        expected = gates.clamp(max=7) * (1.702 * gates.clamp(max=7)).sigmoid() * (ups.clamp(-7, 7) + 1)
    x, identity = torch.cat([gates, ups], 1), torch.eye(96)
    results = [
        kernels.linear.reference(x, Weight(identity), gated=activation),
        kernels.linear(x, make_weight(identity, None, torch.float32), gated=activation),
        twin(kernels.linear)(*copied((x, Weight(identity))), gated=activation),
        *(result for result, _ in both(kernels.gate, ups, gates, activation)),
    ]
    for each in results:
        torch.testing.assert_close(each.cpu(), expected, rtol=1e-5, atol=1e-4)


def test_soft_cap():
    logits = 100 * torch.randn(3, 700)
    for result, _ in both(kernels.soft_cap, logits, 20.0, 0.2):
        torch.testing.assert_close(result.cpu(), 20 * (logits / 100).tanh(), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("query_heads", "kv_heads", "size", "normed"),
    [(6, 2, 80, "all"), (1, 2, 10, ""), (8, 2, 128, ""), (0, 2, 32, "keys"), (3, 0, 512, "all")],
)
@pytest.mark.parametrize("many_rows", [9, 10])
def test_rope_rotates_and_stores(query_heads, kv_heads, size, normed, many_rows, monkeypatch):
    monkeypatch.setattr("treedraft.kernels.gpu.rope._MANY_ROWS", many_rows)
    tables, slots, num_pages = filled_slots([[1] * 3, [1] * (70000 if ON_GPU else 700)], 16)
    rows = tree_rows(random.Random(0), tables, slots, [4, 5])
    rope = Rope(1 / 10000 ** (torch.arange(0, size, 2) / size), 1.2)
    projected, cache = (
        torch.randn(9, (query_heads + 2 * kv_heads) * size),
        torch.zeros(kv_heads, num_pages * 64, 2 * size),
    )
    norms = QKNorm(torch.randn(size), torch.randn(size), 0.1, normed == "all") if normed else None

    expected = kernels.prepare_rope.reference(rows, rope)(projected, cache, norms)
    for folder, device in ("gpu", DEVICE), ("cpu", "cpu"):
        arguments = copied((projected, torch.zeros_like(cache), norms), device)
        queries = twin(kernels.prepare_rope, folder)(*copied((rows, rope), device))(*arguments)
        torch.testing.assert_close((queries.cpu(), arguments[1].cpu()), (expected, cache))
    assert cache[:, rows.addresses].all()


@pytest.mark.parametrize(("heads", "interleaved"), [(11, True), (3, False), (0, True)])
def test_latent_rope_normalises_rotates_and_stores(heads, interleaved):
    tables, slots, num_pages = filled_slots([[1] * 3, [1] * 700], 16)
    rows, rope = tree_rows(random.Random(0), tables, slots, [4, 5]), Rope(torch.rand(12) / 10, 1.2)
    inputs = torch.randn(9, 100), torch.zeros(1, num_pages * 64, 72), LatentNorm(torch.randn(48), 0.1)
    inputs += torch.randn(9, heads, 56), torch.zeros(9, heads, 72)
    results = []
    for device, prepare in (DEVICE, twin(kernels.prepare_latent_rope)), ("cpu", kernels.prepare_latent_rope):
        x, cache, norm, queries, out = copied(inputs, device)
        rotated = (queries[..., 32:], out[..., 48:]) if heads else (None, None)
        prepare(*copied((rows, rope), device), interleaved)(x[:, 28:], cache, norm, *rotated)
        results.append((cache.cpu(), out.cpu()))
    torch.testing.assert_close(*results)
    assert results[0][0][0, rows.addresses].all()


@pytest.mark.parametrize("dtype", [HALF, torch.float32])
@pytest.mark.parametrize(("count", "size"), [(1, 128), (2, 1), (4, 1031), (8, 4096)])
def test_parts_are_added_in_order(dtype, count, size):
    parts = (torch.randn(count, size) * 2 ** torch.randint(-10, 10, (count, size)).float()).to(dtype)
    (ours, _), (theirs, _) = both(kernels.add_parts, parts)
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_an_fp8_cache_gets_the_nearest_number(backend):
    tables, slots, num_pages = filled_slots([[1]], 6)
    rows, device = tree_rows(random.Random(0), tables, slots, [16]), DEVICE if backend == "gpu" else "cpu"
    every = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    values = torch.cat([every, (every[1:] + every[:-1]) / 2, torch.tensor([449, 470, 1e4]), 3 * torch.rand(256)])
    values = torch.cat([values, -values]).view(16, 64)
    cache = torch.zeros(1, num_pages * 64, 128, dtype=FP8_CELLS, device=device)
    store = twin(kernels.prepare_rope, backend)(*copied((rows, Rope(torch.zeros(32), 1.0)), device))
    store(values.repeat(1, 2).to(device), cache, None)
    expected = values.clamp(-448, 448).to(torch.float8_e4m3fn).float().repeat(1, 2)
    assert torch.equal(cache[0].cpu()[rows.addresses].view(torch.float8_e4m3fn).float(), expected)
