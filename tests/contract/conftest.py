"""Each test here runs on the real brokers, on their in-memory twins, and on those through the simulator's links."""

import random
import secrets
from dataclasses import dataclass
from typing import Any

import pytest
from nats.aio.client import Client

from dualplane.runtime.control.nats.plane import NatsControlPlane
from dualplane.runtime.data.rabbit.plane import RabbitDataPlane
from dualplane.runtime.data.rabbit.pool import ConnectionPool
from dualplane.runtime.data.rabbit.topology import RabbitTopology
from dualplane.runtime.memory.control import MemoryControlPlane, MemoryNats
from dualplane.runtime.memory.data import MemoryBroker, MemoryDataPlane
from dualplane.simulator.cluster.connection import Endpoint, SimulatedBroker
from dualplane.simulator.cluster.control_link import ControlLink, NetworkConditions
from dualplane.simulator.cluster.data_plane import simulated_planes
from dualplane.simulator.cluster.network import NetworkLink

KINDS = ["memory", "simulated", pytest.param("real", marks=pytest.mark.brokers)]


@dataclass
class ControlPlanes:
    """Makes clients of one store, and can lose that store."""

    connect: Any
    lose_store: Any


@dataclass
class DataPlanes:
    """A tenant of the test's own on one broker, and what makes clients of that broker."""

    tenant: str
    topology: Any
    client: Any


@pytest.fixture
def real_or_none(request, kind):
    return request.getfixturevalue("brokers") if kind == "real" else None


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
async def control(real_or_none, kind):
    server, namespace, planes = MemoryNats(), f"test{secrets.token_hex(4)}", []

    async def connect():
        if real_or_none:
            planes.append(NatsControlPlane(real_or_none.nats_url, namespace=namespace))
        elif kind == "simulated":
            planes.append(ControlLink(server, NetworkConditions(random.Random(0))))
        else:
            planes.append(MemoryControlPlane(server))
        await planes[-1].connect()
        return planes[-1]

    async def lose_store():
        server.lose_store()
        if real_or_none:
            client = Client()
            await client.connect(real_or_none.nats_url)
            await client.jetstream().delete_key_value(namespace)
            await client.close()

    yield ControlPlanes(connect, lose_store)
    for plane in planes:
        await plane.close()


@pytest.fixture
async def data(real_or_none, kind):
    tenant, planes = f"t{secrets.token_hex(4)}", []
    topology = RabbitTopology(real_or_none.amqp_url, real_or_none.amqp_admin_url) if real_or_none else MemoryBroker()

    def client():
        if real_or_none:
            planes.append(RabbitDataPlane(ConnectionPool(real_or_none.amqp_url, heartbeat_s=30)))
        elif kind == "simulated":
            brokers = {"only": SimulatedBroker(topology)}
            planes.extend(simulated_planes(Endpoint(lambda: 0.0), [NetworkLink(1000)], brokers).values())
        else:
            planes.append(MemoryDataPlane(topology))
        return planes[-1]

    await topology.add_tenant(tenant)
    yield DataPlanes(tenant, topology, client)
    for plane in planes:
        await plane.close()
    await topology.remove_tenant(tenant)
    await topology.close()
