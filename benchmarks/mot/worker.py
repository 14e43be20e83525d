"""dualplane's answer to a sequence, from the stages that a worker runs for a recording."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from benchmarks.mot.protocol import LINES, ZONES, Counts, ends_of
from benchmarks.mot.sequences import MotSequence, Rows
from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.checkpoint import Tracking
from dualplane.schemas.wire.results import OK, Detection, Result
from dualplane.worker.stages.base import OrderedFrame, TrackerInput
from dualplane.worker.stages.plan import OrderedStages

_SPEC = StreamSpec(
    model="detector",
    lines={name: {"points": ends_of(name)} for name in LINES},
    zones={name: {"points": [[left, 0], [right, 0], [right, 1], [left, 1]]} for name, (left, right) in ZONES.items()},
)


def run_stages(
    spec: StreamSpec, frames: Sequence[Sequence[Detection]], size: tuple[int, int], frame_s: float, threshold: float
) -> Iterator[Result]:
    stages, (width, height) = OrderedStages(Tracking()), size
    for seq, detections in enumerate(frames):
        where = {"stream": "default/bench", "run": "1", "seq": seq, "captured_at": seq * frame_s}
        result = Result(status=OK, width=width, height=height, **where)
        frame = OrderedFrame(result, spec, TrackerInput(detections, threshold), is_last=seq == len(frames) - 1)
        stages.run(frame)
        yield frame.result


def answer(sequence: MotSequence, frames: range, threshold: float) -> tuple[list[Rows], Counts]:
    """For each frame, rows of corners and an id. And the counts."""
    given = [
        [Detection(label="person", score=score, box=box) for *box, score in sequence.detections(frame).tolist()]
        for frame in frames
    ]
    frame_s = frames.step / sequence.fps
    spec = _SPEC.model_copy(update={"fps": 1 / frame_s})
    results = list(run_stages(spec, given, sequence.size, frame_s, threshold))
    tracks = [np.array([(*each.box, each.track_id) for each in result.detections]).reshape(-1, 5) for result in results]
    return tracks, _counts(results)


def _counts(results: Iterable[Result]) -> Counts:
    events = [event for result in results for event in result.events]
    return Counts(
        Counter((each.line, each.direction == "left_to_right") for each in events if each.type == "cross"),
        Counter(each.zone for each in events if each.type == "enter"),
    )
