"""Times the scheduler's own policy code on a large site that exists only as records and heartbeats."""

import random
import time
from typing import NamedTuple

from dualplane.policy.cluster.membership import HEARTBEAT_PERIOD_S, Membership
from dualplane.policy.cluster.reconciliation import plan_updates
from dualplane.policy.cluster.records import Records
from dualplane.policy.migration.rebalancing import Rebalancer
from dualplane.policy.placement.assignment import plan_assignments
from dualplane.policy.placement.loads import Demand
from dualplane.policy.placement.pool import Pool, Unplaced
from dualplane.schemas.control.heartbeat import DeviceReport, Heartbeat, LaneReport, ModelReport, StreamReport
from dualplane.schemas.records.cluster import Assignment, ModelRecord, StreamRecord
from dualplane.schemas.site.models import ModelOptions
from dualplane.schemas.site.spec import StreamSpec

_SERVICE_S = {"small": 0.002, "medium": 0.005, "large": 0.012}
_TENANTS = 10


class Timing(NamedTuple):
    decisions_s: list[float]
    placement_s: float
    """For all streams at once, with the scheduler's bookkeeping."""
    placed: int
    scheduler_tick_s: float
    migrator_tick_s: float
    """Both once all streams run."""


class Site:
    def __init__(self, streams: int, workers: int, seed: int) -> None:
        self._chance = rng = random.Random(seed)
        self._records, self._membership, self._now_s = Records(), Membership("scheduler", "scheduler"), 0.0
        self._revision = 0
        models = [ModelRecord(name=name, source="", sha256=name, options=ModelOptions()) for name in _SERVICE_S]
        self._workers = [self._worker(f"worker-{number}", models) for number in range(workers)]
        for model in models:
            self._put(model)
        for number in range(streams):
            spec = StreamSpec(model=rng.choice(models).name, fps=rng.choice((1, 2, 5)), deadline=rng.choice((0.25, 1)))
            self._put(StreamRecord(name=f"tenant-{number % _TENANTS}/camera-{number}", spec=spec))

    def time(self) -> Timing:
        decisions_s = []

        class TimedPool(Pool):
            def place(self, demand: Demand, *, admitted: bool) -> str | Unplaced:
                started_s = time.perf_counter()
                choice = super().place(demand, admitted=admitted)
                decisions_s.append(time.perf_counter() - started_s)
                return choice

        self._beat()
        started_s = time.perf_counter()
        plan = plan_assignments(self._records, self._membership, [], 0.0, TimedPool)
        placement_s = time.perf_counter() - started_s
        for assignment in plan.write:
            self._put(assignment)
        self._beat()
        started_s = time.perf_counter()
        plan_assignments(self._records, self._membership, [], 0.0)
        list(plan_updates(self._records, self._membership))
        scheduled_s = time.perf_counter()
        Rebalancer().plan(self._records, self._membership, [], self._now_s)
        placed = sum(assignment.worker is not None for assignment in plan.write)
        return Timing(decisions_s, placement_s, placed, scheduled_s - started_s, time.perf_counter() - scheduled_s)

    def _worker(self, name: str, models: list[ModelRecord]) -> Heartbeat:
        slowness, mbps = self._chance.choice((0.5, 1, 2)), self._chance.choice((1000, 2500, 10_000))
        return Heartbeat(
            role="worker",
            name=name,
            host=name,
            pid=1,
            devices=[DeviceReport(id="cpu", name=f"kind {slowness}", slots=self._chance.choice((1, 2, 4)))],
            lanes=[LaneReport(broker="one", address="one", capacity_bytes_per_s=mbps * 1e6 / 8, capacity_from="nic")],
            models=[
                ModelReport(identity=each.identity, state="ready", service_s=slowness * _SERVICE_S[each.name])
                for each in models
            ],
        )

    def _put(self, record: ModelRecord | StreamRecord | Assignment) -> None:
        self._revision += 1
        self._records.note(type(record), record.name, record, self._revision)

    def _beat(self) -> None:
        running: dict[str | None, list[StreamReport]] = {}
        for name, assignment in self._records.of(Assignment).items():
            fps, frame_bytes = assignment.admitted_fps or 0.0, self._chance.choice((20_000, 200_000))
            report = StreamReport(
                stream=name, epoch=self._records.epoch(name), state="running", fps=fps, bytes_per_s=fps * frame_bytes
            )
            running.setdefault(assignment.worker, []).append(report)
        beats = [worker.model_copy(update={"streams": running.get(worker.name, [])}) for worker in self._workers]
        for _ in range(4):
            self._now_s += HEARTBEAT_PERIOD_S
            for heartbeat in (*beats, Heartbeat(role="scheduler", name="scheduler", host="", pid=1)):
                self._membership.hear(heartbeat, self._now_s)
