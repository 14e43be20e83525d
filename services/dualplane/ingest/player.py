"""Plays one source into its stream."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from pathlib import Path

from dualplane.runtime.data import DataPlane
from dualplane.runtime.producer import Producer
from dualplane.runtime.runs import DirectRegistrar
from dualplane.runtime.timing import backoff
from dualplane.schemas.control import Duty, StreamReport, StreamState
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.queues import frame_queue
from dualplane.vision.footage import Shot
from dualplane.vision.playback import play

log = logging.getLogger(__name__)


class Player:
    def __init__(self, duty: Duty, plane: DataPlane) -> None:
        self.duty = duty
        self._plane = plane
        self._state: StreamState = "starting"
        self._reason: str | None = None

    def would_play_alike(self, other: Duty) -> bool:
        """A change of model or deadline is the worker's business, and must not restart the source."""
        ours, theirs = (
            (spec.source, spec.declared_fps, spec.delivery, spec.loops) for spec in (self.duty.spec, other.spec)
        )
        return ours == theirs

    def report(self) -> StreamReport:
        return StreamReport(stream=self.duty.stream, epoch=self.duty.epoch, state=self._state, reason=self._reason)

    async def run(self) -> None:
        for pause_s in backoff(0.2, most_s=5.0):
            try:
                await self._play()
            except DualplaneError as error:
                if str(error) != self._reason:
                    stream = self.duty.stream
                    log.warning("%s has no source, and will be retried: %s", stream, error, extra={"stream": stream})
                self._state, self._reason = "failed", str(error)
                await asyncio.sleep(pause_s)
            else:
                self._state = "finished"
                return

    async def _play(self) -> None:
        stream, spec = self.duty.stream, self.duty.spec
        assert spec.source is not None
        queue = frame_queue(stream, spec.delivery)
        producer = Producer(stream, queue, self._plane, DirectRegistrar(stream, queue, self._plane))
        shots = play(Path(spec.source), spec.declared_fps, paced=spec.declared_fps is not None, loop=spec.loops)
        async with contextlib.aclosing(shots), contextlib.aclosing(producer):
            await self._send_all(shots, producer)

    async def _send_all(self, shots: AsyncIterator[Shot], producer: Producer) -> None:
        async for shot in shots:
            if not producer.run:
                await producer.open()  # Only now, so that a source that cannot be read opens no run.
            self._state, self._reason = "running", None
            try:
                await producer.send(shot.image, shot.meta)
            except Unavailable as error:
                await self._outlast(error, producer)

    async def _outlast(self, outage: Unavailable, producer: Producer) -> None:
        """Carries on with the same run afterwards, or a long outage would play the source from its start again."""
        self._state, self._reason = "failed", str(outage)
        while True:
            with contextlib.suppress(Unavailable):
                return await producer.flush()
