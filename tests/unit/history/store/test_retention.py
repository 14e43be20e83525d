import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import func, select

from dualplane.history.store.retention.limits import UNSEEN_DISK_BYTES, DiskRoom, SizeLimit, Sizes, excess, limits_of
from dualplane.history.store.tables import metadata
from dualplane.schemas.api.history import CountQuery
from dualplane.schemas.limits import MIB
from dualplane.schemas.site.spec import Retention
from tests.support.samples.history import DOOR, HOUR, MIDNIGHT, all_events, cross, enter, frame, picture, stream_spec

DAY = 24 * HOUR
GIB = 1024 * MIB


def trim(store, now_s=0.0, **retention):
    for _ in range(100):
        if not store.trim({"acme": Retention(**retention)} if retention else {}, MIDNIGHT + now_s):
            return
    pytest.fail("the trimming never ends")


def crossings(store):
    query = CountQuery(streams="acme/*", since=MIDNIGHT, until=MIDNIGHT + 90 * DAY, by="day", lines=["gate"])
    return sum(row.left_to_right or 0 for row in store.counts(query, query.until).rows)


def rows_by_table(store):
    with store.database.reading() as connection:
        found = {
            name: connection.scalar(select(func.count()).select_from(each)) for name, each in metadata.tables.items()
        }
    return {name: rows for name, rows in found.items() if rows}


def add_alarm(store, number, stored_s=0.0, at_s=None, size_bytes=100, stream=DOOR):
    tenant, shot = stream.partition("/")[0], picture(number, size_bytes)
    store.add_pictures(tenant, [shot], MIDNIGHT + stored_s)
    result = frame(stored_s if at_s is None else at_s, cross(picture=shot.id), seq=number, stream=stream)
    store.add_results(tenant, [result], MIDNIGHT + stored_s)


def test_pictures_events_and_counts_go_at_their_own_ages(store):
    add_alarm(store, 1)
    add_alarm(store, 2, stored_s=30 * DAY)
    trim(store, 31 * DAY)
    assert [each.picture for each in store.events(all_events()).events] == [picture(2).id, None]
    assert store.picture("acme", picture(1).id) is None
    trim(store, 91 * DAY)
    assert ([each.seq for each in store.events(all_events()).events], crossings(store)) == ([2], 2)
    trim(store, 5 * 366 * DAY + HOUR)
    assert crossings(store) == 1


def test_an_event_keeps_the_id_of_a_picture_that_may_be_on_its_way(store):
    add_alarm(store, 1)
    store.add_results("acme", [frame(DAY, cross(picture=picture(2).id))], MIDNIGHT + DAY)
    trim(store, DAY, pictures="1h")
    assert [each.picture for each in store.events(all_events()).events] == [picture(2).id, None]


def test_a_cameras_wrong_clock_neither_loses_an_event_nor_keeps_it_for_ever(store):
    add_alarm(store, 1, at_s=-1e9)
    add_alarm(store, 2, at_s=1e10)
    trim(store, 29 * DAY, events="30d", counts="30d")
    assert [each.picture for each in store.events(all_events()).events] == [picture(2).id, picture(1).id]
    trim(store, 31 * DAY)
    assert rows_by_table(store).keys() == {"tenants", "trimmed_events"}


def test_an_event_that_comes_again_after_it_was_trimmed_is_not_counted_again(store):
    store.note_streams({DOOR: stream_spec()}, (), "UTC", MIDNIGHT)
    add_alarm(store, 1)
    trim(store, 40 * DAY, events="1h")
    add_alarm(store, 1, stored_s=40 * DAY, at_s=0)
    assert (store.events(all_events()).events, crossings(store)) == ([], 1)
    assert [each.events for each in store.totals().events] == [1]


def test_totals_count_muted_events_too_and_outlive_the_counts(store):
    store.note_streams({DOOR: stream_spec()}, (), "UTC", MIDNIGHT)
    store.add_results("acme", [frame(0, cross(), enter(), muted=[enter(2)])], MIDNIGHT)
    trim(store, DAY, events="1h", counts="1h")
    totals = store.totals()
    assert totals.events == [
        ("acme", DOOR, "", "gate", "cross", "left_to_right", "person", 1),
        ("acme", DOOR, "hall", "", "enter", "", "person", 2),
    ]
    assert [(each.stream, each.zone, each.objects) for each in totals.occupancy] == [(DOOR, "hall", 2)]


def test_by_bytes_old_pictures_go_then_old_events_and_the_counts_stay(store):
    add_alarm(store, 1000, size_bytes=2 * MIB, stream="other/door")
    for number in range(30):
        add_alarm(store, number, size_bytes=50_000)
    trim(store, max_size="1MiB")
    has_picture = [bool(each.picture) for each in store.events(all_events()).events]
    assert has_picture == [True] * 19 + [False] * 11

    store.add_results("acme", [frame(60, *[cross()] * 100) for _ in range(50)], MIDNIGHT)
    trim(store)
    usage = store.usage()["acme"]
    assert 0.95 * MIB < usage.size_bytes <= usage.limit_bytes == MIB
    assert (usage.sizes.ids, crossings(store)) == (2000 * 200, 5030)
    assert store.events(all_events(order="oldest", limit=1)).events[0].captured_at == MIDNIGHT + 60
    assert store.picture("acme", picture(29).id)
    assert store.picture("other", picture(1000).id)


def test_counts_go_last_and_the_oldest_first(store):
    for day in range(6):
        events = [frame(day * DAY + n * 900, *(cross(label=str(k)) for k in range(10))) for n in range(96)]
        store.add_results("acme", events, MIDNIGHT + day * DAY)
    trim(store, 6 * DAY, max_size="1MiB")
    query = CountQuery(streams=DOOR, since=MIDNIGHT, until=MIDNIGHT + 6 * DAY, by="day")
    by_day = [row.left_to_right for row in store.counts(query, query.until).rows]
    assert (by_day[:3], by_day[-1]) == ([None] * 3, 960)
    assert store.usage()["acme"].size_bytes <= MIB
    assert store.events(all_events()).events


def test_a_tenant_that_the_cluster_has_forgotten_keeps_its_retention(store):
    add_alarm(store, 1)
    trim(store, events="400d")
    trim(store, 399 * DAY)
    assert len(store.events(all_events()).events) == 1
    trim(store, 401 * DAY)
    assert store.events(all_events()).events == []


def test_a_removed_tenant_leaves_nothing_to_a_later_one_of_its_name(store):
    store.note_streams({DOOR: stream_spec()}, (), "UTC", MIDNIGHT)
    add_alarm(store, 1)
    add_alarm(store, 2)
    add_alarm(store, 3, stream="acme.2/door")
    store.remove_tenant("acme", 7)
    add_alarm(store, 2)
    store.remove_tenant("acme", 7)  # As a restarted service does.
    for _ in ("before it is cleared away", "and after"):
        assert [each.seq for each in store.events(all_events("*/*")).events] == [2, 3]
        assert (crossings(store), store.picture("acme", picture(1).id)) == (1, None)
        assert [each.events for each in store.totals().events] == [1, 1]
        trim(store)
    store.remove_tenant("acme", 8)
    store.remove_tenant("acme.2", 9)
    trim(store)
    assert rows_by_table(store) == {"removals": 3, "last_note": 1}


def test_the_bytes_that_are_counted_cover_what_the_database_takes(store):
    def size_bytes():
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        with store.database.reading() as connection:
            return connection.exec_driver_sql(
                query if store.database.file else "SELECT pg_database_size(current_database())"
            ).scalar()

    rng, empty = random.Random(0), size_bytes()
    results = [frame(n * 900, enter(track_id=n, box=(1.5, 2.5, 3.5, 4.5)), width=640, height=360) for n in range(3000)]
    store.add_results("acme", results, MIDNIGHT)
    shots = [picture(n).model_copy(update={"image": rng.randbytes(rng.randrange(60_000))}) for n in range(60)]
    store.add_pictures("acme", shots, MIDNIGHT)
    assert 0.7 < (size_bytes() - empty) / store.usage()["acme"].size_bytes <= 1.03


def test_a_tenant_may_use_what_others_leave_and_can_always_have_an_equal_part():
    def limits(**used):
        return {each.present_bytes for each in limits_of(used, dict.fromkeys(used), None).values()}

    assert limits(a=9 * GIB, b=GIB, c=0) == {UNSEEN_DISK_BYTES - GIB}
    assert limits(a=9 * GIB, b=3 * GIB) == {UNSEEN_DISK_BYTES // 2}


@given(
    used=st.lists(st.integers(0, 100 * GIB), min_size=1, max_size=40),
    total=st.integers(200 * MIB, 4000 * GIB),
    others_share=st.floats(0, 1),
    max_size=st.none() | st.just(10_000 * GIB),
)
def test_no_number_of_tenants_fills_a_disk(used, total, others_share, max_size):
    available = int(total * (1 - others_share))
    own = min(sum(used), available)
    by_name = {str(n): size for n, size in enumerate(used)}
    limits = limits_of(by_name, dict.fromkeys(by_name, max_size), DiskRoom(total, available - own, own))
    kept = sum(min(size, limits[name].present_bytes) for name, size in by_name.items())
    assert kept <= max(available - total // 25 if max_size else min(total // 4, available // 2), total // 50)


def test_a_disk_that_others_fill_costs_pictures_and_events_but_no_counts():
    sizes = Sizes(pictures=9 * GIB, events=5 * GIB, counts=3 * GIB)
    limit = limits_of({"a": sum(sizes)}, {"a": None}, DiskRoom(100 * GIB, 0, GIB))["a"]
    assert limit == SizeLimit(25 * GIB, GIB)
    assert excess(sizes, limit) == Sizes(9 * GIB - GIB // 10, 5 * GIB - GIB // 10)
