"""Made-up detections in a frame of 1000 by 1000 pixels, and what a worker's ordered stages make of them."""

from datetime import tzinfo
from typing import NamedTuple

from dualplane.schemas.codec import encode
from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.checkpoint import read_checkpoint
from dualplane.schemas.wire.results import Detection, Result
from dualplane.worker.stages.base import TrackerInput
from dualplane.worker.streams.active_stream import PendingDelivery
from dualplane.worker.streams.result_queue import ResultQueue
from tests.support.services.reorder_buffers import buffer_of

RIGHT_HALF = {"dock": {"points": [[0.5, 0], [1, 0], [1, 1], [0.5, 1]], "dwell": "10s"}}
UPWARDS = {"door": {"points": [[0.5, 1], [0.5, 0.4]]}}
STILL, OFFLINE = "still", "offline"


class Break(NamedTuple):
    seconds: float
    new_run: bool = False


def at(x, feet=0.8, label="person"):
    return Detection(label=label, score=0.9, box=(1000 * x - 60, 1000 * feet - 300, 1000 * x + 60, 1000 * feet))


def walk(start, end, frames=20, **fields):
    return [[at(start + (end - start) * n / frames, **fields)] for n in range(frames + 1)]


def results(frames, *, fps=5, moving=False, start_s=0.0, stall_s=(0, 0), **spec):
    """With `moving`, the stream changes workers after every frame.

    Among the frames, a `Break` is time in which none came, and a dict or a time zone is an edit. The frames
    between the two times of `stall_s` all bear the second.
    """
    queue, found = buffer_of(**spec).results, []
    stream, run, seq, time_s = queue.stream, "r", 0, 0.0
    for number, frame in enumerate(frames):
        if isinstance(frame, dict):
            stream.spec = StreamSpec(model="m", **frame)
            continue
        if isinstance(frame, tzinfo):
            stream.timezone = frame
            continue
        if isinstance(frame, Break):
            run, seq = (f"r{number}", 0) if frame.new_run else (run, seq + round(frame.seconds * fps))
            time_s += frame.seconds
            continue
        fields = {"status": frame} if isinstance(frame, str) else {"status": "ok", "detections": frame}
        captured_at = start_s + (stall_s[1] if stall_s[0] < time_s < stall_s[1] else time_s)
        result = Result(stream="t/s", run=run, seq=seq, captured_at=captured_at, width=1000, height=1000, **fields)
        to_track = TrackerInput(frame, 0.3) if stream.spec.tracked and not isinstance(frame, str) else None
        delivery = PendingDelivery(1, [result], to_track=to_track)
        queue.finalize(delivery)
        queue.note_published(1)
        found += delivery.outcomes
        seq, time_s = seq + 1, round(time_s + 1 / fps, 9)
        if moving:
            queue = ResultQueue(stream, read_checkpoint(encode(queue.checkpoint(released=True))))
    return found


def events(frames, **options):
    return [event for result in results(frames, **options) for event in result.events]


def kinds(found):
    return [event.direction or event.type for event in found]
