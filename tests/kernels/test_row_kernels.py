import torch
from twins import assert_twins_agree, ints

from treedraft import kernels


def test_taking_rows():
    table = torch.randn(5, 24)
    taken, _ = assert_twins_agree(kernels.take_rows, table, ints([4, 0, 4]))
    assert torch.equal(taken, table[[4, 0, 4]])


def test_joining_columns():
    parts, gains = torch.randn(3, 2, 24).unbind(), torch.randn(3, 24).unbind()
    joined, _ = assert_twins_agree(kernels.join_columns, parts)
    assert torch.equal(joined, torch.cat(parts, 1))
    normed, _ = assert_twins_agree(kernels.join_columns, parts, gains, 0.1)
    torch.testing.assert_close(normed[:, 48:], torch.nn.functional.rms_norm(parts[2], [24], gains[2], 0.1))
