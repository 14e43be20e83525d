"""A worker with two devices, on real brokers. Both are really the CPU, and one can be made to fail."""

import asyncio
import contextlib

import pytest

from dualplane.cli.assembly import RealPlanes
from dualplane.cli.local.tokens import keep_tokens
from dualplane.inference.devices import choose_device
from dualplane.inference.errors import DeviceError
from dualplane.runtime.files.model_folder import ModelFolder
from dualplane.runtime.service.settings import Settings
from dualplane.worker.models.engine import ModelCache, OnnxEngine
from dualplane.worker.models.watchdog import MustRestart
from dualplane.worker.service import Worker
from tests.support.clusters.faults import LOSSLESS, assert_nothing_showed
from tests.support.samples.models import jpeg
from tests.support.waiting import take

pytestmark = pytest.mark.brokers


class Card(OnnxEngine):
    is_broken = False

    def __init__(self, cache):
        super().__init__(choose_device("cpu"), 1, cache)
        self.device = self.device.model_copy(update={"id": "cuda:0"})

    async def run(self, work):
        if self.is_broken:
            raise DeviceError("it fell off the bus")
        await super().run(work)

    async def read_health(self):
        if self.is_broken:
            raise DeviceError("it fell off the bus")
        return await super().read_health()


@pytest.fixture
async def mixed(local, cluster, tmp_path):
    """The card of a third worker, and the task that runs that worker."""
    settings = Settings(name="mixed", nats_url=local.brokers.nats_url, amqp_url=local.brokers.amqp_url)
    cache = ModelCache(ModelFolder(tmp_path), local.url, keep_tokens(local.folder, None).files, None)
    control, data = RealPlanes(settings).control(), RealPlanes(settings).data()
    engines = [Card(cache), OnnxEngine(choose_device("cpu"), 1, cache)]
    await control.connect()
    worker = Worker(settings, control, data, engines)
    running = asyncio.create_task(worker.run())
    yield engines[0], running
    if not running.done():
        await worker.leave()
    running.cancel()
    with contextlib.suppress(asyncio.CancelledError, MustRestart):
        await running
    for each in (*engines, *data.values(), control):
        await each.close()


async def move(mover, stream, target):
    while await mover.settled(stream) != target:
        await mover.reserve(stream, target)


async def test_a_stream_that_is_spread_over_two_devices_stays_in_order(cluster, mover, mixed):
    name = "default/spread"
    async with cluster.subscribe(name) as results, cluster.publish(name, model="slow", delivery="lossless") as stream:
        await stream.send(jpeg())
        await take(results, 1)
        await move(mover, name, "mixed")
        for _ in range(150):
            await stream.send(jpeg())
        answers = await take(results, 150)
    await cluster.delete_stream(name, force=True)
    assert [(each.seq, each.status) for each in answers] == [(seq, "ok") for seq in range(1, 151)]
    assert {each.device for each in answers if each.worker == "mixed"} == {"cuda:0", "cpu"}


async def test_after_a_device_fault_the_streams_move_away_unseen_and_the_worker_ends(flowing, mover, mixed):
    card, running = mixed
    async with flowing() as traffic:
        await move(mover, LOSSLESS, "mixed")
        await traffic.progress()
        card.is_broken = True
        with pytest.raises(MustRestart, match=r"cuda:0 has failed \(it fell off the bus\)"):
            await asyncio.wait_for(running, 90)
        await traffic.progress()
        assert "mixed" not in traffic.workers().values()
    assert_nothing_showed(traffic)
