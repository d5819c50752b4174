"""What keeps a request's cost within bounds, without a server."""

import asyncio
import contextlib
import json
import random

import pytest
from pydantic import ValidationError

from treedraft import SamplingParams
from treedraft.engine.request import Request
from treedraft.protocols.bodies import ChatBody, CompletionBody
from treedraft.protocols.errors import ApiError
from treedraft.protocols.writing import Echo, Lazy, next_part, pieces, settled
from treedraft.server.admission import Admission
from treedraft.server.reading import LARGE_BODY, read_fields


@pytest.mark.parametrize("kind", [ChatBody, CompletionBody])
@pytest.mark.parametrize("item", [1, "a", 0.5, [], {}])
def test_no_field_gives_an_error_for_each_item(kind, item):
    for value in ([item] * 50, {str(key): item for key in range(50)}):
        with pytest.raises(ValidationError) as raised:
            kind.model_validate(dict.fromkeys(kind.model_fields, value))
        assert raised.value.error_count() < 50 + len(kind.model_fields) // 2


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("[" + "0," * 2**20 + "0]", "commas"),
        ('"' + "[" * 2**20 + '"', "commas"),
        ("[" * 500 + "0," * 20_000 + "0" + "]" * 500, "nested too deeply"),
        ("9" * 5000, "digits"),
        ("0" + "".join(f',"{name}":0' for name in range(256)), "256 fields"),
    ],
    ids=range(5),
)
def test_a_body_that_would_swell_is_refused(value, cause):
    with pytest.raises(ApiError, match=cause):
        read_fields(f'{{"prompt":"a","metadata":{value}}}'.encode(), "application/json", 2**24)


def test_a_large_body_is_read_as_a_small_one_is():
    def outcome(value, padding):
        content = f'{{"prompt":"a","metadata":{value}}}{" " * padding}'.encode()
        try:
            return read_fields(content, "application/json", 2**24)["metadata"]
        except ApiError as error:
            return error.status_code

    for value in ['{"é\\n":[-1.5e3,null,true,{}]}', str(2**64), "[1,]", "{1:2}", "01", '"\\x"', "9" * 5000, "[" * 5000]:
        assert outcome(value, LARGE_BODY) == outcome(value, 0)
    assert outcome("[1e2]", LARGE_BODY) == [100.0]


def admits(admission, stack, count, client=None, num_prompt=1):
    request = Request([0] * num_prompt, num_prompt, 1000, SamplingParams(), 0, frozenset())
    try:
        stack.enter_context(admission.holding([request] * count, client or object()))
    except ApiError as error:
        return error.status_code
    return 200


def test_large_requests_leave_room_for_small_ones():
    admission = Admission(max_queue=64, max_held_tokens=100)
    for _ in range(2):  # all of it comes back
        with contextlib.ExitStack() as stack:
            assert [admits(admission, stack, 16) for _ in range(4)] == [200, 200, 200, 429]
            assert [admits(admission, stack, 1) for _ in range(17)] == [200] * 16 + [429]
    with contextlib.ExitStack() as stack:
        assert [admits(admission, stack, 1, num_prompt=100) for _ in range(8)] == [200] * 7 + [429]
        assert admits(admission, stack, 1, num_prompt=10) == 200


def test_one_key_cannot_fill_the_queue():
    admission = Admission(max_queue=64, max_held_tokens=100)
    with contextlib.ExitStack() as stack:
        counts = [[admits(admission, stack, 1, key) for _ in range(64)].count(200) for key in "abc"]
    assert counts == [32, 16, 8]


def random_json(rng, depth):
    """A value with lazy lists, and the same without."""
    if depth == 0 or rng.random() < 0.2:
        return (rng.choice([None, 1.5, "é\n", [1], {}]),) * 2
    if rng.random() < 0.3:
        rows = [{"at": index} for index in range(rng.choice([0, 1, 64, 130]))]
        return Lazy(iter(rows)), rows
    pairs = [random_json(rng, depth - 1) for _ in range(rng.randrange(3))]
    lazy, plain = [each for each, _ in pairs], [each for _, each in pairs]
    if rng.random() < 0.5:
        return Lazy(iter(lazy), is_flat=False), plain
    return dict(zip('a"', lazy, strict=False)), dict(zip('a"', plain, strict=False))


def test_json_in_pieces_equals_json():
    for seed in range(200):
        (first, plain), (second, _) = (random_json(random.Random(seed), 4) for _ in range(2))
        assert json.loads("".join(pieces(first))) == settled(second) == plain


def test_a_long_list_is_made_only_as_it_is_sent():
    rows = iter(range(10**6))
    part = asyncio.run(next_part(pieces({"rows": Lazy(rows)})))
    assert part.startswith(b'{"rows":[0,1,2,')
    assert next(rows) == part.count(b",") + 1 < 10**5


def test_an_echo_of_the_request_is_written_in_bounded_pieces():
    value = {"numbers": [0.5] * 5000, "text": "é" * 100_000, "nothing": None}
    reply = {"response": {"metadata": Echo(value), "tools": Echo([])}}
    assert json.loads("".join(pieces(reply))) == settled(reply) == {"response": {"metadata": value, "tools": []}}
    assert max(map(len, pieces(reply))) == 2**18
