"""Real schedulers on virtual time, beside a runner that only reports what it is told."""

import asyncio

from dualplane.runtime.control.plane import inbox
from dualplane.runtime.control.store import Store
from dualplane.runtime.memory.control import MemoryControlPlane, MemoryNats
from dualplane.runtime.service.base import Service
from dualplane.scheduler.service import Scheduler
from dualplane.schemas.api.jobs import ContainerWork
from dualplane.schemas.control.jobs import JobAssignmentUpdate, JobReport
from dualplane.schemas.records.jobs import LIVE_JOB_RECORDS, ImageRecord, JobRecord, JobRun, PastJob
from dualplane.simulator.cluster.loop import VirtualLoop
from tests.support.fakes.cluster import device


class Reporter(Service):
    role = "runner"

    def __init__(self, name, control):
        super().__init__(name, control)
        self.jobs, self.started, self.store = {}, [], Store(control)

    async def start(self):
        await self.listen(inbox(self.role, self.name), self.tell, JobAssignmentUpdate)
        await super().start()

    async def handle(self, message):
        for assignment in (assignment for assignment in message.start if assignment.job not in self.jobs):
            await self.store.refresh()
            assert self.store.records.of(JobRun)[assignment.job].attempt == assignment.attempt, (
                "stored before it was sent"
            )
            self.started.append(assignment.job)
            self.jobs[assignment.job] = JobReport(
                job=assignment.job, attempt=assignment.attempt.number, state="running"
            )
        for job in message.remove:
            self.jobs.pop(job, None)

    def heartbeat(self):
        about = {"devices": [device("cpu")], "memory_bytes": 2**32, "jobs": list(self.jobs.values())}
        return super().heartbeat().model_copy(update=about)


async def two_jobs_across_a_failover():
    nats = MemoryNats()
    controls = [MemoryControlPlane(nats) for _ in range(4)]
    for control in controls:
        await control.connect()
    store, runner = Store(controls[0]), Reporter("r", controls[1])
    await store.put(ImageRecord(name="train"))
    for age, name in enumerate("ab"):
        await store.put(
            JobRecord(name=name, tenant="default", user="u", work=ContainerWork(image="train"), submitted_at=age)
        )
    tasks = [asyncio.create_task(each.run()) for each in (runner, Scheduler("first", controls[2]))]
    await asyncio.sleep(5)
    tasks.pop().cancel()
    tasks.append(asyncio.create_task(Scheduler("second", controls[3]).run()))
    for name in "ab":
        await asyncio.sleep(10)
        assert list(runner.jobs) == [name]
        runner.jobs[name] = runner.jobs[name].model_copy(update={"state": "ended", "exit_code": 0})
    await asyncio.sleep(2)
    await store.refresh()
    assert [past.state for past in store.records.of(PastJob).values()] == ["succeeded"] * 2
    assert not any(store.records.of(kind) for kind in LIVE_JOB_RECORDS)
    assert (runner.started, runner.jobs) == (["a", "b"], {})
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def test_each_job_runs_once_although_the_scheduler_dies():
    loop = VirtualLoop()
    loop.finish(two_jobs_across_a_failover())
    assert loop.errors == []
