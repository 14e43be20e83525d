"""Which model is timed next, and on which worker: one at a time, and only where nothing will suffer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.placement.loads import WorkerLoad
from dualplane.policy.placement.pool import Pool
from dualplane.policy.profiles.updates import ModelOnDevice, can_add, unmeasured_pairs
from dualplane.schemas.control.heartbeat import DeviceReport
from dualplane.schemas.records.cluster import ModelRecord, StreamRecord
from dualplane.schemas.records.profiles import MEASURE_DEADLINE_S

IDLE_S = 5.0
"""For how long a worker must have had time to spare. A model that was just applied gets its streams in this time."""
BUSY = 0.4
"""Timing takes a slot, and so up to half of a worker that has only one."""
REPEAT_S = 10.0
DEADLINE_S = MEASURE_DEADLINE_S + 60.0
"""The worker may have to download the model first."""
FIRST_PAUSE_S, LONGEST_PAUSE_S = 30.0, 6 * 3600.0

_CROWDED = 0.75


class ProfilingTask(NamedTuple):
    """A model to time on one device of one worker. `device` is its id."""

    pair: ModelOnDevice
    worker: str
    device: str
    model: ModelRecord


@dataclass
class ProfilingPlanner:
    """Chooses the next task. It remembers only what it awaits and what has failed, so a restart merely asks again."""

    task: ProfilingTask | None = None
    _began_s: float = 0.0
    _asked_s: float = 0.0
    _possible_since_s: dict[tuple[ModelOnDevice, str, str], float] = field(default_factory=dict)
    _pauses_s: dict[ModelOnDevice, float] = field(default_factory=dict)
    _retry_s: dict[ModelOnDevice, float] = field(default_factory=dict)

    def next_request(self, records: Records, membership: Membership, now_s: float) -> ProfilingTask | None:
        """The current task is given again now and then, since the request or its answer may have been lost."""
        possible = {task[:3]: task for task in possible_tasks(records, membership)}
        self._possible_since_s = {key: self._possible_since_s.get(key, now_s) for key in possible}
        ready = [task for key, task in possible.items() if now_s - self._possible_since_s[key] >= IDLE_S]
        if self.task is None:
            self.task = next((each for each in ready if now_s >= self._retry_s.get(each.pair, now_s)), None)
            self._began_s, self._asked_s = now_s, -math.inf
        if self.task not in ready or now_s - self._asked_s < REPEAT_S:
            return None
        self._asked_s = now_s
        return self.task

    def why_abandoned(self, membership: Membership, now_s: float) -> str | None:
        if self.task and membership.is_dead("worker", self.task.worker):
            return "the worker is gone"
        if self.task and now_s - self._began_s > DEADLINE_S:
            return f"there was no answer in {DEADLINE_S:g} s"
        return None

    def close(self, now_s: float) -> None:
        """If the task has left no profile, it is tried again after a pause that doubles each time."""
        if self.task:
            pair, self.task = self.task.pair, None
            self._pauses_s[pair] = min(2 * self._pauses_s.get(pair, FIRST_PAUSE_S / 2), LONGEST_PAUSE_S)
            self._retry_s[pair] = now_s + self._pauses_s[pair]
        for pair in [pair for pair, retry_s in self._retry_s.items() if now_s - retry_s > LONGEST_PAUSE_S]:
            del self._retry_s[pair], self._pauses_s[pair]


def possible_tasks(records: Records, membership: Membership) -> Iterator[ProfilingTask]:
    """Those for the least busy worker first."""
    pairs = list(unmeasured_pairs(records, membership))
    if not pairs or _is_placing(records):
        return
    models = {model.identity: model for model in records.of(ModelRecord).values()}
    workers = sorted(Pool(records, membership).workers.values(), key=lambda worker: worker.expected)
    # Workers on one host share its cores and its GPUs.
    busy_hosts = {worker.member.heartbeat.host for worker in workers if _is_busy(worker)}
    for worker in workers:
        if worker.unschedulable or worker.member.heartbeat.host in busy_hosts:
            continue
        for device in filter(_has_room, worker.member.devices):
            for pair in pairs:
                model, has_failed = models[pair.identity], pair.identity in worker.member.load_failures
                if pair.device == device.name and not has_failed and can_add(records, model, device):
                    yield ProfilingTask(pair, worker.name, device.id, model)


def _is_placing(records: Records) -> bool:
    """Some worker is about to load a model, and its warm-up must not be timed beside ours."""
    assignments = map(records.assignment, records.of(StreamRecord))
    return any(each.move or (each.worker is None and not each.refused) for each in assignments)


def _is_busy(worker: WorkerLoad) -> bool:
    is_loading = any(report.state == "loading" for report in worker.member.heartbeat.models)
    return is_loading or max(worker.expected, worker.link) > BUSY


def _has_room(device: DeviceReport) -> bool:
    """For a second copy of the model, and at its usual speed."""
    health = device.health
    return not health.throttled and (health.memory_used_bytes or 0) <= _CROWDED * (health.memory_bytes or math.inf)
