"""Gateways on one in-memory store and broker, which serve nobody and do nothing unasked."""

import asyncio

from dualplane.gateway.wiring import Wiring
from dualplane.policy.cluster.membership import Membership
from dualplane.runtime.control.store import Store
from dualplane.runtime.files.disks import DiskMeter
from dualplane.runtime.memory.control import MemoryControlPlane, MemoryNats
from dualplane.runtime.memory.data import MemoryBroker, MemoryDataPlane
from dualplane.runtime.service.pace import Pace
from dualplane.runtime.service.settings import Settings

FIRST_TOKEN = "the-first-admin-token"


class Gateways:
    def __init__(self, folder):
        self.folder, self.nats, self.broker = folder, MemoryNats(), MemoryBroker()

    async def start(self, name, admin_token=FIRST_TOKEN, **settings):
        """Starting one of the same name again is a restart."""
        settings = Settings(
            dir=self.folder / name, amqp_url="memory://", admin_token=admin_token, files_token="files", **settings
        )
        control, data = MemoryControlPlane(self.nats), {"rabbitmq": MemoryDataPlane(self.broker)}
        await control.connect()
        await (store := Store(control)).refresh()
        gateway = Wiring(
            settings,
            control,
            store,
            Membership("gateway", name),
            data,
            self.broker,
            DiskMeter({}),
            asyncio.create_task,
            Pace(),
        )
        await gateway.prepare()
        return gateway
