from unittest import mock

import pytest
import torch
from twins import CPU, DEVICE, HALF, TOLERANCE, copied, ints, on_gpu, random_weight, relative_error, twin

from treedraft import kernels
from treedraft.kernels.reference.experts import route
from treedraft.kernels.tables import Activation, Experts, Routing

QWEN = Routing(6, 2, normalised=False)
DEEPSEEK = Routing(9, 3, normalised=True, softmax=False, shared=1, groups=3, kept_groups=2, scale=2.5)


def random_experts(routing, size, inner, dtype, block=None, device=CPU):
    """In FP8, any shared experts have 16 bits, and so a run of their own."""
    runs = {block: routing.routed}
    if routing.shared:
        runs[None] = runs.get(None, 0) + routing.shared
    return Experts(
        random_weight(routing.routed + routing.gates, size, dtype, None, device)[0].matrix,
        None if routing.softmax else torch.randn(routing.routed, device=device) / 5,
        tuple(random_weight(count * 2 * inner, size, dtype, block, device)[0] for block, count in runs.items()),
        tuple(random_weight(count * size, inner, dtype, block, device)[0] for block, count in runs.items()),
        tuple(runs.values()),
        routing,
    )


def packed(experts, dtype):
    gate_up, down = ([on_gpu(each, dtype) for each in kind] for kind in (experts.gate_up, experts.down))
    return copied(experts)._replace(gate_up=gate_up, down=down)


@pytest.mark.parametrize(
    ("routing", "rows", "size", "dtype", "block"),
    [
        (QWEN, 1, 1024, torch.float32, None),
        (QWEN, 70, 80, HALF, None),
        (Routing(16, 2, normalised=True, shared=2, gates=1), 3, 1024, torch.float32, None),
        (DEEPSEEK, 21, 80, torch.float32, (16, 32)),
        (DEEPSEEK, 3, 80, HALF, (32, 64)),
    ],
)
def test_experts_match_their_definition(routing, rows, size, dtype, block):
    x, residual = torch.randn(2, rows + 2, size).to(dtype)
    experts = random_experts(routing, size, 48, dtype, block)
    others = ints([0, rows]), residual / 100
    expected = kernels.mix_experts.reference(x, experts, *others)
    actual = twin(kernels.mix_experts)(copied(x), packed(experts, dtype), *copied(others)).cpu()
    assert relative_error(actual, expected) < TOLERANCE[dtype]
    assert torch.equal(actual[rows:], residual[rows:] / 100)


@pytest.mark.parametrize("block", [None, (16, 32)])
def test_experts_with_biases_scales_and_a_router_input_of_its_own(block):
    x, routed_by = torch.randn(2, 9, 1152)
    experts = random_experts(Routing(6, 2, True), 1152, 32, torch.float32, block)
    gate_up, down = (
        [each._replace(bias=torch.randn(6 * size))] for [each], size in ((experts.gate_up, 64), (experts.down, 1152))
    )
    more = {"activation": Activation(1.7, offset=1, limit=1), "logit_bias": torch.randn(6), "scales": torch.rand(6)}
    experts, others = experts._replace(gate_up=gate_up, down=down, **more), (ints([0, 9]), None, routed_by)
    expected = kernels.mix_experts.reference(x, experts, *others)
    actual = twin(kernels.mix_experts)(copied(x), packed(experts, torch.float32), *copied(others)).cpu()
    assert relative_error(actual, expected) < TOLERANCE[torch.float32]


@pytest.mark.parametrize(
    ("routing", "block"),
    [(QWEN, (16, 32)), (DEEPSEEK, None), (Routing(5, 2, normalised=True, shared=1, gates=1), None)],
)
def test_few_rows_need_no_lists(routing, block):
    x, routed_by, residual = torch.randn(3, 2, 80)
    experts, total = random_experts(routing, 80, 48, torch.float32, block), routing.routed + routing.shared
    gate_up, down = (
        [each._replace(bias=torch.randn(total * size))] for [each], size in ((experts.gate_up, 96), (experts.down, 80))
    )
    logit_bias, scales = torch.rand(2, routing.routed)
    experts = experts._replace(gate_up=gate_up, down=down, logit_bias=logit_bias, scales=scales)
    for num_live in 1, 2:
        others = ints([0, num_live]), residual / 100, routed_by
        expected = kernels.mix_experts.reference(x, experts, *others)
        with mock.patch("treedraft.kernels.gpu.experts._through", side_effect=AssertionError):
            actual = twin(kernels.mix_experts)(copied(x), packed(experts, torch.float32), *copied(others)).cpu()
        assert relative_error(actual, expected) < TOLERANCE[torch.float32]


def test_only_chosen_experts_are_read_and_a_nan_harms_no_other_row():
    x, experts = torch.randn(3, 32), random_experts(DEEPSEEK, 32, 16, torch.float32)
    expected = kernels.mix_experts(x[:1], experts, ints([0, 1]), None)
    unused = torch.ones(10, dtype=torch.bool).index_fill(0, route(x[:1], experts)[0][0], False)
    for weight in *experts.gate_up, *experts.down:
        weight.matrix.view(10, -1)[unused] = torch.nan
    x[1] = torch.nan
    actual = twin(kernels.mix_experts)(*copied((x, experts, ints([0, 2]), None))).cpu()
    assert relative_error(actual[:1], expected) < 1e-5
    assert actual[1].isnan().all()
    assert not actual[2].any()


@pytest.mark.gpu
@pytest.mark.parametrize("block", [None, (128, 128)])
@pytest.mark.parametrize(
    "routing",
    [Routing(128, 8, True), Routing(64, 8, True, shared=1, gates=1), Routing(64, 8, True, False, 1, 8, 4, 2.5)],
)
def test_a_row_has_the_same_bits_in_every_batch(routing, block):
    x, experts = (
        torch.randn(1100, 2048, device=DEVICE, dtype=HALF),
        packed(random_experts(routing, 2048, 256, HALF, block, DEVICE), HALF),
    )
    expected = kernels.mix_experts(x, experts, copied(ints([0, 1100])), None)
    for count in (1, 5, 50, 300):
        actual = kernels.mix_experts(x[7 : 9 + count], experts, copied(ints([0, count])), None)
        assert torch.equal(actual[:count], expected[7 : 7 + count])
    for row in range(20):
        alone = kernels.mix_experts(x[row : row + 1], experts, copied(ints([0, 1])), None)
        assert torch.equal(alone[0], expected[row])
