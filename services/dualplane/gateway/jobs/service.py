"""What the routes of batch jobs call."""

import asyncio
import heapq
import secrets
from collections.abc import AsyncIterable, Collection
from typing import Any

from dualplane.gateway.auth.access import Caller
from dualplane.gateway.jobs.files import JobFiles
from dualplane.gateway.jobs.videos import VideoPlanner
from dualplane.gateway.jobs.views import live_view, past_view
from dualplane.gateway.state.models import ModelService
from dualplane.gateway.state.site_plan import check_stream, check_tenant, tenants
from dualplane.gateway.state.streams import find_stream
from dualplane.gateway.state.writer import StateWriter
from dualplane.policy.cluster.membership import Membership
from dualplane.policy.jobs.active import is_image_allowed
from dualplane.policy.videos.notes import plan_notes
from dualplane.policy.videos.settings import job_settings, schedule_notes
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.api.jobs import ContainerWork, Job, JobRequest, VideoRequest, VideoWork
from dualplane.schemas.control.jobs import VideoStart
from dualplane.schemas.errors import Forbidden, InvalidInput, NotFound, Refused, TooLarge
from dualplane.schemas.limits import KIB, MAX_OPEN_JOBS, MAX_WORK_BYTES
from dualplane.schemas.names import DEFAULT_TENANT, checked, scoped_name, tenant_of
from dualplane.schemas.records.cluster import ModelRecord, TokenRecord
from dualplane.schemas.records.jobs import ImageRecord, JobRecord, PastJob
from dualplane.schemas.site.spec import StreamSpec


class JobService:
    """Submits, finds, lists and cancels jobs for a caller."""

    def __init__(self, writer: StateWriter, models: ModelService, membership: Membership, files: JobFiles) -> None:
        self._files = files
        self._planner = VideoPlanner(files)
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

    async def discard_videos(self, caller: Caller, tenant: str | None, files: Collection[str]) -> None:
        """Those that a job needs stay."""
        owner = await self._tenant_for(caller, tenant)
        await self._writer.refresh()
        jobs = [job for job in self._records.of(JobRecord).values() if job.tenant == owner]
        await asyncio.to_thread(self._files.discard, owner, files, jobs)

    async def check(self, request: JobRequest, caller: Caller, size_bytes: int) -> None:
        """Raises what uploading so many bytes and then submitting would, as far as that can be known now."""
        tenant = await self._tenant_of_job(request, caller)
        self._check_queue(tenant)
        if isinstance(request.work, ContainerWork):
            self._check_container(request.work)
        else:
            await asyncio.to_thread(self._files.check_room_for_videos, tenant, size_bytes)
            await self._settings(request.work, tenant, caller)

    async def submit(self, request: JobRequest, caller: Caller) -> Job:
        name, tenant, work = secrets.token_hex(6), await self._tenant_of_job(request, caller), request.work
        self._check_queue(tenant)
        fields = await self._plan(name, work, tenant, caller) if isinstance(work, VideoRequest) else {"work": work}
        async with self._writer.editing() as store:
            if isinstance(work, ContainerWork):
                self._check_container(work)
            self._check_queue(tenant)
            job = JobRecord(
                name=name,
                tenant=tenant,
                user=request.user or self._name_of(caller),
                label=request.name,
                priority=request.priority,
                submitted_at=wall_s(),
                **fields,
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

    def video_job(self, job: str) -> JobRecord:
        record = self._records.of(JobRecord).get(job)
        if not (record and isinstance(record.work, VideoWork)):
            raise NotFound("there is no such video job")
        return record

    async def video_start(self, job: str, *, replay: bool) -> VideoStart:
        """With `replay`, from where nothing was being tracked, so that the tracks come out as they did before."""
        if (plan := await self._planner.stored_plan(record := self.video_job(job))) is None:
            raise NotFound("this gateway does not have the job's video; cancel the job, and submit it again")
        tally = await asyncio.to_thread(self._files.tally, job, plan)
        return VideoStart(
            segments=plan.segments,
            position=tally.blank if replay else tally.position,
            skip=tally.blank.frame if replay else tally.lines,
            fps=record.video_settings.fps,
            submitted_at=record.submitted_at,
        )

    async def _plan(self, job: str, request: VideoRequest, tenant: str, caller: Caller) -> dict[str, Any]:
        """Saves the plan, and returns the fields that the job's record has for it."""
        settings = await self._settings(request, tenant, caller)
        plan = await self._planner.plan(tenant, request, settings)
        await asyncio.to_thread(self._files.save_plan, job, plan)
        first = next(each.file for each in plan.segments if each.file)
        notes = plan_notes(plan.segments, plan.timezone, has_start=bool(request.start), left_out=request.left_out)
        notes += schedule_notes(settings, plan.timezone)
        work = VideoWork(file=first, model=settings.model, fps=settings.fps, track=settings.track)
        return {"work": work, "settings": settings, "notes": notes}

    async def _settings(self, request: VideoRequest, tenant: str, caller: Caller) -> StreamSpec:
        like = None
        if request.like:
            await self._writer.refresh()
            like = find_stream(self._records, checked(scoped_name, f"{tenant}/{request.like.rpartition('/')[2]}"))
        settings = job_settings(request, like.spec if like else None)
        for model in settings.models:
            await self._models.require(model, may_add=caller.is_cluster_admin)
        if like:
            try:
                check_stream(like.name, settings, self._records.of(ModelRecord))
            except InvalidInput as error:
                raise InvalidInput(f"the settings of {like.name} do not suit this job: {error}") from None
        return settings

    async def _tenant_of_job(self, request: JobRequest, caller: Caller) -> str:
        """Decided before any stream is looked up, so that no answer tells whether another tenant has it."""
        like = request.work.like if isinstance(request.work, VideoRequest) else None
        owner = tenant_of(like) if like and "/" in like else None
        if owner and request.tenant not in (None, owner):
            raise InvalidInput(f"a job of tenant {request.tenant} can only be like one of its own streams; name one")
        return await self._tenant_for(caller, request.tenant or owner)

    def _check_queue(self, tenant: str) -> None:
        if sum(job.tenant == tenant for job in self._records.of(JobRecord).values()) >= MAX_OPEN_JOBS:
            raise Refused(f"tenant {tenant} has {MAX_OPEN_JOBS} jobs that have not ended; wait, or cancel some")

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
