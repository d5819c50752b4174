"""Gated DeltaNet's twins follow its definition, and give a token the same bits however it is reached."""

import random
from itertools import pairwise

import pytest
import torch
from twins import CPU, DEVICE, HALF, assert_twins_agree, copied, filled_slots, ints, relative_error, tree_rows, twin

from support import ON_GPU
from treedraft import kernels
from treedraft.common.constants import CONV_TAPS, MAX_PATH
from treedraft.kernels.gpu.recurrence import plan_walks
from treedraft.kernels.rows import Segment, segment_rows
from treedraft.kernels.tables import Accepted, DeltaSpec, DeltaWeights, Part, Rows, States

BACKENDS = ["reference", "cpu", "gpu"]
LENGTHS = [60, 2]  # the first tree crosses a snapshot's place, and the second one's convolution reaches past the start
FIRST = 56  # the long text is run from here on, after a random state
SNAPSHOT = 3


@pytest.fixture(autouse=True)
def _wide_programs(monkeypatch):
    if not ON_GPU:  # the interpreter's time goes by programs
        monkeypatch.setattr("treedraft.kernels.gpu.gated_delta._VALUES", 32)


class Layer:
    """Random weights, and random inputs for each pair of a token and a position."""

    def __init__(self, backend):
        self.spec = spec = DeltaSpec(2, 6, 128) if backend == "cpu" or ON_GPU else DeltaSpec(1, 2, 32)
        self.backend, self.device = backend, DEVICE if backend == "gpu" else CPU
        self.dtype, heads = HALF if backend == "gpu" else torch.float32, spec.value_heads
        rates = -torch.linspace(-7, 1, heads).exp()  # slow decay, so that a wrong state shows
        self.weights = DeltaWeights(
            torch.randn(CONV_TAPS, spec.channels), rates, torch.randn(heads), torch.randn(spec.size), 1e-6
        )
        self.table = torch.randn(211, spec.channels + heads * spec.size + 16).to(self.dtype)
        self.tables, self.slots, _ = filled_slots([random.Random(n).choices(range(6), k=n + 1) for n in LENGTHS], 6)

    def states(self):
        """Of one layer, and otherwise full of NaN, which nothing may read."""
        spec, pages = self.spec, self.tables.sequences.pages
        shapes = (
            (4, spec.value_heads, spec.size, spec.size),
            (4, CONV_TAPS, spec.channels),
            (40, spec.channels),
            (40, spec.record_size),
        )
        dtypes = torch.float32, self.dtype, self.dtype, torch.float32
        snapshots = torch.zeros_like(pages)
        snapshots[self.slots[0], 0] = SNAPSHOT
        tensors = [torch.full(shape, torch.nan, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
        for tensor in tensors[:2]:
            tensor[1].normal_(generator=torch.Generator().manual_seed(0))
        return copied(States(*tensors, ints([0, 2, 1, 0]), snapshots), self.device)

    def function(self, operation):
        return operation.reference if self.backend == "reference" else twin(operation, self.backend)

    def run(self, states, rows, function=None):
        device = states.tails.device
        projected = self.table[(rows.tokens + 6 * rows.positions) % 211].to(device)
        weights, rows = copied((self.weights, rows), device)
        operands = projected[:, :-16], projected[:, -16:][:, : 2 * self.spec.value_heads]
        prepare = function or self.function(kernels.prepare_gated_delta)
        return prepare(rows, self.spec)(*operands, weights, states).cpu()

    def prefill(self, states, *segments):
        return self.run(states, segment_rows(self.tables.sequences, [Segment(*each) for each in segments]))

    def commit(self, states, rows, paths):
        accepted = Accepted(ints([path + [0] * (MAX_PATH - len(path)) for path in paths]), ints(list(map(len, paths))))
        stacked = States(*(each[None] for each in states[:4]), *states[4:])
        self.function(kernels.commit_states)(stacked, *copied((accepted, rows), self.device), self.spec)

    @property
    def prompts(self):
        return list(zip(self.slots.tolist(), [FIRST, 0], LENGTHS, strict=True))


def assert_equal_states(ours, theirs, *indices):
    for name in "matrices", "tails":
        pair = (getattr(each, name)[list(indices)] for each in (ours, theirs))
        torch.testing.assert_close(*pair, rtol=0, atol=0, equal_nan=name == "tails")


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_twins_follow_the_definition(backend):
    layer = Layer(backend)
    ours, theirs = layer.states(), copied(layer.states(), CPU)
    prompts = segment_rows(layer.tables.sequences, [Segment(*each) for each in layer.prompts])
    for rows in prompts, tree_rows(random.Random(0), layer.tables, layer.slots, [7, 4], padding=2):
        actual, expected = layer.run(ours, rows), layer.run(theirs, rows, kernels.prepare_gated_delta.reference)
        assert relative_error(actual, expected) < (1e-5 if layer.dtype == torch.float32 else 4e-3)
        assert relative_error(ours.matrices[1:3], theirs.matrices[1:3]) < 1e-5
    assert not actual[-2:].any()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_path_through_a_tree_has_the_bits_of_a_prompt(backend):
    layer = Layer(backend)
    states, expected = layer.states(), layer.states()
    layer.prefill(states, *layer.prompts)
    rows = tree_rows(random.Random(3), layer.tables, layer.slots, [16, 9], padding=3)
    outputs, starts = layer.run(states, rows), rows.starts.tolist()
    leaves = [start + int(rows.depths[start:stop].argmax()) for start, stop in pairwise(starts)]
    paths = [rows.paths[leaf, : rows.depths[leaf] + 1].tolist() for leaf in leaves]
    assert len(paths[0]) > CONV_TAPS
    assert all(path != list(range(len(path))) for path in paths)
    layer.commit(states, rows, paths)

    for (slot, first, length), start, path in zip(layer.prompts, starts, paths, strict=False):
        on_path = [start + node for node in path]
        layer.tables.sequences.tokens[slot, length : length + len(path)] = rows.tokens[on_path]
        assert torch.equal(
            layer.prefill(expected, (slot, first, length + len(path)))[length - first :], outputs[on_path]
        )
    assert_equal_states(states, expected, 1, 2, SNAPSHOT)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_prompt_has_the_same_bits_in_chunks_from_a_snapshot_and_in_a_mixed_pass(backend):
    layer = Layer(backend)
    slot, whole, states = int(layer.slots[0]), layer.states(), layer.states()
    expected = layer.prefill(whole, (slot, FIRST, 70))
    chunks = [layer.prefill(states, (slot, *span)) for span in [(FIRST, 61), (61, 62), (62, 70)]]
    assert torch.equal(torch.cat(chunks), expected)
    assert_equal_states(states, whole, 1, SNAPSHOT)

    for tensor in states[:2]:
        tensor[1] = tensor[SNAPSHOT]
    # A root and its padding; the prompt before that root, cut at a page's end; and more padding.
    rows, positions = Rows.blank(10, ints([0, 10])), ints([69, *range(63, 69)])
    places = [0, *range(2, 8)]
    rows.positions[places], rows.slots[places] = positions, slot
    rows.tokens[places] = layer.tables.sequences.tokens[slot, positions]
    parts = Part(ints([0, 1, 2]), rows.paths[:4]), Part(ints([2, 3, 8, 10, 10]), rows.paths)
    mixed = layer.run(states, rows._replace(parts=parts))
    assert torch.equal(mixed[places], expected[positions - FIRST])
    assert mixed.isfinite().all()
    assert_equal_states(states, whole, 1)


@pytest.mark.parametrize("size", [1, 2, 40, 256 if ON_GPU else 90])
def test_a_walk_reaches_every_node_with_its_parents_state(size):
    tables, slots, _ = filled_slots([[1], [2]], 6)
    rows = tree_rows(random.Random(size), tables, slots, [3, size])
    (_, start, stop), walks = rows.starts.tolist(), plan_walks(copied(rows)).cpu()
    count, *steps = walks[start:].flatten().tolist()
    held, reached = start, {start}
    for step in steps[:count]:
        row, held = step // 4, start if step & 1 else held
        assert rows.parents[row] == held
        held, reached = row if step & 2 else held, reached | {row}
    assert reached == set(range(start, stop))
    leaves = set(range(start, stop)) - set(rows.parents.tolist())
    assert count <= sum(int(rows.depths[leaf]) for leaf in leaves)


def test_gate():
    assert_twins_agree(kernels.gate, torch.randn(3, 700), 5 * torch.randn(3, 700))
