import pytest

from dualplane.schemas.names import matches, routing_key, scoped_name
from dualplane.schemas.wire.queues import frame_queue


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
