"""Publishes a live camera's frames into its stream."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from dualplane.ingest.played_marks import PlayedMarks
from dualplane.ingest.publisher import CoreMeter, SourcePublisher
from dualplane.ingest.spooling import SendQueue, SpoolManager
from dualplane.media.cameras.camera import Camera, ReaderLauncher
from dualplane.runtime.control.keys import Keys
from dualplane.runtime.control.sealing import CannotOpen, unseal
from dualplane.runtime.control.store import Store
from dualplane.runtime.delivery.producer import Producer, new_run_id
from dualplane.runtime.service.timing import first_to_end, now_s
from dualplane.schemas.control.heartbeat import StreamReport
from dualplane.schemas.control.messages import StreamAssignment
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.wire.frames import SendPosition

_LAST_SEND_S = 1.0
_KEY_RETRY_S = 1.0
_BEHIND = (
    "its video arrives faster than the ingest service decodes it, so results and alarms are seconds late; "
    "use the camera's substream, or add a box"
)


@dataclass(repr=False)
class CameraPublisher(SourcePublisher):
    """Publishes a camera. It keeps the stream's lease in any state, so one run spans every reconnection and edit."""

    _launcher: ReaderLauncher
    _spools: SpoolManager
    _on_change: Callable[[], None]
    _store: Store
    _keys: Keys
    _service: str
    _meter: CoreMeter = field(default_factory=CoreMeter)
    _camera: Camera | None = None

    @property
    def skipped(self) -> int:
        return self._camera.buffer.skipped if self._camera else 0

    def reconfigure(self, assignment: StreamAssignment) -> bool:
        if (is_applied := super().reconfigure(assignment)) and self._camera:
            self._camera.configure(assignment.spec, assignment.spec.declared_fps)
        return is_applied

    def _resize(self) -> None:
        super()._resize()
        if self._camera:
            self._camera.resize(self._sizing)

    def report(self) -> StreamReport:
        if (camera := self._camera) is None:
            return super().report()
        cores = self._meter.cores(camera.cpu_s, now_s(), reading=camera.state in ("online", "frozen"))
        spool = self._spools.report(self.stream) if self.assignment.spec.delivery == "lossless" else None
        reason = self._reason or camera.reason or (_BEHIND if camera.is_behind else None)
        fields = {"camera": camera.state, "reason": reason, "decode_cores": cores, "spool": spool}
        return super().report().model_copy(update=fields | {"decoded_on": camera.decoded_on})

    async def _publish(self, producer: Producer) -> None:
        # First, so that a second service never connects to the camera. A broker that is down is what the spool is for.
        with contextlib.suppress(Unavailable):
            await producer.take_lease()
        producer.resume(SendPosition(run=new_run_id()))
        marks = PlayedMarks(self._store, self._keys, self.assignment, self._service, producer.run)
        played = await marks.load()
        async with self._spools.opened(self.stream, producer.run, self.assignment.spec.delivery) as send_queue:
            self._state, self._reason = "running", None
            spec = self.assignment.spec
            camera = Camera(self._launcher, spec, spec.declared_fps, send_queue.buffer, self._changed)
            camera.played = played
            camera.resize(self._sizing)
            self._camera, self._meter = camera, CoreMeter()
            saving = send_queue.keep_saving(lambda: self._spools.room_bytes(self.stream))
            try:
                sending = self._send_all(camera, send_queue, producer)
                await first_to_end(camera.run(), saving, sending, marks.keep_saving(camera))
            except asyncio.CancelledError:
                with contextlib.suppress(DualplaneError, TimeoutError):
                    async with asyncio.timeout(_LAST_SEND_S):
                        while producer.sent and send_queue.unsent:
                            await send_queue.send_next(producer)
                await marks.save_last(camera)
                raise
            finally:
                self._camera = None

    async def _send_all(self, camera: Camera, send_queue: SendQueue, producer: Producer) -> None:
        stream, skipped = self.stream, 0
        await self._spools.earlier_runs_sent(stream)
        await self._retry_while_down(lambda: self._announce(producer.run))
        while True:
            await camera.sampled(send_queue.sent)
            await self._retry_while_down(lambda: send_queue.send_next(producer))
            if self.skipped.bit_length() > skipped.bit_length():  # Each time that the count doubles.
                self._log.warning("%s skips frames, because the broker is slow", stream)
            skipped = self.skipped

    def _changed(self) -> None:
        if (camera := self._camera) is not None:
            stream, level = self.stream, logging.WARNING if camera.reason else logging.INFO
            because = f": {camera.reason}" if camera.reason else ""
            self._log.log(level, "the camera of %s is %s%s", stream, camera.state, because)
        self._on_change()


@dataclass(repr=False)
class MissingKeyPublisher(SourcePublisher):
    """Stands in for a camera whose secrets cannot be decrypted, and reports why until the key's file is there."""

    _keys: Keys
    _on_key: Callable[[], None]

    def reconfigure(self, assignment: StreamAssignment) -> bool:
        return False

    async def run(self) -> None:
        while True:
            try:
                unseal(self.assignment, self._keys)
            except CannotOpen as error:
                if str(error) != self._reason:
                    self._log.error("%s cannot be read: %s", self.stream, error)
                self._state, self._reason = "failed", str(error)
                await asyncio.sleep(_KEY_RETRY_S)
            else:
                return self._on_key()
