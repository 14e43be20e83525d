import pytest

from dualplane.schemas.errors import InvalidInput, TooLarge
from dualplane.schemas.wire.frames import check_meta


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
