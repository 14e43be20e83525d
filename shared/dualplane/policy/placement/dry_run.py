"""Whether the streams in some records would fit: the scheduler's own admission, on a cluster that is only imagined."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from dualplane.policy.cluster.membership import Member, Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.placement.assignment import USUAL_CORES, is_to_be_read
from dualplane.policy.placement.loads import Demand
from dualplane.policy.placement.pool import MAKE_ROOM, Pool, Unplaced
from dualplane.policy.placement.rules import ADMISSION_LIMIT
from dualplane.policy.tenancy.admission import Admission
from dualplane.policy.tenancy.entitlements import Tenancy
from dualplane.schemas.api.bodies import LoadFit, Resource
from dualplane.schemas.control.heartbeat import Heartbeat, ModelReport, ModelTiming, StreamReport
from dualplane.schemas.errors import cause_and_fix
from dualplane.schemas.names import is_internal
from dualplane.schemas.records.cluster import Assignment, ModelRecord, StreamRecord

_ASSUMED_FRAME_BYTES = 50_000.0
_VITAL_ROLES = ("gateway", "scheduler")
_FIXES: dict[Resource, str] = {
    "compute": MAKE_ROOM,
    "network": "lower fps, shrink the frames, or add a lane",
    "decoding": "use the cameras' substreams, or add an ingest service",
    "gpu_memory": "use fewer or smaller models",
}


def untimed_models(records: Records, membership: Membership) -> list[ModelRecord]:
    """Those that streams use, and of which nobody knows the speed."""
    profiles = records.profiles()
    streams = records.of(StreamRecord).values()
    used = {name: model for stream in streams for name, model in records.models_of(stream).items()}
    return [each for each in used.values() if not (membership.measurements(each.identity) or profiles[each.identity])]


def predict_fit(records: Records, membership: Membership, replaced: Mapping[str, Demand] | None = None) -> LoadFit:
    """`replaced` are the demands of streams whose reports are of the models that they had before."""
    if not membership.alive("worker"):
        return LoadFit(fits=False, reason="no worker is running; start one")
    if untimed := [model.name for model in untimed_models(records, membership)]:
        cause = f"no worker could time the model {untimed[0]} just now"
        return LoadFit(fits=None, reason=f"{cause}; try again when a box is under 40% busy, or apply one stream of it")
    cluster = _ImaginedCluster(records, membership, replaced or {})
    places = {name: records.assignment(name).worker for name in cluster.demands}
    whole = _Trial(cluster, places)
    if whole.shortage and (unseen := _unseen_cameras(cluster)):
        for name in unseen:
            cluster.demands[name] = replace(cluster.demands[name], tile_runs=0.0, expected_bytes_per_s=0.0)
        if not _Trial(cluster, places).shortage:
            cause = f"it depends on how many tiles the frames of {unseen[0]} have, and at the most {whole.shortage[0]}"
            return LoadFit(fits=None, reason=f"{cause}; apply it, which measures them, or set max_side")
    fit = LoadFit(
        fits=whole.shortage is None,
        reason=whole.shortage and "; ".join(whole.shortage),
        use={resource: round(share, 3) for resource, share in whole.use.items()},
        first_to_run_out=max(whole.use, key=whole.use.__getitem__) if any(whole.use.values()) else None,
    )
    if not fit.fits:
        return fit
    boxes = sorted({heartbeat.host for heartbeat in cluster.heartbeats})
    vital = {box: why for box in boxes if (why := ", and ".join(_why_vital(cluster, whole, box)))}
    return fit.model_copy(update={"survives_any_box": not vital, "vital_boxes": vital})


def _unseen_cameras(cluster: "_ImaginedCluster") -> list[str]:
    """The streams with tiles that would run on trial, and whose frames could have any size."""
    specs = {name: stream.spec for name, stream in cluster.records.of(StreamRecord).items()}
    unmeasured = (name for name, demand in cluster.demands.items() if demand.tiles and not demand.tile_cost)
    return [name for name in unmeasured if specs[name].source and not specs[name].max_side]


def _why_vital(cluster: "_ImaginedCluster", whole: "_Trial", box: str) -> Iterator[str]:
    needed = {"worker", *_VITAL_ROLES, *(["ingest"] if cluster.decoding_cores else [])}
    roles_left = {heartbeat.role for heartbeat in cluster.heartbeats if heartbeat.host != box}
    lost = needed & {heartbeat.role for heartbeat in cluster.heartbeats} - roles_left
    if lost:
        yield "it has the only " + " and ".join(", ".join(sorted(lost)).rsplit(", ", 1))
    if not lost & {"worker", "ingest"} and (shortage := _Trial(cluster, whole.placed, without=box).shortage):
        yield shortage[0]


class _ImaginedCluster:
    """The services as they would report if every model were loaded, and what each stream would ask."""

    def __init__(self, records: Records, membership: Membership, replaced: Mapping[str, Demand]) -> None:
        streams = {name: stream for name, stream in records.of(StreamRecord).items() if not is_internal(name)}
        self.demands = dict(_demands(streams, Pool(records, membership), replaced))
        self.records = records.copy(without=Assignment)
        identities = {identity for demand in self.demands.values() for identity in demand.identities}
        heard = filter(membership.is_heard, membership.members())
        self.heartbeats = [_with_models(member, identities, records, membership) for member in heard]
        measured = {name: each.decode_cores for one in membership.alive("ingest") for name, each in one.streams.items()}
        read = [name for name, stream in streams.items() if is_to_be_read(stream.spec, records.assignment(name))]
        usual = statistics.fmean([cores for cores in measured.values() if cores] or [USUAL_CORES])
        self.decoding_cores = sum(measured.get(name) or usual for name in read)

    def membership(self, without: str | None) -> Membership:
        """The ingest services that are left share the decoding by their cores."""
        left, membership = [heartbeat for heartbeat in self.heartbeats if heartbeat.host != without], Membership("", "")
        cores = sum(heartbeat.cores for heartbeat in left if heartbeat.role == "ingest")
        for heartbeat in left:
            own = self.decoding_cores * heartbeat.cores / cores if heartbeat.role == "ingest" else None
            reports = [StreamReport(stream="", epoch=0, state="running", decode_cores=own)] if own else []
            membership.hear(heartbeat.model_copy(update={"streams": reports}), 0.0)
        return membership


class _Trial:
    """One attempt to place all streams. Each stays where it is `placed` if there is room, and the rest are admitted."""

    def __init__(self, cluster: _ImaginedCluster, placed: Mapping[str, str | None], without: str | None = None) -> None:
        self._cluster, self._membership = cluster, cluster.membership(without)
        self._pool = Pool(cluster.records, self._membership)
        self._tenancy = Tenancy(self._pool, cluster.records, self._membership)
        self._admission = Admission(self._tenancy)
        self.placed: dict[str, str] = {}
        for name, demand in cluster.demands.items():
            if (before := placed.get(name)) in self._pool.workers and not self._objection(demand, before or ""):
                self._assign(name, before or "")
        unplaced = [name for name in cluster.demands if name not in self.placed]
        self._refusals = {name: why for name in unplaced if (why := self._admit(name))}
        for name in self._refusals:  # Or the use could never be shown to pass 1.
            if isinstance(worker := self._pool.place(cluster.demands[name], admitted=True), str):
                self._assign(name, worker)
        self.use = dict(self._use())

    @property
    def shortage(self) -> tuple[str, str] | None:
        """The cause and the fix."""
        if reason := next(iter(self._refusals.values()), None):
            cause, fix = cause_and_fix(reason, MAKE_ROOM)
            return f"{len(self._refusals)} of {len(self._cluster.demands)} streams would find no room: {cause}", fix
        if self._cluster.decoding_cores and "decoding" not in self.use:
            return "no ingest service is running to read the sources", "run `dualplane serve ingest`"
        over = next((resource for resource, share in self.use.items() if share > 1), None)
        return over and (f"the streams would need {self.use[over]:.0%} of the {over.replace('_', ' ')}", _FIXES[over])

    def _admit(self, name: str) -> str | None:
        demand = self._cluster.demands[name]
        choice = self._pool.place(demand, admitted=False)
        if isinstance(choice, Unplaced):
            return choice.reason
        if not (objection := self._objection(demand, choice)):
            self._assign(name, choice)
        return objection

    def _objection(self, demand: Demand, name: str) -> str | None:
        """Unlike the scheduler, this neither takes back what was lent, nor makes do with late answers."""
        if why_not := self._pool.why_not(demand, self._pool.workers[name], any_in_time=True):
            return f"{name} {why_not}; raise the deadline, or use a quicker model or device"
        return self._admission.objection(demand, name)

    def _assign(self, name: str, worker: str) -> None:
        self.placed[name] = worker
        self._pool.add(worker, self._cluster.demands[name])
        self._admission.add(worker, self._cluster.demands[name])

    def _use(self) -> Iterator[tuple[Resource, float]]:
        workers = [worker for worker in self._pool.workers.values() if not worker.unschedulable]
        capacity = self._tenancy.capacity.by_worker
        if workers:
            taken = sum(worker.reserved * capacity[worker.name] for worker in workers)
            yield "compute", taken / (ADMISSION_LIMIT * sum(capacity[worker.name] for worker in workers))
        if (links := sum(worker.link_bytes_per_s for worker in workers)) and links < math.inf:
            yield "network", sum(demand.expected_bytes_per_s for demand in self._cluster.demands.values()) / links
        if self._cluster.decoding_cores and (ingests := self._membership.alive("ingest")):
            yield "decoding", self._cluster.decoding_cores / sum(ingest.heartbeat.cores for ingest in ingests)
        if shares := list(self._gpu_memory_shares()):
            yield "gpu_memory", max(shares)

    def _gpu_memory_shares(self) -> Iterator[float]:
        """Each GPU of a worker holds all of that worker's models."""
        models = defaultdict[str, set[str]](set)
        for name, worker in self.placed.items():
            models[worker].update(self._cluster.demands[name].identities)
        for worker, identities in models.items():
            needed = sum(self._tenancy.model_bytes.get(identity, 0) for identity in identities)
            sizes = (device.health.memory_bytes for device in self._pool.workers[worker].member.devices)
            yield from (needed / size for size in sizes if size and needed)


def _demands(
    streams: Mapping[str, StreamRecord], pool: Pool, replaced: Mapping[str, Demand]
) -> Iterator[tuple[str, Demand]]:
    """A live stream without `fps` counts for what it sends. A lossless one can wait, and so counts for nothing."""
    demands = {
        name: demand for name, stream in streams.items() if (demand := replaced.get(name) or pool.demand(stream))
    }
    sizes = [demand.frame_bytes for demand in demands.values() if demand.frame_bytes]
    usual_bytes = statistics.fmean(sizes or [_ASSUMED_FRAME_BYTES])
    for name, demand in demands.items():
        spec = streams[name].spec
        fps = spec.declared_fps or (demand.expected_fps if spec.delivery == "live" else 0.0)
        bytes_per_s = fps * (demand.frame_bytes or usual_bytes)
        yield name, replace(demand, reserved_fps=fps, expected_fps=fps, expected_bytes_per_s=bytes_per_s)


def _with_models(member: Member, identities: set[str], records: Records, membership: Membership) -> Heartbeat:
    if member.heartbeat.role != "worker":
        return member.heartbeat
    reports, profiles = dict(member.models), records.profiles()
    for identity in identities - member.load_failures.keys():
        if not member.times_s(identity):
            times_s = membership.service_s(identity, member, profiles[identity])
            both_s = zip(member.devices, times_s, membership.gpu_s(identity, member, profiles[identity]), strict=True)
            usages = {each.id: ModelTiming(service_s=whole_s, gpu_s=own_s) for each, whole_s, own_s in both_s}
            reports[identity] = ModelReport(identity=identity, state="ready", service_s=max(times_s), devices=usages)
    return member.heartbeat.model_copy(update={"models": list(reports.values())})
