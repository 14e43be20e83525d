"""One stream's messages, from delivery to acknowledgement. Frames finish in any order and leave in order. Pure."""

import itertools
import math
from collections import deque
from dataclasses import dataclass

from dualplane.media.images.headers import is_slow
from dualplane.policy.batching.fair_queue import jobs_payer
from dualplane.runtime.data.plane import PREFETCH, Delivered
from dualplane.schemas.codec import Malformed, decode
from dualplane.schemas.names import job_of, tenant_of
from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.checkpoint import Checkpoint
from dualplane.schemas.wire.frames import EndOfRun, Frame
from dualplane.schemas.wire.results import DROPPED, SHED_BY_BROKER, SKIPPED, Gap, Result
from dualplane.worker.scheduling.token_bucket import TokenBucket
from dualplane.worker.streams.active_stream import PendingDelivery, PendingFrame, SlowDecoding, Snapshot, result_for
from dualplane.worker.streams.result_queue import Progress
from dualplane.worker.streams.sender_clock import SenderClock
from dualplane.worker.telemetry.stream_stats import StreamStats

_RUNS_REMEMBERED = 8


@dataclass
class _Run:
    clock: SenderClock
    next_seq: int | None = None


class ReorderBuffer:
    """The broker's prefetch bounds what it holds."""

    def __init__(
        self,
        stream: str,
        spec: StreamSpec,
        tally: StreamStats,
        saved: Checkpoint,
        *,
        blameless: bool,
        backlog: int,
        wall_offset_s: float,
    ) -> None:
        """`backlog` messages were waiting before we came. `wall_offset_s` is our clock less Unix time.

        With `blameless`, the last owner is known to have outlived the frames that it held.
        """
        self.progress = Progress(saved, spec)
        self.held_back = False
        """A full subscription refuses its results."""
        self._blameless = blameless
        self.stream = stream
        self.tenant = tenant_of(stream)
        self.is_video_job = bool(job_of(stream))
        self.payer = jobs_payer(self.tenant) if self.is_video_job else self.tenant
        self.spec = spec
        self.tally = tally
        self.waiting: deque[PendingFrame] = deque()
        self.served_s = 0.0
        self.long_turn_s = -math.inf
        """When its last turn ended that was mostly decoding."""
        self.leash = TokenBucket()
        self.newest_run: str | None = None
        self.watched = False
        self.snapshot: Snapshot | None = None
        """While it is watched: its newest frame that has not been previewed."""
        self._slots = deque([PendingDelivery(None, saved.unsent, done=True)] if saved.unsent else [])
        self._settled = len(self._slots)
        self._saving: list[PendingDelivery] = []
        self._unsaved = 0
        self._runs: dict[str, _Run] = {}
        self._backlog = backlog
        self._wall_offset_s = wall_offset_s
        self._sealed: deque[PendingFrame] | None = None
        self._deferred: list[tuple[Delivered, float]] = []

    @property
    def held(self) -> int:
        return len(self._slots)

    @property
    def has_finished(self) -> bool:
        return bool(self._slots) and self._slots[0].done

    @property
    def awaits_saving(self) -> bool:
        return bool(self._unsaved)

    def accept(self, delivered: Delivered, now_s: float) -> Malformed | None:
        if self._sealed is not None:
            self._deferred.append((delivered, now_s))
            return None
        slot = PendingDelivery(delivered.tag, done=True, returned=bool(delivered.returns))
        self._slots.append(slot)
        self._backlog -= 1
        try:
            message = decode(delivered.body, Frame, EndOfRun)
        except Malformed as error:
            return error
        if isinstance(message, EndOfRun):
            self._skip_to(message.run, message.count, slot)
        elif isinstance(message, Frame):
            self._accept_frame(message, slot, now_s, delivered.returns)
        return None

    def finished(self) -> list[PendingDelivery]:
        """The slots that may be published: they and all before them are done, final and, if need be, saved."""
        return list(itertools.takewhile(lambda slot: not slot.unsaved, self._settle()))

    def forget(self, count: int) -> None:
        """The first `count` slots have been published."""
        for _ in range(count):
            slot = self._slots.popleft()
            self.progress.is_stale |= slot.tag is None or slot in self._saving  # Or the next owner would repeat it.
        self._settled -= count
        self.tally.has_published |= count > 0

    def checkpoint(self, *, released: bool = False) -> Checkpoint:
        """One at a time."""
        self._saving = self._settle()
        unsent = [outcome for slot in self._saving for outcome in slot.outcomes]
        rates = {"fps": self.tally.fps, "bytes_per_s": self.tally.bytes_per_s}
        return self.progress.checkpoint(self.spec, unsent, released=released).model_copy(update=rates)

    def note_saved(self, checkpoint: Checkpoint) -> None:
        self.progress.note_saved(checkpoint)
        for slot in self._saving:
            self._unsaved -= slot.unsaved
            slot.unsaved = False

    def deaths_caused_by(self, frame: Frame) -> int:
        suspicion = self.progress.suspicion
        return suspicion.deaths if suspicion and (suspicion.run, suspicion.seq) == (frame.run, frame.seq) else 0

    def put_back(self, job: PendingFrame) -> None:
        """Those that hold a process go first, or a frame that waits for that process would wait for ever."""
        queue = self.waiting if self._sealed is None else self._sealed
        in_order = sorted([job, *queue], key=lambda each: (not each.is_under_way, each.slot.tag))
        queue.clear()
        queue.extend(in_order)

    def seal(self) -> None:
        """Starts nothing more. What has not started goes back to the broker if the lease ends."""
        self._sealed, self.waiting = self.waiting, deque()

    def unseal(self) -> None:
        self.waiting, self._sealed = self._sealed or deque(), None
        deferred, self._deferred = self._deferred, []
        for delivered, arrived_s in deferred:
            self.accept(delivered, arrived_s)

    def is_next(self, slot: PendingDelivery) -> bool:
        """Whether all before it has been published."""
        return bool(self._slots) and self._slots[0] is slot

    @property
    def is_drained(self) -> bool:
        """Sealed, and all that had started has been published."""
        return any(self.is_next(job.slot) for job in self._sealed) if self._sealed else not self._slots

    @property
    def is_idle(self) -> bool:
        """Sealed, and all that had started has its outcome."""
        return sum(not slot.done for slot in self._slots) == len(self._sealed or ())

    def _settle(self) -> list[PendingDelivery]:
        slots = list(itertools.takewhile(lambda slot: slot.done, self._slots))
        for slot in slots[self._settled :]:
            self.progress.settle(slot, self.spec)
            self._unsaved += slot.unsaved
            if slot.image and self.watched and isinstance(result := slot.outcomes[-1], Result):
                self.snapshot, slot.image = Snapshot(slot.image, result), None
        self._settled = len(slots)
        # What waits for long is saved, so that it is neither run again nor suspected if the lease ends meanwhile.
        self.progress.is_stale |= self.held_back and bool(slots) and slots[-1] not in self._saving
        return slots

    def _accept_frame(self, frame: Frame, slot: PendingDelivery, now_s: float, returns: int) -> None:
        if frame.seq < self.progress.answered_before(frame.run):
            return  # Its acknowledgement was lost.
        self.newest_run = frame.run
        if frame.leg > ((run := self._run(frame.run)).next_seq or 0):
            run.next_seq = None  # What came between went through another broker.
        self._skip_to(frame.run, max(frame.seq - frame.skipped, 0), slot)
        if frame.seq < (expected := max(run.next_seq or 0, self.progress.answered_before(frame.run))):
            return  # A producer's retry of a frame that had arrived.
        if frame.seq > expected:
            gap = Gap(stream=self.stream, run=frame.run, first=expected, before=frame.seq, reason=SKIPPED)
            slot.outcomes.append(gap)
            self.tally.note_outcome(DROPPED, SKIPPED, frame.seq - expected)
        run.next_seq, slot.last = frame.seq + 1, bool(frame.origin and frame.origin.last)
        slot.left_over = bool(frame.origin and frame.origin.left_over)
        if frame.origin and frame.origin.status:  # It has no image, and costs nothing.
            width, height = frame.origin.size or (None, None)
            fields = {"reason": frame.origin.reason, "width": width, "height": height}
            slot.outcomes.append(result_for(self, frame, frame.origin.status, **fields))
            self.tally.note_outcome(frame.origin.status, frame.origin.reason)
            self.tally.frames += frame.origin.status == DROPPED
            return
        # One crash returns every frame that was held, and a planned move blames none.
        suspect = returns >= (2 if self.spec.delivery == "lossless" else 1) and not self._blameless
        job = PendingFrame(self, slot, frame, now_s, run.clock, suspect, held_back=len(self.waiting) >= PREFETCH // 2)
        if self._backlog < 0 and not returns:
            run.clock.observe(frame.sent_at, now_s)
        if is_slow(frame.image):
            job.slow = SlowDecoding()
        slot.done = False
        self.waiting.append(job)
        self.tally.note_image(len(frame.image))

    def _skip_to(self, name: str, seq: int, slot: PendingDelivery) -> None:
        run = self._run(name)
        if run.next_seq is not None and seq <= run.next_seq:
            return
        # A lossless queue sheds nothing: what we did not get, an earlier owner has answered.
        if self.spec.delivery == "live" and seq > self.progress.answered_before(name):
            gap = Gap(stream=self.stream, run=name, first=run.next_seq, before=seq, reason=SHED_BY_BROKER)
            slot.outcomes.append(gap)
            if run.next_seq is not None:
                self.tally.note_outcome(DROPPED, SHED_BY_BROKER, seq - run.next_seq)
                self.tally.frames += seq - run.next_seq
        run.next_seq = seq

    def _run(self, name: str) -> _Run:
        if name not in self._runs:
            if len(self._runs) >= _RUNS_REMEMBERED:
                del self._runs[next(iter(self._runs))]
            self._runs[name] = _Run(SenderClock(self._wall_offset_s), self.progress.next_seq(name))
        return self._runs[name]
