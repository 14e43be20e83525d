"""One stream's messages, from delivery to acknowledgement. Frames finish in any order and leave in order. Pure."""

from collections import Counter, deque
from dataclasses import dataclass, field

from dualplane.runtime.data import Delivered
from dualplane.schemas.codec import Malformed, decode
from dualplane.schemas.frames import EndOfRun, Frame
from dualplane.schemas.results import DROPPED, SHED_BY_BROKER, Gap, Result
from dualplane.schemas.site import StreamSpec
from dualplane.worker.sender_clock import SenderClock

_RUNS_REMEMBERED = 8


@dataclass(eq=False)
class Slot:
    """A delivered message's place in the order."""

    tag: int
    outcomes: list[Result | Gap] = field(default_factory=list)
    done: bool = False


@dataclass(eq=False)
class Job:
    """A frame that needs an outcome."""

    flow: "Flow"
    slot: Slot
    frame: Frame
    arrived_s: float
    clock: SenderClock

    @property
    def sent_s(self) -> float:
        return self.frame.sent_at + self.clock.offset_s

    @property
    def deadline_s(self) -> float:
        return self.sent_s + self.flow.spec.deadline

    def finish(self, result: Result) -> None:
        self.slot.outcomes.append(result)
        self.slot.done = True
        self.flow.tally.outcomes[result.status] += 1


@dataclass
class Tally:
    """Outlives a flow, which ends with its connection."""

    frames: int = 0
    bytes: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)


@dataclass
class _Run:
    clock: SenderClock
    next_seq: int | None = None


class Flow:
    """The broker's prefetch bounds what it holds."""

    def __init__(self, stream: str, spec: StreamSpec, tally: Tally, *, backlog: int, wall_offset_s: float) -> None:
        """`backlog` messages were waiting before we came. `wall_offset_s` is our clock less Unix time."""
        self.stream = stream
        self.spec = spec
        self.tally = tally
        self.waiting: deque[Job] = deque()
        self.served_s = 0.0
        self._slots: deque[Slot] = deque()
        self._runs: dict[str, _Run] = {}
        self._backlog = backlog
        self._wall_offset_s = wall_offset_s
        self._sealed = False

    @property
    def held(self) -> int:
        return len(self._slots)

    @property
    def has_finished(self) -> bool:
        return bool(self._slots) and self._slots[0].done

    def accept(self, delivered: Delivered, now_s: float) -> Malformed | None:
        if self._sealed:
            return None
        slot = Slot(delivered.tag, done=True)
        self._slots.append(slot)
        self._backlog -= 1
        try:
            message = decode(delivered.body, Frame, EndOfRun)
        except Malformed as error:
            return error
        if isinstance(message, EndOfRun):
            self._skip_to(message.run, message.count, slot)
        elif isinstance(message, Frame):
            self._accept_frame(message, slot, now_s)
        return None

    def finished(self) -> list[Slot]:
        """The slots that are done and have none before them that is not."""
        slots = []
        for slot in self._slots:
            if not slot.done:
                break
            slots.append(slot)
        return slots

    def forget(self, count: int) -> None:
        """The first `count` slots have been published."""
        for _ in range(count):
            self._slots.popleft()

    def seal(self) -> None:
        """Keeps only what has been started. The rest goes back to the broker when the lease ends."""
        self._sealed = True
        if self.waiting:
            while self._slots.pop() is not self.waiting[0].slot:
                pass
            self.waiting.clear()

    def _accept_frame(self, frame: Frame, slot: Slot, now_s: float) -> None:
        run = self._skip_to(frame.run, frame.seq, slot)
        if frame.seq != run.next_seq:
            return  # A producer's retry of a frame that had arrived.
        run.next_seq = frame.seq + 1
        if self._backlog < 0:
            run.clock.observe(frame.sent_at, now_s)
        slot.done = False
        self.waiting.append(Job(self, slot, frame, now_s, run.clock))
        self.tally.frames += 1
        self.tally.bytes += len(frame.image)

    def _skip_to(self, name: str, seq: int, slot: Slot) -> _Run:
        run = self._runs.get(name) or self._new_run(name)
        if run.next_seq is None:
            # We cannot know what an earlier owner answered. On a lossless stream that was everything.
            if seq > 0 and self.spec.delivery == "live":
                slot.outcomes.append(Gap(stream=self.stream, run=name, before=seq, reason=SHED_BY_BROKER))
            run.next_seq = seq
        elif seq > run.next_seq:
            slot.outcomes.append(
                Gap(stream=self.stream, run=name, first=run.next_seq, before=seq, reason=SHED_BY_BROKER)
            )
            self.tally.outcomes[DROPPED] += seq - run.next_seq
            self.tally.frames += seq - run.next_seq
            run.next_seq = seq
        return run

    def _new_run(self, name: str) -> _Run:
        if len(self._runs) >= _RUNS_REMEMBERED:
            del self._runs[next(iter(self._runs))]
        self._runs[name] = _Run(SenderClock(self._wall_offset_s))
        return self._runs[name]
