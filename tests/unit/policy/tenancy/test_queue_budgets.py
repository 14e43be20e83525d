"""What a tenant without a `max_queued` may queue."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dualplane.policy.tenancy.limits import QueueLimits, check_limits
from dualplane.policy.tenancy.queue_budgets import has_room_changed, max_waiting_bytes, moves_needing_room
from dualplane.schemas.errors import Refused
from dualplane.schemas.limits import MIB
from dualplane.schemas.names import job_stream
from dualplane.schemas.records.cluster import (
    Assignment,
    BrokerCapacityRecord,
    Move,
    StreamRecord,
    SubscriptionRecord,
    TenantRecord,
)
from dualplane.schemas.site.spec import StreamSpec
from dualplane.worker.scheduling.batching import WaitingLimits
from tests.support.fakes.cluster import FakeCluster
from tests.support.services.reorder_buffers import buffer_of, deliver

GB = 10**9


def site(memory_bytes, disk_bytes=50 * GB, **tenants):
    cluster = FakeCluster()
    cluster.put(BrokerCapacityRecord(memory_bytes=memory_bytes, disk_bytes=disk_bytes))
    for name, spec in tenants.items():
        cluster.put(TenantRecord(name=name, spec=spec))
    return cluster


def add(cluster, tenant, count, delivery="live"):
    spec, first = StreamSpec(model="m", delivery=delivery), len(cluster.records.of(StreamRecord))
    streams = [StreamRecord(name=f"{tenant}/{first + number}", spec=spec) for number in range(count)]
    check_limits(cluster.records, streams)
    for stream in streams:
        cluster.put(stream)


@pytest.mark.parametrize("others", [{}, {f"t{n}": {} for n in range(20)}, {"big": {"max_queued": "100GiB"}}])
def test_600_cameras_fit_on_the_broker_of_compose_and_leave_a_subscription_its_bound(others):
    cluster = site(2 * GB, **others)
    add(cluster, "default", 600)
    cluster.put(SubscriptionRecord(name="default/all", pattern="default/*"))
    caps = QueueLimits(cluster.records).permanent_caps("default")
    assert caps["live"].max_bytes >= MIB / 4
    assert caps["subscriptions"].max_bytes == 256 * MIB


@settings(max_examples=25, deadline=None)
@given(
    st.integers(GB // 2, 2 * GB),
    st.integers(GB, 20 * GB),
    st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 300), st.sampled_from(["live", "lossless"])), max_size=6),
)
def test_all_tenants_together_stay_within_half_of_the_broker(memory_bytes, disk_bytes, additions):
    cluster = site(memory_bytes, disk_bytes, a={}, b={}, c={})
    for addition in additions:
        try:
            add(cluster, *addition)
        except Refused:
            continue
    budgets = QueueLimits(cluster.records).budgets.values()
    assert sum(budget.memory_bytes for budget in budgets) <= memory_bytes / 2
    held = {group: sum(b.queues[group] * b.cap(group).max_bytes for b in budgets) for group in ("live", "lossless")}
    assert held["live"] <= memory_bytes / 4
    assert held["lossless"] <= disk_bytes / 2


def test_a_tenant_is_refused_before_it_takes_its_neighbours_places_and_a_job_takes_none():
    cluster = site(528 * MIB, bad={}, good={})
    cluster.stream(job_stream("bad", "j"), delivery="lossless")
    add(cluster, "bad", 96)
    with pytest.raises(Refused, match=r"default max_queued of tenant bad, 48MiB .* for 96 streams.* more memory"):
        add(cluster, "bad", 1)
    add(cluster, "good", 24)
    cluster.put(TenantRecord(name="bad", spec={"max_queued": "1GiB"}))
    add(cluster, "bad", 500)


def test_a_site_above_its_default_keeps_and_can_edit_what_it_has():
    cluster = site(2 * GB)
    add(cluster, "default", 200, "lossless")
    cluster.put(BrokerCapacityRecord(memory_bytes=300 * MIB, disk_bytes=0))
    check_limits(cluster.records, cluster.records.of(StreamRecord).values())
    assert QueueLimits(cluster.records).permanent_caps("default")["lossless"].max_bytes == MIB / 4


def test_among_600_cameras_those_with_large_frames_get_room_for_a_move_and_keep_it():
    cluster = site(2 * GB, idle={})
    add(cluster, "default", 600)
    budget = QueueLimits(cluster.records).budgets["default"]
    small = {str(number): 200_000 for number in range(600)}
    assert budget.large_cap(small, ()) is None

    cap = budget.large_cap(small | {"0": 8 * MIB, "1": 1_000_000}, ())
    assert (cap.queues, cap.max_bytes >= 8 * MIB) == ({"0", "1"}, True)
    assert budget.large_cap(small | {"0": None}, cap.queues) == cap
    assert budget.large_cap(small | {"0": 50_000}, {"0", "deleted"}) is None

    crowded = budget.large_cap(dict.fromkeys(small, 1_000_000), ())
    usual_bytes = budget.cap("live").max_bytes * (600 - len(crowded.queues))
    assert crowded.max_bytes >= 1_000_000
    assert usual_bytes + crowded.max_bytes * len(crowded.queues) <= budget.memory_bytes * 5 / 8


def test_moves_take_the_room_of_resting_queues_in_turn_and_keep_it():
    cluster = site(2 * GB, idle={})
    add(cluster, "default", 600)
    budget = QueueLimits(cluster.records).budgets["default"]
    needs = {str(number): 1_000_000 for number in range(600)}
    crowded = budget.large_cap(needs, ())
    assert "599" not in crowded.queues
    cap = budget.large_cap(needs, crowded.queues, waiting=["599"])
    assert ("599" in cap.queues, len(cap.queues), cap.max_bytes) == (True, len(crowded.queues), crowded.max_bytes)

    needs |= dict.fromkeys("012", 32 * MIB)
    cap = budget.large_cap(needs, crowded.queues, waiting=["599", "2", "1", "0", "3"])
    assert (cap.queues, cap.max_bytes >= 32 * MIB) == ({"599", "2", "1"}, True)
    assert budget.large_cap(needs | {"599": None}, cap.queues, granted=cap.queues, waiting=["0", "3"]) == cap


def test_a_move_needs_room_once_its_target_is_warm_if_its_frames_are_large_though_it_is_quiet():
    cluster, move = site(2 * GB), Move(source="a", target="b", reason="why", at=0)
    add(cluster, "default", 600)
    specs = {name: {"fps": 15} for name in ("second", "first", "cold", "resting")}
    specs |= {"slow": {"fps": 1}, "lossless": {"fps": 15, "delivery": "lossless"}}
    for name, spec in specs.items():
        cluster.stream(f"default/{name}", **spec)
    states = {"slow": "standby", "first": "standby", "second": "standby", "lossless": "standby", "cold": "starting"}
    for name in states:
        cluster.put(Assignment(name=f"default/{name}", worker="a", move=move))
    cluster.worker("a", running=[f"default/{name}" for name in specs], fps=0, frame_bytes=100_000)
    cluster.member("worker", "b", {f"default/{name}": state for name, state in states.items()})
    cluster.wait(1)
    assert moves_needing_room(cluster.records, cluster.membership) == ["default/first", "default/second"]
    del cluster.beating["a"]  # As when it is the last to find NATS again.
    cluster.wait(3)
    assert moves_needing_room(cluster.records, cluster.membership) == ["default/first", "default/second"]


@pytest.mark.parametrize(("batch_bytes", "needing"), [(0, []), (MIB, ["default/bursts"])])
def test_a_move_needs_room_for_a_whole_batch_though_its_frames_are_small(batch_bytes, needing):
    cluster = site(2 * GB)
    add(cluster, "default", 600)
    cluster.stream("default/bursts", fps=1)
    cluster.put(Assignment(name="default/bursts", worker="a", move=Move(source="a", target="b", reason="why", at=0)))
    cluster.worker("a", running=["default/bursts"], frame_bytes=60_000, batch_bytes=batch_bytes)
    cluster.member("worker", "b", {"default/bursts": "standby"})
    cluster.wait(1)
    assert moves_needing_room(cluster.records, cluster.membership) == needing


def test_the_room_is_stored_again_only_for_a_notable_change_and_not_while_the_disk_is_full():
    known = BrokerCapacityRecord(memory_bytes=GB, disk_bytes=100)
    rooms = [(GB, 90), (GB, 0), (GB, 70), (GB, 130), (2 * GB, 100)]
    news = [
        has_room_changed(BrokerCapacityRecord(memory_bytes=memory, disk_bytes=disk), known) for memory, disk in rooms
    ]
    assert news == [False, False, True, True, True]


def test_workers_share_a_quarter_of_the_budget_and_shed_the_oldest_frames_of_the_fullest_stream():
    cluster = site(1408 * MIB)
    add(cluster, "default", 4)
    for number, worker in enumerate("aaab"):
        cluster.put(Assignment(name=f"default/{number}", worker=worker))
    assert max_waiting_bytes(cluster.records) == {"a": {"default": 96 * MIB}, "b": {"default": 32 * MIB}}

    limits, image = WaitingLimits(), bytes(100)
    limits.max_bytes = {"t": 400}
    streams = [
        deliver(buffer_of("t/full"), *range(5), image=image).stream,
        deliver(buffer_of("t/calm"), 0, image=image).stream,
        deliver(buffer_of("t/kept", delivery="lossless"), *range(9), image=image).stream,
        deliver(buffer_of("other/cam"), *range(9), image=image).stream,
    ]
    assert [(each.stream.name, each.message.seq) for each in limits.shed(streams[1], streams)] == [
        ("t/full", 0),
        ("t/full", 1),
    ]
