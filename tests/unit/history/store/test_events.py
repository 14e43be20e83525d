import random

import pytest

from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.names import matches
from dualplane.schemas.wire.results import Event, with_event_ids
from tests.support.samples.history import DOOR, MIDNIGHT, all_events, cross, enter, frame, leave, picture


def pages(store, **fields):
    cursor = None
    while True:
        page = store.events(all_events(cursor=cursor, **fields))
        yield page.events
        if not (cursor := page.next):
            return


def test_an_event_comes_back_whole_with_its_frame(store):
    event = leave(4.5, id="e1", track_id=7, box=(1.5, 2, 30, 40), picture="f" * 32, reason="gone")
    store.add_results("acme", [frame(60.25, event, seq=9, width=640, height=360)], MIDNIGHT)
    [stored] = store.events(all_events(timezone="Europe/Berlin")).events
    assert stored.model_dump(mode="json") == event.model_dump(mode="json") | {
        "stream": DOOR,
        "run": "r1",
        "seq": 9,
        "captured_at": MIDNIGHT + 60.25,
        "time": "2026-05-04T02:01:00.250000+02:00",
        "width": 640,
        "height": 360,
        "muted": False,
    }


def test_an_event_is_stored_once_however_often_it_comes(store):
    first, second = frame(1, enter(), cross()), frame(2, leave(1))
    assert store.add_results("acme", [first, first], MIDNIGHT) == 2
    assert store.add_results("acme", [with_event_ids(first), second], MIDNIGHT + 9) == 1
    assert [each.type for each in store.events(all_events(order="oldest")).events] == ["enter", "cross", "leave"]


def test_an_event_has_its_own_time_or_its_results_or_that_of_storing(store):
    results = [frame(50, cross(seq=3, captured_at=MIDNIGHT + 1), seq=8), frame(0, cross(), seq=9, captured_at=None)]
    store.add_results("acme", results, MIDNIGHT + 77)
    found = store.events(all_events(order="oldest")).events
    assert [(each.seq, each.captured_at - MIDNIGHT) for each in found] == [(3, 1), (9, 77)]


def test_muted_events_show_only_if_asked_for(store):
    store.add_results("acme", [frame(1, cross(), muted=[enter()])], MIDNIGHT)
    assert [each.type for each in store.events(all_events()).events] == ["cross"]
    assert [each.muted for each in store.events(all_events(muted=True)).events] == [True, False]


def test_no_odd_value_keeps_the_others_from_being_stored(store):
    odd = [
        frame(1, enter(label="a\0b", zone="z\0", reason="\0", id="i\0d")),
        frame(2, enter(label="".join(chr(0x1F000 + n * 7919 % 4000) for n in range(9000)), id="x" * 9000)),
        frame(1e300, enter(occupancy=2**64 - 1, track_id=2**64 - 1), seq=2**64 - 1, width=2**63),
        frame(-1e300, leave(1.7e308, occupancy=-5), leave(1.7e308), leave(-1), leave(5e-324), seq=-(2**63)),
        frame(3, Event(type=""), cross("upwards"), seq=2**53 + 1, run="\0"),
        frame(4, cross()),
    ]
    assert store.add_results("acme", odd, MIDNIGHT) == 10
    page = store.events(all_events(timezone="Pacific/Kiritimati"))
    assert len(page.events) == 10
    assert {2**64 - 1, 2**53 + 1} < {each.seq for each in page.model_validate_json(page.model_dump_json()).events}
    assert len(store.events(all_events(labels=["a\0b"], zones=["z\0"], id="i\0d")).events) == 1


def test_a_tenant_reaches_nothing_of_another(store):
    store.add_results("acme", [frame(1, cross(id="same")), frame(2, cross(), stream="acme2/door")], MIDNIGHT)
    store.add_results("acme2", [frame(3, enter(id="same"), stream="acme2/door")], MIDNIGHT)
    store.add_pictures("acme", [picture(1), picture(1, 5)], MIDNIGHT)
    assert [each.type for each in store.events(all_events("acme2/*")).events] == ["enter"]
    assert [each.type for each in store.events(all_events("acme/*", id="same")).events] == ["cross"]
    assert len(store.events(all_events("*/*")).events) == 2
    assert store.picture("acme", picture(1).id) == picture(1).image
    assert store.picture("acme2", picture(1).id) is None


def test_patterns_match_as_they_do_everywhere(store):
    names = ["a/cam_1", "a/camx1", "a/Cam_1", "a/50%", "a/50 x", "a/it's!", "a/b\\c", "a/Entrée", "a.b/cam_1", "A/c"]
    for name in names:
        store.add_results(name.partition("/")[0], [frame(1, cross(), stream=name)], MIDNIGHT)
    patterns = ["a/cam_*", "*/cam_1", "a/*%", "a/*'s!*", "a/b\\*", "a/*é*", "a/*É*", "a/**1", "a/*", "*/*", "a/50%"]
    for pattern in [*patterns, "a/' OR 1=1 --*", "a/\0*"]:
        found = {each.stream for each in store.events(all_events(pattern)).events}
        assert found == {name for name in names if matches(pattern, name)}, pattern


@pytest.mark.parametrize("order", ["newest", "oldest"])
def test_pages_give_each_matching_event_once_and_in_order(store, order):
    rng = random.Random(1)
    kinds = [enter(), enter(zone="yard", label="car"), leave(2), cross(), cross(line="exit", label="car")]
    results = [
        with_event_ids(frame(rng.randrange(40), rng.choice(kinds), stream=f"acme/cam-{int(rng.expovariate(0.4))}"))
        for _ in range(150)
    ]
    store.add_results("acme", results, MIDNIGHT)
    in_order = sorted(results, key=lambda each: each.captured_at)[:: -1 if order == "newest" else 1]
    cases = [
        ({}, lambda result, event: True),
        ({"streams": "acme/cam-0"}, lambda result, event: result.stream == "acme/cam-0"),
        ({"types": ["enter"], "labels": ["car"]}, lambda result, event: event.zone == "yard"),
        ({"zones": ["yard"], "lines": ["gate"]}, lambda result, event: event.zone == "yard" or event.line == "gate"),
        ({"since": MIDNIGHT + 5, "until": MIDNIGHT + 9}, lambda result, event: 5 <= result.captured_at - MIDNIGHT < 9),
    ]
    for fields, is_wanted in cases:
        for limit in (7, 50):
            found = [each.id for page in pages(store, order=order, limit=limit, **fields) for each in page]
            assert found == [each.events[0].id for each in in_order if is_wanted(each, each.events[0])], fields


def test_new_events_do_not_shift_the_pages(store):
    store.add_results("acme", [frame(n, cross(), seq=n) for n in range(4)], MIDNIGHT)
    seen = []
    for page in pages(store, limit=2):
        seen.append([each.seq for each in page])
        store.add_results("acme", [frame(9, cross(), seq=9 + len(seen))], MIDNIGHT)
    assert seen == [[3, 2], [1, 0]]


def test_a_bad_cursor_or_time_zone_is_a_clear_error(store):
    store.add_results("acme", [frame(1, cross(), cross())], MIDNIGHT)
    good = store.events(all_events(limit=1)).next
    for cursor in ("x", "é", good[:-3], good + "AAAA", "_" * len(good)):
        with pytest.raises(InvalidInput, match="pass the `next` of the page before"):
            store.events(all_events(cursor=cursor))
    with pytest.raises(InvalidInput, match="other order"):
        store.events(all_events(cursor=good, order="oldest"))
    with pytest.raises(InvalidInput, match="not a known time zone"):
        store.events(all_events(timezone="Mars/Olympus"))
