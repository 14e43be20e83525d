"""Tombstones leave the store and every copy of it, and their names can be used again."""

import pytest

from dualplane.gateway.controllers import store_cleanup
from dualplane.policy.cluster.tombstones import KEPT_S
from dualplane.runtime.control.plane import Conflict
from dualplane.runtime.control.store import Store
from dualplane.runtime.memory.control import MemoryControlPlane, MemoryNats
from dualplane.schemas.records.cluster import DrainRecord, SubscriptionRecord, SweepRecord


def subscription(name):
    return SubscriptionRecord(name=f"default/{name}", pattern="default/*")


def tombstones(store):
    return {name for _, name in store.records.deleted(SubscriptionRecord)}


class Cluster:
    def __init__(self):
        self.nats, self.now = MemoryNats(), 10 * KEPT_S

    async def control(self):
        await (control := MemoryControlPlane(self.nats)).connect()
        return control

    async def copy(self):
        await (store := Store(await self.control())).refresh()
        return store

    async def come_and_go(self, *names):
        store = await self.copy()
        for record in map(subscription, names):
            await store.put(record)
            await store.delete(SubscriptionRecord, record.name)

    async def sweep(self, after_s=KEPT_S):
        """By a new leader each time."""
        self.now += after_s
        await store_cleanup.sweep_tombstones(await self.copy())


@pytest.fixture
def cluster(monkeypatch):
    cluster = Cluster()
    monkeypatch.setattr(store_cleanup, "wall_s", lambda: cluster.now)
    return cluster


async def test_a_tombstone_stays_for_a_day_and_then_leaves_every_copy(cluster):
    await cluster.come_and_go("old")
    await cluster.sweep()
    await cluster.come_and_go("new")
    await cluster.sweep(KEPT_S - 1)
    follower = await cluster.copy()
    assert tombstones(follower) == {"default/old", "default/new"}
    for left in ({"default/new"}, set()):
        await cluster.sweep()
        await follower.refresh()
        assert tombstones(follower) == tombstones(await cluster.copy()) == left
    await follower.put(subscription("old"))
    revision = cluster.nats.revision
    await cluster.sweep()
    assert cluster.nats.revision == revision


async def test_a_copy_that_was_cut_off_for_days_drops_what_was_deleted_meanwhile(cluster):
    gateway = await cluster.copy()
    for record in (subscription("gone"), subscription("kept"), DrainRecord(name="w")):
        await gateway.put(record)
    absent = await cluster.copy()
    await gateway.delete(SubscriptionRecord, "default/gone")
    for _ in range(2):
        await cluster.sweep()
    await absent.refresh()
    assert (list(absent.records.of(SubscriptionRecord)), absent.records.is_drained("w")) == (["default/kept"], True)


@pytest.mark.parametrize("mishap", ["the leader died before it said so", "NATS lost the removal"])
async def test_a_name_can_be_used_again_after_half_a_sweep(cluster, mishap):
    await cluster.come_and_go("again")
    await cluster.sweep()
    gateway, entries = await cluster.copy(), dict(cluster.nats.entries)
    if "leader" in mishap:
        await (await cluster.copy()).forget(SubscriptionRecord, "default/again")
    else:
        await cluster.sweep()
        await gateway.refresh()
        cluster.nats.entries = entries | cluster.nats.entries
    with pytest.raises(Conflict):
        await gateway.put(subscription("again"))
    await gateway.refresh()
    await gateway.put(subscription("again"))
    assert list((await cluster.copy()).records.of(SubscriptionRecord)) == ["default/again"]


async def test_one_sweep_takes_every_old_tombstone(cluster):
    await cluster.come_and_go(*range(50))
    await cluster.sweep()
    await cluster.sweep()
    store = await cluster.copy()
    [sweep] = store.records.of(SweepRecord).values()
    assert (tombstones(store), sweep.swept) == (set(), sweep.due)
