"""`since` and `until` mean what those who type them expect, also when the clocks change."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from dualplane.gateway.history.periods import read_period
from dualplane.schemas.api.history import END_OF_TIME
from dualplane.schemas.errors import InvalidInput

BERLIN = ZoneInfo("Europe/Berlin")


def at(text):
    moment = datetime.fromisoformat(text if text.startswith("20") else f"2026-{text}")
    return moment.replace(tzinfo=moment.tzinfo or BERLIN).timestamp()


NOW = at("05-20 09:30")  # A Wednesday.


def period(since=None, until=None, *, now=NOW, zone=BERLIN, default="day"):
    return pytest.approx(read_period(since, until, now, zone, default=default), abs=0.002, rel=0)


SPELLINGS = {
    "05-20 03:10": ["03:10", "3:10", " 03:10:00 ", "3:10am", "3:10 A.M.", "today 03:10", "01:10Z", "01:10 UTC"],
    "05-19 15:00": ["15:00", "3pm", "Yesterday 15:00", "yesterday at 3 PM", "tue 15:00", "'yesterday, 15:00'"],
    "05-20 00:00": ["today", "12am", "wednesday", "yesterday 24:00", "2026-05-20"],
    "05-14 00:00": [
        *("2026-5-14", "2026/05/14", "20260514", "14.05.2026", "14. 5. 2026", "14/05/2026", "5/14/2026", "Thu"),
        *("14 May 2026", "May 14, 2026", "14-May-2026", "Thursday, May 14th 2026", "14 may"),
    ],
    "2025-12-24 00:00": ["Dec 24"],
    "05-04 03:10": [
        *("2026-05-04 03:10", "2026-05-04T03:10:00.000", "2026-05-04\xa003:10", "4.5.2026, 3:10", "20260504T031000"),
        *("2026-05-04T03:10+02:00", "2026-05-04T03:10:00 02:00", "2026-05-04 03:10 +0200", "2026-05-04T03:10 02"),
        *("2026-05-04t01:10:00z", "2026-05-03T20:10\N{MINUS SIGN}05:00", "2026-05-04 06:40 UTC+5:30"),
        *("2026-05-04 03:10 02:00", "Mon, 04 May 2026 01:10:00 GMT", "May 4 2026 3:10 AM"),
        *("1777857000", "1777857000.0", "1777857000000"),
    ],
    "05-20 08:00": ["90m", "1.5h", "1h30m", "-90min", "1 hour 30 minutes ago", "5400S"],
    "05-13 09:30": ["7d", "1w", "7 days ago"],
    "1970-01-01 01:00": ["0", "99999d"],
}


@pytest.mark.parametrize(("text", "meant"), [(text, meant) for meant, texts in SPELLINGS.items() for text in texts])
def test_a_start_is_read_however_it_is_spelt(text, meant):
    assert period(text) == (0 if meant.startswith("1970") else at(meant), NOW)


@pytest.mark.parametrize(
    ("since", "until", "start", "end"),
    [
        (None, None, "05-20 00:00", "05-20 09:30"),
        ("", " ", "05-20 00:00", "05-20 09:30"),
        ("yesterday", "yesterday", "05-19 00:00", "05-20 00:00"),
        (None, "yesterday", "05-19 00:00", "05-20 00:00"),
        ("2026-05-01", "2026-05-03", "05-01 00:00", "05-04 00:00"),
        ("2026-02", "2026-02", "02-01 00:00", "03-01 00:00"),
        ("03:10", "03:10", "05-20 03:10", "05-20 03:11"),
        ("yesterday 03:10", "3:10", "05-19 03:10", "05-19 03:11"),
        ("03:10:05", "03:10:05", "05-20 03:10:05", "05-20 03:10:06"),
        ("08:00", "09:00", "05-20 08:00", "05-20 09:00"),
        ("08:00", "17:00", "05-20 08:00", "05-20 17:00"),
        ("22:00", "06:00", "05-19 22:00", "05-20 06:00"),
        ("2026-05-04 22:00", "06:00", "05-04 22:00", "05-05 06:00"),
        ("03:00", "2026-05-04 04:00", "05-04 03:00", "05-04 04:00"),
        ("08:00", "yesterday", "05-19 08:00", "05-20 00:00"),
        ("yesterday", "00:00", "05-19 00:00", "05-20 00:00"),
        ("7d", "09:00", "05-13 09:30", "05-20 09:00"),
        ("1h", "12:00", "05-20 08:30", "05-20 12:00"),
        (None, "03:10", "05-20 00:00", "05-20 03:10"),
        ("2h", "1h", "05-20 07:30", "05-20 08:30"),
        # The clocks jump from 02:00 to 03:00.
        ("2026-03-29", "2026-03-29", "03-29 00:00+01:00", "03-30 00:00+02:00"),
        ("2026-03-29 02:30", "03:15", "03-29 03:00+02:00", "03-29 03:15+02:00"),
        ("2026-03-29 01:30", "02:30", "03-29 01:30+01:00", "03-29 03:00+02:00"),
        # They go back from 03:00 to 02:00.
        ("2025-10-26 02:10", "02:20", "2025-10-26 02:10+02:00", "2025-10-26 02:20+01:00"),
        ("2025-10-26 01:00", "02:00", "2025-10-26 01:00+02:00", "2025-10-26 02:00+02:00"),
        ("2025-10-26 02:00", "03:00", "2025-10-26 02:00+02:00", "2025-10-26 03:00+01:00"),
        ("2025-10-26 02:10", "02:10", "2025-10-26 02:10+02:00", "2025-10-26 02:11+01:00"),
        ("2025-10-26 02:10+01:00", "02:20+01:00", "2025-10-26 02:10+01:00", "2025-10-26 02:20+01:00"),
    ],
)
def test_both_ends_are_read_together(since, until, start, end):
    assert period(since, until) == (at(start), at(end))


def test_a_day_whose_midnight_is_skipped_starts_when_the_clocks_jump():
    start, end = at("2025-09-07 01:00-03:00"), at("2025-09-08 00:00-03:00")
    assert period("2025-09-07", "2025-09-07", zone=ZoneInfo("America/Santiago")) == (start, end)


def test_today_is_the_sites_day_and_not_that_of_utc():
    assert period("today", now=at("05-20 00:30")) == (at("05-20 00:00"), at("05-20 00:30"))


def test_events_have_no_bounds_unless_they_are_given():
    assert period(default="all") == (0, END_OF_TIME)
    assert period(None, "yesterday", default="all") == (0, at("05-20 00:00"))


@pytest.mark.parametrize(
    ("since", "until", "said"),
    [
        ("05/04/2026", None, "could be two days; write 2026-04-05 or 2026-05-04"),
        ("2026-02-30", None, "is no day"),
        ("0001-01-01", None, "is no day from 1970"),
        (None, "25:00", "until: '25:00' has a time that no clock shows"),
        ("13pm", None, "no clock shows"),
        ("03:10+25:00", None, "no clock shows"),
        *((text, None, "is not a time; write") for text in ("7", "2026", "soon", "2mo", "nan", "1e9", "9" * 70)),
        *((text, None, "is not a time; write") for text in ("03:10 CEST", "04.05.26", "x 03:10", "\0", "2h" * 99)),
        ("today", "yesterday", "is not before until"),
        ("1h", "2h", "swap them"),
        ("2027-01-01", None, "is in the future"),
    ],
)
def test_what_is_unclear_is_refused_with_the_fix(since, until, said):
    with pytest.raises(InvalidInput, match=said):
        period(since, until)
