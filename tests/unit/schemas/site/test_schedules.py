"""How schedules are written, and when they are on."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import msgpack
import pytest

from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.site.schedules import is_on, on_periods
from dualplane.schemas.site.site_file import parse_site
from dualplane.schemas.site.spec import ZoneSpec

BERLIN = ZoneInfo("Europe/Berlin")
SITE = """version: 1
timezone: {timezone}
streams:
  door:
    model: people
    zones:
      yard:
        points: [[0, 0], [1, 0], [1, 1]]
        schedule: {schedule}
"""


def site_with(schedule="daily", timezone="UTC"):
    return parse_site(SITE.format(schedule=schedule, timezone=timezone).encode(), "site.yaml").site


def zone_with(schedule):
    return site_with(schedule).streams["default/door"].zones["yard"]


def at(text, zone=BERLIN):
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or zone).timestamp()


NIGHTS = ("22:00-06:00", "22:00 \u2013 6:00", "10pm-6am", "10 P.M. to 6 a.m.", "22-6", "2200-0600", "22.00-06.00")
SPELLINGS = {
    **dict.fromkeys((*NIGHTS, "22h-6h", "every day from 22:00:00 until 06:00:00"), ("22:00-06:00",)),
    "Mon-Fri": ("mon-fri",),
    "Monday to Friday 6:00-24:00": ("mon-fri 06:00-24:00",),
    "weekdays 6pm-midnight": ("mon-fri 18:00-24:00",),
    "fri-mon": ("mon,fri-sun",),
    "sat, sun": ("sat,sun",),
    "Sat. & Sun. all day": ("sat,sun",),
    "Tues/Thurs 12am-noon": ("tue,thu 00:00-12:00",),
    "22:00-06:00 on weekends": ("sat,sun 22:00-06:00",),
    "mon 8:00-12:00, 13:00-17:30": ("mon 08:00-12:00", "mon 13:00-17:30"),
    "24/7": ("00:00-24:00",),
    **dict.fromkeys(
        (
            '["mon-fri 18:00-07:00", "sat,sun"]',
            "Mo-Fr 18:00-07:00; Sa,Su",
            "mon-fri 18:00-07:00, sat, sun",
            "'Mon\u2013Fri: 6pm\u20147am and weekends'",
        ),
        ("mon-fri 18:00-07:00", "sat,sun"),
    ),
}


@pytest.mark.parametrize("written", SPELLINGS)
def test_a_schedule_is_read_as_people_write_it_and_kept_as_text(written):
    zone = zone_with(written)
    assert zone.schedule == SPELLINGS[written]
    assert ZoneSpec.model_validate_json(zone.model_dump_json()) == zone
    assert ZoneSpec.model_validate(msgpack.unpackb(msgpack.packb(zone.model_dump()))) == zone


MISTAKES = {
    "22:00": "is not a start and an end",
    "9-5": "the morning or the evening",
    "10:00-6:00": "the morning or the evening",
    "1-5pm": "the morning or the evening",
    "22:00-25:00": "no clock shows",
    "22:60-23:00": "no clock shows",
    "13pm-2am": "no clock shows",
    "24:00-06:00": "start at 00:00",
    "06:00-06:00": "for a whole day",
    "nights": "is not a day",
    "mon-fir": "is not a day",
    "mon-wed-fri": "is not a day",
    "off": "is not a day",
    "22:00-06:00 CET": "is not a day",
    "22:00-06:00, sat, sun": "unclear which hours",
    "fri 18:00 - mon 07:00": "from one day to another",
    "[]": "is empty",
    "''": "is empty",
    "mon " * 1000: "too long",
}


@pytest.mark.parametrize("written", MISTAKES, ids=lambda text: text[:30])
def test_what_is_unclear_is_refused_on_its_line(written):
    with pytest.raises(InvalidInput, match=rf"site\.yaml:9: .*yard\.schedule: .*{MISTAKES[written]}"):
        zone_with(written)


def test_a_time_that_another_yaml_reader_made_a_number_is_refused():
    with pytest.raises(ValueError, match="text in quotes"):
        ZoneSpec(points=((0, 0), (1, 0), (1, 1)), schedule=[1320, 360])


@pytest.mark.parametrize(
    ("moment", "expected"),
    {
        "2026-05-04 03:00": False,  # A Monday: the night began on Sunday.
        "2026-05-04 21:59:59": False,
        "2026-05-04 22:00": True,
        "2026-05-09 05:59:59": True,  # A Saturday: the night began on Friday.
        "2026-05-09 06:00": False,
        "2026-05-09 23:00": False,
    }.items(),
)
def test_a_night_belongs_to_the_day_on_which_it_begins(moment, expected):
    assert is_on(("mon-fri 22:00-06:00",), at(moment), BERLIN) is expected


@pytest.mark.parametrize(("evening", "morning", "hours"), [("03-28", "03-29", 7), ("10-24", "10-25", 9)])
def test_a_night_follows_the_clock_across_daylight_saving(evening, morning, hours):
    ((start, end),) = on_periods(("22:00-06:00",), at(f"2026-{evening} 12:00"), at(f"2026-{morning} 12:00"), BERLIN)
    assert (start, end - start) == (at(f"2026-{evening} 22:00"), hours * 3600)


@pytest.mark.parametrize(("day", "change"), [("2026-03-29", "03:00+02:00"), ("2026-10-25", "02:30+02:00")])
def test_a_time_that_is_skipped_or_repeated_comes_once(day, change):
    since, until, middle = at(f"{day} 00:00"), at(f"{day} 12:00"), at(f"{day} {change}")
    assert on_periods(("00:00-02:30",), since, until, BERLIN) == [(since, middle)]
    assert on_periods(("02:30-12:00",), since, until, BERLIN) == [(middle, until)]


@pytest.mark.parametrize("name", ["America/Santiago", "Australia/Lord_Howe", "Pacific/Kiritimati"])
def test_the_periods_are_when_it_is_on(name):
    zone, schedule = ZoneInfo(name), ("mon-fri 18:00-07:00", "sat", "sun 00:30-02:15")
    since, until = at("2026-03-30", UTC), at("2026-04-08", UTC)
    periods = on_periods(schedule, since, until, zone)
    for moment in range(int(since), int(until), 900):
        assert is_on(schedule, moment, zone) == any(start <= moment < end for start, end in periods)


def test_periods_that_touch_are_one():
    week = at("2026-05-08 12:00"), at("2026-05-11 12:00")
    weekend = (at("2026-05-08 18:00"), at("2026-05-11 00:00"))
    assert on_periods(("mon-fri 18:00-07:00", "sat,sun"), *week, BERLIN) == [weekend]


def test_no_schedule_is_always_on():
    assert is_on(None, 5.0, UTC)
    assert on_periods(None, 5.0, 9.0, UTC) == [(5.0, 9.0)]


@pytest.mark.parametrize(("written", "name"), {"america/new york": "America/New_York", "utc": "UTC"}.items())
def test_a_time_zone_gets_its_proper_spelling(written, name):
    assert site_with(timezone=written).timezone == name


@pytest.mark.parametrize(
    ("written", "fix"),
    {
        "Berlin": "did you mean Europe/Berlin",
        "Europe/Berln": "did you mean Europe/Berlin",
        "EST": "America/New_York",
        "localtime": "such as Europe/Berlin",
        "UTC+2": "such as Europe/Berlin",
    }.items(),
)
def test_an_unknown_time_zone_is_refused_with_the_fix(written, fix):
    with pytest.raises(InvalidInput, match=rf"site\.yaml:2: timezone: .*{fix}"):
        site_with(timezone=written)


@pytest.mark.parametrize("written", ["[sat, sun 08:00-12:00]", "[mon 08:00-12:00, 13:00-17:00]"])
def test_a_list_whose_commas_could_mean_two_things_is_refused(written):
    with pytest.raises(InvalidInput, match=r"site\.yaml:9: .*put each period in quotes"):
        zone_with(written)


def test_a_list_without_quotes_is_read_if_it_can_mean_only_one_thing():
    assert zone_with("[mon-fri 18:00-07:00, sat, sun]").schedule == ("mon-fri 18:00-07:00", "sat", "sun")
