"""Reads a stream's messages, and finds the gaps and repeats among them. Frames finish in any order. Pure."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dualplane.media.images.headers import is_slow
from dualplane.runtime.data.plane import PREFETCH, Delivered
from dualplane.schemas.codec import Malformed
from dualplane.schemas.wire.batches import unpack_frames
from dualplane.schemas.wire.frames import EndOfRun, FrameHeader
from dualplane.schemas.wire.results import DROPPED, SHED_BY_BROKER, SKIPPED, Gap
from dualplane.worker.streams.active_stream import PendingDelivery, PendingFrame, SenderClock, SlowDecoding
from dualplane.worker.streams.result_queue import RUNS_REMEMBERED, ResultQueue

READ_AHEAD_FRAMES = 96
"""No message is read while so many are held. The outcomes of all of them may have to fit one message to the broker."""
_MOST_GAIN_S = 1.0
"""For each frame, as a backlog clears. More than that is a jump of the producer's clock."""


@dataclass
class _Run:
    clock: SenderClock
    next_seq: int | None = None
    newest: tuple[float, float, int] | None = None
    """When its newest frame was sent, on the producer's clock, when it arrived, and its `seq`."""


class ReorderBuffer:
    """Holds each message until it and all before it have their outcomes. They then leave for the `ResultQueue`."""

    def __init__(self, results: ResultQueue, *, owner_survived: bool, backlog: int, wall_offset_s: float) -> None:
        """`backlog` messages were waiting before we came. `wall_offset_s` is our clock less Unix time.

        With `owner_survived`, the last owner is known to have outlived the frames that it held.
        """
        self.stream = results.stream
        self.results = results
        self.must_wait: Callable[[], bool] = lambda: False
        """While it is true, nothing leaves."""
        self._owner_survived = owner_survived
        self._backlog = backlog
        self._wall_offset_s = wall_offset_s
        self._deliveries: deque[PendingDelivery] = deque()
        self._runs: dict[str, _Run] = {}
        self._paused: deque[PendingFrame] | None = None
        """While it is paused, the frames that have not started."""
        self._unread: deque[tuple[Delivered, float]] = deque()
        self._malformed: Malformed | None = None

    def accept(self, delivered: Delivered, now_s: float) -> Malformed | None:
        """Returns the fault of a message that was read since the last call, if there was one."""
        self._unread.append((delivered, now_s))
        self.read_more()
        malformed, self._malformed = self._malformed, None
        return malformed

    def read_more(self) -> bool:
        """Reads the messages for which there is room, and says whether there were any."""
        unread = len(self._unread)
        while self._unread and self._paused is None and self._has_room:
            self._read(*self._unread.popleft())
        return len(self._unread) < unread

    @property
    def has_finished(self) -> bool:
        return bool(self._deliveries) and self._deliveries[0].done

    def take_in_order(self) -> Iterator[PendingDelivery]:
        if self.has_finished and not self.must_wait():
            while self.has_finished and not self.results.is_full:
                yield self._deliveries.popleft()

    def put_back(self, frame: PendingFrame) -> None:
        """Those that hold a process go first, or a frame that waits for that process would wait for ever."""
        queue = self.stream.waiting if self._paused is None else self._paused
        in_order = sorted(
            [frame, *queue], key=lambda each: (not each.holds_process, each.delivery.tag, each.message.seq)
        )
        queue.clear()
        queue.extend(in_order)

    def pause(self) -> None:
        """Starts nothing more. What has not started goes back to the broker if the lease ends."""
        self._paused, self.stream.waiting = self.stream.waiting, deque()

    def resume(self) -> None:
        self.stream.waiting, self._paused = self._paused or deque(), None
        self.read_more()

    @property
    def is_drained(self) -> bool:
        """Paused, and all that had started has been published, or else has its outcome and cannot be."""
        if self._deliveries and not any(each.delivery is self._deliveries[0] for each in self._paused or ()):
            return False
        is_idle = sum(not each.done for each in self._deliveries) == len(self._paused or ())
        return not self.results.unpublished or (self.results.is_blocked and is_idle)

    @property
    def _has_room(self) -> bool:
        """Waiting live frames do not count, since they must be read to be shed."""
        stream = self.stream
        return stream.held - (len(stream.waiting) if stream.spec.delivery == "live" else 0) < READ_AHEAD_FRAMES

    def _read(self, delivered: Delivered, arrived_s: float) -> None:
        self._backlog -= 1
        try:
            frames = unpack_frames(delivered.body)
        except Malformed as error:
            self._hold(delivered)
            self._malformed = error
            return
        if isinstance(frames, EndOfRun):
            self._skip_to(frames.run, frames.count, self._hold(delivered))
            return
        if len(frames) > 1:
            stats = self.stream.stats
            stats.batch_bytes = max(stats.batch_bytes, sum(len(image) for _, image in frames))
        for number, (frame, image) in enumerate(frames, start=1):
            delivery = self._hold(delivered, ends_message=number == len(frames))
            self._accept_frame(frame, image, delivery, arrived_s, delivered.returns)

    def _hold(self, delivered: Delivered, *, ends_message: bool = True) -> PendingDelivery:
        delivery = PendingDelivery(
            delivered.tag, done=True, redelivered=bool(delivered.returns), ends_message=ends_message
        )
        self._deliveries.append(delivery)
        self.stream.held += 1
        return delivery

    def _accept_frame(
        self, frame: FrameHeader, image: bytes, delivery: PendingDelivery, now_s: float, returns: int
    ) -> None:
        stream, origin, answered = self.stream, frame.origin, self.results.answered_before(frame.run)
        if frame.seq < answered:
            return  # Its acknowledgement was lost.
        stream.newest_run = frame.run
        if frame.leg > ((run := self._run(frame.run)).next_seq or 0):
            run.next_seq = None  # What came between went through another broker.
        self._skip_to(frame.run, max(frame.seq - frame.skipped, 0), delivery)
        if frame.seq < (expected := max(run.next_seq or 0, answered)):
            return  # A producer's retry of a frame that had arrived.
        if frame.seq > expected:
            gap = Gap(stream=stream.name, run=frame.run, first=expected, before=frame.seq, reason=SKIPPED)
            delivery.outcomes.append(gap)
            stream.stats.note_outcome(DROPPED, SKIPPED, frame.seq - expected)
        if run.newest and stream.spec.delivery == "live":
            gained_s = max(frame.sent_at - run.newest[0], 0.0) - (now_s - run.newest[1])
            if gained_s <= _MOST_GAIN_S * (frame.seq - run.newest[2]):
                stream.stats.behind_s -= gained_s
        run.next_seq, run.newest = frame.seq + 1, (frame.sent_at, now_s, frame.seq)
        if origin:
            delivery.is_last, delivery.is_left_over = origin.last, origin.left_over
        if origin and origin.status:  # It has no image, and costs nothing.
            width, height = origin.size or (None, None)
            result = stream.result_for(frame, origin.status, reason=origin.reason, width=width, height=height)
            delivery.outcomes.append(result)
            stream.stats.note_outcome(origin.status, origin.reason)
            stream.stats.frames += origin.status == DROPPED
            return
        pending = PendingFrame(stream, delivery, frame, image, now_s, run.clock)
        # One crash returns every frame that was held, and a planned move blames none.
        pending.maybe_poison = returns >= (2 if stream.spec.delivery == "lossless" else 1) and not self._owner_survived
        pending.was_backlogged = len(stream.waiting) >= PREFETCH // 2
        pending.is_inherited = self._backlog >= 0
        pending.slow = SlowDecoding() if is_slow(image) else None
        if self._backlog < 0 and not returns:
            run.clock.observe(frame.sent_at, now_s)
            self.results.lag_s = run.clock.offset_s - self._wall_offset_s
        delivery.done = False
        stream.waiting.append(pending)
        stream.arrived_bytes += len(image)
        stream.stats.note_image(len(image))

    def _skip_to(self, name: str, seq: int, delivery: PendingDelivery) -> None:
        run, stream = self._run(name), self.stream
        if run.next_seq is not None and seq <= run.next_seq:
            return
        # A lossless queue sheds nothing: what we did not get, an earlier owner has answered.
        if stream.spec.delivery == "live" and seq > self.results.answered_before(name):
            gap = Gap(stream=stream.name, run=name, first=run.next_seq, before=seq, reason=SHED_BY_BROKER)
            delivery.outcomes.append(gap)
            if run.next_seq is not None:
                stream.stats.note_outcome(DROPPED, SHED_BY_BROKER, seq - run.next_seq)
                stream.stats.frames += seq - run.next_seq
        run.next_seq = seq

    def _run(self, name: str) -> _Run:
        if name not in self._runs:
            if len(self._runs) >= RUNS_REMEMBERED:
                del self._runs[next(iter(self._runs))]
            clock = SenderClock(self._wall_offset_s + self.results.lag_s)
            self._runs[name] = _Run(clock, self.results.next_seq(name))
        return self._runs[name]
