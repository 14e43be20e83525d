"""The pods that kube-scheduler has asked about, from its first question until the API server shows them bound.

kube-scheduler goes on to the next pod before it binds the last, and has no call that reserves. So a pod counts
on a node from the moment that it passes the filter.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dualplane.extender.cache import KubernetesCache, KubernetesView, PodFacts
from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.placement.pool import Pool
from dualplane.policy.tenancy.device_allocation import AllocationPlan, DeviceJob, DeviceQuota, allocate, device_quotas
from dualplane.policy.tenancy.entitlements import relative_capacity
from dualplane.policy.tenancy.guarantees import Devices, count_devices
from dualplane.schemas.errors import Refused
from dualplane.schemas.site.spec import TenantSpec

PATIENCE_S = 15.0
"""For how long a place is kept for a pod that kube-scheduler does not bring."""
FRESH_S = 3.0
"""An older list of a pod's nodes is no ground for an eviction."""
STUCK_S = 90.0
"""A pod that has been leaving for longer may never end, as when it hangs in a GPU's driver."""

_CAPACITY_NOISE = 0.05
"""A smaller change is ignored, or a guarantee on the edge of a whole GPU would evict a pod with each wobble."""


class PoolView(NamedTuple):
    """What dualplane's own services say about the tenants and the workers."""

    tenants: Mapping[str, TenantSpec] = {}
    worker_devices: Devices = {}
    capacity: Devices = {}
    """Of the workers' devices, as the scheduler measures it."""
    host_loads: Mapping[str, float] = {}
    """Of each host's busiest worker."""

    def quotas(self, gpus: Mapping[str, int]) -> dict[str, DeviceQuota]:
        """Of the GPUs that are left to pods."""
        pool = {kind: gpus.get(kind, 0) + self.worker_devices.get(kind, 0.0) for kind in (*gpus, *self.worker_devices)}
        return device_quotas(self.tenants, gpus, pool, self.capacity)

    def with_workers(self, records: Records, membership: Membership) -> "PoolView":
        workers, loads = membership.alive("worker"), dict[str, float]()
        for worker in Pool(records, membership).workers.values():
            host = worker.member.heartbeat.host
            loads[host] = max(loads.get(host, 0.0), round(min(worker.busiest, 1.0), 2))
        working = (each for worker in workers for each in worker.heartbeat.devices if each.slots and not each.fault)
        devices, capacity = count_devices(working), dict(relative_capacity(workers, records, membership).by_kind)
        is_noise = all(abs(part - self.capacity.get(kind, 0.0)) < _CAPACITY_NOISE for kind, part in capacity.items())
        is_unchanged = is_noise and devices == self.worker_devices
        return PoolView(self.tenants, devices, self.capacity if is_unchanged else capacity, loads)


class Wake(NamedTuple):
    """Has kube-scheduler ask again, which by itself it does only when something changes in Kubernetes."""

    pod: PodFacts


class Evict(NamedTuple):
    """Evicts a borrower's pod to make room for an owner's."""

    pod: PodFacts
    owner: PodFacts
    despite_budget: bool


@dataclass
class _PendingPod:
    pod: PodFacts
    nodes: frozenset[str] | None
    """Those that meet all its other conditions. None until kube-scheduler has said."""
    asked_s: float = -math.inf
    step: Literal["waiting", "reserved", "binding", "bound"] = "waiting"
    node: str | None = None
    loads: Mapping[str, float] = field(default_factory=dict)
    due_s: float = math.inf
    woken_s: float = -math.inf


class PendingPods:
    """Keeps the places of the pods that wait for a node, and says which pods to wake or evict."""

    def __init__(self, cache: KubernetesCache) -> None:
        self.cache = cache
        self._cluster = PoolView()
        self._pods: dict[str, _PendingPod] = {}
        self._protected: set[str] = set()
        self._leaving_s: dict[str, float] = {}
        """Since when."""
        self._stuck: set[str] = set()
        self._plan: AllocationPlan | None = None

    def note_cluster(self, cluster: PoolView) -> None:
        if cluster != self._cluster:
            self._cluster, self._plan = cluster, None

    def note_change(self) -> None:
        """The cache has changed."""
        self._plan = None

    def note_pod(self, uid: str) -> None:
        """Call when the cache has news of it."""
        if uid not in self.cache.pods or not self.cache.pods[uid].queued:
            self.forget(uid)

    def note_all_pods(self, listed_s: float) -> None:
        """A pod that came after the list was begun may be missing from it."""
        self._plan = None
        for uid, entry in list(self._pods.items()):
            if uid in self.cache.pods or entry.asked_s < listed_s:
                self.note_pod(uid)

    def expect_queued(self) -> None:
        """Keeps their places until they are asked about, so that a restart lets nobody jump the queue."""
        self._plan = None
        self._pods |= {uid: _PendingPod(pod, None) for uid, pod in self.cache.pods.items() if pod.queued}

    def forget(self, uid: str) -> None:
        self._pods.pop(uid, None)
        self._plan = None

    def note_protected(self, pod: PodFacts) -> None:
        """It is remembered for as long as anything is being taken back."""
        self._protected.add(pod.uid)
        self._plan = None

    def note_evicted(self, pod: PodFacts) -> None:
        """Ahead of the watch, so that nobody is evicted in its place."""
        if known := self.cache.pods.get(pod.uid):
            self.cache.pods[pod.uid], self._plan = known._replace(leaving=True), None

    def filter_nodes(self, pod: PodFacts, nodes: Iterable[str], now_s: float) -> list[str]:
        """The nodes that it may go to now."""
        known, offered = self._pods.get(pod.uid), frozenset(nodes)
        if (known and known.step in ("binding", "bound")) or self.cache.pods.get(pod.uid, pod).node:
            raise Refused("it is being bound already")
        if not known or (known.pod, known.nodes, known.step) != (pod, offered, "waiting"):
            self._plan = None
        entry = self._pods[pod.uid] = _PendingPod(pod, offered, now_s)
        if forbidden := self.cache.why_forbidden(pod, self._cluster.tenants):
            raise Refused(forbidden)
        plan = self.plan()
        if pod.uid in plan.reclaims:
            raise Refused(f"GPUs that were lent are being taken back on {plan.reclaims[pod.uid].box}")
        if pod.uid in plan.waits:
            raise Refused(plan.waits[pod.uid])
        entry.loads = loads = plan.starts[pod.uid]
        entry.step, entry.node, entry.due_s, self._plan = "reserved", next(iter(loads)), now_s + PATIENCE_S, None
        return list(loads)

    def loads(self, uid: str) -> Mapping[str, float]:
        """By node, as each would be with this pod on it."""
        return self._pods[uid].loads if uid in self._pods else {}

    def begin_binding(self, uid: str, node: str) -> PodFacts:
        """kube-scheduler may have chosen another node than the one that was kept, so this checks again."""
        entry = self._pods.get(uid)
        if entry is None or entry.step != "reserved":
            raise Refused("its place is no longer kept")
        self._send_back(entry)
        forbidden = self.cache.why_forbidden(entry.pod, self._cluster.tenants)
        if forbidden or uid not in self._allocate([self._job(entry)._replace(allowed=frozenset([node]))]).starts:
            raise Refused(forbidden or f"its place on {node} has gone to another")
        entry.step, entry.node = "binding", node
        return entry.pod

    def end_binding(self, uid: str, now_s: float, *, bound: bool) -> None:
        """A call that failed may have taken effect, so the pod counts until the watch has had time to tell."""
        if entry := self._pods.get(uid):
            entry.step, entry.asked_s = "bound" if bound else "binding", now_s
            entry.due_s = math.inf if bound else now_s + PATIENCE_S

    def next_actions(self, now_s: float) -> list[Wake | Evict]:
        self._find_stuck(now_s)
        self._expire(now_s)
        plan, actions = self.plan(), list[Wake | Evict]()
        for uid, entry in self._pods.items():
            if uid not in plan.starts and uid not in plan.reclaims:
                if entry.step == "waiting":
                    entry.due_s = math.inf
            elif uid in plan.reclaims and now_s - entry.asked_s < FRESH_S:
                actions += self._evictions(plan.reclaims[uid].victims, entry.pod)
            elif now_s - entry.woken_s >= FRESH_S:
                entry.woken_s, entry.due_s = now_s, min(entry.due_s, now_s + PATIENCE_S)
                actions.append(Wake(entry.pod))
        return actions

    def is_victim(self, pod: PodFacts) -> bool:
        return any(victim.id == pod.uid for reclaim in self.plan().reclaims.values() for victim in reclaim.victims)

    def plan(self) -> AllocationPlan:
        if self._plan is None:
            self._plan = self._allocate(self.waiting())
        return self._plan

    def view(self) -> KubernetesView:
        promised = (entry.pod._replace(node=entry.node) for entry in self._pods.values() if entry.step != "waiting")
        return self.cache.view(promised, self._cluster.tenants, self._cluster.host_loads)

    def waiting(self) -> list[DeviceJob]:
        waiting = (entry for entry in self._pods.values() if entry.step == "waiting")
        return [self._job(entry) for entry in waiting if not self.cache.why_forbidden(entry.pod, self._cluster.tenants)]

    def _job(self, entry: _PendingPod) -> DeviceJob:
        allowed = frozenset(self.cache.nodes) if entry.nodes is None else entry.nodes
        return self.cache.job(entry.pod, self._cluster.tenants)._replace(allowed=allowed)

    def _allocate(self, waiting: Iterable[DeviceJob]) -> AllocationPlan:
        view = self.view()
        protected, stuck = self._protected, self._stuck
        running = [job._replace(protected=job.id in protected, stuck=job.id in stuck) for job in view.running]
        return allocate(view.boxes, [*running, *waiting], self._cluster.quotas(view.gpus()))

    def _evictions(self, victims: Iterable[DeviceJob], owner: PodFacts) -> Iterable[Evict]:
        for victim in victims:
            entry = self._pods.get(victim.id)
            if entry is None:
                yield Evict(self.cache.pods[victim.id], owner, despite_budget=victim.protected)
            elif entry.step == "reserved":
                self._send_back(entry)

    def _send_back(self, entry: _PendingPod) -> None:
        entry.step, entry.due_s, self._plan = "waiting", math.inf, None

    def _find_stuck(self, now_s: float) -> None:
        leaving = (uid for uid, pod in self.cache.pods.items() if pod.leaving or pod.draining)
        self._leaving_s = {uid: self._leaving_s.get(uid, now_s) for uid in leaving}
        stuck = {uid for uid, since_s in self._leaving_s.items() if now_s - since_s >= STUCK_S}
        if stuck != self._stuck:
            self._stuck, self._plan = stuck, None

    def _expire(self, now_s: float) -> None:
        for uid, entry in list(self._pods.items()):
            if now_s >= entry.due_s and entry.step == "waiting":
                self.forget(uid)
            elif now_s >= entry.due_s:
                self._send_back(entry)
        if self._protected and not self.plan().reclaims:
            self._protected, self._plan = set(), None
