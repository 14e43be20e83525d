"""What the routes of batch jobs call."""

import asyncio
import heapq
import secrets
from collections.abc import AsyncIterable
from pathlib import Path

from dualplane.gateway.auth.access import Caller
from dualplane.gateway.jobs.files import JobFiles
from dualplane.gateway.jobs.views import live_view, past_view
from dualplane.gateway.state.models import ModelService
from dualplane.gateway.state.site_plan import check_tenant, tenants
from dualplane.gateway.state.writer import StateWriter
from dualplane.policy.cluster.membership import Membership
from dualplane.policy.jobs.active import is_image_allowed
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.api.jobs import ContainerWork, Job, JobRequest, VideoWork
from dualplane.schemas.errors import Forbidden, InvalidInput, NotFound, Refused, TooLarge
from dualplane.schemas.limits import KIB, MAX_OPEN_JOBS, MAX_WORK_BYTES
from dualplane.schemas.names import DEFAULT_TENANT
from dualplane.schemas.records.cluster import TokenRecord
from dualplane.schemas.records.jobs import ImageRecord, JobRecord, PastJob


class JobService:
    """Submits, finds, lists and cancels jobs for a caller."""

    def __init__(self, writer: StateWriter, models: ModelService, membership: Membership, files: JobFiles) -> None:
        self._files = files
        self._writer = writer
        self._models = models
        self._records = writer.records
        self._membership = membership

    async def receive_video(self, caller: Caller, tenant: str | None, size: int, chunks: AsyncIterable[bytes]) -> str:
        with self._files.new_video(await self._tenant_for(caller, tenant), size) as (file, target):
            async for chunk in chunks:
                await asyncio.to_thread(self._files.write_video, target, chunk)
            await asyncio.to_thread(self._files.sync_video, target)
        return file

    async def submit(self, request: JobRequest, caller: Caller) -> Job:
        tenant, work = await self._tenant_for(caller, request.tenant), request.work
        if isinstance(work, VideoWork):
            if not self._files.video(tenant, work.file).exists():
                raise NotFound(
                    f"tenant {tenant} has no such video; send it to /v1/job-videos, and submit within an hour"
                )
            await self._models.require(work.model, may_add=caller.is_cluster_admin)
        async with self._writer.editing() as store:
            if isinstance(work, ContainerWork):
                self._check_container(work)
            if sum(job.tenant == tenant for job in self._records.of(JobRecord).values()) >= MAX_OPEN_JOBS:
                raise Refused(f"tenant {tenant} has {MAX_OPEN_JOBS} jobs that have not ended; wait, or cancel some")
            job = JobRecord(
                name=secrets.token_hex(6),
                tenant=tenant,
                user=request.user or self._name_of(caller),
                label=request.name,
                priority=request.priority,
                work=work,
                submitted_at=wall_s(),
            )
            await store.put(job)
        return live_view(job, self._records, self._membership, wall_s())

    async def find(self, job: str, caller: Caller) -> Job:
        if job not in self._records.of(PastJob) and job not in self._records.of(JobRecord):
            await self._writer.refresh()  # Another gateway may have just taken it.
        past, live = self._records.of(PastJob).get(job), self._records.of(JobRecord).get(job)
        view = past_view(past) if past else live_view(live, self._records, self._membership, wall_s()) if live else None
        if view is None or not caller.sees(view.tenant):
            raise NotFound(f"there is no job {job[:40]!r}; see `dualplane job list`")
        return view

    def list(self, caller: Caller, ended: int) -> list[Job]:
        """All that have not ended, and the last that have, in the order of their submission."""
        history, now = self._records.of(PastJob), wall_s()
        visible = (past for past in history.values() if caller.sees(past.job.tenant))
        views = [past_view(past) for past in heapq.nlargest(ended, visible, key=lambda past: past.ended_at)]
        views += [
            live_view(job, self._records, self._membership, now)
            for job in self._records.of(JobRecord).values()
            if caller.sees(job.tenant) and job.name not in history
        ]
        return sorted(views, key=lambda view: view.submitted_at)

    async def cancel(self, job: str, caller: Caller) -> Job:
        """One that has ended stays as it is."""
        caller.require("produce", (await self.find(job, caller)).tenant)
        async with self._writer.editing() as store:
            if (record := self._records.of(JobRecord).get(job)) and not record.cancelled:
                await store.put(record.model_copy(update={"cancelled": True}))
        return await self.find(job, caller)

    def video_job(self, job: str) -> tuple[JobRecord, VideoWork, Path]:
        """With the path of its video."""
        record = self._records.of(JobRecord).get(job)
        if not (record and isinstance(work := record.work, VideoWork)):
            raise NotFound("there is no such video job")
        if not (video := self._files.video(record.tenant, work.file)).exists():
            raise NotFound("this gateway does not have the job's video; cancel the job, and submit it again")
        return record, work, video

    async def _tenant_for(self, caller: Caller, asked: str | None) -> str:
        tenant = asked or caller.tenant or DEFAULT_TENANT
        caller.require("produce", tenant)
        if tenant not in tenants(self._records):
            await self._writer.refresh()
            check_tenant(tenant, tenants(self._records))
        return tenant

    def _check_container(self, work: ContainerWork) -> None:
        patterns = sorted(self._records.of(ImageRecord))
        if not is_image_allowed(work.image, patterns):
            allowed = f"use one of {', '.join(patterns[:10])}, or " if patterns else ""
            raise Forbidden(f"the image {work.image} is not allowed; {allowed}have an admin add it under images")
        if work.gpu_types and not work.gpus:
            raise InvalidInput("a GPU type was named, but no GPU was asked for; set gpus", ("work", "gpus"))
        if len(work.model_dump_json().encode()) > MAX_WORK_BYTES:
            raise TooLarge(f"a command and its variables may have {MAX_WORK_BYTES // KIB} KiB; put more in the image")

    def _name_of(self, caller: Caller) -> str:
        token = self._records.of(TokenRecord).get(caller.token_id or "")
        return (token.label or token.name) if token else "admin"
