"""The site's time zone: how `apply` sets it, and how it reaches a running stream."""

import itertools
from datetime import datetime

import pytest

from dualplane.schemas.errors import InvalidInput, Refused
from tests.support.samples.models import square_jpeg
from tests.support.sites import BASE, apply
from tests.support.waiting import eventually, take

BERLIN = "timezone: Europe/Berlin\n"
CAMERA = """\
version: 1
models: {squares: {source: squares.onnx}}
streams:
  cam:
    model: squares
    delivery: lossless
    zones:
      dock:
        points: [[0.5, 0], [1, 0], [1, 1], [0.5, 1]]
        schedule: 22:00-06:00
"""
OUTPUT = "version: 1\noutputs: {alarm: {url: 'http://alarm.invalid/in', schedule: sat}}\n"
NO_TIMEZONE = "has a schedule, and the site has no time zone; add a line such as `timezone: Europe/Berlin`"


async def test_a_file_without_the_time_zone_leaves_it_alone_and_no_schedule_is_ever_without_one(local, folder, http):
    async def changes(text, **options):
        applied = await apply(local, folder, text, **options)
        return [f"{each.action} {each.name}" for each in applied.changes if each.kind == "timezone"], applied

    for text, line in ((CAMERA, 10), (OUTPUT, 2)):
        with pytest.raises(InvalidInput, match=rf"site\.yaml:{line}: .* {NO_TIMEZONE}"):
            await apply(local, folder, text, dry_run=True)
    await apply(local, folder, CAMERA.replace("schedule: 22:00-06:00", ""))
    night = {"name": "night", "points": [[0, 0], [1, 0], [1, 1]], "schedule": "sat"}
    refused = await http.post("/dashboard/api/cameras/default/cam/zones", json=night)
    assert NO_TIMEZONE in refused.text

    for dry_run in (True, False):
        assert (await changes(BASE + BERLIN, dry_run=dry_run))[0] == ["add Europe/Berlin"]
    changed, applied = await changes(CAMERA)
    assert (changed, "timezone Europe/Berlin" in applied.not_pruned) == ([], True)
    for dry_run in (True, False):
        with pytest.raises(Refused, match="cannot be pruned while the zone dock of default/cam has a schedule"):
            await apply(local, folder, CAMERA, prune=True, dry_run=dry_run)
    changed, applied = await changes(BASE + "timezone: asia/tokyo")
    assert changed == ["change Asia/Tokyo"]
    assert applied.notes[0].startswith("Asia/Tokyo takes the place of Europe/Berlin")
    assert (await changes(BASE, prune=True))[0] == ["remove Asia/Tokyo"]


async def test_a_new_time_zone_reaches_a_running_stream_and_ends_no_visit(local, folder, cluster):
    times = itertools.count(datetime.fromisoformat("2026-01-05 22:00+01:00").timestamp(), 0.25)

    async def next_frames_events():
        await stream.send(square_jpeg(64, 32), captured_at=next(times))
        return [(each.type, each.zone) for each in (await take(results, 1))[0].events]

    later = "      later: {points: [[0, 0], [1, 0], [1, 1], [0, 1]], schedule: 23:00-06:00}\n"
    await apply(local, folder, CAMERA + later + BERLIN)
    async with cluster.subscribe("cam") as results, cluster.publish("cam") as stream:
        assert await eventually(next_frames_events) == [("enter", "dock")]
        await apply(local, folder, "version: 1\ntimezone: Europe/Athens")
        assert await eventually(next_frames_events) == [("enter", "later")]
        await apply(local, folder, "version: 1\ntimezone: Europe/London")
        assert await eventually(next_frames_events) == [("leave", "dock"), ("leave", "later")]
