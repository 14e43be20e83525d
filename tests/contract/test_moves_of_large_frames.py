"""A live frame that waits on the broker during a move must fit into its queue."""

import contextlib

import pytest

from dualplane.policy.tenancy import queue_budgets
from dualplane.schemas.limits import KIB
from dualplane.worker.consumer import StreamConsumer
from tests.support.clusters.on_rabbit import OnRabbit
from tests.support.samples.models import jpeg
from tests.support.sites import apply
from tests.support.waiting import eventually, take

IMAGE = jpeg() + bytes(400 * KIB)


@pytest.mark.brokers
@pytest.mark.parametrize("kind", ["real"])
async def test_a_drain_drops_no_frame_though_few_queues_can_be_large(data, brokers, tmp_path, models, monkeypatch):
    monkeypatch.setattr(queue_budgets, "_LIVE_PART", 0)  # Each queue gets the least, as among many cameras.
    monkeypatch.setattr(queue_budgets, "_MOST_LARGE", 1)
    tenant, finish, streams = data.tenant, StreamConsumer._finish, {}
    site = f"version: 1\ntenants: {{{tenant}: {{}}}}\nmodels: {{colours: {{source: {models / 'colours.onnx'}}}}}"

    async def finish_and_send_a_frame(consumer, *args):
        has_finished = await finish(consumer, *args)
        if stream := streams.pop(consumer.assignment.stream, None):
            await stream.send(IMAGE)
        return has_finished

    async def has_both_workers():
        return len((await cluster.status()).workers) == 2

    async with contextlib.AsyncExitStack() as stack:
        local = await stack.enter_async_context(OnRabbit(tmp_path / "state", brokers).running())
        await apply(local, tmp_path, site)
        cluster = await stack.enter_async_context(contextlib.aclosing(local.client()))
        results = await stack.enter_async_context(cluster.subscribe(f"{tenant}/*"))
        for name in (f"{tenant}/a", f"{tenant}/b"):
            streams[name] = await stack.enter_async_context(cluster.publish(name, model="colours", deadline=60))
            await streams[name].send(IMAGE)
        await take(results, 2)
        senders = list(streams.values())
        monkeypatch.setattr(StreamConsumer, "_finish", finish_and_send_a_frame)
        await local.start("worker", "worker-2")
        await eventually(has_both_workers)
        await local.stop("worker-1")
        assert not streams
        for stream in senders:
            await stream.send(jpeg())
        assert [each.status for each in await take(results, 4)] == ["ok"] * 4
