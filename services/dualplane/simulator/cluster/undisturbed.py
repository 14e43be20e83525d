"""The events that a stream's frames give on one worker that nothing ever happens to."""

from collections.abc import Sequence

from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.checkpoint import Tracking
from dualplane.schemas.wire.results import OK, Result
from dualplane.simulator.cluster.checker import Occurrence, SeenResult, occurrences
from dualplane.simulator.cluster.scene import HEIGHT, WIDTH, detection_in
from dualplane.worker.stages.base import OrderedFrame
from dualplane.worker.stages.plan import OrderedStages

_THRESHOLD = 0.3


def undisturbed_events(frames: Sequence[SeenResult], spec: StreamSpec) -> list[Occurrence]:
    stages, again = OrderedStages(Tracking()), []
    for frame in frames:
        result = Result(
            **frame.name._asdict(),
            status=frame.status,
            captured_at=frame.captured_at,
            width=WIDTH,
            height=HEIGHT,
            detections=[detection_in(frame.echo)] if frame.status == OK and isinstance(frame.echo, int) else [],
        )
        is_last = spec.source is not None and frame is frames[-1]
        stages.run(ordered := OrderedFrame(result, spec, _THRESHOLD, is_last))
        again.append(frame._replace(events=tuple(ordered.result.events)))
    return occurrences(again)
