"""The gateway reads the SDK's times as they were meant."""

from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from dualplane.client import InvalidInput
from dualplane.client.history import history_query
from dualplane.gateway.history.periods import read_period

TOKYO = ZoneInfo("Asia/Tokyo")
NOW = datetime(2026, 5, 20, 9, 30, tzinfo=TOKYO).timestamp()


@pytest.mark.parametrize(
    ("since", "age_s"),
    [
        (datetime(2026, 5, 20, 9, 0), 1800),
        (datetime(2026, 5, 20, 0, 29, 59, 750_000, UTC), 0.25),
        (datetime(2026, 5, 19, 20, 0, tzinfo=ZoneInfo("America/New_York")), 1800),
        (date(2026, 5, 20), 34_200),
        (timedelta(days=2, milliseconds=500), 172_800.5),
        (NOW - 1.5, 1.5),
        (int(NOW) - 60, 60),
        (0, NOW),
        ("09:00", 1800),
    ],
)
def test_every_kind_of_time_arrives(since, age_s):
    start, _ = read_period(history_query(None, since, None)["since"], None, NOW, TOKYO, default="all")
    assert NOW - start == age_s


def test_a_filter_is_one_name_or_several_but_never_none_of_them():
    assert history_query("a", None, None, zone="dock", line={"gate"}, label=None) == {
        "stream": "a",
        "zone": "dock",
        "line": ["gate"],
    }
    with pytest.raises(InvalidInput, match="zone is an empty list"):
        history_query("a", None, None, zone=[])
