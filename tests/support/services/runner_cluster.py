"""Real runners and a real scheduler, with NATS in memory, on engines of either kind."""

import asyncio
import contextvars

import httpx

from dualplane.gateway.jobs.files import JobFiles
from dualplane.runner.service import Runner
from dualplane.runtime.control.store import Store
from dualplane.runtime.memory.control import MemoryControlPlane, MemoryNats
from dualplane.scheduler.service import Scheduler
from dualplane.schemas.api.jobs import ContainerWork
from dualplane.schemas.records.cluster import TenantRecord
from dualplane.schemas.records.jobs import ImageRecord, JobRecord, PastJob
from dualplane.simulator.cluster.loop import CALLBACK_GROUP, CallbackGroup
from tests.support.secrets import KEYS
from tests.support.services.runner import GRACE_S, OFFER, append_log


class Process:
    def __init__(self, nats, role, make):
        self._nats, self._role, self._make = nats, role, make
        self.is_unplugged = False

    async def start(self):
        self.control, self._callbacks, context = (
            MemoryControlPlane(self._nats, self._role),
            CallbackGroup(),
            contextvars.copy_context(),
        )
        await self.control.connect()
        context.run(CALLBACK_GROUP.set, self._callbacks)
        self._service = self._make(self.control)
        self.task = asyncio.create_task(self._service.run(), context=context)

    async def stop(self):
        await self._service.leave()
        await self.kill()

    async def kill(self):
        assert not self.task.done()
        self.task.cancel()
        await self.control.close()

    async def cut_off(self):
        """From NATS alone."""
        await self.control.close()

    async def unplug(self):
        self.is_unplugged = True
        await self.cut_off()

    async def reconnect(self):
        self.is_unplugged = False
        await self.control.connect()

    async def freeze(self):
        asyncio.get_running_loop().freeze(self._callbacks)

    async def thaw(self):
        asyncio.get_running_loop().thaw(self._callbacks)


class RunnerCluster:
    """Each job takes a whole box. The tenant `lab` owns them all, and the others borrow."""

    def __init__(self, folder, image):
        self.nats, self.engines, self.runners = MemoryNats(), {}, {}
        self.scheduler = Process(self.nats, "scheduler", lambda control: Scheduler("scheduler", control))
        self._control = MemoryControlPlane(self.nats)
        self.store, self._files, self._image = Store(self._control, KEYS), JobFiles(folder), image

    async def start(self):
        await self._control.connect()
        await self.store.put(ImageRecord(name=self._image))
        await self.store.put(TenantRecord(name="lab", spec={"guaranteed": 1.0}))
        await self.scheduler.start()

    async def add_box(self, name, engine, offer=OFFER):
        def gateway(request):
            if self.runners[name].is_unplugged:
                raise httpx.ConnectError("no route")
            if request.url.path == "/v1/control-plane":
                return httpx.Response(204 if self._control.connected else 503)
            return httpx.Response(200, json={"size": append_log(self._files, request)})

        client = httpx.AsyncClient(transport=httpx.MockTransport(gateway), base_url="http://gateway")
        self.engines[name] = engine
        self.runners[name] = Process(
            self.nats, "runner", lambda control: Runner(name, control, engine, client, offer, GRACE_S, KEYS)
        )
        await self.runners[name].start()
        return self.runners[name]

    async def submit(self, name, tenant="default", cpus=4, **asks):
        work = ContainerWork(image=self._image, cpus=cpus, **asks)
        await self.store.put(JobRecord(name=name, tenant=tenant, user="u", work=work, submitted_at=0))

    async def without_nats(self, outage):
        clients, self.nats.clients = self.nats.clients, []
        await outage
        self.nats.clients = clients

    async def ending(self, job="j"):
        await self.store.refresh()
        past = self.store.records.of(PastJob).get(job)
        return past and (past.state, past.exit_code, past.attempt.runner, past.attempt.number)

    def log(self, job="j"):
        text = b""
        while piece := self._files.read_log(job, len(text)):
            text += piece
        return text.decode()
