"""A frame inside the worker, and its place in its stream's order. Pure."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from dualplane.schemas.wire.frames import Frame
from dualplane.schemas.wire.results import LATE, OK, Event, Gap, Result, Timings
from dualplane.worker.streams.sender_clock import SenderClock

if TYPE_CHECKING:
    from dualplane.inference.model import Prediction
    from dualplane.vision.preprocessing import ResizedImage
    from dualplane.worker.streams.reorder_buffer import ReorderBuffer


def result_for(flow: "ReorderBuffer", frame: Frame, status: str, **fields: Any) -> Result:
    """News of the camera is passed on whatever becomes of the frame that carried it."""
    origin = frame.origin
    news = (
        [Event(type="camera", state=origin.camera_state, reason=origin.reason)]
        if origin and origin.camera_state
        else []
    )
    return Result(
        stream=flow.stream,
        run=frame.run,
        seq=frame.seq,
        leg=frame.leg if flow.spec.delivery == "lossless" else 0,  # What a live stream left behind is dropped.
        status=status,
        captured_at=frame.captured_at,
        meta=frame.meta,
        events=news,
        **fields,
    )


@dataclass(eq=False)
class PendingDelivery:
    """A delivered message's place in the order."""

    tag: int | None
    """None for the outcomes that came with the last owner's checkpoint."""
    outcomes: list[Result | Gap] = field(default_factory=list)
    done: bool = False
    unsaved: bool = False
    """Its outcomes are final, and may be published only once a checkpoint has them."""
    returned: bool = False
    """An earlier owner held it."""
    last: bool = False
    """It ends a recording."""
    left_over: bool = False
    """It comes from an ended run's spool."""
    track_above: float | None = None
    image: bytes | None = None
    """Only while the stream is watched: kept until the result is final, and so has its track ids."""


class Snapshot(NamedTuple):
    image: bytes
    result: Result


@dataclass
class SlowDecoding:
    """How far a frame has got whose image is decoded in a process, over as many turns as that takes."""

    is_huge: bool = False
    models: tuple[str, ...] = ()
    """The identities of those that it is being made ready for."""
    fitted: "ResizedImage | None" = None
    preview: bytes | None = None
    first_stage: "tuple[Prediction, Timings] | None" = None
    """While its crops are decoded."""


@dataclass(eq=False)
class PendingFrame:
    """A frame that needs an outcome."""

    flow: "ReorderBuffer"
    slot: PendingDelivery
    frame: Frame
    arrived_s: float
    clock: SenderClock
    suspect: bool = False
    """Workers have died while they held it, so it is run alone."""
    held_back: bool = False
    """It waited on the broker for those before it to be run, and not for the link."""
    taken_s: float = 0.0
    """Its part of its batch."""
    extra_decode_s: float = 0.0
    """Beyond what an ordinary frame takes, over all its turns."""
    slow: SlowDecoding | None = None
    has_had_turn: bool = False
    is_under_way: bool = False
    """It holds a decoding process, and is seen through however late it gets."""
    is_put_off: bool = False
    """Its turn has ended without an outcome, and it goes back to wait for another."""

    @property
    def is_huge(self) -> bool:
        return self.slow is not None and self.slow.is_huge

    @property
    def must_run_alone(self) -> bool:
        """A suspect is decoded first, if that is slow: a process of its own cannot take the worker with it."""
        return self.suspect and (self.slow is None or self.slow.fitted is not None)

    @property
    def sent_s(self) -> float:
        return self.frame.sent_at + self.clock.offset_s

    @property
    def deadline_s(self) -> float:
        return self.sent_s + self.flow.spec.deadline

    def note_time(self, timings: Timings, now_s: float) -> None:
        sent_s = self.sent_s
        whole_ms = 1000 * max(now_s - sent_s, 0.0)
        arrived_ms = 0.0 if self.held_back else 1000 * max(self.arrived_s - sent_s, 0.0)
        sample = (now_s, whole_ms, arrived_ms, timings.queue_ms, timings.decode_ms, timings.infer_ms)
        self.flow.tally.recent.samples.append(sample)

    def finish(self, result: Result, track_above: float | None = None) -> None:
        self.slot.track_above = track_above
        self.slot.outcomes.append(result)
        self.slot.done = True
        if self.flow.watched and result.status == OK:
            self.slot.image = self.slow.preview if self.slow else self.frame.image
        if result.status != LATE:
            self.flow.tally.note_decoding(self.extra_decode_s)
        self.flow.tally.note_outcome(result.status, result.reason)
        self.flow.tally.spent.bytes += len(self.frame.image)  # Only now, since a move hands waiting frames back.
        if result.timings and self.flow.spec.delivery == "live":
            strain, deadline_s = self.flow.tally.strain, self.flow.spec.deadline
            on_the_way_s = 0.0 if self.held_back else max(self.arrived_s - self.sent_s, 0.0)
            strain.frames += 1
            strain.late += result.status == LATE
            strain.bytes += len(self.frame.image)
            strain.for_link += min(on_the_way_s / deadline_s, 1.0)
            strain.for_device += min(max(result.timings.queue_ms / 1000 - on_the_way_s, 0.0) / deadline_s, 1.0)
