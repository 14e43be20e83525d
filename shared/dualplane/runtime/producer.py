"""One run of a stream: numbers the frames and sees each into the broker, through any reconnection."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping
from typing import Any, Protocol

from dualplane.runtime.data import DataPlane, Full, Locked, Missing, Sender
from dualplane.runtime.timing import backoff, now_s, wall_s
from dualplane.schemas.api import OpenedRun
from dualplane.schemas.codec import encode
from dualplane.schemas.errors import DualplaneError, InvalidInput, Refused, Unavailable
from dualplane.schemas.frames import EndOfRun, Frame, Origin, check_meta
from dualplane.schemas.limits import check_frame_size
from dualplane.schemas.queues import Queue

log = logging.getLogger(__name__)

OUTAGE_LIMIT_S = 60.0
_PREDECESSOR_WAIT_S = 1.0  # A producer that has just died may hold the lease for a moment longer.
_CLOSE_TIMEOUT_S = 5.0


class Registrar(Protocol):
    """What a producer needs done that takes more rights than sending."""

    async def locate(self) -> Queue:
        """Raises `NotFound` if the stream was deleted."""

    async def open_run(self) -> OpenedRun: ...

    async def close_run(self, run: str, count: int) -> None: ...


class Producer:
    """Keeps one frame unconfirmed at most, so that a retry can repeat a frame but never reorder it."""

    def __init__(self, stream: str, queue: Queue, plane: DataPlane, registrar: Registrar) -> None:
        self.stream = stream
        self.run = ""
        self.sent = 0
        self._queue = queue
        self._plane = plane
        self._registrar = registrar
        self._sender: Sender | None = None
        self._unconfirmed: bytes | None = None
        self._clock_offset_s = 0.0
        self._turn = asyncio.Lock()
        self._closed = False

    async def open(self) -> None:
        give_up_s = now_s() + _PREDECESSOR_WAIT_S
        for pause_s in backoff():
            try:
                self._sender = await self._plane.produce(self._queue)
                break
            except Locked:
                if now_s() > give_up_s:
                    raise self._has_rival() from None
                await asyncio.sleep(pause_s)
        try:
            opened = await self._registrar.open_run()
        except BaseException:
            await self._disconnect()
            raise
        self.run = opened.run
        self._clock_offset_s = opened.now - now_s()

    async def send(
        self,
        image: bytes,
        meta: Mapping[str, Any] | None = None,
        captured_at: float | None = None,
        origin: Origin | None = None,
    ) -> int:
        check_frame_size(len(image))
        meta = check_meta(meta or {})
        async with self._turn:
            if self._closed:
                raise InvalidInput(f"{self.stream} is closed; publish to it again")
            # An earlier send may have been cancelled. Finishing it leaves no hole, and reuses no number.
            await self._flush()
            frame = Frame(
                run=self.run,
                seq=self.sent,
                sent_at=now_s() + self._clock_offset_s,
                captured_at=wall_s() if captured_at is None else captured_at,
                image=image,
                meta=meta,
                origin=origin,
            )
            self._unconfirmed = encode(frame)
            self.sent += 1
            await self._flush()
            return frame.seq

    async def flush(self) -> None:
        """Finishes a send that raised or was cancelled."""
        async with self._turn:
            await self._flush()

    async def aclose(self) -> None:
        """Never raises: every accepted frame is in the broker already."""
        if self._closed:
            return
        self._closed = True
        try:
            if self.sent and not self._queue.lossless:  # Only a live stream can lose its last frames.
                await self._mark_end()
        finally:
            await self._disconnect()

    async def _mark_end(self) -> None:
        # Twice, because the next run's frames can push the first out of the queue.
        with contextlib.suppress(DualplaneError, TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_S), self._turn:
                self._unconfirmed = encode(EndOfRun(run=self.run, count=self.sent))
                await self._flush()
        with contextlib.suppress(DualplaneError, TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                await self._registrar.close_run(self.run, self.sent)

    async def _flush(self) -> None:
        pauses = backoff(0.02)
        answered_s = now_s()
        while self._unconfirmed is not None:
            try:
                if self._sender is None or self._sender.lost.is_set():
                    await self._disconnect()
                    self._sender = await self._plane.produce(self._queue)
                # The end of a live run must outlast a restart of the broker, or its last frames get no outcome.
                await self._sender.send(self._unconfirmed, persistent=self._queue.lossless or self._closed)
            except Full:
                answered_s = now_s()  # Back-pressure, for as long as it lasts.
            except (Unavailable, Locked, Missing) as error:
                await self._recover(error, silent_s=now_s() - answered_s)
            else:
                self._unconfirmed = None
                return
            await asyncio.sleep(next(pauses))

    async def _recover(self, error: DualplaneError, silent_s: float) -> None:
        if self._sender is not None:
            log.warning("%s lost its broker, and reconnects: %s", self.stream, error)
        await self._disconnect()
        if silent_s > OUTAGE_LIMIT_S:
            raise self._has_rival() if isinstance(error, Locked) else error
        if isinstance(error, Missing):
            with contextlib.suppress(Unavailable):
                self._queue = await self._registrar.locate()

    async def _disconnect(self) -> None:
        sender, self._sender = self._sender, None
        if sender is not None:
            await sender.close()

    def _has_rival(self) -> Refused:
        return Refused(f"{self.stream} has another producer; stop that one, or publish under another name")
