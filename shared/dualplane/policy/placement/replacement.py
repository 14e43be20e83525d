"""Admission of a change to the models of running streams. It is judged before it is stored, so a refusal harms none."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dualplane.policy.cluster.membership import Member, Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.placement.loads import Demand, cost_key
from dualplane.policy.placement.pool import Pool, Unplaced
from dualplane.policy.placement.rules import cannot_load_model, why_ruled_out
from dualplane.policy.tenancy.admission import Admission
from dualplane.policy.tenancy.entitlements import Tenancy
from dualplane.schemas.names import is_internal
from dualplane.schemas.records.cluster import Assignment, ModelRecord, StreamRecord

_NOISE = 1.1
"""Two timings of equally heavy models differ by this much."""


@dataclass(frozen=True)
class ReplacementVerdict:
    """Whether the streams whose models change would still fit."""

    to_load: dict[str, list[ModelRecord]] = field(default_factory=dict)
    """By worker, the models that it has to load and time before there is a verdict."""
    refusals: dict[str, str] = field(default_factory=dict)
    """By stream, as `cause; fix`."""
    demands: dict[str, Demand] = field(default_factory=dict)
    """What each of them would ask."""


class _ChangedStream(NamedTuple):
    stream: StreamRecord
    worker: Member
    keeps_cost: bool


def replaces_models(before: Records, after: Records, membership: Membership) -> bool:
    return any(not change.keeps_cost for change in _changes(before, after, membership))


def judge_replacements(before: Records, after: Records, membership: Membership) -> ReplacementVerdict:
    """One that is no heavier needs no room, so that an overloaded cluster can always be relieved."""
    changes = list(_changes(before, after, membership))
    replaced = [change for change in changes if not change.keeps_cost]
    if to_load := _not_loaded(after, ((change.stream, change.worker) for change in replaced)):
        return ReplacementVerdict(to_load)
    cluster = _ClusterAfter(before, after, membership, changes)
    for change in [change for change in changes if not cluster.keep_if_no_heavier(change)]:
        cluster.admit(change)
    # A worker of another kind may yet turn out to be quick enough.
    untried = {
        (change.stream.name, worker.member.device): (change.stream, worker.member)
        for change in replaced
        if change.stream.name in cluster.refusals
        for worker in cluster.pool.workers.values()
        if not why_ruled_out(demand := cluster.demands[change.stream.name], worker)
        and worker.member.device not in membership.measurements(demand.model_identity)
    }
    return ReplacementVerdict(
        _not_loaded(after, [*cluster.moves, *untried.values()]), cluster.refusals, cluster.demands
    )


def has_tried(worker: Member, model: ModelRecord) -> bool:
    return model.identity in worker.models and worker.models[model.identity].state != "loading"


def _changes(before: Records, after: Records, membership: Membership) -> Iterator[_ChangedStream]:
    """The scheduler itself admits a stream that has no worker."""
    workers = {worker.name: worker for worker in membership.alive("worker")}
    for name, new in after.of(StreamRecord).items():
        old, assignment = before.of(StreamRecord).get(name), before.assignment(name)
        worker = workers.get((assignment.move.target if assignment.move else assignment.worker) or "")
        if old and worker and not is_internal(name) and before.model_of(old) and after.model_of(new):
            keeps_cost = cost_key(old, before) == cost_key(new, after)
            if not keeps_cost or before.model_of(old) != after.model_of(new):
                yield _ChangedStream(new, worker, keeps_cost)


def _not_loaded(records: Records, hosts: Iterable[tuple[StreamRecord, Member]]) -> dict[str, list[ModelRecord]]:
    missing = defaultdict[str, dict[str, ModelRecord]](dict)
    for stream, worker in hosts:
        for model in records.models_of(stream).values():
            if not has_tried(worker, model):
                missing[worker.name][model.identity] = model
    return {worker: list(models.values()) for worker, models in missing.items()}


class _ClusterAfter:
    """The cluster after the change, in which the changed streams are admitted one by one."""

    def __init__(self, before: Records, after: Records, membership: Membership, changes: list[_ChangedStream]) -> None:
        self._before, self._after, self._membership = before, after, membership
        self._profiles = after.profiles()
        self._old, new = Pool(before, membership), Pool(after, membership)
        self.demands = {change.stream.name: self._demand(change, new) for change in changes}
        others = after.copy()
        for name, assignment in after.of(Assignment).items():
            stream = after.of(StreamRecord).get(name)
            if name in self.demands:
                others.forget(Assignment, name)
            elif stream and (fps := stream.spec.declared_fps or 0.0) < (assignment.admitted_fps or 0.0):
                others.assume(assignment.model_copy(update={"admitted_fps": fps}))  # The same change frees that room.
        self.pool = Pool(others, membership)
        self._admission = Admission(Tenancy(self.pool, others, membership))
        self.refusals: dict[str, str] = {}
        self.moves: list[tuple[StreamRecord, Member]] = []

    def keep_if_no_heavier(self, change: _ChangedStream) -> bool:
        name, worker = change.stream.name, self.pool.workers[change.worker.name]
        old, new = self._old.placed[name][1], self.demands[name]
        is_light = self.pool.frame_cost(new, worker) * new.reserved_fps <= (
            _NOISE * self._old.frame_cost(old, worker) * _rate(self._before.of(StreamRecord)[name], old)
        )
        objection = self._inability(name, worker.name) or self._admission.over_gpu_memory(new, worker.name)
        if change.keeps_cost or (is_light and not objection):
            self._count(name, worker.name)
            return True
        return False

    def admit(self, change: _ChangedStream) -> None:
        name, worker = change.stream.name, change.worker.name
        demand = self.demands[name]
        objection = self._inability(name, worker) or self._admission.objection(demand, worker)
        if objection and self._membership.alive("migrator"):  # Only a migrator moves a stream that runs.
            choice = self._admission.place(demand)
            if not isinstance(choice, Unplaced) and not self._inability(name, choice):
                worker, objection = choice, None
                self.moves.append((change.stream, self.pool.workers[choice].member))
        if objection:
            self.refusals[name] = objection
        else:
            self._count(name, worker)

    def _inability(self, name: str, worker: str) -> str | None:
        """Why it could not run there whatever the room. Lateness counts only if its answers are in time now."""
        (host, old), new, there = self._old.placed[name], self.demands[name], self.pool.workers[worker]
        if failure := cannot_load_model(new, there):
            return f"{worker} {failure}; add a worker that can run it, or change the model"
        if self._old.is_in_time(old, self._old.workers[host]) and not self.pool.is_in_time(new, there):
            cause = f"{worker} cannot run {' and '.join((new.work, *new.model_names[1:]))} within {new.deadline_s:g} s"
            return f"{cause}; raise the deadline, {'lower max_tiles, ' if new.tiles else ''}or use a quicker model"
        return None

    def _count(self, name: str, worker: str) -> None:
        self.pool.add(worker, self.demands[name])
        self.pool.placed[name] = (worker, self.demands[name])
        self._admission.add(worker, self.demands[name])

    def _demand(self, change: _ChangedStream, new: Pool) -> Demand:
        _, demand = (self._old if change.keeps_cost else new).placed[change.stream.name]
        added_s = 0.0 if change.keeps_cost else sum(self._added_by_later_models_s(change))
        return replace(
            demand,
            reserved_fps=_rate(change.stream, demand),
            tile_runs=self._tile_runs(change, demand),
            extra_s=max(demand.extra_s + added_s, 0.0),
            extra_gpu_s=max(demand.extra_gpu_s + added_s, 0.0),
        )

    def _tile_runs(self, change: _ChangedStream, demand: Demand) -> float:
        """What was measured holds only for as many tiles, chosen in the same way."""
        old, new = self._before.of(StreamRecord)[change.stream.name], change.stream
        was, will_be = self._old.placed[new.name][1].tiles, demand.tiles
        if was and will_be <= was and (new.spec.has_moving_tiles or not old.spec.has_moving_tiles):
            return demand.tile_runs * will_be / was
        return will_be

    def _added_by_later_models_s(self, change: _ChangedStream) -> Iterator[float]:
        """For as many objects as a frame has now, and at least one where it costs more: an empty scene fills again."""
        old, new = self._before.of(StreamRecord)[change.stream.name], change.stream
        report = change.worker.streams.get(new.name)
        stage_s = report.stage_s if report else {}
        for key in filter(stage_s.get, old.spec.model_stages):  # The others count as `unmeasured`.
            old_s = self._object_s(self._before, old, key, change.worker)
            added_s = self._object_s(self._after, new, key, change.worker) - old_s
            objects = stage_s[key] / old_s if old_s else 0.0
            yield added_s * (max(objects, 1.0) if added_s > 0 else objects)

    def _object_s(self, records: Records, stream: StreamRecord, key: str, worker: Member) -> float:
        stage = stream.spec.model_stages.get(key)
        if stage is None or (model := records.of(ModelRecord).get(stage.model)) is None:
            return 0.0
        return min(self._membership.service_s(model.identity, worker, self._profiles[model.identity]))


def _rate(stream: StreamRecord, demand: Demand) -> float:
    """A live stream without `fps` counts for what it sends. A lossless one can wait."""
    return stream.spec.declared_fps or (demand.measured_fps if stream.spec.delivery == "live" else 0.0)
