"""The keys for pictures, retention and cool-downs, as people write them."""

import pytest

from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.site.camera_list import parse_cameras
from dualplane.schemas.site.site_file import parse_site
from dualplane.schemas.site.spec import Retention
from dualplane.schemas.units import DAY_S

ZONE = "streams: {a: {model: m, zones: {z: {points: [[0, 0], [1, 0], [1, 1]], KEYS}}}}"


def parse(text):
    return parse_site(f"version: 1\n{text}".encode(), "site.yaml")


def test_retention_is_written_in_days_weeks_months_or_years():
    site = parse(
        "tenants: {a: {history: {pictures: 30 Days, outcomes: 2w, events: 6 months, counts: 1y, max_size: 2GB}}}"
    )
    days = {"pictures": 30, "outcomes": 14, "events": 186, "counts": 366}
    assert site.site.tenants["a"].history == Retention(
        max_size=2 * 10**9, **{key: n * DAY_S for key, n in days.items()}
    )


@pytest.mark.parametrize(
    ("text", "fix"),
    {
        "tenants: {a: {history: {events: 30}}}": "a number and a unit, such as 30d",
        "tenants: {a: {history: {events: 6m}}}": "1h to 100y; write a time such as 30d or 6 months",
        "tenants: {a: {history: {pictures: off}}}": "`pictures: false` beside `history`",
        "tenants: {a: {history: {max_size: 2}}}": "such as 500MiB or 2GB",
        "tenants: {a: {history: 30d}}": "write {pictures: 30d",
        "tenants: {a: {retention: {events: 30d}}}": "did you mean 'history'",
        "history: {events: 30d}": "for a tenant",
        "streams: {a: {model: m, schedule: sat}}": "only a zone or an output has one",
        "streams: {a: {model: m, timezone: UTC}}": "at the top of the file",
        ZONE.replace("KEYS", "schedule: sat, sun"): "has commas in quotes",
        ZONE.replace("KEYS", "cooldown: 300"): "such as 30s or 5min",
        ZONE.replace("KEYS", "cooldown: 0s"): "or leave it out",
    }.items(),
)
def test_a_mistake_is_refused_with_its_fix(text, fix):
    with pytest.raises(InvalidInput, match=r"site\.yaml:2: ") as caught:
        parse(text)
    assert fix in str(caught.value)


def test_templates_and_the_camera_list_set_pictures_and_schedules():
    file = parse("""
templates:
  night:
    model: m
    pictures: no
    zones: {door: {points: [[0, 0], [1, 0], [1, 1]], schedule: 10pm-6am, cooldown: 5 minutes}}
streams:
  a: {template: night, zones: {door: {schedule: null}}}
""")
    rows = parse_cameras(b"name;template;Pictures\nb;night;\nc;night;WAHR", "cameras.csv", file.templates)
    streams = (file.site.streams | rows.streams).values()
    assert [(each.pictures, each.zones["door"].schedule, each.zones["door"].cooldown) for each in streams] == [
        (False, None, 300),
        (False, ("22:00-06:00",), 300),
        (True, ("22:00-06:00",), 300),
    ]
