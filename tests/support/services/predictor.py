"""A real predictor beside stored jobs and one runner, with NATS in memory."""

import asyncio
import contextlib

from dualplane.predictor.service import Predictor
from dualplane.runtime.control.store import Store
from dualplane.runtime.memory.control import MemoryControlPlane, MemoryNats
from dualplane.runtime.service.base import Service
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.api.jobs import ContainerWork
from dualplane.schemas.control.heartbeat import DeviceReport
from dualplane.schemas.records.jobs import Attempt, JobForecast, JobRecord, PastJob


class Runner(Service):
    role = "runner"
    gpus = ("fast",)

    def heartbeat(self):
        gpus = [DeviceReport(id=f"cuda:{index}", name=name, slots=1) for index, name in enumerate(self.gpus)]
        devices = [DeviceReport(id="cpu", name="Xeon", slots=4), *gpus]
        return super().heartbeat().model_copy(update={"devices": devices})


class PredictorHarness:
    async def submit(self, name, gpus=0):
        await self.store.put(job(name, wall_s(), gpus))

    async def remember(self, name, duration_s, device="cpu", state="succeeded", at_s=None, user="user-0"):
        at_s = wall_s() - 10_000 if at_s is None else at_s
        record, attempt = job(name, at_s, int(device != "cpu"), user), Attempt(number=1, started_at=at_s, device=device)
        await self.store.put(PastJob(name=name, job=record, state=state, attempt=attempt, ended_at=at_s + duration_s))

    async def forecast(self, name, device="cpu"):
        await self.until(lambda: name in self.forecasts and device in self.forecasts[name].durations)
        return self.forecasts[name]

    async def until(self, condition):
        async with asyncio.timeout(150):
            while not condition():
                await asyncio.sleep(0.05)
                await self.store.refresh()

    @property
    def forecasts(self):
        return self.store.records.of(JobForecast)

    def metric(self, name):
        samples = [sample for metric in self.predictor.metrics() for sample in metric.samples]
        return sum(sample.value for sample in samples if sample.name == f"dualplane_{name}")


def job(name, at_s, gpus, user="user-0"):
    work = ContainerWork(image="trainer", gpus=gpus)
    return JobRecord(name=name, tenant="lab", user=user, work=work, submitted_at=at_s)


@contextlib.asynccontextmanager
async def running(folder=None):
    nats, site = MemoryNats(), PredictorHarness()
    planes = [MemoryControlPlane(nats) for _ in range(3)]
    for plane in planes:
        await plane.connect()
    site.store, site.predictor = Store(planes[0]), Predictor("predictor", planes[1], folder)
    site.runner = Runner("runner", planes[2])
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(service.run()) for service in (site.predictor, site.runner)]
        yield site
        for task in tasks:
            task.cancel()
