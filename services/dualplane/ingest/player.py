"""Plays one source into its stream."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping

from dualplane.ingest.cost import CoreMeter
from dualplane.runtime.brokers import DataPlanes
from dualplane.runtime.producer import Producer
from dualplane.runtime.runs import DirectRegistrar
from dualplane.runtime.timing import backoff, first_to_end, now_s
from dualplane.schemas.cameras import SourceOptions
from dualplane.schemas.control import Duty
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.frames import Origin
from dualplane.schemas.heartbeat import StreamReport, StreamState
from dualplane.schemas.queues import frame_queue
from dualplane.vision.cameras.camera import Camera
from dualplane.vision.cameras.readers import Readers

log = logging.getLogger(__name__)


class Player:
    def __init__(self, duty: Duty, planes: DataPlanes) -> None:
        self.duty = duty
        self.skipped = 0
        """Frames that a slow broker cost."""
        self._planes = planes
        self._state: StreamState = "starting"
        self._reason: str | None = None

    def follow(self, duty: Duty) -> bool:
        """Takes an edit as it plays. False if that takes a new player."""
        if (duty.spec.source, duty.spec.delivery) != (self.duty.spec.source, self.duty.spec.delivery):
            return False
        self.duty = duty
        return True

    def report(self) -> StreamReport:
        return StreamReport(stream=self.duty.stream, epoch=self.duty.epoch, state=self._state, reason=self._reason)

    async def run(self) -> None:
        stream = self.duty.stream
        queue = frame_queue(stream, self.duty.spec.delivery)
        for pause_s in backoff(0.2, most_s=5.0):
            producer = Producer(stream, queue, self._planes, DirectRegistrar(stream, queue, self._planes))
            try:
                async with contextlib.aclosing(producer):
                    await self._play(producer)
            except DualplaneError as error:
                if str(error) != self._reason:
                    log.warning("%s has no source, and will be retried: %s", stream, error, extra={"stream": stream})
                self._state, self._reason = "failed", str(error)
                await asyncio.sleep(pause_s)
            else:
                self._state = "finished"
                return

    async def _play(self, producer: Producer) -> None:
        raise NotImplementedError

    async def _announce(self, run: str) -> None:
        """Tells subscribers that a run opens."""
        queue = frame_queue(self.duty.stream, self.duty.spec.delivery)
        await DirectRegistrar(self.duty.stream, queue, self._planes, lambda: run).open_run()

    async def _send(
        self,
        producer: Producer,
        image: bytes,
        origin: Origin | None,
        meta: Mapping[str, object] | None = None,
        captured_at: float | None = None,
    ) -> None:
        try:
            await producer.send(image, meta, captured_at, origin)
        except Unavailable as outage:
            self._state, self._reason = "failed", str(outage)
            await self._outlast(producer)
        self._state, self._reason = "running", None

    async def _outlast(self, producer: Producer) -> None:
        """For as long as the outage lasts."""
        while True:
            with contextlib.suppress(Unavailable):
                return await producer.flush()


class CameraPlayer(Player):
    """Holds the stream's lease whatever state the camera is in, so that one run spans every reconnection."""

    def __init__(self, duty: Duty, planes: DataPlanes, readers: Readers, on_change: Callable[[], None]) -> None:
        super().__init__(duty, planes)
        self._readers = readers
        self._on_change = on_change
        self._meter = CoreMeter()
        self._camera: Camera | None = None

    def follow(self, duty: Duty) -> bool:
        ours, theirs = (
            [getattr(spec, name) for name in (*SourceOptions.model_fields, "declared_fps")]
            for spec in (self.duty.spec, duty.spec)
        )
        return ours == theirs and super().follow(duty)

    def report(self) -> StreamReport:
        if (camera := self._camera) is None:
            return super().report()
        cores = self._meter.cores(camera.cpu_s, now_s(), reading=camera.state in ("online", "frozen"))
        about = {"camera": camera.state, "reason": self._reason or camera.reason, "decode_cores": cores}
        return super().report().model_copy(update=about)

    async def _play(self, producer: Producer) -> None:
        await producer.open()  # First, so that a service without the lease never connects to the camera.
        self._state, self._reason = "running", None
        spec = self.duty.spec
        camera = Camera(self._readers, spec, spec.declared_fps, live=spec.delivery == "live", on_change=self._changed)
        self._camera, self._meter = camera, CoreMeter()
        try:
            await first_to_end(camera.run(), self._send_all(camera, producer))
        finally:
            self._camera = None

    async def _send_all(self, camera: Camera, producer: Producer) -> None:
        stream = self.duty.stream
        while True:
            sighting = await camera.next_sighting()
            skipped, camera.backlog.skipped = camera.backlog.skipped, 0
            if (self.skipped + skipped).bit_length() > self.skipped.bit_length():  # Ever more rarely.
                log.warning("%s skips frames, because the broker is slow", stream, extra={"stream": stream})
            self.skipped += skipped
            await self._send(producer, sighting.image, sighting.origin, captured_at=sighting.captured_at)

    def _changed(self) -> None:
        if (camera := self._camera) is not None:
            stream, level = self.duty.stream, logging.WARNING if camera.reason else logging.INFO
            because = f": {camera.reason}" if camera.reason else ""
            log.log(level, "the camera of %s is %s%s", stream, camera.state, because, extra={"stream": stream})
        self._on_change()
