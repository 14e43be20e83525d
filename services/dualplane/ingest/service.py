"""The ingest service's actor: runs a publisher for each source that is assigned to it."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from prometheus_client import Metric

from dualplane.inference.devices import usable_cores
from dualplane.ingest.cameras import CameraPublisher, MissingKeyPublisher
from dualplane.ingest.jobs import FileServer, JobPublisher
from dualplane.ingest.publisher import SourcePublisher
from dualplane.ingest.recording_reader import Recording
from dualplane.ingest.recordings import RecordingPublisher
from dualplane.ingest.spooling import SpoolManager, SpoolSettings
from dualplane.media.cameras.camera import ReaderLauncher
from dualplane.policy.cluster.reconciliation import HeldAssignments
from dualplane.policy.streams.previews import Watches
from dualplane.runtime.control.keys import Keys
from dualplane.runtime.control.plane import PREVIEW_WATCHES, ControlPlane, inbox
from dualplane.runtime.control.sealing import CannotOpen, unseal
from dualplane.runtime.control.store import Store
from dualplane.runtime.data.brokers import DataPlanes, examine_lanes, lanes_of, ping_any
from dualplane.runtime.service.base import Service
from dualplane.runtime.service.metrics import counter, gauge, stream_labels
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.control.checkup import Findings
from dualplane.schemas.control.heartbeat import Heartbeat
from dualplane.schemas.control.messages import AssignmentUpdate, StreamAssignment
from dualplane.schemas.names import job_of
from dualplane.schemas.site.cameras import is_camera
from dualplane.schemas.wire.previews import WATCH_LEASE_S, WatchPreviews

_WIND_DOWN_S = 15.0


class Ingest(Service[AssignmentUpdate]):
    """The service that reads cameras, recordings and the videos of jobs."""

    role = "ingest"

    def __init__(
        self,
        name: str,
        control: ControlPlane,
        data: DataPlanes,
        files: FileServer,
        recordings: Callable[[str], Recording] = Recording,
        spool: SpoolSettings | None = None,
        keys: Keys | None = None,
    ) -> None:
        """Without `spool` it touches no disk, and reads no camera."""
        super().__init__(name, control)
        self._data = data
        self._files = files
        self._recordings = recordings
        self._keys = keys or Keys({})
        self._store = Store(control)
        self._spools = SpoolManager(spool, data, self._store, self.spawn) if spool else None
        self._assignments = HeldAssignments()
        self._publishers: dict[str, tuple[SourcePublisher, asyncio.Task[None]]] = {}
        self._stopping: dict[asyncio.Task[None], str] = {}
        """Publishers that are saving where they were, each with its stream."""
        self._watches = Watches()
        self._watch_renewed = asyncio.Event()
        self._launcher = ReaderLauncher()
        self._cores = usable_cores()

    async def run(self) -> None:
        try:
            await super().run()
        finally:
            self._launcher.close()

    async def start(self) -> None:
        await self.listen(inbox(self.role, self.name), self.tell, AssignmentUpdate)
        await self.listen(PREVIEW_WATCHES, self._renew_watch, WatchPreviews)
        self.spawn(self._follow_watches())
        if self._spools:
            self.spawn(self._spools.keep_adopting())
        await super().start()

    async def handle(self, message: AssignmentUpdate) -> None:
        if self.leaving:
            return
        for stream in self._assignments.apply(message):
            self._reconcile(stream)
        self.heartbeat_now()

    def _renew_watch(self, watch: WatchPreviews) -> None:
        self._watches.renew(watch, now_s())
        self._watch_renewed.set()

    async def _follow_watches(self) -> None:
        """Previews are made from the frames, which have to be large enough while someone watches."""
        while True:
            self._watch_renewed.clear()
            requests = self._watches.requests(now_s())
            for stream, (publisher, _) in self._publishers.items():
                publisher.set_preview(requests[stream].format.side_px if stream in requests else 0)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(WATCH_LEASE_S if requests else None):
                    await self._watch_renewed.wait()

    def _reconcile(self, stream: str) -> None:
        """Gives the stream's present assignment to its publisher, or to a new one."""
        if self.leaving:
            return
        assignment, has_key = self._assignments.held.get(stream), True
        if assignment is not None and is_camera(assignment.spec.source or ""):
            try:
                assignment = unseal(assignment, self._keys)
            except CannotOpen:
                has_key = False
        if stream in self._publishers:
            publisher, task = self._publishers[stream]
            if assignment is not None and has_key and publisher.reconfigure(assignment):
                return
            task.cancel()
            self._stopping[task] = stream
            task.add_done_callback(self._stopping.pop)
            del self._publishers[stream]
        if assignment is not None and assignment.spec.source is not None:
            publisher = self._publisher_for(assignment, has_key=has_key)
            self._publishers[stream] = (publisher, self.spawn(self._run_publisher(publisher)))

    async def _run_publisher(self, publisher: SourcePublisher) -> None:
        if earlier := [task for task, stream in self._stopping.items() if stream == publisher.stream]:
            await asyncio.wait(earlier, timeout=_WIND_DOWN_S)
        await publisher.run()

    def _publisher_for(self, assignment: StreamAssignment, *, has_key: bool) -> SourcePublisher:
        if not has_key:
            return MissingKeyPublisher(assignment, self._data, self._keys, lambda: self._reconcile(assignment.stream))
        if job := job_of(assignment.stream):
            return JobPublisher(assignment, self._data, self._files, job)
        if is_camera(assignment.spec.source or ""):
            assert self._spools
            return CameraPublisher(
                assignment,
                self._data,
                self._launcher,
                self._spools,
                self.heartbeat_now,
                self._store,
                self._keys,
                self.name,
            )
        return RecordingPublisher(assignment, self._data, self.control, self._store, self._recordings, self.name)

    async def wind_down(self) -> None:
        tasks = [task for _, task in self._publishers.values()]
        for task in tasks:
            task.cancel()
        if tasks := [*tasks, *self._stopping]:
            await asyncio.wait(tasks, timeout=_WIND_DOWN_S)

    async def check_ready(self) -> None:
        await super().check_ready()
        await ping_any(self._data)

    async def examine(self, *, throughput: bool) -> Findings:
        lanes = await examine_lanes(self._data, throughput=throughput)
        return (await super().examine(throughput=throughput)).model_copy(update={"lanes": lanes})

    def metrics(self) -> Iterator[Metric]:
        yield from super().metrics()
        reports = self.heartbeat().streams
        up = {
            stream_labels(report.stream): report.state != "failed" and report.camera in (None, "online")
            for report in reports
        }
        yield gauge("source_up", "Whether the stream's source can be read and sent.", up, "tenant", "stream")
        skipped = sum(publisher.skipped for publisher, _ in self._publishers.values())
        yield counter("camera_frames_skipped", "Frames dropped, because the broker was slow.", skipped)
        spools = {stream_labels(each.stream): each.spool.size_bytes if each.spool else 0 for each in reports}
        yield gauge("camera_spool_bytes", "What waits on disk for the broker.", spools, "tenant", "stream")

    def heartbeat(self) -> Heartbeat:
        reports = [publisher.report() for publisher, _ in self._publishers.values()]
        lanes = lanes_of(self._data)
        problems = list(self._spools.problems()) if self._spools else []
        fields = {"streams": reports, "cores": self._cores, "lanes": lanes, "problems": problems}
        return super().heartbeat().model_copy(update=fields)
