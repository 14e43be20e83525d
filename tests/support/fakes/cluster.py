"""Records and heartbeats for tests of `policy`, with time that the test moves."""

import itertools

from dualplane.policy.cluster.membership import HEARTBEAT_PERIOD_S, Membership
from dualplane.policy.cluster.reconciliation import plan_updates
from dualplane.policy.cluster.records import Records
from dualplane.policy.migration.rebalancing import PATIENCE_S, Rebalancer
from dualplane.policy.placement.assignment import plan_assignments
from dualplane.policy.profiles.updates import ModelOnDevice, measured_profile
from dualplane.schemas.control.heartbeat import DeviceReport, Heartbeat, ModelReport, ModelTiming, StreamReport
from dualplane.schemas.records.cluster import Assignment, ModelRecord, StreamRecord
from dualplane.schemas.records.profiles import Sample, Workload
from dualplane.schemas.site.models import ModelOptions
from dualplane.schemas.site.spec import StreamSpec

MODEL = ModelRecord(name="m", source="m", sha256="0" * 64, options=ModelOptions())


def device(id, name=None, slots=1, **health):
    return DeviceReport(id=id, name=name or id, slots=slots, health=health)


def loaded(devices, *times_s, model=MODEL, profiled=False, **usage):
    """A report of a model whose frames take so long on each of the devices."""
    pairs = list(zip(devices, times_s, strict=True))
    return ModelReport(
        identity=model.identity,
        state="ready",
        service_s=sum(each.slots for each in devices) / sum(each.slots / time_s for each, time_s in pairs),
        devices={each.id: ModelTiming(service_s=time_s, **usage) for each, time_s in pairs},
        profiled=profiled,
    )


def samples(each_s, fixed_s=0.0, operations=1e9):
    workload = Workload(operations=operations, input_bytes=1e5)
    return [Sample(workload=workload, count=n, transfer_s=0, compute_s=fixed_s + n * each_s) for n in (1, 4, 16)]


class FakeCluster:
    def __init__(self):
        self.records = Records()
        self.membership = Membership("scheduler", "me")
        self.beating = {}
        self.now_s = 0.0
        self._revisions = itertools.count(1)
        self.put(MODEL)

    def put(self, record):
        self.records.note(type(record), record.name, record, next(self._revisions))

    def delete(self, kind, name):
        self.records.note(kind, name, None, next(self._revisions))

    def stream(self, name, **spec):
        self.put(StreamRecord(name=name, spec=StreamSpec(model="m", **spec)))

    def worker(self, name, service_s=None, *, slots=1, device="cpu", model=None, running=(), **reported):
        if service_s is not None:
            model = {"state": "ready", "service_s": service_s}
        self.member(
            "worker",
            name,
            dict.fromkeys(running, "running"),
            reported,
            devices=[DeviceReport(id="cpu", name=device, slots=slots)],
            models=[ModelReport(identity=MODEL.identity, **model)] if model else [],
        )

    def box(self, name, devices, *models, running=(), host=None, **reported):
        """A worker with any devices, on a host of its own."""
        self.member("worker", name, dict.fromkeys(running, "running"), reported, devices=devices, models=models)
        self.beating[name] = self.beating[name].model_copy(update={"host": host or name})

    def profile(self, device_name, each_s, *, model=MODEL, at=0.0, fixed_s=0.0, operations=1e9, **changes):
        profile = measured_profile(ModelOnDevice(model.identity, device_name), samples(each_s, fixed_s, operations), at)
        self.put(profile.model_copy(update=changes))

    def member(self, role, name, states=None, reported=None, **fields):
        streams = [
            StreamReport(stream=stream, epoch=self.records.epoch(stream), state=state, **(reported or {}))
            for stream, state in (states or {}).items()
        ]
        self.beating[name] = Heartbeat(role=role, name=name, host="h", pid=1, streams=streams, **fields)

    def wait(self, seconds):
        for _ in range(round(seconds / HEARTBEAT_PERIOD_S)):
            self.now_s += HEARTBEAT_PERIOD_S
            for heartbeat in (*self.beating.values(), Heartbeat(role="scheduler", name="me", host="h", pid=1)):
                self.membership.hear(heartbeat, self.now_s)

    def schedule(self, after_s=1.0, requests=()):
        """Lets time pass, applies the plan, and returns each stream's worker."""
        self.wait(after_s)
        plan = plan_assignments(self.records, self.membership, requests, now=0.0)
        for assignment in plan.write:
            self.put(assignment)
        for name in plan.delete:
            self.delete(Assignment, name)
        return {name: assignment.worker for name, assignment in self.records.of(Assignment).items()}

    def orders(self):
        return {member.name: orders for member, orders in plan_updates(self.records, self.membership)}


def proposed_moves(cluster, rebalancer=None, under_way=()):
    rebalancer = rebalancer or Rebalancer()
    cluster.wait(0.25)
    rebalancer.plan(cluster.records, cluster.membership, under_way, cluster.now_s)
    cluster.wait(PATIENCE_S)
    return rebalancer.plan(cluster.records, cluster.membership, under_way, cluster.now_s)
