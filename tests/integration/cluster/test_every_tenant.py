"""A subscription to `*` covers the tenants that are made later."""

import asyncio
import json

import pytest
from websockets.asyncio.client import connect

from dualplane.client import NotFound, Refused
from dualplane.gateway.state.subscriptions import SubscriptionService
from tests.support.samples.models import jpeg
from tests.support.sites import apply
from tests.support.waiting import take

MODEL = "version: 1\nmodels: {colours: {source: colours.onnx}}\n"
SHOP = MODEL + "tenants: {shop: {}}\n"
WITH_YARD = MODEL + "tenants: {shop: {}, yard: {}}\n"


@pytest.fixture(autouse=True)
def asking_often(monkeypatch):
    monkeypatch.setattr("dualplane.runtime.delivery.subscriber.DISCOVERY_PERIOD_S", 0.05)


async def send(cluster, name, count=2):
    async with cluster.publish(name, model="colours", delivery="lossless") as stream:
        for _ in range(count):
            await stream.send(jpeg())


async def frames(results, count):
    return [(each.stream, each.seq, each.status) for each in await take(results, count)]


async def subscriptions(cluster):
    return [each.name for each in (await cluster.status()).subscriptions]


async def test_readers_get_a_new_tenants_first_results_even_if_they_ask_late(local, folder, cluster, monkeypatch):
    may_ask, answer = asyncio.Event(), SubscriptionService.open

    async def held_up(self, wanted, caller=None):
        if wanted.reader:
            await may_ask.wait()
        return await answer(self, wanted, caller)

    monkeypatch.setattr(SubscriptionService, "open", held_up)
    url = f"{local.url.replace('http', 'ws')}/v1/results?pattern=*"
    async with (
        cluster.subscribe("*/gate-*") as passing,
        cluster.subscribe("*", durable="all") as durable,
        connect(url, proxy=None, subprotocols=["dualplane", local.token]) as socket,
    ):
        await apply(local, folder, WITH_YARD)
        async with cluster.subscribe("yard/*") as witness:
            await send(cluster, "yard/gate-1")
            expected = await frames(witness, 2)
        may_ask.set()
        assert await frames(passing, 2) == await frames(durable, 2) == expected
        async with asyncio.timeout(30):
            assert [json.loads(await socket.recv())["seq"] for _ in expected] == [0, 1]

        for tenant in ("default", "shop"):
            await cluster.delete_subscription(f"{tenant}/all", force=True)
        await send(cluster, "yard/gate-1", 1)
        assert await frames(durable, 1) == [("yard/gate-1", 0, "ok")]
        assert await subscriptions(cluster) == ["yard/all"]
        await cluster.delete_subscription("yard/all", force=True)
        with pytest.raises(NotFound, match="no subscription"):
            await take(durable, 1)


async def test_a_part_of_a_durable_subscription_to_all_comes_and_goes_with_its_tenant(local, folder, cluster, http):
    token = (await http.post("/v1/tokens", json={"role": "subscriber", "tenant": "shop"})).json()["token"]
    own = {"pattern": "*", "durable": "own", "reader": "0" * 32, "known_tenants": ["shop"]}
    reply = await http.post("/v1/subscriptions", json=own, headers={"Authorization": f"Bearer {token}"})
    assert ([feed["queue"]["tenant"] for feed in reply.json()["feeds"]], reply.json()["reader"]) == (["shop"], None)
    for pattern in ("default/*", "shop/*", "*"):  # Its parts exist already, as an earlier release left them.
        (await http.post("/v1/subscriptions", json={"pattern": pattern, "durable": "all"})).raise_for_status()

    await apply(local, folder, WITH_YARD)
    assert await subscriptions(cluster) == ["default/all", "shop/all", "shop/own", "yard/all"]
    await apply(local, folder, SHOP, prune=True)
    assert await subscriptions(cluster) == ["default/all", "shop/all", "shop/own"]


async def test_a_new_tenant_cannot_give_the_name_of_a_subscription_to_all_another_pattern(local, folder, cluster, http):
    (await http.post("/v1/subscriptions", json={"pattern": "*/gate", "durable": "all"})).raise_for_status()
    with pytest.raises(Refused, match=r"all follows \*/gate in every tenant, so yard/all cannot follow yard/door"):
        await apply(local, folder, WITH_YARD + "subscriptions: {yard/all: {streams: door}}")
    assert "yard/all" not in await subscriptions(cluster)
    await apply(local, folder, WITH_YARD + "subscriptions: {yard/all: {streams: gate}}")
    assert "yard/all" in await subscriptions(cluster)
