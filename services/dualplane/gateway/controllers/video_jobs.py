"""Gives each running video job a lossless stream, a durable subscription and a collector, and clears them away."""

import asyncio
import contextlib
from dataclasses import dataclass

from dualplane.gateway.jobs.collector import ResultCollector
from dualplane.gateway.jobs.files import JobFiles
from dualplane.gateway.state.site_plan import Step
from dualplane.gateway.state.writer import StateWriter
from dualplane.policy.tenancy.limits import check_limits
from dualplane.runtime.control.store import Store
from dualplane.runtime.data.brokers import DataPlanes
from dualplane.runtime.service.base import Spawn
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.api.jobs import VideoWork
from dualplane.schemas.control.jobs import job_source
from dualplane.schemas.errors import Refused, Unavailable
from dualplane.schemas.names import job_of, job_stream
from dualplane.schemas.records.base import DesiredRecord
from dualplane.schemas.records.cluster import ModelRecord, StreamRecord, SubscriptionRecord
from dualplane.schemas.records.jobs import JobProgress, JobRecord, JobRun, PastJob
from dualplane.schemas.site.spec import StreamSpec

LAST_IN_LINE = {"delivery": "lossless", "deadline": 60.0, "priority": -100}


@dataclass
class _Work:
    collector: ResultCollector
    task: asyncio.Task[None]


class VideoJobController:
    def __init__(self, writer: StateWriter, store: Store, files: JobFiles, data: DataPlanes, spawn: Spawn) -> None:
        self._writer = writer
        self._store = store
        self._records = store.records
        self._files = files
        self._data = data
        self._spawn = spawn
        self._works: dict[str, _Work] = {}

    async def reconcile(self) -> None:
        running = {
            name: (job, job.work)
            for name, run in self._records.of(JobRun).items()
            if run.attempt and (job := self._records.of(JobRecord).get(name)) and isinstance(job.work, VideoWork)
        }
        for name in self._works.keys() - running.keys():
            self._works.pop(name).task.cancel()
        for name, (job, work) in running.items():
            stored = self._records.of(JobProgress).get(name) or JobProgress(name=name)
            if not stored.ending and (progress := await self._advance(job, work, stored)):
                await self._record(progress)
        await self._clear_away()  # Last, since it fails while any broker is down.

    async def sweep(self) -> None:
        jobs = self._records.of(JobRecord)
        videos, used = (
            {self._files.video(job.tenant, job.work.file) for job in each if isinstance(job.work, VideoWork)}
            for each in (jobs.values(), (past.job for past in self._records.of(PastJob).values()))
        )
        with contextlib.suppress(OSError):  # A file may go meanwhile, and there is a next time.
            await asyncio.to_thread(self._files.sweep, set(jobs), videos, used, wall_s())

    async def _advance(self, job: JobRecord, work: VideoWork, stored: JobProgress) -> JobProgress | None:
        """None while another gateway sees to it."""
        if work.model not in self._records.of(ModelRecord):
            return stored.model_copy(update={"ending": "failed", "reason": f"model {work.model} was removed"})
        begun = self._works.get(job.name)
        if not begun and not self._files.video(job.tenant, work.file).exists():
            reason = "the gateway has lost its video; cancel it, and submit it again"
            return stored.model_copy(update={"reason": reason})
        take = begun.collector.take_wanted() if begun else None
        try:
            await self._open(job, work, take)
        except (Refused, Unavailable) as error:
            return stored.model_copy(update={"reason": str(error)})
        if job.name not in self._works:
            collector = ResultCollector(job, stored, self._files, self._data)
            self._works[job.name] = _Work(collector, self._spawn(collector.run()))
        collector = self._works[job.name].collector
        collector.note_stored(take)
        return collector.progress if collector.is_in_charge else None

    async def _open(self, job: JobRecord, work: VideoWork, take: str | None) -> None:
        """A new source makes the ingest service ask again where to start."""
        name = job_stream(job.tenant, job.name)
        old = self._records.of(StreamRecord).get(name)
        source = old.spec.source if old and not take else job_source(job.name, take)
        spec = StreamSpec.model_validate({"model": work.model, "track": work.track, "source": source} | LAST_IN_LINE)
        wanted = [SubscriptionRecord(name=name, pattern=name), StreamRecord(name=name, spec=spec)]
        if self._steps(wanted):
            async with self._writer.editing():
                check_limits(self._records, wanted)
                await self._writer.perform(*self._steps(wanted))

    def _steps(self, wanted: list[DesiredRecord]) -> list[Step]:
        steps = (Step(self._records.of(type(record)).get(record.name), record) for record in wanted)
        return [step for step in steps if step.old != step.new]

    async def _record(self, progress: JobProgress) -> None:
        if progress != (self._records.of(JobProgress).get(progress.name) or JobProgress(name=progress.name)):
            async with self._writer.editing():
                if progress.name in self._records.of(JobRecord):
                    await self._store.put(progress)

    async def _clear_away(self) -> None:
        if self._left_over():
            async with self._writer.editing():
                await self._writer.perform(*self._left_over())

    def _left_over(self) -> list[Step]:
        kinds: tuple[type[DesiredRecord], ...] = (StreamRecord, SubscriptionRecord)
        return [
            Step(record, None)
            for kind in kinds
            for name, record in self._records.of(kind).items()
            if (job := job_of(name)) and job not in self._records.of(JobRecord)
        ]
