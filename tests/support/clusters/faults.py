"""What the tests of crashes and moves share."""

import asyncio
import contextlib

from dualplane.client import Unavailable
from tests.support.waiting import eventually


async def mend(local, cluster):
    for process in (local.brokers.nats, local.brokers.rabbitmq, *local.services.values()):
        await asyncio.to_thread(process.start)

    async def whole():
        with contextlib.suppress(Unavailable):
            status = await cluster.status()
            heard = {each.pid for each in (*status.workers, *status.services) if each.state != "silent"}
            return heard >= {child.pid for child in local.services.values()}

    await eventually(whole)


LOSSLESS = "default/lossless-0"


def assert_nothing_showed(traffic):
    for arrivals in traffic.arrivals.values():
        results = [each.result for each in arrivals]
        assert "dropped" not in {result.status for result in results}
        if results[0].stream in traffic.history.lossless:
            assert len({result.detections[0].track_id for result in results}) == 1
