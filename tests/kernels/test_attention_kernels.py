import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from twins import CPU, DEVICE, HALF, copied, fan_rows, filled_slots, tree_rows, twin

from support import ON_GPU
from treedraft import kernels
from treedraft.kernels.gpu import common
from treedraft.kernels.gpu.attention import Attention, tasks, tiling
from treedraft.kernels.gpu.overlap import is_hopper
from treedraft.kernels.reference.cells import FP8_CELLS
from treedraft.kernels.rows import Segment, root_rows, segment_rows
from treedraft.kernels.tables import AttentionSpec, LatentNorm, Rope, Rows
from treedraft.runner import mixed

LLAMA = AttentionSpec(2, 4, 128, 128, 128, 128**-0.5)
SPECS = {
    "llama": LLAMA,
    "odd sizes": AttentionSpec(1, 3, 80, 80, 80, 0.1),
    "window": AttentionSpec(1, 2, 32, 32, 32, 0.2, window=70),
    "no first key": AttentionSpec(1, 1, 64, 64, 64, 0.1, first_key=1),
    "values inside keys": AttentionSpec(1, 4, 80, 64, 0, 0.1),
    "sinks": AttentionSpec(2, 3, 64, 64, 64, 0.125, window=128),
    "heads of 512": AttentionSpec(2 if ON_GPU else 1, 4 if ON_GPU else 2, 512, 512, 512, 0.04),
    "heads of 256": AttentionSpec(2 if ON_GPU else 1, 6, 256, 256, 256, 1 / 16),
    "latent": AttentionSpec(1, 128, 576, 512, 0, 0.05) if ON_GPU else AttentionSpec(1, 18, 272, 256, 0, 0.05),
}
if ON_GPU:
    SPECS["wide window"] = AttentionSpec(3, 2, 256, 256, 256, 1 / 16, window=200)
    SPECS["latent of 256"] = AttentionSpec(1, 32, 320, 256, 0, 0.05)
    SPECS["latent with no first key"] = AttentionSpec(1, 20, 576, 512, 0, 0.05, first_key=1)


def scene(spec, lengths, dtype, addresses_of):
    """Tables, rows, queries, and a cache that holds NaN wherever the rows have no business reading."""
    tables, slots, num_pages = filled_slots([[1] * (length + 1) for length in lengths], 16)
    rows = addresses_of(tables, slots)
    cache = torch.full((spec.kv_heads, num_pages * 64, spec.width), torch.nan)
    known = [
        tables.sequences.addresses(slot, torch.arange(min(spec.first_key, n), n))
        for slot, n in zip(slots, lengths, strict=True)
    ]
    stored = torch.cat([*known, rows.addresses]).long()
    cache[:, stored] = torch.randn(spec.kv_heads, len(stored), spec.width)
    heads = spec.kv_heads * spec.group
    queries = (
        torch.randn(len(rows.tokens), heads, spec.key_size) * torch.logspace(-0.5, 1, heads)[:, None]
    )  # flat to peaked
    return tables, slots, rows, queries.to(dtype), cache.to(dtype)


def sinks_of(spec, device=CPU):
    return torch.linspace(-2, 8, 6, device=device) if spec == SPECS["sinks"] else None


def in_fp8(cache):
    return cache.to(torch.float8_e4m3fn).view(FP8_CELLS)


def by_hand(spec, sequences, rows, queries, cache):
    outputs = []
    for row in range(int(rows.starts[-1])):
        prefix, depth = int(rows.prefixes[row]), int(rows.depths[row])
        offsets = torch.arange(depth + 1) if rows.paths is None else rows.paths[row, : depth + 1]
        places = torch.cat([torch.arange(prefix), prefix + offsets])[min(spec.first_key, prefix + depth) :]
        cells = cache[:, sequences.addresses(rows.slots[row], places[-(spec.window or len(places)) :])].double()
        q = queries[row].view(spec.kv_heads, spec.group, -1).double()
        weights = (q @ cells[..., : spec.key_size].mT * spec.scale).exp()
        extra = 0 if sinks_of(spec) is None else sinks_of(spec).exp().view(*q.shape[:2], 1)
        weights /= weights.sum(-1, keepdim=True) + extra
        outputs.append((weights @ cells[..., spec.value_offset :][..., : spec.value_size]).flatten())
    return torch.stack(outputs)


@pytest.mark.parametrize("kind", ["trees", "runs"])
@pytest.mark.parametrize(
    ("name", "dtype"),  # the interpreter is slow, and one geometry shows it the 16-bit path
    [(name, torch.float32) for name in SPECS] + [(name, HALF) for name in SPECS if ON_GPU or name == "odd sizes"],
)
def test_attention_matches_the_formula(name, kind, dtype):
    spec, lengths, sizes = SPECS[name], [1, 60, 125, 300], [1, 9, 12, 2]
    if spec.key_size >= 256 and not ON_GPU:  # the interpreter takes a minute over the rest
        lengths, sizes = [1, 126], [1, 3]

    def make_rows(tables, slots):
        if kind == "trees":
            return tree_rows(random.Random(1), tables, slots, sizes, padding=2)
        return segment_rows(
            tables.sequences, [Segment(int(s), n, n + 7 * k) for s, n, k in zip(slots, lengths, sizes, strict=True)]
        )

    tables, _, rows, queries, cache = scene(spec, lengths, dtype, make_rows)
    expected = by_hand(spec, tables.sequences, rows, queries, cache)
    defined, in_c = (
        prepare(rows, tables.sequences.pages, spec)(queries, cache, sinks_of(spec))
        for prepare in (kernels.prepare_attention.reference, twin(kernels.prepare_attention, "cpu"))
    )
    kernel = twin(kernels.prepare_attention)(*copied((rows, tables.sequences.pages)), spec)(
        *copied((queries, cache, sinks_of(spec)))
    )
    assert not in_c[len(expected) :].any()
    assert not kernel[len(expected) :].any()
    for actual in (defined, in_c, kernel):
        errors = (actual[: len(expected)].cpu() - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < (1e-4 if dtype == torch.float32 else 1e-2)


def assert_equal(actual, expected):
    assert torch.equal(actual, expected)


def assert_nodes_decode_and_prefill_alike(spec, lengths, num_nodes, dtype, same=assert_equal, in_c=False, fp8=False):
    """Each node of a ragged batch, again as a decoding step and as the last row of a prefill chunk."""
    rng = random.Random(2)
    sizes = [rng.randint(num_nodes // 2, num_nodes) for _ in lengths]
    tables, slots, rows, queries, cache = scene(spec, lengths, dtype, lambda *args: tree_rows(rng, *args, sizes))
    device, cache = CPU if in_c else DEVICE, in_fp8(cache) if fp8 else cache
    sequences, slots, queries, cache = copied((tables.sequences, slots, queries, cache), device)

    def attend(rows, queries, cache):
        if in_c:
            return twin(kernels.prepare_attention, "cpu")(rows, sequences.pages, spec)(queries, cache, sinks_of(spec))
        out = torch.full(
            (len(queries), queries.shape[1] * spec.value_size), torch.nan, device=DEVICE
        )  # rounding would hide differences
        return Attention(rows, sequences.pages, spec)(queries, cache, sinks_of(spec, DEVICE), out)

    expected = attend(copied(rows, device), queries, cache)
    for row in range(len(expected)):
        slot, prefix, depth, start = int(rows.slots[row]), int(rows.prefixes[row]), int(rows.depths[row]), row
        while rows.parents[start] >= 0:
            start = int(rows.parents[start])
        line = cache.clone()
        line[:, rows.addresses[start : start + depth + 1]] = cache[
            :, rows.addresses[start + rows.paths[row, : depth + 1]]
        ]
        sequences.lengths[slot] = stop = prefix + depth
        same(attend(root_rows(sequences, slots.new_tensor([slot])), queries[row, None].clone(), line)[0], expected[row])
        first = max(stop - rng.choice([0, 3, 100]), spec.first_key)
        chunk = torch.randn_like(queries[:1].repeat(stop + 1 - first, 1, 1))
        chunk[-1] = queries[row]
        same(attend(segment_rows(sequences, [Segment(slot, first, stop + 1)]), chunk, line)[-1], expected[row])


@pytest.mark.parametrize("is_padded", [False, True] if ON_GPU else [True])
@pytest.mark.parametrize("by_page", [False, True])
@pytest.mark.parametrize("name", SPECS if ON_GPU else ["window"])
def test_trees_and_prompts_in_one_pass_keep_their_bits(name, by_page, is_padded, monkeypatch):
    spec, dtype, rng = SPECS[name], HALF if ON_GPU else torch.float32, random.Random(3)
    tables, slots, trees, _, cache = scene(
        spec, [70, 200, 140, 1100], dtype, lambda tables, slots: tree_rows(rng, tables, slots[:2], [9, 3], padding=2)
    )
    segments = [Segment(int(slots[2]), 47, 128), Segment(int(slots[3]), 1020, 1027)]
    cache[:, :64] = 0  # the scratch page, which padding reads
    trees, sequences, cache = copied((trees, tables.sequences, cache))
    prompts = segment_rows(sequences, segments)
    queries = torch.randn(128, spec.kv_heads * spec.group, spec.key_size, dtype=dtype, device=DEVICE)

    def attend(rows, first=0):
        out = torch.full((len(rows.tokens), queries.shape[1] * spec.value_size), torch.nan, device=DEVICE)
        return Attention(rows, sequences.pages, spec)(
            queries[first : first + len(out)], cache, sinks_of(spec, DEVICE), out
        )

    target = SimpleNamespace(forward=lambda rows, taps, read: (attend(rows), attend(read)))
    monkeypatch.setattr(mixed, "LONG_CONTEXT", 1000 if by_page else 9000)
    passes = mixed.MixedPasses(target, (), SimpleNamespace(max_requests=2, device=DEVICE, sequences=sequences), 128)
    graphs = SimpleNamespace(replay=lambda function, size: function(size)) if is_padded else None
    (together, read), apart = passes.forward(trees, prompts, segments, graphs), [attend(trees), attend(prompts, 14)]
    assert_equal(read[:14], together[:14])  # as in the last layers
    assert len(together) == (128 if graphs else 102)
    assert together.isfinite().all()
    (assert_equal if ON_GPU else torch.testing.assert_close)(together[:102], torch.cat(apart))


def test_a_run_of_padding_that_outgrows_the_window_stays_finite():
    spec, starts = AttentionSpec(1, 1, 16, 16, 16, 0.25, window=2), torch.tensor([0, 96], dtype=torch.int32)
    rows, pages = copied((Rows.blank(96, starts)._replace(paths=None), starts.new_zeros(1, 4)))
    attended = Attention(rows, pages, spec)(*copied((torch.randn(96, 1, 16), torch.ones(1, 64, 32))))
    torch.testing.assert_close(attended.cpu(), torch.ones(96, 16))


def alone_and_together(spec, sequences, rows, queries, cache, monkeypatch, processors):
    """Each request by itself, span by span; then the batch, and its tasks."""
    sequences, rows, queries, cache = copied((sequences, rows, queries, cache))

    def attend(starts, processors):
        monkeypatch.setattr(common, "processors", lambda device: processors)
        attention = Attention(rows._replace(starts=starts), sequences.pages, spec)
        out = torch.full((len(queries), queries.shape[1] * spec.value_size), torch.nan, device=DEVICE)
        attention._padded_to = 0
        attention(queries, cache, sinks_of(spec, DEVICE), out)
        [work] = attention._work.values()
        return out[starts[0] : starts[-1]], work.tasks

    alone = torch.cat(
        [attend(rows.starts[index : index + 2].clone(), 10**5)[0] for index in range(len(rows.starts) - 1)]
    )
    together, listed = attend(rows.starts, processors)
    (assert_equal if ON_GPU else torch.testing.assert_close)(together, alone)
    return together, listed


@pytest.mark.parametrize("are_chains", [False, True])
@pytest.mark.parametrize("name", SPECS if ON_GPU else ["no first key", "window"])
def test_a_request_that_is_read_whole_keeps_its_bits(name, are_chains, monkeypatch):
    spec = SPECS[name] if ON_GPU else replace(SPECS[name], key_size=16, value_size=16, value_offset=16)
    lengths = [1, 63, 126, 256, 330, *([64, 128, 700, 1020, 2044, 2500, 30000] if ON_GPU else [1500])]

    def make_rows(tables, slots):
        if are_chains:
            return kernels.chain_rows(tables.sequences, slots, tables.sequences.lengths[slots], 31 if ON_GPU else 3)
        return fan_rows(list(range(15 if ON_GPU else 2)), tables, slots)

    tables, _, rows, queries, cache = scene(spec, lengths, HALF if ON_GPU else torch.float32, make_rows)
    _, listed = alone_and_together(spec, tables.sequences, rows, queries, cache, monkeypatch, 4 if ON_GPU else 2)
    kinds = listed.kinds[rows.starts[:-1]].tolist()
    if spec.value_size <= 128 or (ON_GPU and is_hopper(DEVICE)):
        assert kinds[:5] == [(tasks.RESULT if are_chains else tasks.PREFIX).value] * 5
    if spec.value_size <= 128:
        assert kinds[-1] == (tasks.ALL_SPANS if are_chains else tasks.SPAN).value or spec.window  # it is too long


@pytest.mark.parametrize("processors", [1, 10**5] if ON_GPU else [1])
@pytest.mark.parametrize("name", [name for name in SPECS if not SPECS[name].window] if ON_GPU else ["no first key"])
def test_shared_pages_are_read_once_and_change_no_bit(name, processors, monkeypatch):
    spec = SPECS[name] if ON_GPU else replace(SPECS[name], key_size=16, value_size=16, value_offset=16)
    # Each request's length, and the pages that it has in common with the first.
    requests = [(800, 0), (790, 12), (520, 8), (300, 4), (700, 0), *([(2030, 12), (2100, 12)] if ON_GPU else [])]
    requests += [(780 + index, 12) for index in range(20 if ON_GPU else 0)]

    def make_rows(tables, slots):
        pages = tables.sequences.pages
        for slot, (_, count) in zip(slots, requests, strict=True):
            pages[slot, :count] = pages[slots[0], :count]
        return tree_rows(random.Random(0), tables, slots, [1 + index % 3 for index in range(len(slots))])

    lengths, dtype = [length for length, _ in requests], HALF if ON_GPU else torch.float32
    tables, _, rows, queries, cache = scene(spec, lengths, dtype, make_rows)
    together, listed = alone_and_together(spec, tables.sequences, rows, queries, cache, monkeypatch, processors)
    expected = by_hand(spec, tables.sequences, rows, queries, cache)
    assert ((together.cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max() < (1e-2 if ON_GPU else 1e-4)
    each = tasks.Task(*listed.fields.view(-1, 8).T)
    served = [
        int((each.stop - each.first)[(each.kind == tasks.SHARED_SPAN.value) & (each.begin == key)].sum())
        for key in (0, 640)
    ]
    counts = rows.starts.diff().tolist()
    assert served == [spec.group * (sum(counts[:stop]) + sum(counts[7:])) for stop in (3, 2)]
    if spec.group == 1 and not ON_GPU:
        assert (each.begin[each.kind == tasks.SHARED_SPAN.value] == 0).sum() == 1


@pytest.mark.parametrize(
    ("spec", "dtype"),
    [(SPECS["sinks"], HALF)]
    + [(SPECS["no first key"], HALF), (LLAMA, torch.float16)] * ON_GPU
    + [(replace(LLAMA, group=group), HALF) for group in (2, 4, 8, 20) if ON_GPU],
)
def test_reading_branches_in_pieces_changes_no_bit(spec, dtype, monkeypatch):
    """Branches end in every piece of a page, and some go on to the next page or the next span."""
    rng = random.Random(4)
    lengths = [*range(1, 260, 5), 1020, 2044, 9000] if ON_GPU else [2, 94, 126, 170]
    tables, _, rows, queries, cache = scene(
        spec, lengths, dtype, lambda *args: tree_rows(rng, *args, [40 if ON_GPU else 4] * len(lengths), padding=1)
    )
    rows, pages, queries, cache = copied((rows, tables.sequences.pages, queries, cache))

    def attend(in_pieces):
        monkeypatch.setattr(
            "treedraft.kernels.gpu.attention.choose", lambda *args: tiling.choose(*args)._replace(in_pieces=in_pieces)
        )
        out = torch.full((len(queries), queries.shape[1] * spec.value_size), torch.nan, device=DEVICE)
        return Attention(rows, pages, spec)(queries, cache, sinks_of(spec, DEVICE), out)

    torch.testing.assert_close(attend(True), attend(False), rtol=0, atol=0 if ON_GPU else 1e-5)  # NumPy's sums vary


@pytest.mark.parametrize("is_latent", [False, True])
def test_a_draft_that_overflows_spoils_no_row_before_it(is_latent, monkeypatch):
    spec = LLAMA if ON_GPU else AttentionSpec(1, 1, 16, 16, 16, 0.25)
    if is_latent:
        spec = SPECS["latent" if ON_GPU else "values inside keys"]
    tables, _, rows, queries, cache = scene(
        spec,
        [9],
        HALF,
        lambda tables, slots: kernels.chain_rows(tables.sequences, slots, tables.sequences.lengths[slots], 3),
    )
    projected = torch.randn(3, spec.width if is_latent else (spec.group + 2) * spec.kv_heads * spec.key_size).to(HALF)
    projected[2] = torch.inf
    rows, pages, projected, queries, cache = copied((rows, tables.sequences.pages, projected, queries, cache))
    rope = Rope(torch.rand((spec.key_size - is_latent * spec.value_size) // 2, device=DEVICE), 1.0)
    if is_latent:
        norm = LatentNorm(queries.new_ones(spec.value_size), 1e-6)
        twin(kernels.prepare_latent_rope)(rows, rope, False)(projected, cache, norm, None, None)
    else:
        queries = twin(kernels.prepare_rope)(rows, rope)(projected, cache, None)
    monkeypatch.setattr(common, "processors", lambda device: 0)  # so that the chain is read whole
    attended = Attention(rows, pages, spec)(queries, cache)
    assert attended.isfinite().all(1).tolist() == [True, True, False]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["runs", "trees", "roots"])
@pytest.mark.parametrize("name", [name for name in SPECS if SPECS[name].value_size >= 128])
def test_the_kernels_for_hopper_have_the_bits_of_the_portable_ones(name, kind, monkeypatch):
    """With more tasks than processors, and last pages of every fullness."""
    if not is_hopper(DEVICE):
        pytest.skip("only the portable kernels run here")
    spec, rng, lengths = SPECS[name], random.Random(5), [*range(1, 400, 3), 2100]

    def make_rows(tables, slots):
        if kind == "runs":
            runs = [Segment(int(slot), n, n + rng.randint(1, 15)) for slot, n in zip(slots, lengths, strict=True)]
            return segment_rows(tables.sequences, runs)
        return tree_rows(rng, tables, slots, [rng.randint(1, 7 if kind == "trees" else 1) for _ in lengths], padding=3)

    tables, _, rows, queries, cache = scene(spec, lengths, HALF, make_rows)
    rows, pages, queries, cache = copied((rows, tables.sequences.pages, queries, cache))

    def attend():
        out = torch.full((len(queries), queries.shape[1] * spec.value_size), torch.nan, device=DEVICE)
        return Attention(rows, pages, spec)(queries, cache, None, out)

    actual = attend()
    monkeypatch.setattr("treedraft.kernels.gpu.attention.is_hopper", lambda device: False)
    assert_equal(actual, attend())


@pytest.mark.gpu
def test_the_longest_chunk_of_the_most_heads_fits_a_grid():
    spec, length = AttentionSpec(1, 128, 16, 16, 16, 0.25), 32768
    tables, [slot], num_pages = filled_slots([[1] * length], 16)
    sequences, cache = copied(tables.sequences), torch.randn(1, num_pages * 64, 32, dtype=HALF, device=DEVICE)
    queries = torch.randn(length, 128, 16, dtype=HALF, device=DEVICE)
    whole, *ends = (
        kernels.prepare_attention(segment_rows(sequences, [Segment(int(slot), start, stop)]), sequences.pages, spec)(
            queries[start:stop], cache
        )
        for start, stop in [(0, length), (0, 8), (length - 8, length)]
    )
    assert_equal(torch.cat([whole[:8], whole[-8:]]), torch.cat(ends))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("changes", "dtype"),
    [({}, HALF), ({}, torch.float16), ({"window": 300, "group": 3}, HALF), ({"first_key": 1}, HALF)],
)
def test_a_long_chunk_has_the_bits_of_short_ones(changes, dtype):
    """On Hopper it has a kernel of its own, which is quick where no peak moves. Only some rows' scores are sharp."""
    spec, first, stop = replace(LLAMA, **changes), changes.get("first_key", 0), 5130
    tables, [slot], _, queries, cache = scene(
        spec,
        [stop],
        dtype,
        lambda tables, slots: segment_rows(tables.sequences, [Segment(int(slots[0]), first, stop)]),
    )
    queries *= torch.where(torch.rand(len(queries), 1, 1) < 0.05, 2, 0.1)
    sequences, queries, cache = copied((tables.sequences, queries, cache))

    def attend(start, stop):
        out = torch.full((stop - start, queries.shape[1] * spec.value_size), torch.nan, device=DEVICE)
        rows = segment_rows(sequences, [Segment(int(slot), start, stop)])
        return Attention(rows, sequences.pages, spec)(queries[start - first : stop - first].clone(), cache, None, out)

    short = torch.cat([attend(start, min(start + 100, stop)) for start in range(first, stop, 100)])
    assert_equal(torch.cat([attend(first, 2601), attend(2601, stop)]), short)


@pytest.mark.parametrize("rise", [0.1, 0.2, 3])
def test_scores_that_keep_rising_do_not_outgrow_float16(rise):
    """A peak lags behind the highest score, so weights are above 1."""
    spec, length = AttentionSpec(1, 1, 16, 16, 16, 1.0), 255
    tables, _, rows, queries, cache = scene(
        spec, [length], torch.float16, lambda tables, slots: root_rows(tables.sequences, slots)
    )
    queries[:] = torch.eye(16)[0] * rise
    cache[0, tables.sequences.addresses(rows.slots[0], torch.arange(length + 1)), 0] = torch.arange(length + 1).half()
    actual = Attention(*copied((rows, tables.sequences.pages)), spec)(*copied((queries, cache)))
    expected = kernels.prepare_attention.reference(rows, tables.sequences.pages, spec)(queries.float(), cache.float())
    assert (actual.cpu() - expected).norm() < 2e-3 * expected.norm()


def test_nodes_that_straddle_a_change_of_span_width():
    assert_nodes_decode_and_prefill_alike(
        replace(SPECS["window"], window=None), [2045], 8, torch.float32, torch.testing.assert_close
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, HALF) for name in SPECS), ("llama", torch.float16), ("llama", torch.float32)]
)
def test_a_node_has_the_bits_of_decoding_and_of_prefill(name, dtype):
    lengths = [1, 50, 63, 64, 65, 120, 128, 250, 1020, 2040, 2048, 3065, 8185, 32760]
    assert_nodes_decode_and_prefill_alike(SPECS[name], lengths, 40, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in SPECS if not SPECS[name].first_key])
def test_so_it_has_with_an_fp8_cache(name):
    assert_nodes_decode_and_prefill_alike(SPECS[name], [1, 63, 64, 250, 2040, 8185], 40, HALF, fp8=True)


@pytest.mark.parametrize("backend", ["reference", "cpu", "gpu"])
@pytest.mark.parametrize("dtype", [HALF, torch.float16, torch.float32] if ON_GPU else [HALF])
@pytest.mark.parametrize("name", ["odd sizes", "values inside keys", "latent"])
def test_an_fp8_cache_is_widened_exactly(backend, dtype, name):
    spec, rng, device = SPECS[name], random.Random(0), DEVICE if backend == "gpu" else CPU
    tables, _, rows, queries, cache = scene(spec, [1, 130], dtype, lambda *args: tree_rows(rng, *args, [1, 5]))
    cells = in_fp8(cache * torch.logspace(-3, 1.5, spec.width).roll(spec.key_size))  # subnormal numbers too
    picked = torch.arange(queries.numel() // spec.key_size).view(*queries.shape[:2]) * 7 % spec.key_size
    queries = queries * torch.nn.functional.one_hot(picked, spec.key_size)  # so that no score depends on a sum's order
    prepare = (
        kernels.prepare_attention.reference if backend == "reference" else twin(kernels.prepare_attention, backend)
    )
    attend = prepare(*copied((rows, tables.sequences.pages), device), spec)
    actual, expected = (
        attend(*copied((queries / 3, each), device)) for each in (cells, cells.view(torch.float8_e4m3fn).to(dtype))
    )
    assert_equal(actual, expected)


@pytest.mark.parametrize("spec", [*SPECS.values(), AttentionSpec(3, 1, 20, 20, 20, 0.2)], ids=[*SPECS, "part vectors"])
def test_in_c_a_node_has_the_bits_of_decoding_and_of_prefill(spec):
    spec = replace(spec, group=min(spec.group, 7))
    assert_nodes_decode_and_prefill_alike(spec, [1, 50, 63, 64, 65, 128, 250], 14, torch.float32, in_c=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("spec", [SPECS["values inside keys"], AttentionSpec(3, 2, 11, 11, 11, 0.2, window=70)])
def test_in_c_a_cache_of_16_bits_is_widened_exactly(spec, dtype):
    rng = random.Random(0)
    tables, _, rows, queries, cache = scene(spec, [1, 60, 200], dtype, lambda *args: tree_rows(rng, *args, [1, 9, 5]))
    attend = kernels.prepare_attention(rows, tables.sequences.pages, spec)
    assert torch.equal(attend(queries, cache), attend(queries.float(), cache.float()).to(dtype))


@pytest.mark.parametrize("in_c", [True, False])
@pytest.mark.parametrize("name", ["odd sizes", "window", "no first key"])
def test_on_a_cpu_prompt_rows_keep_their_bits_in_one_pass_with_trees(name, in_c):
    """There a prompt row is a root whose prefix is its position, and `starts` only counts the live rows."""
    spec, rng = SPECS[name], random.Random(0)
    tables, slots, trees, queries, cache = scene(
        spec, [60, 130, 200], torch.float32, lambda tables, slots: tree_rows(rng, tables, slots[:2], [9, 5])
    )
    prompt = segment_rows(tables.sequences, [Segment(int(slots[2]), 50, 200)])
    chunk = torch.randn(150, *queries.shape[1:])
    prepare = kernels.prepare_attention if in_c else kernels.prepare_attention.reference

    def attend(rows, queries):
        return prepare(rows, tables.sequences.pages, spec)(queries, cache)

    blank = Rows.blank(150, prompt.starts)
    roots = prompt._replace(prefixes=prompt.positions, depths=blank.depths, paths=blank.paths)
    mixed = Rows(*map(torch.cat, zip(trees[:-1], roots[:-1], strict=True)))._replace(starts=trees.starts[-1:] + 150)
    expected = torch.cat([attend(trees, queries), attend(prompt, chunk)])
    assert torch.equal(attend(mixed, torch.cat([queries, chunk])), expected)
