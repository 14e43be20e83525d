"""Which model gives up GPU memory, when an owner's cannot be loaded for lack of it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from dualplane.policy.cluster.records import Records
from dualplane.policy.tenancy.entitlements import Tenancy
from dualplane.schemas.control.messages import GPU_MEMORY
from dualplane.schemas.records.cluster import ModelRecord, StreamRecord

_TRYING_S = (2.0, 15.0)
"""From when its idle models have gone. Only for a while, since it may be too large for even an empty GPU."""
_UNLOADING_S = 4.0
_RETRY_S = 600.0


@dataclass
class Evictor:
    _lacking_since_s: dict[tuple[str, str], float] = field(default_factory=dict)
    _evicted_s: dict[str, float] = field(default_factory=dict)
    _sizes_bytes: dict[str, int] = field(default_factory=dict)
    """Also of models that are unloaded, or two that are each too large for a guarantee would take turns for ever."""

    def advise(self, tenancy: Tenancy, records: Records, now_s: float) -> Iterator[tuple[str, str]]:
        """Each worker, and the identity of the model whose streams should leave it."""
        known, sizes = {each.identity for each in records.of(ModelRecord).values()}, self._sizes_bytes
        self._sizes_bytes = {model: size for model, size in (sizes | tenancy.model_bytes).items() if model in known}
        self._evicted_s = {worker: at_s for worker, at_s in self._evicted_s.items() if now_s - at_s < _UNLOADING_S}
        for worker, wanted in self._lacking(tenancy, now_s):
            if worker in self._evicted_s:
                continue
            claimants = _waiting_for(wanted, worker, tenancy, records)
            owed_bytes = max((_unused_bytes(tenancy, tenant) for tenant in claimants), default=0.0)
            victim, borrowed_bytes = _most_borrowed(tenancy, worker)
            size_bytes = tenancy.gpus(worker) * self._sizes_bytes.get(wanted, 0)
            if victim and owed_bytes >= (size_bytes or borrowed_bytes):
                self._evicted_s[worker] = now_s
                yield worker, victim

    def _lacking(self, tenancy: Tenancy, now_s: float) -> list[tuple[str, str]]:
        known = {key: at_s for key, at_s in self._lacking_since_s.items() if now_s - at_s < _RETRY_S}
        lacking = []
        for worker in tenancy.pool.workers.values():
            for report in worker.member.heartbeat.models:
                key = (worker.name, report.identity)
                if report.state == "ready":
                    known.pop(key, None)
                elif report.lacks_memory and _TRYING_S[0] <= now_s - known.setdefault(key, now_s) < _TRYING_S[1]:
                    lacking.append(key)
        self._lacking_since_s = known
        return lacking


def _waiting_for(identity: str, worker: str, tenancy: Tenancy, records: Records) -> set[str]:
    tenants = set()
    for stream in records.of(StreamRecord).values():
        assignment = records.assignment(stream.name)
        demand = tenancy.pool.demand(stream) if assignment.worker in (None, worker) and not assignment.paused else None
        if demand and identity in (demand.model_identity, demand.second_identity):
            tenants.add(demand.tenant)
    return tenants


def _unused_bytes(tenancy: Tenancy, tenant: str) -> float:
    """Of its guarantee. Below 0 if it borrows."""
    return tenancy.claim(tenant, {}).guaranteed.get(GPU_MEMORY, 0.0) - tenancy.gpu_memory(tenant)


def _most_borrowed(tenancy: Tenancy, worker: str) -> tuple[str | None, float]:
    """Of the models that only borrowers use there, and the least that one of them borrows."""
    borrowed = {
        identity: min(-_unused_bytes(tenancy, tenant) for tenant in users)
        for identity, report in tenancy.pool.workers[worker].member.models.items()
        if report.state == "ready" and (users := tenancy.users_of(identity, worker))
    }
    victim = max(borrowed, key=borrowed.__getitem__, default=None)
    return (victim, borrowed[victim]) if victim and borrowed[victim] > 0 else (None, 0.0)
