"""The sending end of a stream: numbers the frames of a run, and gets each into a broker through any outage.

A run is one opening of a stream. A leg is the part of a run that went through one broker, named by its first `seq`.
"""

import asyncio
import contextlib
import itertools
import logging
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from pydantic import ValidationError

from dualplane.policy.streams.overload import Throttle
from dualplane.runtime.data.brokers import BROKER_FAILURES, DataPlanes, brokers_for, on_each, on_first, take_when_free
from dualplane.runtime.data.plane import Full, Locked, Missing, Sender
from dualplane.runtime.service.timing import backoff, now_s, wall_s
from dualplane.schemas.api.bodies import OpenedRun
from dualplane.schemas.codec import Malformed, decode, encode
from dualplane.schemas.errors import DualplaneError, InvalidInput, Refused, Unavailable
from dualplane.schemas.limits import check_frame_size
from dualplane.schemas.names import routing_key, tenant_of
from dualplane.schemas.wire.batches import MAX_BATCH_BYTES, MAX_BATCH_FRAMES, pack_frames
from dualplane.schemas.wire.frames import Allowance, EndOfRun, Frame, Origin, SendPosition, check_meta
from dualplane.schemas.wire.queues import Queue
from dualplane.schemas.wire.results import DROPPED, SKIPPED, WITHHELD, RunNotice

log = logging.getLogger(__name__)

OUTAGE_LIMIT_S = 60.0
BLOCKED_AFTER_S = 2.0
_CLOSE_TIMEOUT_S = 5.0


class RunManager(Protocol):
    """Finds a stream's queue, and opens and closes its runs. That takes more rights than sending."""

    async def locate(self) -> Queue:
        """Raises `NotFound` if the stream was deleted."""

    async def open_run(self) -> OpenedRun: ...

    async def close_run(self, run: str, count: int) -> None: ...


def new_run_id() -> str:
    return secrets.token_hex(8)


class DirectRunManager:
    """The `RunManager` of a service, which may publish the notices itself. The SDK asks the gateway instead."""

    def __init__(self, stream: str, queue: Queue, planes: DataPlanes, new_id: Callable[[], str] = new_run_id) -> None:
        self._new_id = new_id
        self._stream = stream
        self._queue = queue
        self._planes = planes

    async def locate(self) -> Queue:
        return self._queue

    async def open_run(self) -> OpenedRun:
        run = self._new_id()
        await self._announce(RunNotice(stream=self._stream, run=run))
        return OpenedRun(run=run, now=wall_s(), takes_batches=True)

    async def close_run(self, run: str, count: int) -> None:
        await self._announce(RunNotice(stream=self._stream, run=run, count=count))

    async def _announce(self, notice: RunNotice) -> None:
        """Through one broker only: a copy that a later reader found would reopen a run that has been answered."""
        tenant, keys = tenant_of(self._stream), [routing_key(self._stream)]
        planes = [self._planes[broker] for broker in brokers_for(self._stream, self._planes)]
        # A full subscription must not keep a producer out, and a lossless run needs no notice.
        with contextlib.suppress(Full):
            await on_first(planes, lambda plane: plane.publish(tenant, keys, encode(notice), persistent=True))


class BrokerFailover:
    """Holds a producer's lease on each broker, and switches to another when the one in use fails."""

    def __init__(self, stream: str, queue: Queue, planes: DataPlanes, *, exclusive: bool = True) -> None:
        self.queue = queue
        self._stream = stream
        self._planes = planes
        self._exclusive = exclusive
        self._preference = brokers_for(stream, planes)
        self._senders: dict[str, Sender] = {}

    @property
    def broker(self) -> str:
        return self._preference[0]

    @property
    def has_choice(self) -> bool:
        return len(self._preference) > 1

    def prefer(self, broker: str) -> None:
        self._preference = sorted(self._preference, key=lambda name: name != broker)

    async def open(self) -> None:
        """Locks every broker that is up, or a second producer could take another. Raises `Locked` if there is one."""
        try:
            await on_each({name: name for name in self._preference}, self._acquire)
        except BaseException:
            await self.close()
            raise

    async def sender(self) -> Sender:
        """On the same broker as before, unless that one fails and another does not."""
        held = self._senders.get(self.broker)
        if held and not held.lost.is_set() and not held.misplaced.is_set():
            return held
        await self.drop(by_failure=held is not None and held.lost.is_set())
        failures: list[DualplaneError] = []
        for name in self._preference:
            try:
                sender = await self._acquire(name)
            except BROKER_FAILURES as error:
                failures.append(error)
                continue
            if failures:
                log.warning("%s goes on through broker %s: %s", self._stream, name, failures[0])
                self.prefer(name)
            return sender
        raise failures[0]

    async def drop(self, *, by_failure: bool) -> None:
        if sender := self._senders.pop(self.broker, None):
            if by_failure:
                log.warning("%s lost its broker, and reconnects", self._stream)
            await sender.close()

    async def close(self) -> None:
        senders, self._senders = self._senders, {}
        await asyncio.gather(*(sender.close() for sender in senders.values()))

    async def _acquire(self, name: str) -> Sender:
        if name in self._senders and self._senders[name].lost.is_set():
            await self._senders.pop(name).close()
        if name not in self._senders:
            self._senders[name] = await self._planes[name].produce(self.queue, exclusive=self._exclusive)
        return self._senders[name]


class OutgoingFrame(NamedTuple):
    """A frame that has yet to be numbered."""

    image: bytes
    meta: Mapping[str, Any] | None = None
    captured_at: float | None = None
    origin: Origin | None = None
    least_seq: int = 0
    """As if `skip_to` were called with it just before."""


class Producer:
    """Sends one run. It keeps one message unconfirmed at most, so a retry can repeat frames but never reorder them.

    The frames that come meanwhile go together in the next, and share its confirm. Several unconfirmed messages would
    not do: a full queue may refuse one and take the next.
    """

    def __init__(
        self,
        stream: str,
        queue: Queue,
        planes: DataPlanes,
        run_manager: RunManager,
        *,
        exclusive: bool = True,
        throttle: type[Throttle] = Throttle,
    ) -> None:
        self.stream = stream
        self.run = ""
        self.sent = 0
        self._failover = BrokerFailover(stream, queue, planes, exclusive=exclusive)
        self._run_manager = run_manager
        self._waiting: dict[asyncio.Future[int], OutgoingFrame] = {}
        """In order, by what its caller awaits. A caller that gives up takes its own out."""
        self._callers = 0
        self._sending: asyncio.Task[None] | None = None
        """It runs only while there are callers, and the last of them cancels it."""
        self._unconfirmed: list[Frame] | EndOfRun | None = None
        self._most_frames = MAX_BATCH_FRAMES
        self._offered_s = 0.0
        self._tried_s = 0.0
        self._broker = self._failover.broker
        self._leg = 0
        self._skip_to = 0
        self._throttle = throttle()
        self._clock_offset_s = 0.0
        self._lock = asyncio.Lock()
        self._closed = False
        self._lease_released = False

    @property
    def position(self) -> SendPosition:
        return SendPosition(run=self.run, next_seq=self.sent, leg=self._leg, broker=self._broker)

    @property
    def is_blocked(self) -> bool:
        """The broker has not taken the last frame, and should have by now. A caller that gave up does not count."""
        is_trying = self._lock.locked() or now_s() - self._tried_s < 2 * BLOCKED_AFTER_S
        return is_trying and isinstance(self._unconfirmed, list) and now_s() - self._offered_s >= BLOCKED_AFTER_S

    async def take_lease(self) -> None:
        if not await take_when_free(self._failover.open):
            raise self._other_producer_error()

    async def open(self) -> None:
        await self.take_lease()
        try:
            opened = await self._run_manager.open_run()
        except BaseException:
            await self._failover.close()
            raise
        self.run = opened.run
        self._clock_offset_s = opened.now - now_s()
        self._most_frames = MAX_BATCH_FRAMES if opened.takes_batches else 1

    def resume(self, position: SendPosition) -> None:
        """Instead of `open`, for a service that names its runs itself, and whose clock is the cluster's."""
        self.run, self.sent, self._leg = position.run, position.next_seq, position.leg
        self._broker = position.broker or self._failover.broker
        self._failover.prefer(self._broker)
        self._clock_offset_s = wall_s() - now_s()

    def begin_leg(self) -> None:
        """Starts a new leg. Call it when it is not known which broker the earlier frames went through."""
        if self._failover.has_choice:
            self._leg = self.sent

    @property
    def next_seq(self) -> int:
        return max(self.sent, self._skip_to)

    def skip_to(self, seq: int) -> None:
        """The frames before `seq` that have not been sent never will be. They come out as `dropped`."""
        self._skip_to = max(self._skip_to, seq)

    async def send(
        self,
        image: bytes,
        meta: Mapping[str, Any] | None = None,
        captured_at: float | None = None,
        origin: Origin | None = None,
    ) -> int:
        with self._queued([_checked(OutgoingFrame(image, meta, captured_at, origin))]) as (confirmed,):
            return await confirmed

    async def send_many(self, frames: Iterable[OutgoingFrame]) -> None:
        """In as few messages as they fit. Returns once the broker has them all.

        If it raises or is cancelled, those below `sent` have their numbers, and `flush` finishes them.
        """
        with self._queued([_checked(frame) for frame in frames]) as confirmed:
            await asyncio.gather(*confirmed)

    async def flush(self) -> None:
        """Finishes a send that raised or was cancelled."""
        async with self._lock:
            await self._flush()

    async def report_skipped(self, captured_at: float | None = None) -> None:
        """With no later frame to tell of those that were skipped, the last of them does. It may be tried again."""
        async with self._lock:
            await self._flush()
            if self._skip_to > self.sent:
                last = OutgoingFrame(b"", None, captured_at, Origin(status=DROPPED, reason=SKIPPED))
                self._unconfirmed = [self._number(self._skip_to - 1, last)]
                await self._flush()

    async def aclose(self) -> None:
        """Never raises: every accepted frame is in the broker already."""
        if self._closed:
            return
        self._closed = True
        try:
            if self._skip_to > self.sent:
                with contextlib.suppress(DualplaneError, TimeoutError):
                    async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                        await self.report_skipped()
            if self.sent and not self._failover.queue.lossless:  # Only a live stream can lose its last frames.
                await self._mark_end()
            else:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_CLOSE_TIMEOUT_S), self._lock:
                        pass  # A message that is under way gets its confirm.
        finally:
            self._lease_released = True
            await self._failover.close()

    @contextlib.contextmanager
    def _queued(self, frames: list[OutgoingFrame]) -> Iterator[list[asyncio.Future[int]]]:
        """Yields a future for each frame, which gets its `seq` once the broker has confirmed it."""
        loop = asyncio.get_running_loop()
        waiting = {loop.create_future(): frame for frame in frames}
        self._waiting.update(waiting)
        self._callers += 1
        if self._sending is None or self._sending.done():
            self._sending = loop.create_task(self._send_waiting())
        try:
            yield list(waiting)
        finally:
            for confirmed in waiting:
                self._waiting.pop(confirmed, None)
            self._callers -= 1
            if not self._callers:
                self._sending.cancel()
                self._sending = None

    async def _send_waiting(self) -> None:
        async with self._lock:
            while self._waiting:
                batch: dict[asyncio.Future[int], Frame] = {}
                try:
                    if self._closed:
                        raise InvalidInput(f"{self.stream} is closed; publish to it again")
                    # An earlier send may have been cancelled. Finishing it leaves no gap, and reuses no number.
                    await self._flush()
                    batch = self._take_batch()
                    self._unconfirmed = list(batch.values()) or None
                    await self._flush()
                except Exception as error:  # noqa: BLE001 - The callers raise it.
                    failed, self._waiting = [*batch, *self._waiting], {}
                    for confirmed in failed:
                        if not confirmed.done():
                            confirmed.set_exception(error)
                for confirmed, frame in batch.items():
                    if not confirmed.done():
                        confirmed.set_result(frame.seq)

    def _take_batch(self) -> dict[asyncio.Future[int], Frame]:
        batch, room_bytes = dict[asyncio.Future[int], Frame](), MAX_BATCH_BYTES
        for confirmed, frame in list(itertools.islice(self._waiting.items(), self._most_frames)):
            if (room_bytes := room_bytes - len(frame.image)) < 0 and batch:
                break
            del self._waiting[confirmed]
            if confirmed.cancelled():
                continue
            if frame.image and not self._throttle.admits(now_s()):
                # It still gets its number and its outcome, but costs no bytes and no inference.
                origin = (frame.origin or Origin()).model_copy(update={"status": DROPPED, "reason": WITHHELD})
                frame = frame._replace(image=b"", origin=origin)
            try:
                batch[confirmed] = self._number(max(self.next_seq, frame.least_seq), frame)
            except ValidationError as error:
                confirmed.set_exception(error)
        return batch

    def _number(self, seq: int, outgoing: OutgoingFrame) -> Frame:
        now = now_s()
        frame = Frame(
            run=self.run,
            seq=seq,
            sent_at=now + self._clock_offset_s,
            captured_at=wall_s() if outgoing.captured_at is None else outgoing.captured_at,
            image=outgoing.image,
            meta=dict(outgoing.meta or {}),
            origin=outgoing.origin,
            leg=self._leg,
            skipped=seq - self.sent,
        )
        self.sent, self._offered_s = seq + 1, now
        return frame

    async def _mark_end(self) -> None:
        # Twice, because the next run's frames can push the first out of the queue.
        with contextlib.suppress(DualplaneError, TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_S), self._lock:
                self._unconfirmed = EndOfRun(run=self.run, count=self.next_seq)
                await self._flush()
        with contextlib.suppress(DualplaneError, TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                await self._run_manager.close_run(self.run, self.next_seq)

    async def _flush(self) -> None:
        pauses = backoff(0.02)
        answered_s = now_s()
        while self._unconfirmed is not None:
            if self._lease_released:  # Another try would take the lease again, and keep the next producer out.
                await self._failover.close()
                raise Unavailable(f"{self.stream} was closed before the broker took this frame; await each send first")
            try:
                await self._send(self._unconfirmed)
            except Full:
                answered_s = now_s()  # Back-pressure, for as long as it lasts.
            except (Unavailable, Locked, Missing) as error:
                await self._recover(error, silent_s=now_s() - answered_s)
            else:
                self._unconfirmed = None
                return
            finally:
                self._tried_s = now_s()
            await asyncio.sleep(next(pauses))

    async def _send(self, message: list[Frame] | EndOfRun) -> None:
        sender = await self._failover.sender()
        if isinstance(message, EndOfRun):
            body, is_end = encode(message), True
        else:
            if self._failover.broker != self._broker:
                self._broker, self._leg = self._failover.broker, message[0].seq - message[0].skipped
                message[:] = [frame.model_copy(update={"leg": self._leg}) for frame in message]
            body = pack_frames(message)
            is_end = self._closed or any(each.origin and each.origin.last for each in message)
        # The end of a live run must outlast a restart of the broker, or frames get no outcome and visits no end.
        await sender.send(body, persistent=self._failover.queue.lossless or is_end)
        if feedback := sender.take_feedback():
            with contextlib.suppress(Malformed):
                if (allowance := decode(feedback, Allowance)).run == self.run:
                    self._throttle.allow(allowance.fps, now_s())

    async def _recover(self, error: DualplaneError, silent_s: float) -> None:
        await self._failover.drop(by_failure=True)
        if silent_s > OUTAGE_LIMIT_S or (self._closed and isinstance(error, Missing)):
            raise self._other_producer_error() if isinstance(error, Locked) else error
        if isinstance(error, Missing):
            with contextlib.suppress(Unavailable):
                self._failover.queue = await self._run_manager.locate()

    def _other_producer_error(self) -> Refused:
        return Refused(f"{self.stream} has another producer; stop that one, or publish under another name")


def _checked(frame: OutgoingFrame) -> OutgoingFrame:
    check_frame_size(len(frame.image))
    return frame._replace(meta=check_meta(frame.meta)) if frame.meta else frame
