"""Earlier releases bound a partial pattern to all of its tenant's results."""

import pytest

from dualplane.runtime.data.plane import Binding
from dualplane.schemas.wire.queues import durable_queue
from tests.support.brokers.queues import read_all
from tests.support.clusters.on_rabbit import OnRabbit
from tests.support.sites import apply
from tests.support.waiting import eventually

SITE = """\
version: 1
tenants: {TENANT: {}}
models: {colours: {source: MODEL}}
streams: {TENANT/till-1.a: {model: colours}, TENANT/door: {model: colours}}
subscriptions: {TENANT/tills: {streams: till-*}}
"""


@pytest.mark.brokers
@pytest.mark.parametrize("kind", ["real"])
async def test_a_gateway_narrows_that_binding_and_keeps_the_messages(data, brokers, tmp_path, models):
    tenant, plane = data.tenant, data.client()
    queue = durable_queue(f"{tenant}/tills", f"{tenant}/till-*")
    exact = Binding(queue.name, "till-1%2Ea")
    async with OnRabbit(tmp_path / "state", brokers).running() as local:
        await apply(local, tmp_path, SITE.replace("TENANT", tenant).replace("MODEL", str(models / "colours.onnx")))
        await local.stop("gateway")
        await data.topology.rebind(tenant, add=[Binding(queue.name, "*")], remove=[exact])
        await plane.publish(tenant, [exact.key], b"before", persistent=True)
        await local.start("gateway", "gateway")

        async def is_narrowed():
            return await data.topology.bindings(tenant) == [{exact}]

        await eventually(is_narrowed)
    for key in ("door", exact.key):
        await plane.publish(tenant, [key], key.encode(), persistent=True)
    assert await read_all(plane, queue, 2) == [b"before", exact.key.encode()]
