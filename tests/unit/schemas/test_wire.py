import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dualplane.schemas.codec import Malformed, decode, encode
from dualplane.schemas.control.heartbeat import Heartbeat
from dualplane.schemas.errors import InvalidInput, TooLarge
from dualplane.schemas.names import matches, routing_key, scoped_name
from dualplane.schemas.wire.frames import EndOfRun, Frame, check_meta
from dualplane.schemas.wire.queues import frame_queue
from dualplane.schemas.wire.results import ResultBatch

scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(allow_nan=False, allow_infinity=False)
json_values = st.recursive(scalars | st.text(max_size=8), lambda inner: st.lists(inner, max_size=3), max_leaves=6)


@given(st.binary(), st.integers(0, 2**53 - 1), st.dictionaries(st.text(max_size=8), json_values, max_size=4))
def test_a_frame_comes_back_as_it_was_sent(image, seq, meta):
    frame = Frame(run="r", seq=seq, sent_at=1.5, captured_at=1.25, image=image, meta=meta)
    assert decode(encode(frame), EndOfRun, Frame) == frame


@given(
    st.binary()
    | st.dictionaries(st.sampled_from(["run", "seq", "v", "image", "meta"]), json_values).map(
        lambda fields: msgpack.packb({"kind": "frame", "v": 1} | fields)
    )
)
def test_anything_else_is_malformed_and_nothing_worse(data):
    with pytest.raises(Malformed):
        decode(data, Frame, Heartbeat)


def test_unknown_fields_and_statuses_are_tolerated():
    outcome = {"stream": "a/b", "run": "r", "seq": 1, "status": "still", "colour": "new"}
    batch = decode(msgpack.packb({"kind": "results", "v": 1, "outcomes": [outcome], "extra": 1}), ResultBatch)
    assert batch.outcomes[0].status == "still"


def test_a_later_version_is_refused_with_the_fix():
    with pytest.raises(Malformed, match="upgrade"):
        decode(msgpack.packb({"kind": "end", "v": 2, "run": "r", "count": 1}), EndOfRun)


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("meta", "error"),
    [
        ({"a": "x" * 5000}, TooLarge),
        (nested(17), TooLarge),
        ({"a": b"bytes"}, InvalidInput),
        ({"a": float("nan")}, InvalidInput),
        ({"a": 2**70}, InvalidInput),
        ({"a": "\ud800"}, InvalidInput),
        ("text", InvalidInput),
    ],
)
def test_meta_that_could_not_travel_is_refused(meta, error):
    with pytest.raises(error, match="meta"):
        check_meta(meta)


def test_meta_is_sent_as_json_would_have_it():
    assert check_meta({1: (2, 3)}) == {"1": [2, 3]}


@pytest.mark.parametrize(
    "name", ["", "a/", "/b", "a/b/c", "a/b*", "a/~b", "a/..", "a/ b", "a b/c", "a/\n", "a/" + "." * 90]
)
def test_bad_stream_names_are_refused(name):
    with pytest.raises(ValueError, match=r"name|pattern|too long"):
        scoped_name(name)


def test_names_that_look_alike_to_the_broker_stay_apart():
    streams = [scoped_name(name) for name in ("a.b", "a b", "a_b", "a%2Eb", "a#b", "A_b")]
    assert len({routing_key(stream) for stream in streams}) == len(streams)
    assert len({frame_queue(stream, "live").name for stream in streams}) == len(streams)


@pytest.mark.parametrize(
    ("pattern", "stream", "expected"),
    [
        ("*/*", "a/b", True),
        ("a/*", "b/b", False),
        ("a/till-*", "a/till-3", True),
        ("a/*-3", "a/till-33x", False),
        ("a/t*l*3", "a/till-3", True),
        ("a/ab*ba", "a/aba", False),
        ("a/[x]", "a/x", False),
        ("a/b", "a/bc", False),
        ("a/*", "a/~internal", False),
    ],
)
def test_patterns(pattern, stream, expected):
    assert matches(pattern, stream) is expected
