import pytest

from dualplane.gateway.queues import history
from dualplane.gateway.state.site_plan import Step
from dualplane.runtime.control.keys import HISTORY_BROKER_USER
from dualplane.runtime.data.plane import Binding, Permission
from dualplane.runtime.memory.data import StoredMessage
from dualplane.schemas.records.cluster import BrokerCapacityRecord, RetiredOutput, TenantRecord
from dualplane.schemas.wire.history import PICTURES_KEY
from dualplane.schemas.wire.queues import history_queue, history_queues
from tests.support.services.gateways import Gateways

EVENTS = history_queue("default", "events")


def problems(gateway, tenant=None):
    return [str(each) for each in gateway.health.status(tenant).problems if each.subject.startswith("history")]


def losses(gateway):
    return [each.subject for each in gateway.history_queues.problems()]


async def test_a_tenant_has_its_queues_and_the_service_its_login_as_soon_as_it_exists(tmp_path):
    gateways = Gateways(tmp_path)
    gateway = await gateways.start("a")
    await gateway.writer.perform(Step(None, TenantRecord(name="shop")))
    for tenant in ("default", "shop"):
        assert await gateways.broker.missing_queues(tenant, history_queues(tenant)) == []
    (permissions,) = await gateways.broker.permissions(HISTORY_BROKER_USER)
    assert permissions[HISTORY_BROKER_USER, "shop"] == Permission(frozenset(["read_history"]))
    await gateway.repair_queues()
    assert losses(gateway) == []


async def test_a_tenant_gets_nothing_that_waited_for_a_deleted_one_of_its_name(tmp_path):
    gateways, shop = Gateways(tmp_path), TenantRecord(name="shop")
    gateway = await gateways.start("a")
    await gateway.writer.perform(Step(None, shop))
    gateways.broker.route("shop", ["events.door"], StoredMessage(b"an event", True))
    async with gateway.writer.editing() as store:  # It keeps the tenant on the broker.
        await store.put(RetiredOutput(name="shop/hook", selections=(), at=0))
    await gateway.writer.perform(Step(shop, None))
    waiting = history_queue("shop", "events")
    assert gateways.broker.find(waiting).ready
    await gateway.writer.perform(Step(None, shop))
    assert not gateways.broker.find(waiting).ready


@pytest.mark.parametrize(
    "lose",
    [
        lambda broker: broker.delete(EVENTS),
        lambda broker: broker.remove_tenant("default"),
        lambda broker: broker.rebind("default", add=(), remove=[Binding(EVENTS.name, EVENTS.binding)]),
    ],
)
async def test_a_lost_queue_comes_back_and_is_a_problem_for_a_while_on_any_gateway(tmp_path, monkeypatch, lose):
    gateways = Gateways(tmp_path)
    gateway = await gateways.start("a")
    await lose(gateways.broker)
    await gateway.repair_queues()
    assert gateways.broker.find(EVENTS).keys == {"events.*"}
    assert losses(gateway) == losses(await gateways.start("b")) == ["history of tenant default"]
    monkeypatch.setattr(history, "LOSS_SHOWN_S", 0)
    assert losses(gateway) == []


async def test_a_queue_that_sheds_is_a_problem_of_its_own_tenant_alone(tmp_path):
    gateways = Gateways(tmp_path)
    gateways.broker.capacity = BrokerCapacityRecord(memory_bytes=2**31, disk_bytes=2**20)
    gateway = await gateways.start("a")
    for _ in range(3):
        gateways.broker.route("default", [PICTURES_KEY], StoredMessage(bytes(100_000), True))
    await gateway.history_queues.poll()
    assert losses(gateway) == ["history of pictures of tenant default"]
    assert any("the oldest is lost" in line for line in problems(gateway, "default"))
    assert not any("default" in line for line in problems(gateway, "shop"))


async def test_a_cluster_can_do_without_and_begin_later_with_no_loss_shown(tmp_path):
    gateways = Gateways(tmp_path)
    assert "DUALPLANE_KEEP_HISTORY=false" in problems(await gateways.start("a"))[0]
    assert problems(await gateways.start("a", keep_history=False)) == []
    assert await gateways.broker.missing_queues("default", history_queues("default")) == history_queues("default")
    assert losses(await gateways.start("a")) == []
    assert await gateways.broker.missing_queues("default", history_queues("default")) == []
