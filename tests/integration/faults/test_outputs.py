"""Alarms go on through `kill -9` of the gateway, of the outputs service and of NATS."""

import asyncio
import json

import pytest

from tests.support.brokers.mosquitto import PASSWORD, running_mosquitto
from tests.support.clusters.faults import mend
from tests.support.fakes.webhooks import receiving
from tests.support.samples.models import square_jpeg
from tests.support.sites import apply
from tests.support.waiting import eventually, take

pytestmark = pytest.mark.brokers

ZONES = "{dock: {points: [[0.5, 0], [1, 0], [1, 1], [0.5, 1]]}}"
VISIT = (60, 60, 60, 60, 52, 44, 36, 28, 28, 28, 36, 44, 52)
"""Where the square is in each frame. It enters the zone and leaves it."""


@pytest.fixture
async def endpoints(local, cluster, tmp_path):
    with running_mosquitto(tmp_path) as mosquitto:
        async with receiving() as webhook, mosquitto.reader() as mqtt:
            bus = f"url: 'mqtt://127.0.0.1:{mosquitto.port}', username: me, password: '{PASSWORD}'"
            outputs = f"hook: {{url: '{webhook.url}', streams: alarmed}}, bus: {{{bus}, streams: alarmed}}"
            await apply(local, tmp_path, f"version: 1\noutputs: {{{outputs}}}")
            yield webhook, mqtt
            await mend(local, cluster)
            idle = f"{{url: '{webhook.url}', streams: none}}"  # A prune would take other tests' streams too.
            await apply(local, tmp_path, f"version: 1\noutputs: {{hook: {idle}, bus: {idle}}}")


async def test_webhooks_and_mqtt_go_on_without_the_gateway_and_nats_and_lose_nothing(
    local, cluster, endpoints, tmp_path
):
    (webhook, mqtt), results, published = endpoints, [], []
    gateway, outputs = local.services["gateway"], local.services["outputs"]
    stream = f"{{model: squares, delivery: lossless, deadline: 60s, zones: {ZONES}}}"
    await apply(local, tmp_path, f"version: 1\nstreams: {{alarmed: {stream}}}")
    async with cluster.subscribe("alarmed") as subscription, cluster.publish("alarmed") as camera:

        def ids():
            return [event.id for result in results for event in result.events]

        async def film():
            before = len(ids())
            for x in VISIT:
                await camera.send(square_jpeg(x, 32), captured_at=len(results) / 4)
                results.extend(await take(subscription, 1))
            assert len(ids()) > before

        async def check_all_arrived():
            await eventually(lambda: list(dict.fromkeys(body["id"] for body in webhook.bodies)) == ids())
            while ids()[-1] not in published:
                published.extend(json.loads(message.payload)["id"] for message in await take(mqtt, 1))
            assert list(dict.fromkeys(published)) == ids()

        await film()
        await check_all_arrived()

        gateway.kill()
        await film()
        await check_all_arrived()

        webhook.usual, tries = None, len(webhook.requests)  # It dies while it waits for a reply.
        await film()
        await eventually(lambda: len(webhook.requests) > tries)
        outputs.kill()
        webhook.usual = "200 OK"
        await film()
        outputs.start()
        await check_all_arrived()
        tried = [body["id"] for body in webhook.bodies]  # Each try has a new link to the picture.
        assert tried.count(tried[tries]) >= 2

        await asyncio.to_thread(local.brokers.nats.kill)
        await film()
        await check_all_arrived()
        assert not gateway.running
        await mend(local, cluster)

    async def problems_of_outputs():
        """Its last heartbeat may still tell of NATS's outage."""
        problems = (await cluster.status()).problems
        return [each for each in problems if "output" in each.subject and each.cause != "store_link"]

    outputs.kill()
    [problem] = await eventually(problems_of_outputs)
    assert (problem.cause, "no event is sent" in problem.message) == ("service_down", True)
