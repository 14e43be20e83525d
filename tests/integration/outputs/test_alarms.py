"""Filters, schedules, cool-downs and pictures, from a site file to the endpoint."""

import base64
import logging
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from dualplane.runtime.http.history import HistoryClient
from tests.support.brokers.mosquitto import PASSWORD, running_mosquitto
from tests.support.services.outputs import event, hook
from tests.support.waiting import eventually, take

PICTURE = "c" * 32
JPEG = b"\xff\xd8 a picture"


@pytest.fixture
def _history(monkeypatch):
    async def picture(_client, tenant, picture, *, wait_s):
        assert (tenant, picture) == ("shop", PICTURE)
        return JPEG

    monkeypatch.setattr(HistoryClient, "picture", picture)


def in_tokyo(clock):
    return datetime.fromisoformat(f"2026-07-01 {clock}").replace(tzinfo=ZoneInfo("Asia/Tokyo")).timestamp()


async def test_a_backlog_is_judged_by_its_own_times_and_by_the_settings_that_it_met(real_site, receiver):
    site, receiver.usual = real_site, "503 Busy"
    await site.apply("timezone: Asia/Tokyo\n" + hook(receiver, "schedule: '22:00-06:00', cooldown: 1m, zones: [dock]"))
    for seq, clock in enumerate(["05:58:00", "05:58:30", "05:59:00", "06:00:30"]):
        await site.emit(seq, "enter", event(zone="porch"), at=in_tokyo(clock))
    await site.apply("timezone: Asia/Tokyo\n" + hook(receiver, "schedule: '09:00-17:00', zones: [porch]"))
    await site.emit(4, "enter", event(zone="porch"), at=in_tokyo("12:00:00"))
    await eventually(lambda: len(receiver.requests) > 1)
    await site.restart()
    failed, receiver.usual = len(receiver.requests), "200 OK"
    await site.reaches(sent=3, in_cooldown=1, off_schedule=1)
    assert [(body["seq"], body["zone"]) for body in receiver.bodies[failed:]] == [
        (0, "dock"),
        (2, "dock"),
        (4, "porch"),
    ]
    listed = (await site.listed())["shop/hook"]
    assert (listed["in_cooldown"], listed["off_schedule"], listed["problems"]) == (1, 1, [])


async def test_a_cool_down_begins_with_an_alarm_that_arrived_and_outlives_the_service(site, receiver):
    await site.apply(hook(receiver, "cooldown: 1m"))
    receiver.replies = ["400 No"] * 3
    for seq in (1, 2):
        await site.emit(seq, "enter", at=100 + seq)
    await site.reaches(rejected=1, kept=1, sent=1)
    await site.restart()
    for seq in (2, 3, 3, 62):  # A repeat is neither sent nor counted again.
        await site.emit(seq, "enter", at=100 + seq)
    await site.reaches(rejected=1, kept=1, sent=2, in_cooldown=1)
    assert receiver.seqs == [1, 1, 1, 2, 62]


@pytest.mark.usefixtures("_history")
async def test_a_rejected_alarm_is_kept_without_its_link_and_gets_one_when_it_is_resent(site, receiver, caplog):
    caplog.set_level(logging.DEBUG, "dualplane")
    await site.apply(hook(receiver, "picture: inline"))
    receiver.usual = "400 No"
    await site.emit(1, event(picture=PICTURE))
    await site.reaches(rejected=1, kept=1)
    [kept] = (await site.ask("GET", "outputs/shop/hook/rejected")).json()["messages"]
    assert [name for name in kept["body"] if name.startswith("picture")] == ["picture"]

    receiver.usual = "200 OK"
    assert (await site.ask("POST", "outputs/shop/hook/rejected/resend")).json()["sent"] == 1
    body = receiver.bodies[-1]
    assert (base64.b64decode(body["picture_jpeg"]), body["picture_url"].endswith(f"/{PICTURE}.jpg")) == (JPEG, True)
    assert "picture-links" not in caplog.text

    await site.apply(hook(receiver, "picture: none"))
    await site.restart()
    await site.emit(2, event(picture=PICTURE))
    await site.reaches(rejected=1, sent=2)
    assert [name for name in receiver.bodies[-1] if name.startswith("picture")] == ["picture"]


@pytest.mark.brokers
@pytest.mark.usefixtures("_history")
async def test_mqtt_gets_a_bare_jpeg_first_and_the_event_even_if_that_is_refused(site, tmp_path, monkeypatch):
    with running_mosquitto(tmp_path) as mosquitto:
        login = f"url: 'mqtt://127.0.0.1:{mosquitto.port}', username: me, password: '{PASSWORD}'"
        await site.apply(f"outputs:\n  shop/bus: {{{login}, topic: site/a, picture_topic: site/jpeg}}")
        async with mosquitto.reader() as messages:
            await site.emit(1, event(picture=PICTURE))
            first, second = await take(messages, 2)
            assert (first.topic.value, first.payload) == ("site/jpeg/shop/door", JPEG)
            assert (second.topic.value, b"picture_jpeg" in second.payload) == ("site/a/shop/door/enter", False)

            monkeypatch.setitem(globals(), "JPEG", bytes(100_000))
            await site.emit(2, event(picture=PICTURE))
            await site.reaches(sent=2)
        assert "the endpoint refuses the JPEG" in await site.problems()


async def test_a_filter_that_matches_nothing_is_told_at_apply_and_in_the_status(whole_site, receiver):
    def site_file(filters):
        zones = "{dock: {points: [[0, 0], [1, 0], [1, 1]]}}"
        streams = f"streams: {{shop/door: {{model: squares, zones: {zones}}}}}"
        return f"models: {{squares: {{source: squares.onnx}}}}\n{streams}\n{hook(receiver, filters)}"

    applied = await whole_site.apply(site_file("zones: [dok], lines: [gate], labels: [dragon]"))
    zone, line, label = (note for note in applied.notes if note.startswith("warning: output shop/hook: "))
    assert (zone.endswith("did you mean 'dock'?"), "line 'gate'" in line, "label 'dragon'" in label) == (True,) * 3
    assert "has the zone 'dok'" in await whole_site.problems(await whole_site.token("admin", "shop"))
    assert not any("warning" in note for note in (await whole_site.apply(site_file("zones: [dock]"))).notes)
    assert not await whole_site.problems()
