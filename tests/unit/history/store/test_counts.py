import math
import random
from datetime import datetime

import pytest

from dualplane.history.store.counts.edges import edges
from dualplane.history.store.counts.query import find_counts
from dualplane.history.store.periods import Period
from dualplane.history.store.uptime.spells import Coverage
from dualplane.schemas.api.history import CountQuery
from dualplane.schemas.errors import InvalidInput, TooLarge
from dualplane.schemas.local_times import local_time, time_zone
from tests.support.samples.history import DOOR, HOUR, MIDNIGHT, cross, enter, frame, leave, stream_spec

DAY = 24 * HOUR
YARD = "acme/yard"


@pytest.fixture
def site(store):
    store.note_streams({DOOR: stream_spec()}, (), "UTC", MIDNIGHT - 400 * DAY)
    return store


def counts(store, hours=(0, 3), now_s=DAY, down=None, **fields):
    """With streams that have always existed. `down` has their outages, in seconds after midnight."""
    period = {"since": MIDNIGHT + hours[0] * HOUR, "until": MIDNIGHT + hours[1] * HOUR}
    query = CountQuery(**{"streams": "acme/*", **period, **fields})
    periods = {
        name: Coverage(
            [Period(0, math.inf)], [Period(MIDNIGHT + a, MIDNIGHT + b) for a, b in (down or {}).get(name, ())]
        )
        for name in (DOOR, YARD)
    }
    with store.database.reading() as connection:
        return find_counts(connection, query, time_zone(query.timezone), MIDNIGHT + now_s, lambda *_: periods)


def columns(answer, *names):
    return [tuple(getattr(row, name) for name in names) for row in answer.rows]


def unix(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("zone", "day", "hours"),
    [
        ("Europe/Berlin", "2026-03-29", 23),
        ("Europe/Berlin", "2026-10-25", 25),
        ("Australia/Lord_Howe", "2026-10-04", 23.5),
        ("Australia/Lord_Howe", "2026-04-05", 24.5),
        ("America/Havana", "2026-03-08", 23),  # It has no midnight.
        ("America/Havana", "2026-11-01", 25),  # It has two.
        ("America/Santiago", "2026-04-04", 25),
        ("Antarctica/Troll", "2026-03-29", 22),
        ("Asia/Kathmandu", "2026-05-04", 24),
        ("-03:30", "2026-05-04", 24),
    ],
)
def test_a_day_is_as_long_as_the_clocks_make_it(zone, day, hours):
    zone = time_zone(zone)
    noon = datetime.fromisoformat(f"{day}T12:00").replace(tzinfo=zone).timestamp()
    start, end = edges(noon, noon + 1, "day", zone)
    assert end - start == hours * HOUR
    assert {str(local_time(each, zone).date()) for each in (start, end - 1)} == {day}
    hourly = edges(start, end, "hour", zone)
    assert (hourly[0], hourly[-1], len(hourly) - 1) == (start, end, math.ceil(hours))


def test_a_time_zone_that_cuts_quarter_hours_is_refused():
    with pytest.raises(InvalidInput, match="quarter hours"):
        edges(MIDNIGHT, MIDNIGHT + 1, "hour", time_zone("+02:10"))


def test_the_repeated_hour_has_two_rows_and_its_day_has_both(site):
    first, second = unix("2025-10-26T02:30+02:00") - MIDNIGHT, unix("2025-10-26T02:30+01:00") - MIDNIGHT
    site.add_results("acme", [frame(first, cross()), frame(second, cross(), cross())], MIDNIGHT)
    asked = {"hours": (first / HOUR, second / HOUR), "timezone": "Europe/Berlin", "lines": ["gate"]}
    rows = counts(site, **asked).model_dump(mode="json")["rows"]
    assert [(row["start"], row["left_to_right"]) for row in rows] == [
        ("2025-10-26T02:00:00+02:00", 1),
        ("2025-10-26T02:00:00+01:00", 2),
    ]
    assert columns(counts(site, by="day", **asked), "left_to_right", "watched_s") == [(3, 25 * HOUR)]


def test_hours_begin_at_a_quarter_past_in_utc_where_the_zone_does(site):
    site.add_results("acme", [frame(899.9, cross()), frame(900, cross("right_to_left"))], MIDNIGHT)
    found = counts(site, (0, 1), timezone="Asia/Kathmandu", lines=["gate"])
    assert columns(found, "left_to_right", "right_to_left") == [(1, 0), (0, 1)]


def test_repeats_are_not_counted_and_muted_events_are(site):
    results = [frame(10, cross(), enter()), frame(20, muted=[enter(2)])]
    for _ in range(2):
        site.add_results("acme", results, MIDNIGHT)
    assert columns(counts(site, (0, 1)), "line", "left_to_right", "zone", "entered") == [
        ("gate", 1, None, None),
        (None, None, "hall", 2),
    ]


def test_an_hour_that_was_not_watched_is_not_a_zero(site):
    found = counts(site, (0, 9), now_s=2.5 * HOUR, down={DOOR: [(HOUR - 60, 2 * HOUR)]}, zones=["hall"])
    assert columns(found, "entered", "peak_occupancy", "watched_s", "down_s", "off_s") == [
        (0, 0, HOUR - 60, 60, 0),
        (None, None, 0, HOUR, 0),
        (0, 0, HOUR / 2, 0, 0),
    ]


def test_an_open_visit_counts_from_long_before_and_until_now(site):
    site.add_results("acme", [frame(-30 * DAY, enter()), frame(HOUR + 600, enter(2))], MIDNIGHT)
    found = counts(site, now_s=HOUR + 800, zones=["hall"])
    assert columns(found, "entered", "mean_occupancy", "peak_occupancy") == [(0, 1, 1), (1, 1.25, 2)]
    assert [(each.zone, each.objects) for each in found.occupancy] == [("hall", 2)]


def test_occupancy_is_of_the_time_that_was_watched(site):
    """One stays through the outage, and the other is found gone after it."""
    results = [frame(-60, enter(2), enter(2)), frame(2000, leave(460, 1))]
    site.add_results("acme", results, MIDNIGHT)
    found = counts(site, (0, 1), down={DOOR: [(400, 2000)]}, zones=["hall"])
    assert columns(found, "mean_occupancy", "mean_dwell_s") == [((2 * 400 + 1600) / 2000, 460)]


def test_a_lost_event_misleads_only_until_the_next(site):
    site.add_results("acme", [frame(0, enter()), frame(HOUR, enter()), frame(HOUR + 360, leave(360))], MIDNIGHT)
    assert columns(counts(site, zones=["hall"]), "mean_occupancy") == [(1,), (0.1,), (0,)]


def test_events_that_give_no_occupancy_are_added_up(site):
    results = [frame(-DAY, enter(None)), frame(-HOUR, enter(None)), frame(HOUR / 2, leave(9, None))]
    site.add_results("acme", results, MIDNIGHT)
    found = counts(site, (0, 2), zones=["hall"])
    assert columns(found, "mean_occupancy", "peak_occupancy") == [(1.5, 2), (1, 1)]
    assert found.occupancy[0].objects == 1


@pytest.mark.parametrize("seed", range(3))
def test_a_zones_figures_are_those_of_its_visits_in_any_order_of_arrival(site, seed):
    rng = random.Random(seed)
    starts = [rng.uniform(-3, 12) * HOUR for _ in range(40)]
    visits = [(start, start + rng.expovariate(1 / 1500), rng.choice(["person", "car"])) for start in starts]

    def inside(at_s, among):
        return sum(start <= at_s < end for start, end, _ in among)

    happened = [(start, enter(inside(start, visits), label=label)) for start, _, label in visits]
    happened += [(end, leave(end - start, inside(end, visits), label=label)) for start, end, label in visits]
    results = [frame(at_s, event) for at_s, event in sorted(happened, key=lambda each: each[0]) if at_s < 10 * HOUR]
    rng.shuffle(results)
    for start in range(0, len(results), 7):
        site.add_results("acme", results[start : start + 7], MIDNIGHT)

    for labels in ((), ("car",), ("car", "person")):
        chosen = [each for each in visits if not labels or each[2] in labels]
        found = counts(site, (0, 10), zones=["hall"], labels=labels)
        assert found.occupancy[0].objects == inside(10 * HOUR, visits)
        assert sum(row.peak_occupancy is None for row in found.rows) <= (5 if labels == ("car",) else 0)
        for hour, row in enumerate(found.rows):
            since, until = hour * HOUR, (hour + 1) * HOUR
            entries = [start for start, _, _ in chosen if since <= start < until]
            dwells = [end - start for start, end, _ in chosen if since <= end < until]
            occupied_s = sum(max(min(end, until) - max(start, since), 0) for start, end, _ in chosen)
            assert (row.entered, row.left) == (len(entries), len(dwells))
            assert row.mean_occupancy == pytest.approx(occupied_s / HOUR, abs=1e-4)
            assert row.peak_occupancy in (None, max(inside(at_s, chosen) for at_s in (since, *entries)))
            assert row.longest_dwell_s == max(dwells, default=None)
            assert row.mean_dwell_s == (pytest.approx(sum(dwells) / len(dwells), abs=0.01) if dwells else None)


def test_present_occupancy_survives_a_clock_that_was_wrong(site):
    for run, at_s, objects in (("r1", 9e8, 5), ("r1", 0, 4), ("r2", -9e8, 3), ("r3", 60, 2)):
        site.add_results("acme", [frame(at_s, enter(objects), run=run)], MIDNIGHT)
        assert site.totals().occupancy[0].objects == objects
    site.add_results("acme", [frame(59, leave(1), run="r2")], MIDNIGHT)
    assert site.totals().occupancy[0].objects == 2


def test_a_zone_is_off_before_it_exists_outside_its_schedule_and_after_its_end(store):
    store.note_streams({DOOR: stream_spec(lines=())}, (), "Europe/Berlin", MIDNIGHT + 1.5 * HOUR)
    scheduled = {DOOR: stream_spec(lines=(), schedule="05:10-02:00")}
    store.note_streams({DOOR: stream_spec(lines=())}, (), "Europe/Berlin", MIDNIGHT + 2 * HOUR - 45)
    for hour in (2, 3.5):
        store.note_streams(scheduled, (), "Europe/Berlin", MIDNIGHT + hour * HOUR)
    store.note_streams({}, (), "UTC", MIDNIGHT + 5 * HOUR - 45)  # The cluster has lost its state.
    store.note_streams({}, [DOOR], "UTC", MIDNIGHT + 5 * HOUR)
    found = counts(store, (0, 6), down={DOOR: [(2 * HOUR, 3.5 * HOUR)]})
    assert columns(found, "entered", "off_s", "down_s") == [
        (None, HOUR, 0),
        (0, HOUR / 2, 0),
        (None, HOUR, 0),
        (0, 600, 1200),
        (0, 0, 0),
        (None, HOUR, 0),
    ]
    assert found.occupancy == counts(store, (6, 9)).rows == []


def test_a_line_that_was_made_while_the_history_was_down_counts_from_its_first_event(store):
    store.note_streams({DOOR: stream_spec(zones=())}, (), "UTC", MIDNIGHT + 3 * HOUR)
    store.add_results("acme", [frame(HOUR + 5, cross())], MIDNIGHT + 3 * HOUR)
    assert columns(counts(store), "left_to_right", "off_s") == [(None, HOUR), (1, 0), (0, 0)]


def test_a_total_adds_up_the_zones_of_one_name(site):
    site.note_streams(dict.fromkeys((DOOR, YARD, "other/door"), stream_spec()), (), "UTC", MIDNIGHT)
    results = [frame(0, enter()), frame(1800, leave(1800)), frame(0, enter(), cross(), stream=YARD)]
    site.add_results("acme", [*results, frame(900, leave(900), stream=YARD), frame(HOUR, enter())], MIDNIGHT)
    site.add_results("other", [frame(0, enter(), stream="other/door")], MIDNIGHT)
    found = counts(site, total=True, zones=["hall"], down={YARD: [(HOUR, DAY)], DOOR: [(2 * HOUR, DAY)]})
    assert columns(found, "stream", "entered", "mean_occupancy", "peak_occupancy", "mean_dwell_s", "down_s") == [
        (None, 2, 0.75, None, 1350, 0),
        (None, 1, 1, 1, None, HOUR),
        (None, None, None, None, None, 2 * HOUR),
    ]


def test_too_many_rows_are_refused_with_the_ways_out(site):
    for since in (0, MIDNIGHT - 30_000 * HOUR):
        with pytest.raises(TooLarge, match="ask for a shorter period, for days, for the total or for fewer streams"):
            counts(site, since=since)


def test_a_period_that_has_not_begun_has_no_rows(site):
    assert counts(site, (2, 9), now_s=HOUR).rows == counts(site, since=1e300, until=-1e300).rows == []
    assert len(counts(site, until=1e300, now_s=HOUR, lines=["gate"]).rows) == 2


def test_a_line_that_was_removed_while_the_history_was_down_has_no_zeros_afterwards(store):
    for at_s in (0, HOUR):
        store.note_streams({DOOR: stream_spec(zones=())}, (), "UTC", MIDNIGHT + at_s)
    store.note_streams({DOOR: stream_spec(zones=(), lines=())}, (), "UTC", MIDNIGHT + 4 * HOUR)
    store.add_results("acme", [frame(HOUR + 5, cross())], MIDNIGHT + 4 * HOUR)
    assert columns(counts(store, (0, 4)), "left_to_right") == [(0,), (1,), (None,), (None,)]


@pytest.mark.parametrize("labels", [(), ("person",)])
def test_a_stream_that_is_made_again_starts_with_empty_zones(site, labels):
    """Nobody tells of the end of a deleted stream's visits."""
    site.add_results("acme", [frame(0, enter())], MIDNIGHT)
    site.note_streams({DOOR: stream_spec()}, (), "UTC", MIDNIGHT + HOUR - 30)
    site.note_streams({}, [DOOR], "UTC", MIDNIGHT + HOUR)
    site.note_streams({DOOR: stream_spec()}, (), "UTC", MIDNIGHT + HOUR + 60)
    found = counts(site, zones=["hall"], labels=labels)
    assert columns(found, "mean_occupancy", "left") == [(1, 0), (0, 0), (0, 0)]
    assert found.occupancy[0].objects == 0


def test_a_page_has_some_of_the_zones_and_lines_whole(site):
    site.note_streams({YARD: stream_spec()}, (), "UTC", MIDNIGHT - DAY)
    whole = counts(site)
    pages = [counts(site, offset=offset, limit=1) for offset in range(whole.regions + 1)]
    assert [len(page.rows) for page in pages] == [3] * whole.regions + [0]
    assert {page.regions for page in pages} == {len(whole.rows) // 3}
    assert {row for page in pages for row in page.rows} == set(whole.rows)
