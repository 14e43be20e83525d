"""What an output's filters select, and what its schedule and cool-down hold back."""

import json
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from pydantic import ValidationError

from dualplane.outputs.holds import hold_of, to_remember
from dualplane.outputs.sink import messages_in
from dualplane.schemas.codec import decode, encode
from dualplane.schemas.records.cluster import OutputRecord
from dualplane.schemas.site.outputs import OutputSpec
from dualplane.schemas.wire.queues import selection_queue
from dualplane.schemas.wire.results import Event, ResultBatch
from tests.support.services.outputs import event, result

BERLIN = ZoneInfo("Europe/Berlin")
EVENTS = {
    "person": event(),
    "cat": event(label="cat"),
    "porch": event(zone="porch"),
    "gate": event("cross", zone=None, line="gate"),
    "road": event("cross", zone=None, line="road", label="car"),
    "camera": Event(type="camera", state="silent"),
}


def selection(**keys):
    record = OutputRecord(name="shop/hook", pattern="shop/*", spec=OutputSpec(url="http://a", **keys), queue_number=0)
    return decode(encode(record), OutputRecord).selection


def at(clock):
    return datetime.fromisoformat(f"2026-07-01 {clock}").replace(tzinfo=BERLIN).timestamp()


def camera(state):
    return Event(type="camera", state=state)


def fates(chosen, *results):
    last_sent, found = {}, []
    for message in messages_in(encode(ResultBatch(outcomes=results)), chosen):
        found.append(hold_of(message, chosen, BERLIN, last_sent) or "sent")
        if found[-1] == "sent":
            last_sent |= to_remember(message, chosen, BERLIN, last_sent)
    return found


@pytest.mark.parametrize("send", ["events", "results"])
@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        ({}, "person cat porch gate road camera"),
        ({"zones": ["dock"]}, "person cat"),
        ({"lines": ["gate"]}, "gate"),
        ({"zones": ["porch"], "lines": ["road"]}, "porch road"),
        ({"labels": ["person"]}, "person porch gate"),
        ({"zones": ["dock"], "labels": ["cat"]}, "cat"),
        ({"zones": ["porch"], "labels": ["person"], "events": ["enter", "camera"]}, "porch camera"),
        ({"zones": ["porch"], "events": ["enter", "cross"]}, "porch gate road"),
    ],
)
def test_filters_select(send, keys, wanted):
    batch = ResultBatch(outcomes=[result(0, each, stream=f"shop/{name}") for name, each in EVENTS.items()])
    sent = messages_in(encode(batch), selection(send=send, **keys))
    assert [each.stream.removeprefix("shop/") for each in sent] == wanted.split()


def test_muted_events_are_never_sent():
    batch = encode(ResultBatch(outcomes=[result(0, muted=[event()])]))
    assert messages_in(batch, selection()) == messages_in(batch, selection(send="results", zones=["dock"])) == []
    [whole] = messages_in(batch, selection(send="results"))
    assert "muted" not in json.loads(whole.body)


def test_each_selection_has_its_own_queue_and_the_released_ones_keep_their_names():
    more = [{"zones": ["a"]}, {"lines": ["a"]}, {"labels": ["a"]}, {"schedule": "sat"}, {"cooldown": 5}]
    names = [selection_queue("shop/hook", selection(**keys)).name for keys in [{}, *more]]
    assert len(set(names)) == len(names)
    assert names[0] == "backlog.hook.5d7b317f-0.1"
    assert selection(zones=["a", "b"], picture="inline") == selection(zones=["b", "a", "b"])


def test_a_schedule_goes_by_the_events_own_time_in_the_sites_zone():
    results = [result(0, "enter", at=at(clock)) for clock in ("05:59", "06:00", "21:59", "22:00")]
    results += [result(1, event(captured_at=at("05:59")), at=at("06:01")), result(2, "enter", at=None)]
    night = selection(schedule="22:00-06:00")
    assert fates(night, *results) == ["sent", "off_schedule", "off_schedule", "sent", "sent", "sent"]
    every_result = selection(schedule="22:00-06:00", send="results")
    assert fates(every_result, result(0, at=at("05:00")), result(1, at=at("07:00"))) == ["sent", "off_schedule"]


def test_a_cool_down_is_for_one_stream_place_and_type_and_what_it_holds_does_not_prolong_it():
    minute = selection(cooldown="1m")
    times = [result(0, "enter", at=second) for second in (0, 59, 60, 119)]
    assert fates(minute, *times) == ["sent", "in_cooldown", "sent", "in_cooldown"]
    others = [result(0, "enter", "leave", event(zone="porch")), result(0, "enter", stream="shop/back")]
    assert fates(minute, *others) == ["sent"] * 4


def test_a_time_far_ahead_does_not_silence_what_follows():
    assert fates(selection(cooldown=60), result(0, "enter", at=4e9), result(1, "enter", at=100)) == ["sent", "sent"]


def test_an_event_that_only_comes_along_in_a_result_prolongs_no_cool_down():
    results = [result(0, "enter", at=0), result(1, "enter", "leave", at=50), result(2, "enter", at=61)]
    chosen = selection(send="results", zones=["dock"], cooldown=60)
    assert fates(chosen, *results, result(3, "enter", "leave", at=62)) == ["sent", "sent", "sent", "in_cooldown"]


def test_whoever_hears_that_a_camera_is_down_hears_that_it_is_back():
    changes = {"05:56": "silent", "05:57": "online", "05:58": "silent", "06:10": "online", "07:00": "silent"}
    results = [result(0, camera(state), at=at(clock)) for clock, state in changes.items()]
    assert fates(selection(schedule="22:00-06:00", cooldown="1h"), *results) == ["sent"] * 4 + ["off_schedule"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"events": ["cross"], "zones": ["a"]}, "add enter to events, or remove zones"),
        ({"events": ["enter"], "lines": ["a"]}, "add cross to events"),
        ({"events": ["camera"], "labels": ["a"]}, "remove labels"),
        ({"events": ["camera"], "cooldown": 5}, "remove cooldown"),
        ({"send": "results", "cooldown": 5}, "add events"),
        ({"picture_topic": "jpeg"}, "only MQTT"),
        ({"url": "mqtt://a", "picture_topic": "dualplane/jpeg"}, "such as dualplane-pictures"),
    ],
)
def test_keys_that_could_not_work_are_refused(keys, words):
    with pytest.raises(ValidationError, match=words):
        OutputSpec(**{"url": "http://a"} | keys)
