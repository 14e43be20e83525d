"""RabbitMQ closes the channel of a consumer that holds a message for longer than its `consumer_timeout`."""

import asyncio
import contextlib
import re
from urllib.parse import urlsplit

import aiormq
import httpx
import pytest

from dualplane.cli.local.brokers import Brokers
from dualplane.runtime.data.plane import PREFETCH
from dualplane.schemas.codec import encode
from dualplane.schemas.wire.queues import ACK_TIMEOUT_MS
from dualplane.schemas.wire.results import Gap, ResultBatch
from dualplane.worker.pipeline import Pipeline
from tests.support.brokers.queues import fill
from tests.support.clusters.on_rabbit import OnRabbit
from tests.support.paths import PROJECT
from tests.support.samples.models import jpeg
from tests.support.sites import apply
from tests.support.waiting import eventually, take

pytestmark = pytest.mark.brokers

SITE = """\
version: 1
tenants: {shop: {max_queued: 2MiB}, yard: {}}
models: {colours: {source: %s}}
subscriptions: {shop/tills: {streams: till-*}}
"""


@pytest.fixture
def impatient(tmp_path):
    """Stands for a user's own broker."""
    brokers = Brokers(tmp_path / "brokers", disposable=True)
    brokers.reserve()
    settings = "[{rabbit, [{consumer_timeout, 1000}, {channel_tick_interval, 100}]}]."
    (brokers.dir / "rabbitmq" / "advanced.config").write_text(settings)
    with brokers:
        yield brokers


def takes_the_timeout_from_a_policy(brokers):
    login = urlsplit(brokers.amqp_url)
    overview = httpx.get(
        f"{brokers.amqp_admin_url}/api/overview", auth=(login.username, login.password), trust_env=False
    )
    return tuple(map(int, overview.json()["rabbitmq_version"].split(".")[:2])) >= (3, 12)


async def outlast_the_timeout(brokers):
    async with aiormq.Connection(f"{brokers.amqp_url}/") as connection:
        channel = await connection.channel()
        queue = (await channel.queue_declare(exclusive=True)).queue
        await channel.basic_publish(b"never acknowledged", routing_key=queue)
        await channel.basic_consume(queue, lambda _: asyncio.sleep(0))
        await eventually(lambda: channel.is_closed)


def test_the_brokers_that_we_configure_wait_for_years(brokers):
    for file in (brokers.dir / "rabbitmq", PROJECT / "docker" / "rabbitmq"):
        assert re.findall(r"(?m)^consumer_timeout = (.*)", (file / "rabbitmq.conf").read_text()) == [
            str(ACK_TIMEOUT_MS)
        ]
    assert ACK_TIMEOUT_MS > 365 * 86_400_000


@pytest.mark.slow
async def test_a_stream_that_is_held_back_for_longer_loses_nothing_and_stalls_no_other_tenant(
    impatient, tmp_path, models, monkeypatch, caplog
):
    suspects, start_alone = [], Pipeline._start_alone
    monkeypatch.setattr(Pipeline, "_start_alone", lambda *given: (suspects.append(given), start_alone(*given)))
    frames = PREFETCH + 8
    async with contextlib.AsyncExitStack() as stack:
        local = await stack.enter_async_context(OnRabbit(tmp_path / "state", impatient).running())
        await apply(local, tmp_path, SITE % (models / "colours.onnx"))
        cluster, [plane] = local.client(), local.data().values()
        stack.push_async_callback(cluster.aclose)
        stack.push_async_callback(plane.close)
        filler = encode(ResultBatch(outcomes=[Gap(stream="shop/other", run="r", before=0, reason="x" * 200_000)]))
        async with cluster.publish("shop/till-1", model="colours", delivery="lossless") as held_back:
            await fill(lambda _: plane.publish("shop", ["till-1"], filler, persistent=True))
            for _ in range(frames):
                await held_back.send(jpeg())

        other = await stack.enter_async_context(cluster.publish("yard/gate", model="colours", delivery="lossless"))
        others = await stack.enter_async_context(cluster.subscribe("yard/gate"))
        for seq in range(3):
            await outlast_the_timeout(impatient)
            await other.send(jpeg())
            assert [(each.seq, each.status) for each in await take(others, 1)] == [(seq, "ok")]

        async with cluster.subscribe("shop/till-*", durable="tills") as results:
            outcomes = await take(results, frames)
    assert [(each.seq, each.status) for each in outcomes] == [(seq, "ok") for seq in range(frames)]
    assert suspects == []
    assert ("shop/till-1 lost its lease" in caplog.text) != takes_the_timeout_from_a_policy(impatient)
