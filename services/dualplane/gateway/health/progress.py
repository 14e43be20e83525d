"""Judges each stream by whether its frames get answers, whatever its worker and its source say of themselves. Pure."""

from collections.abc import Mapping, Set
from typing import Literal, NamedTuple

from dualplane.policy.cluster.membership import Member, Membership
from dualplane.policy.cluster.records import Records
from dualplane.runtime.data.plane import QueueDepth
from dualplane.schemas.control.heartbeat import StreamReport
from dualplane.schemas.names import is_internal
from dualplane.schemas.records.cluster import StreamRecord

STALLED_AFTER_S = 7.0
IDLE_AFTER_S = 10.0
IDLE_PROBLEM_AFTER_S = 120.0
_PERIODS_TO_BE_IDLE = 3
_RUNS_TO_BE_STALLED = 4
_QUIET_S = 2.0
_QUIET_BETWEEN_KEYFRAMES_S = 6.0
_JITTER_S = 0.5

WaitingPlace = Literal["queue", "busy_worker", "worker", "broker", "ingest", "producer"]
"""`queue` is one that does not answer, so that nobody knows what it holds. A `busy_worker` answers other streams."""


class Activity(NamedTuple):
    """What is known of a stream at one moment."""

    quiet_s: float | None
    """Since its worker last published an outcome of it. None if that worker never has."""
    waits_at: WaitingPlace | None
    """Where frames wait, if any do."""
    is_running: bool = True
    stalled_after_s: float = STALLED_AFTER_S
    idle_after_s: float = IDLE_AFTER_S
    quiet_after_s: float = _QUIET_S


class Inactivity(NamedTuple):
    """A stream that gets no answers: it is stalled if frames wait somewhere, and else idle."""

    since: float
    waits_at: WaitingPlace | None = None
    is_overdue: bool = False
    """It has been idle for so long that somebody should know."""


def reporting_worker(stream: str, records: Records, membership: Membership) -> Member | None:
    """The worker whose report of it counts. In a move that is the target, as soon as it runs the stream."""
    assignment = records.assignment(stream)
    target = membership.find("worker", assignment.move.target) if assignment.move else None
    worker = target if target and target.runs(stream) else membership.find("worker", assignment.worker)
    return worker if worker and membership.is_heard(worker) and stream in worker.streams else None


def source_report(stream: str, records: Records, membership: Membership) -> StreamReport | None:
    """What the ingest service that reads its source says of it, while that service is heard."""
    ingest = membership.find("ingest", records.assignment(stream).ingest)
    return ingest.streams.get(stream) if ingest and membership.is_heard(ingest) else None


def activities(
    records: Records, membership: Membership, queues: Mapping[str, QueueDepth], blocked: Set[str] = frozenset()
) -> dict[str, Activity]:
    """`queues` has what the broker said of some streams. The `blocked` ones have a producer that waits for it."""
    busy = {
        worker.name
        for worker in membership.alive("worker")
        if any(each.quiet_s is not None and each.quiet_s < STALLED_AFTER_S / 2 for each in worker.streams.values())
    }

    def activity(stream: StreamRecord) -> Activity:
        worker = reporting_worker(stream.name, records, membership)
        report = worker.streams[stream.name] if worker else None
        source = source_report(stream.name, records, membership)
        queue = queues.get(stream.name)
        is_running = report is not None and report.state == "running"
        places: dict[WaitingPlace, object] = {
            "queue": is_running and queue and not queue.has_consumer,
            "busy_worker": report and report.held and worker and worker.name in busy,
            "worker": report and report.held,
            "broker": queue and queue.waiting,
            "ingest": source and source.held,
            "producer": stream.name in blocked,
        }
        model = records.model_of(stream)
        run_s = max(worker.times_s(model.identity).values(), default=0.0) if worker and model else 0.0
        if tiles := stream.spec.tile_settings:
            run_s *= 1 + tiles.max_tiles
        fps, motion = stream.spec.declared_fps, stream.spec.motion_options
        return Activity(
            quiet_s=report.quiet_s if report else None,
            waits_at=next((place for place, waits in places.items() if waits), None),
            is_running=is_running,
            stalled_after_s=max(STALLED_AFTER_S, _RUNS_TO_BE_STALLED * (run_s + (report.extra_s if report else 0.0))),
            idle_after_s=max(IDLE_AFTER_S, _PERIODS_TO_BE_IDLE / fps if fps else 0.0),
            quiet_after_s=_QUIET_BETWEEN_KEYFRAMES_S if motion and motion.keyframes else _QUIET_S,
        )

    return {name: activity(stream) for name, stream in records.of(StreamRecord).items() if not is_internal(name)}


def quiet_streams(streams: Mapping[str, Activity]) -> dict[str, bool]:
    """Those whose queues are worth a look, each with whether a worker runs it."""
    return {
        name: each.is_running
        for name, each in streams.items()
        if each.quiet_s is None or each.quiet_s >= each.quiet_after_s
    }


class ProgressTracker:
    """Remembers when each stream was last answered, and since when its frames have waited. Times are Unix times."""

    def __init__(self, idle_since: Mapping[str, float]) -> None:
        """`idle_since` is what an earlier gateway knew."""
        self.inactive: dict[str, Inactivity] = {}
        self._answered_at = dict(idle_since)
        self._waiting_since: dict[str, float] = {}

    def update(self, streams: Mapping[str, Activity], now: float, *, broker_is_out: bool = False) -> None:
        answered_at, waiting_since, inactive = {}, {}, {}
        for name, activity in streams.items():
            answered = self._last_answer(name, activity, now)
            if answered is not None:
                answered_at[name] = answered
            is_quiet = answered is not None and now - answered >= activity.idle_after_s
            waits_at = activity.waits_at
            if broker_is_out and answered is not None and (name in self._waiting_since or not is_quiet):
                waits_at = waits_at or "producer"  # Whose frames we cannot see, and who was sending until now.
            if waits_at:
                since = waiting_since[name] = max(self._waiting_since.get(name, now), answered or 0.0)
                if now - since >= activity.stalled_after_s:
                    inactive[name] = Inactivity(since, waits_at)
            elif answered is not None and is_quiet:
                inactive[name] = Inactivity(answered, is_overdue=now - answered >= IDLE_PROBLEM_AFTER_S)
        self._answered_at, self._waiting_since, self.inactive = answered_at, waiting_since, inactive

    def pause(self) -> None:
        """While nothing is heard, no wait is known to go on."""
        self._waiting_since = {name: each.since for name, each in self.inactive.items() if each.waits_at}

    def _last_answer(self, name: str, activity: Activity, now: float) -> float | None:
        known = self._answered_at.get(name)
        if activity.quiet_s is None:
            return now if known is None and activity.is_running else known
        reported = now - activity.quiet_s
        return reported if known is None or reported > known + _JITTER_S else known
