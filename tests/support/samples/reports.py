"""Made-up reports of a worker that runs one stream at a frame a second. Times are seconds from `MIDNIGHT`."""

from dualplane.schemas.api.history import HistoryQuery, OutcomeQuery
from dualplane.schemas.names import tenant_of
from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.history import OutcomeReport, OutcomeSpan, StreamOutcomes
from dualplane.schemas.wire.results import Event, Result

MIDNIGHT = 1_780_012_800
GATE = "acme/gate"
CAMERA = StreamSpec(
    model="m", source="rtsp://camera.example/sub", zones={"porch": {"points": [[0, 0], [1, 0], [1, 1]]}}
)
PUSHED = StreamSpec(model="m")


def reports(since, until, status="ok", reason=None, *, stream=GATE, run="r", step=5, clock=MIDNIGHT, **more):
    """A frame's `seq` is its second. Without a status there are no frames."""
    for at in range(since, until, step):
        captured = (clock + at, clock + at + step - 1)
        span = {"run": run, "first": at, "before": at + step, "status": status, "reason": reason, "captured": captured}
        outcomes = StreamOutcomes(spans=[OutcomeSpan(**span, **more)] if status else [], frame_s=1.0)
        yield OutcomeReport(since=MIDNIGHT + at, until=MIDNIGHT + at + step, streams={stream: outcomes})


class Reporter:
    def __init__(self, store):
        self.store = store

    def make(self, at, spec=CAMERA, stream=GATE):
        self.store.note_streams({stream: spec}, [], "UTC", MIDNIGHT + at)

    def delete(self, at, stream=GATE):
        self.store.note_streams({}, [stream], "UTC", MIDNIGHT + at)

    def report(self, *arguments, stream=GATE, **options):
        self.store.add_reports(tenant_of(stream), list(reports(*arguments, stream=stream, **options)))

    def camera(self, at, state, reason=None):
        events = [Event(type="camera", state=state, reason=reason)]
        result = Result(stream=GATE, run="r", seq=at, status="offline", captured_at=MIDNIGHT + at, events=events)
        self.store.add_results("acme", [result], MIDNIGHT + at)

    def uptime(self, now, since=0, until=10**8, streams="acme/*"):
        query = HistoryQuery(streams=streams, since=MIDNIGHT + since, until=MIDNIGHT + until)
        return self.store.uptime(query, MIDNIGHT + now).streams

    def spells(self, now, **period):
        (found,) = self.uptime(now, **period)
        return [(_seconds(each.start), _seconds(each.end), each.cause) for each in found.spells]

    def outcomes(self, since=0, until=10**8, by="total", streams="acme/*"):
        query = OutcomeQuery(streams=streams, since=MIDNIGHT + since, until=MIDNIGHT + until, by=by)
        return self.store.outcomes(query).rows

    def frames(self, **period):
        return {row.status: row.frames for row in self.outcomes(**period)}


def _seconds(time):
    return time.timestamp() - MIDNIGHT
