"""A pause on real brokers: the frames wait there, and each has its outcome afterwards."""

import pytest

from dualplane.schemas.records.cluster import DrainRecord
from tests.support.waiting import eventually

pytestmark = pytest.mark.brokers

WORKERS = ("worker-1", "worker-2")
PAUSED = ("default/lossless-0", "default/live-0")


async def pause(mover, stream):
    await mover.settled(stream)
    fields = {"worker": None, "paused": True, "refused": True, "reason": "it is paused"}
    await mover.store.put(mover.store.records.assignment(stream).model_copy(update=fields))


async def test_a_paused_stream_keeps_its_frames_and_returns_when_there_is_room(cluster, mover, flowing):
    async def are_let_go():
        status = await cluster.status()
        states = {stream.state for stream in status.streams if stream.name in PAUSED}
        held = sum(worker.streams for worker in status.workers)
        return states == {"paused"} and held == len(status.streams) - len(PAUSED)

    async def is_drained():
        return {worker.state for worker in (await cluster.status()).workers} <= {"draining", "drained"}

    async with flowing() as traffic:
        await mover.store.refresh()
        for worker in WORKERS:  # So that there is no room, however quick this machine is.
            await mover.store.put(DrainRecord(name=worker))
        await eventually(is_drained)
        for stream in PAUSED:
            await pause(mover, stream)
        await eventually(are_let_go)
        waiting_from = len(traffic.history.accepted)
        await eventually(lambda: len(traffic.history.accepted) > waiting_from + 40)
        assert set(PAUSED) <= {frame.stream for frame in traffic.history.owed()}
        for worker in WORKERS:
            await mover.store.delete(DrainRecord, worker)
    assert {arrival.result.status for arrival in traffic.arrivals[PAUSED[0]]} == {"ok"}
