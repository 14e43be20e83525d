from datetime import UTC, date, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dualplane.gateway.status.cluster import build_usage
from dualplane.policy.tenancy.metering import METER, RETENTION_DAYS, days, next_entry
from dualplane.schemas.api.usage import Period, ResourceUsage
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.records.cluster import MeterReading, MeterRecord, UsageRecord
from tests.support.fakes.cluster import FakeCluster

DAY_S = 86400
NOON = datetime(2026, 3, 31, 12, tzinfo=UTC).timestamp()


def record_usage(cluster, now, frames, process="w", started_at=0.0, writes=2):
    used = {"shop": ResourceUsage(device_s={"cpu": frames / 4}, frames=frames, bytes=10 * frames)}
    for _ in range(writes):
        if entry := next_entry(
            cluster.records, {process: MeterReading(started_at=started_at, heard_at=now, used=used)}, now
        ):
            cluster.put(entry)


def frames_by_day(cluster):
    return {day: tenants["shop"].frames for day, tenants in days(cluster.records).items() if tenants}


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 50), st.integers(-1, 2), st.integers(1, 2))))
def test_counters_count_once_in_any_order_by_any_clock_and_if_a_leader_dies_between_writes(heard):
    cluster, highest = FakeCluster(), {}
    for process, frames, day, writes in heard:
        record_usage(cluster, NOON + day * DAY_S, frames, process, writes=writes)
        highest[process] = max(highest.get(process, 0), frames)
    for process, frames in highest.items():
        record_usage(cluster, NOON, frames, process)
    assert sum(frames_by_day(cluster).values()) == sum(highest.values())


def test_a_worker_that_was_forgotten_is_not_counted_again():
    cluster = FakeCluster()
    record_usage(cluster, NOON, 5, "cut off", started_at=1.0)
    record_usage(cluster, NOON + 8 * DAY_S, 1, "other", started_at=2.0)
    assert list(cluster.records.of(MeterRecord)[METER].readings) == ["other"]
    for frames in (5, 7):
        record_usage(cluster, NOON + 8 * DAY_S, frames, "cut off", started_at=1.0)
    assert frames_by_day(cluster) == {"2026-03-31": 5, "2026-04-08": 3}


def test_the_store_holds_a_bounded_number_of_days():
    cluster = FakeCluster()
    for day in range(RETENTION_DAYS + 20):
        record_usage(cluster, NOON + day * DAY_S, day + 1)
    assert len(cluster.records.of(UsageRecord)) == RETENTION_DAYS
    assert (min(frames_by_day(cluster)), set(frames_by_day(cluster).values())) == ("2026-04-19", {1})


def test_a_report_covers_its_period_with_both_ends():
    cluster = FakeCluster()
    for day, frames in enumerate((4, 12, 28)):
        record_usage(cluster, NOON + day * DAY_S, frames)

    def report(**period):
        rows = build_usage(cluster.records, Period(**period), date(2026, 4, 2), lambda _: True).rows
        return [(row.day and row.day.day, row.tenant, row.device_s, row.frames, row.bytes) for row in rows]

    assert report() == [(None, "default", 0, 0, 0), (None, "shop", 6, 24, 240)]
    assert report(until="2026-03-31")[1] == (None, "shop", 1, 4, 40)
    assert report(since="2026-03-31", until="2026-04-01", by_day=True) == [
        (31, "shop", 1, 4, 40),
        (1, "shop", 2, 8, 80),
    ]
    with pytest.raises(InvalidInput, match="after its end"):
        report(since="2026-04-03")
