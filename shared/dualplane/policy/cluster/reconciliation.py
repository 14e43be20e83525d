"""What the scheduler tells each worker and ingest service to start and stop, and how they ignore stale updates."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from dualplane.policy.cluster.membership import Member, Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.placement.loads import is_draining
from dualplane.schemas.control.heartbeat import ModelReport
from dualplane.schemas.control.messages import AssignmentUpdate, StreamAssignment
from dualplane.schemas.records.cluster import Assignment, ModelRecord, ProfileRecord, StreamRecord

_ASSIGNMENTS_PER_MESSAGE = 32  # Each carries its model's labels, and nothing large may cross NATS.
_STOPS_REMEMBERED = 10_000


def plan_updates(records: Records, membership: Membership) -> Iterator[tuple[Member, AssignmentUpdate]]:
    """Closes the gap between the stored assignments and the last heartbeats. Safe to repeat."""
    warm, profiles = _models_to_measure(records, membership), records.profiles()
    assigned: defaultdict[tuple[str, str | None], dict[str, None]] = defaultdict(dict)
    for stored in records.of(Assignment).values():
        assigned["worker", stored.worker][stored.name] = None
        if stored.move:
            assigned["worker", stored.move.target][stored.name] = None
        assigned["ingest", stored.ingest][stored.name] = None
    for member in (*membership.alive("worker"), *membership.alive("ingest")):
        role = member.heartbeat.role
        own = assigned[role, member.name]
        start = [
            assignment
            for stream in own
            if stream not in member.streams or member.streams[stream].epoch < records.epoch(stream)
            if (assignment := records.stream_assignment(stream, role))
        ][:_ASSIGNMENTS_PER_MESSAGE]
        stop = {
            stream: records.epoch(stream)
            for stream in member.streams
            if records.was_deleted(StreamRecord, stream) or (stream not in own and stream in records.of(Assignment))
        }
        models = warm[member.name] if role == "worker" else []
        loading = [*models, *(model for assignment in start for model in assignment.models.values())]
        due = _profiles_to_send(member, loading, profiles) if role == "worker" else {}
        if start or stop or models or due:
            costs = {identity: {id: each.cost for id, each in by_id.items()} for identity, by_id in due.items()}
            runtimes = {identity: {id: each.runtime for id, each in by_id.items()} for identity, by_id in due.items()}
            yield (
                member,
                AssignmentUpdate(
                    start=start,
                    stop=stop,
                    warm=models,
                    costs=costs,
                    runtimes=runtimes,
                    without_pictures=records.tenants_without_pictures(),
                ),
            )


def _profiles_to_send(
    worker: Member, loading: Iterable[ModelRecord], profiles: Mapping[str, Mapping[str, ProfileRecord]]
) -> dict[str, dict[str, ProfileRecord]]:
    """By model identity and device id. Never an estimate: the worker's own warm-up is better than that."""
    starting = {model.identity for model in loading}
    due = {}
    for identity in sorted(starting | worker.models.keys()):
        measured = {name: profile for name, profile in profiles.get(identity, {}).items() if profile.samples}
        by_id = {device.id: measured[device.name] for device in worker.heartbeat.devices if device.name in measured}
        if by_id and (identity in starting or _is_behind(worker.models[identity], by_id)):
            due[identity] = by_id
    return due


def _is_behind(report: ModelReport, profiles: Mapping[str, ProfileRecord]) -> bool:
    # With a device left out it would still report the model as unprofiled, and get it again at every tick.
    if report.devices and not report.profiled and profiles.keys() >= report.devices.keys():
        return True
    return any(
        timing.runtime not in (None, profiles[device].runtime) and not timing.runtime_fault
        for device, timing in report.devices.items()
        if device in profiles
    )


def _models_to_measure(records: Records, membership: Membership) -> defaultdict[str, list[ModelRecord]]:
    """For each model that a stream waits for, one worker of each kind of device that has not measured it."""
    wanted = {
        model.identity: model
        for stream in records.of(StreamRecord).values()
        if records.assignment(stream.name).worker is None
        for model in records.models_of(stream).values()
    }
    warm: defaultdict[str, list[ModelRecord]] = defaultdict(list)
    workers = [worker for worker in membership.alive("worker") if not is_draining(worker, records)]
    workers.sort(key=lambda worker: len(worker.streams))
    for identity, model in wanted.items():
        having = (each for each in workers if identity in each.models and identity not in each.load_failures)
        covered = {*membership.measurements(identity), *(worker.device for worker in having)}
        for worker in workers:
            if worker.device not in covered and identity not in worker.models:
                covered.add(worker.device)
                warm[worker.name].append(model)
    return warm


class HeldAssignments:
    """What a worker or an ingest service has been told to run. An update from an older epoch changes nothing."""

    def __init__(self) -> None:
        self.held: dict[str, StreamAssignment] = {}
        self._stopped_at: dict[str, int] = {}

    def apply(self, update: AssignmentUpdate) -> list[str]:
        """Returns the streams whose assignment began, changed or ended."""
        changed = []
        for stream, epoch in update.stop.items():
            if epoch >= self._epoch(stream):
                self._stopped_at.pop(stream, None)
                self._stopped_at[stream] = epoch
                if self.held.pop(stream, None):
                    changed.append(stream)
        while len(self._stopped_at) > _STOPS_REMEMBERED:
            del self._stopped_at[next(iter(self._stopped_at))]
        for assignment in update.start:
            if assignment.epoch > self._epoch(assignment.stream):
                self.held[assignment.stream] = assignment
                changed.append(assignment.stream)
        return changed

    def _epoch(self, stream: str) -> int:
        return self.held[stream].epoch if stream in self.held else self._stopped_at.get(stream, 0)
