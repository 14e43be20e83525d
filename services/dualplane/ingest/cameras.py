"""Plays a camera into its stream."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from dualplane.ingest.publisher import CoreMeter, SourcePublisher
from dualplane.ingest.spooling import SendQueue, SpoolManager
from dualplane.media.cameras.camera import Camera
from dualplane.media.cameras.launcher import ReaderLauncher
from dualplane.runtime.control.keys import Keys
from dualplane.runtime.control.sealing import CannotOpen, unseal
from dualplane.runtime.data.brokers import DataPlanes
from dualplane.runtime.delivery.producer import Producer, new_run_id
from dualplane.runtime.service.timing import first_to_end, now_s
from dualplane.schemas.control.heartbeat import StreamReport
from dualplane.schemas.control.messages import StreamAssignment
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.wire.frames import SendPosition

log = logging.getLogger(__name__)


_LAST_SEND_S = 1.0


class CameraPublisher(SourcePublisher):
    """Holds the stream's lease whatever state the camera is in, so that one run spans every reconnection and edit."""

    def __init__(
        self,
        assignment: StreamAssignment,
        planes: DataPlanes,
        readers: ReaderLauncher,
        spools: SpoolManager,
        on_change: Callable[[], None],
    ) -> None:
        super().__init__(assignment, planes)
        self._readers = readers
        self._spools = spools
        self._on_change = on_change
        self._meter = CoreMeter()
        self._camera: Camera | None = None

    @property
    def skipped(self) -> int:
        return self._camera.backlog.skipped if self._camera else 0

    def follow(self, assignment: StreamAssignment) -> bool:
        if (follows := super().follow(assignment)) and self._camera:
            self._camera.configure(assignment.spec, assignment.spec.declared_fps)
        return follows

    def report(self) -> StreamReport:
        if (camera := self._camera) is None:
            return super().report()
        cores = self._meter.cores(camera.cpu_s, now_s(), reading=camera.state in ("online", "frozen"))
        spool = self._spools.report(self.assignment.stream) if self.assignment.spec.delivery == "lossless" else None
        about = {"camera": camera.state, "reason": self._reason or camera.reason, "decode_cores": cores, "spool": spool}
        return super().report().model_copy(update=about)

    async def _play(self, producer: Producer) -> None:
        # First, so that a rival never connects to the camera. A broker that is down is what the spool is for.
        with contextlib.suppress(Unavailable):
            await producer.take_lease()
        producer.resume(SendPosition(run=new_run_id()))
        stream = self.assignment.stream
        async with self._spools.opened(stream, producer.run, self.assignment.spec.delivery) as outbox:
            self._state, self._reason = "running", None
            spec = self.assignment.spec
            camera = Camera(self._readers, spec, spec.declared_fps, outbox.backlog, self._changed)
            self._camera, self._meter = camera, CoreMeter()
            saving = outbox.keep_saving(lambda: self._spools.room_bytes(stream))
            try:
                await first_to_end(camera.run(), saving, self._send_all(camera, outbox, producer))
            except asyncio.CancelledError:
                with contextlib.suppress(DualplaneError, TimeoutError):
                    async with asyncio.timeout(_LAST_SEND_S):
                        while producer.sent and outbox.unsent:
                            await outbox.send_next(producer)
                raise
            finally:
                self._camera = None

    async def _send_all(self, camera: Camera, outbox: SendQueue, producer: Producer) -> None:
        stream, skipped = self.assignment.stream, 0
        await self._spools.earlier_runs_sent(stream)
        await self._outlast(lambda: self._announce(producer.run))
        while True:
            await camera.sampled(outbox.sent)
            await self._outlast(lambda: outbox.send_next(producer))
            if self.skipped.bit_length() > skipped.bit_length():  # Ever more rarely.
                log.warning("%s skips frames, because the broker is slow", stream, extra={"stream": stream})
            skipped = self.skipped

    def _changed(self) -> None:
        if (camera := self._camera) is not None:
            stream, level = self.assignment.stream, logging.WARNING if camera.reason else logging.INFO
            because = f": {camera.reason}" if camera.reason else ""
            log.log(level, "the camera of %s is %s%s", stream, camera.state, because, extra={"stream": stream})
        self._on_change()


_KEY_RETRY_S = 1.0


class MissingKeyPublisher(SourcePublisher):
    """Reports why, until the key's file appears or is put back."""

    def __init__(
        self, assignment: StreamAssignment, planes: DataPlanes, keys: Keys, on_key: Callable[[], None]
    ) -> None:
        super().__init__(assignment, planes)
        self._keys = keys
        self._on_key = on_key

    def follow(self, assignment: StreamAssignment) -> bool:
        return False

    async def run(self) -> None:
        while True:
            try:
                unseal(self.assignment, self._keys)
            except CannotOpen as error:
                if str(error) != self._reason:
                    log.error(
                        "%s cannot be read: %s", self.assignment.stream, error, extra={"stream": self.assignment.stream}
                    )
                self._state, self._reason = "failed", str(error)
                await asyncio.sleep(_KEY_RETRY_S)
            else:
                return self._on_key()
