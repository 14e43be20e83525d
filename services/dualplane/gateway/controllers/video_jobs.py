"""Runs video jobs: each gets a lossless stream, a durable subscription, and a collector that writes its results."""

import asyncio
import contextlib
import fcntl
import secrets
from collections import deque
from pathlib import Path
from typing import BinaryIO, NamedTuple

from dualplane.gateway.jobs.files import UNUSED_VIDEO_S, JobFiles
from dualplane.gateway.jobs.videos import VideoPlanner
from dualplane.gateway.state.site_plan import Step
from dualplane.gateway.state.writer import StateWriter
from dualplane.policy.cluster.membership import Membership
from dualplane.policy.tenancy.limits import check_limits
from dualplane.policy.videos.notes import some_of
from dualplane.policy.videos.segments import expected_frames
from dualplane.policy.videos.tally import Tally
from dualplane.runtime.data.brokers import DataPlanes
from dualplane.runtime.delivery.subscriber import Subscriber
from dualplane.runtime.service.base import Spawn
from dualplane.runtime.service.timing import backoff, now_s, wall_s
from dualplane.schemas.api.bodies import Feed
from dualplane.schemas.api.jobs import VideoWork
from dualplane.schemas.control.jobs import VideoFrameMeta, VideoPlan, job_source
from dualplane.schemas.errors import DualplaneError, Refused
from dualplane.schemas.names import job_of, job_stream
from dualplane.schemas.records.base import DesiredRecord
from dualplane.schemas.records.cluster import ModelRecord, StreamRecord, SubscriptionRecord
from dualplane.schemas.records.jobs import JobProgress, JobRecord, JobRun, PastJob
from dualplane.schemas.wire.queues import Queue, durable_queue
from dualplane.schemas.wire.results import Result, with_event_ids

STALL_S = 120.0
BACKGROUND_STREAM = {"delivery": "lossless", "deadline": 60.0, "priority": -100}

_LINES_PER_DISK_CHECK = 256
_LINES_PER_TALLY = 10_000
_RUNS_REMEMBERED = 64


class ResultCollector:
    """Writes one job's results to its file, each frame once and in order. After a crash it reads the file's lines."""

    def __init__(self, job: JobRecord, plan: VideoPlan, stored: JobProgress, files: JobFiles, data: DataPlanes) -> None:
        expected = expected_frames(plan.segments, job.video_settings.fps)
        self.progress = stored.model_copy(update={"frames_expected": expected})
        self.plan = plan
        self.holds_lock = False
        """Gateways may share a folder, and only the one that has locked the file knows the progress."""
        self._restart: str | None = None
        self._restart_stored = asyncio.Event()
        self._restarted_runs = deque[str](maxlen=_RUNS_REMEMBERED)
        self._stall_after_s = STALL_S
        self._stalls_at_s = now_s() + STALL_S
        self._stream = job_stream(job.tenant, job.name)
        self._files = files
        self._data = data

    def wanted_restart(self) -> str | None:
        """A new id whenever results were lost, as in a power cut, and the video must go on from the first of those.

        No later result tells of lost last frames, so silence counts too. A needless restart only repeats work.
        """
        if self.holds_lock and now_s() > self._stalls_at_s:
            self._stall_after_s *= 2  # Reading up to the first missing frame may itself take long.
            self._restart, self._stalls_at_s = secrets.token_hex(4), now_s() + self._stall_after_s
        return self._restart

    def note_busy(self) -> None:
        """Frames are still to come, so silence says nothing."""
        self._stalls_at_s = now_s() + self._stall_after_s

    def note_stored(self, restart: str | None) -> None:
        if restart == self._restart:
            self._restart_stored.set()

    async def run(self) -> None:
        for pause_s in backoff(0.2, max_s=5.0):
            try:
                with await asyncio.to_thread(self._files.open_results, self.progress.name) as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    await self._collect(file)
                    return
            except BlockingIOError:
                self.holds_lock = False
            except DualplaneError as error:
                self._update(reason=str(error))
            except OSError as error:
                self._update(reason=f"the gateway cannot write its results ({error.strerror}); check its disk")
            await asyncio.sleep(pause_s)

    async def _collect(self, file: BinaryIO) -> None:
        async def relocate(queue: Queue) -> Queue:
            return queue  # `repair_queues` declares it again.

        job = self.progress.name
        tally = await asyncio.to_thread(self._files.tally, job, self.plan)
        file.truncate(tally.size_bytes)
        self._files.check_room()
        await asyncio.to_thread(self._files.save_tally, job, tally)
        feed = Feed(queue=durable_queue(self._stream, self._stream))
        async with contextlib.AsyncExitStack() as stack:
            await (results := Subscriber(self._stream, [feed], self._data, relocate)).open()
            stack.push_async_callback(results.close)
            self._update(frames_done=tally.lines, counts=tally.totals(), reason=None)
            async for result in results:
                if not (meta := VideoFrameMeta.of(result)):
                    continue
                if meta.frame > self.progress.frames_done:
                    await self._restart_after(result.run)
                elif meta.is_end:
                    await asyncio.to_thread(self._files.save_tally, job, tally)
                    failures = await asyncio.to_thread(self._files.failures, job, self.plan)
                    self._end({0: meta.failure} if meta.failure else failures, tally.failed_frames)
                    return
                elif meta.frame == self.progress.frames_done:
                    self._write(result, meta, file, tally)
                    if tally.lines % _LINES_PER_TALLY == 0:
                        await asyncio.to_thread(self._files.save_tally, job, tally)
                else:
                    self.note_busy()

    async def _restart_after(self, run: str) -> None:
        """Asks once for each run, and never by an earlier restart's id, which would send only repeats."""
        if run not in self._restarted_runs:
            self._restarted_runs.append(run)
            self._restart = secrets.token_hex(4)
            self._restart_stored.clear()
            # Until then the result stays unacknowledged, so a successor would ask too.
            await self._restart_stored.wait()

    def _write(self, result: Result, meta: VideoFrameMeta, file: BinaryIO, tally: Tally) -> None:
        if meta.frame % _LINES_PER_DISK_CHECK == 0:
            self._files.check_room()
        file.write(line := _log_line(result, meta, self.plan))
        file.flush()  # Before the next result is asked for, which acknowledges this one.
        tally.add(line)
        self._update(
            frames_done=tally.lines, counts=tally.totals() if result.events or result.muted else self.progress.counts
        )
        self._stall_after_s, self._stalls_at_s = STALL_S, now_s() + STALL_S

    def _end(self, failures: dict[int, str], failed_frames: int) -> None:
        frames, files, reasons = self.progress.frames_done, self.plan.segments, list(failures.values())
        if failures and len(files) > 1:
            names = some_of([files[number].name for number in failures])
            reasons = [
                f"{len(failures)} of its {len(files)} files could not be read in full ({names}), "
                "and all the rest was run; `dualplane job show` says what is missing"
            ]
        if failed_frames:
            reasons.append(
                f"{failed_frames} of its {frames} frames failed; their lines in `dualplane job logs` say why"
            )
        has_failed = failures or 0 < failed_frames == frames
        self._update(ending="failed" if has_failed else "succeeded", reason=". ".join(reasons) or None)

    def _update(self, **fields: object) -> None:
        self.progress, self.holds_lock = self.progress.model_copy(update=fields), True


def _log_line(result: Result, meta: VideoFrameMeta, plan: VideoPlan) -> bytes:
    segment = plan.segments[meta.file]
    from_stages = {key: value for key, value in result.meta.items() if key not in VideoFrameMeta.model_fields}
    fields = {
        "seq": meta.frame,
        "meta": from_stages | {"file": segment.name, "offset_s": meta.offset_s},
        # A replay is another run, and must give its events the same ids.
        "run": "",
        "events": [event.model_copy(update={"id": None}) for event in result.events],
        "muted": [event.model_copy(update={"id": None}) for event in result.muted],
    }
    left_out = {"stream", "run"} | ({"captured_at"} if segment.starts_at is None else set())
    return with_event_ids(result.model_copy(update=fields)).model_dump_json(exclude=left_out).encode() + b"\n"


class _RunningJob(NamedTuple):
    collector: ResultCollector
    task: asyncio.Task[None]


class VideoJobController:
    """Starts and stops the streams and collectors of video jobs, and stores their progress."""

    def __init__(
        self, writer: StateWriter, membership: Membership, files: JobFiles, data: DataPlanes, spawn: Spawn
    ) -> None:
        self._writer = writer
        self._records = writer.records
        self._files = files
        self._data = data
        self._membership = membership
        self._planner = VideoPlanner(files)
        self._spawn = spawn
        self._running: dict[str, _RunningJob] = {}

    async def reconcile(self) -> None:
        running = {
            name: job
            for name, run in self._records.of(JobRun).items()
            if run.attempt and (job := self._records.of(JobRecord).get(name)) and isinstance(job.work, VideoWork)
        }
        for name in self._running.keys() - running.keys():
            self._running.pop(name).task.cancel()
        for name, job in running.items():
            stored = self._records.of(JobProgress).get(name) or JobProgress(name=name)
            if not stored.ending and (progress := await self._advance(job, stored)):
                await self._record(progress)
        if self._left_over():  # Last, since it fails while any broker is down.
            async with self._writer.editing():
                await self._writer.perform(*self._left_over())

    async def sweep(self) -> None:
        """Deletes the videos and logs that no job needs any more."""
        jobs, now = dict(self._records.of(JobRecord)), wall_s()
        ended = [past.job for past in self._records.of(PastJob).values() if now - past.ended_at < UNUSED_VIDEO_S]

        def sweep() -> None:
            videos, used = (set[Path]().union(*map(self._files.videos_of, each)) for each in (jobs.values(), ended))
            self._files.sweep(set(jobs), videos, used, now)

        with contextlib.suppress(OSError):  # A file may go meanwhile, and there is a next time.
            await asyncio.to_thread(sweep)

    async def _advance(self, job: JobRecord, stored: JobProgress) -> JobProgress | None:
        """None while another gateway collects its results."""
        for model in job.models:
            if model not in self._records.of(ModelRecord):
                return stored.model_copy(update={"ending": "failed", "reason": f"model {model} was removed"})
        try:
            if started := self._running.get(job.name):
                collector = started.collector
            elif plan := await self._planner.stored_plan(job):
                collector = ResultCollector(job, plan, stored, self._files, self._data)
            else:
                raise Refused("the gateway has lost its video; cancel it, and submit it again")
            if not self._is_idle(job_stream(job.tenant, job.name)):
                collector.note_busy()
            await self._open(job, collector.plan.timezone, restart := collector.wanted_restart())
        except DualplaneError as error:
            return stored.model_copy(update={"reason": str(error)})
        if not started:
            self._running[job.name] = _RunningJob(collector, self._spawn(collector.run()))
        collector.note_stored(restart)
        return collector.progress if collector.holds_lock else None

    def _is_idle(self, stream: str) -> bool:
        """All its frames were sent, and its worker has none. A job that waits for its turn must not be replayed."""
        assignment, record = self._records.assignment(stream), self._records.of(StreamRecord).get(stream)
        worker = self._membership.find("worker", assignment.worker)
        report = worker.streams.get(stream) if worker else None
        return bool(record and record.spec.source == assignment.finished_source and report and not report.held)

    async def _open(self, job: JobRecord, timezone: str, restart: str | None) -> None:
        """A new source makes the ingest service ask again where to start."""
        name = job_stream(job.tenant, job.name)
        old = self._records.of(StreamRecord).get(name)
        source = old.spec.source if old and not restart else job_source(job.name, restart)
        # Without a rate, since a job reserves nothing.
        spec = job.video_settings.model_copy(update={"source": source, "fps": None} | BACKGROUND_STREAM)
        stream = StreamRecord(name=name, spec=spec, timezone=timezone if spec.scheduled_zones else None)
        wanted = [SubscriptionRecord(name=name, pattern=name), stream]
        if self._steps(wanted):
            async with self._writer.editing():
                check_limits(self._records, wanted)
                await self._writer.perform(*self._steps(wanted))

    def _steps(self, wanted: list[DesiredRecord]) -> list[Step]:
        steps = (Step(self._records.of(type(record)).get(record.name), record) for record in wanted)
        return [step for step in steps if step.old != step.new]

    async def _record(self, progress: JobProgress) -> None:
        if progress != (self._records.of(JobProgress).get(progress.name) or JobProgress(name=progress.name)):
            async with self._writer.editing() as store:
                if progress.name in self._records.of(JobRecord):
                    await store.put(progress)

    def _left_over(self) -> list[Step]:
        kinds: tuple[type[DesiredRecord], ...] = (StreamRecord, SubscriptionRecord)
        return [
            Step(record, None)
            for kind in kinds
            for name, record in self._records.of(kind).items()
            if (job := job_of(name)) and job not in self._records.of(JobRecord)
        ]
