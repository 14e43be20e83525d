import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dualplane.schemas.codec import Malformed, decode, encode
from dualplane.schemas.control.heartbeat import Heartbeat
from dualplane.schemas.wire.frames import EndOfRun, Frame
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
