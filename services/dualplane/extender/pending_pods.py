"""The pods that kube-scheduler has asked about, from its first question until the API server shows them bound.

kube-scheduler goes on to the next pod before it binds the last, and has no call that reserves. So a pod counts
on a node from the moment that it is cleared.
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
from dualplane.policy.tenancy.guarantees import Devices, count_devices
from dualplane.policy.tenancy.inventory import relative_capacity
from dualplane.schemas.errors import Refused
from dualplane.schemas.site.tenants import TenantSpec

_WORTH_NOISE = 0.05
"""A smaller change is ignored, or a guarantee on the edge of a whole GPU would evict a pod with each wobble."""


class PoolView(NamedTuple):
    tenants: Mapping[str, TenantSpec] = {}
    worker_devices: Devices = {}
    worth: Devices = {}
    """Of the workers' devices, as the scheduler measures it."""
    host_loads: Mapping[str, float] = {}
    """Of each host's busiest worker."""

    def quotas(self, gpus: Mapping[str, int]) -> dict[str, DeviceQuota]:
        """Of the GPUs that are left to pods."""
        pool = {kind: gpus.get(kind, 0) + self.worker_devices.get(kind, 0.0) for kind in (*gpus, *self.worker_devices)}
        return device_quotas(self.tenants, gpus, pool, self.worth)

    def with_workers(self, records: Records, membership: Membership) -> "PoolView":
        workers, loads = membership.alive("worker"), dict[str, float]()
        for worker in Pool(records, membership).workers.values():
            host = worker.member.heartbeat.host
            loads[host] = max(loads.get(host, 0.0), round(min(worker.busiest, 1.0), 2))
        working = (each for worker in workers for each in worker.heartbeat.devices if each.slots and not each.fault)
        devices, worth = count_devices(working), dict(relative_capacity(workers, records, membership).by_kind)
        is_noise = all(abs(part - self.worth.get(kind, 0.0)) < _WORTH_NOISE for kind, part in worth.items())
        return PoolView(
            self.tenants, devices, self.worth if is_noise and devices == self.worker_devices else worth, loads
        )


PATIENCE_S = 15.0
"""For how long a place is kept for a pod that kube-scheduler does not bring."""
FRESH_S = 3.0
"""An older list of a pod's nodes is no ground for an eviction."""
STUCK_S = 90.0
"""A pod that has been leaving for longer may never end, as when it hangs in a GPU's driver."""


class Wake(NamedTuple):
    """Has kube-scheduler ask again, which by itself it does only when something changes in Kubernetes."""

    pod: PodFacts


class Evict(NamedTuple):
    pod: PodFacts
    owner: PodFacts
    despite_budget: bool


@dataclass
class _PendingPod:
    pod: PodFacts
    nodes: frozenset[str] | None
    """Those that meet all its other conditions. None until kube-scheduler has said."""
    asked_s: float = -math.inf
    step: Literal["waiting", "cleared", "binding", "bound"] = "waiting"
    node: str | None = None
    loads: Mapping[str, float] = field(default_factory=dict)
    due_s: float = math.inf
    woken_s: float = -math.inf


class PendingPods:
    def __init__(self, mirror: KubernetesCache) -> None:
        self.mirror = mirror
        self._cluster = PoolView()
        self._guests: dict[str, _PendingPod] = {}
        self._guarded: set[str] = set()
        self._leaving_s: dict[str, float] = {}
        """Since when."""
        self._stuck: set[str] = set()
        self._plan: AllocationPlan | None = None

    def note_cluster(self, cluster: PoolView) -> None:
        if cluster != self._cluster:
            self._cluster, self._plan = cluster, None

    def note_change(self) -> None:
        """Of the mirror."""
        self._plan = None

    def note_pod(self, uid: str) -> None:
        """Call when the mirror has news of it."""
        if uid not in self.mirror.pods or not self.mirror.pods[uid].queued:
            self.forget(uid)

    def note_all_pods(self, listed_s: float) -> None:
        """A pod that came after the list was begun may be missing from it."""
        self._plan = None
        for uid, guest in list(self._guests.items()):
            if uid in self.mirror.pods or guest.asked_s < listed_s:
                self.note_pod(uid)

    def expect_queued(self) -> None:
        """Keeps their places until they are asked about, so that a restart lets nobody jump the queue."""
        self._plan = None
        self._guests |= {uid: _PendingPod(pod, None) for uid, pod in self.mirror.pods.items() if pod.queued}

    def forget(self, uid: str) -> None:
        self._guests.pop(uid, None)
        self._plan = None

    def note_guarded(self, pod: PodFacts) -> None:
        """It is remembered for as long as anything is being taken back."""
        self._guarded.add(pod.uid)
        self._plan = None

    def note_evicted(self, pod: PodFacts) -> None:
        """Ahead of the watch, so that nobody is evicted in its place."""
        if known := self.mirror.pods.get(pod.uid):
            self.mirror.pods[pod.uid], self._plan = known._replace(leaving=True), None

    def clear(self, pod: PodFacts, nodes: Iterable[str], now_s: float) -> list[str]:
        """The nodes that it may go to now."""
        known, offered = self._guests.get(pod.uid), frozenset(nodes)
        if (known and known.step in ("binding", "bound")) or self.mirror.pods.get(pod.uid, pod).node:
            raise Refused("it is being bound already")
        if not known or (known.pod, known.nodes, known.step) != (pod, offered, "waiting"):
            self._plan = None
        guest = self._guests[pod.uid] = _PendingPod(pod, offered, now_s)
        if barred := self.mirror.why_barred(pod, self._cluster.tenants):
            raise Refused(barred)
        plan = self.plan()
        if pod.uid in plan.reclaims:
            raise Refused(f"GPUs that were lent are being taken back on {plan.reclaims[pod.uid].box}")
        if pod.uid in plan.waits:
            raise Refused(plan.waits[pod.uid])
        guest.loads = loads = plan.starts[pod.uid]
        guest.step, guest.node, guest.due_s, self._plan = "cleared", next(iter(loads)), now_s + PATIENCE_S, None
        return list(loads)

    def loads(self, uid: str) -> Mapping[str, float]:
        """By node, as each would be with this cleared pod."""
        return self._guests[uid].loads if uid in self._guests else {}

    def begin_binding(self, uid: str, node: str) -> PodFacts:
        """kube-scheduler may have chosen another node than the one that was kept, so this checks again."""
        guest = self._guests.get(uid)
        if guest is None or guest.step != "cleared":
            raise Refused("its place is no longer kept")
        self._send_back(guest)
        barred = self.mirror.why_barred(guest.pod, self._cluster.tenants)
        if barred or uid not in self._allot([self._job(guest)._replace(allowed=frozenset([node]))]).starts:
            raise Refused(barred or f"its place on {node} has gone to another")
        guest.step, guest.node = "binding", node
        return guest.pod

    def end_binding(self, uid: str, now_s: float, *, bound: bool) -> None:
        """A call that failed may have taken effect, so the pod counts until the watch has had time to tell."""
        if guest := self._guests.get(uid):
            guest.step, guest.asked_s = "bound" if bound else "binding", now_s
            guest.due_s = math.inf if bound else now_s + PATIENCE_S

    def chores(self, now_s: float) -> list[Wake | Evict]:
        self._find_stuck(now_s)
        self._expire(now_s)
        plan, chores = self.plan(), list[Wake | Evict]()
        for uid, guest in self._guests.items():
            if uid not in plan.starts and uid not in plan.reclaims:
                if guest.step == "waiting":
                    guest.due_s = math.inf
            elif uid in plan.reclaims and now_s - guest.asked_s < FRESH_S:
                chores += self._evictions(plan.reclaims[uid].victims, guest.pod)
            elif now_s - guest.woken_s >= FRESH_S:
                guest.woken_s, guest.due_s = now_s, min(guest.due_s, now_s + PATIENCE_S)
                chores.append(Wake(guest.pod))
        return chores

    def is_victim(self, pod: PodFacts) -> bool:
        return any(victim.id == pod.uid for reclaim in self.plan().reclaims.values() for victim in reclaim.victims)

    def plan(self) -> AllocationPlan:
        if self._plan is None:
            self._plan = self._allot(self.waiting())
        return self._plan

    def scene(self) -> KubernetesView:
        promised = (guest.pod._replace(node=guest.node) for guest in self._guests.values() if guest.step != "waiting")
        return self.mirror.scene(promised, self._cluster.tenants, self._cluster.host_loads)

    def waiting(self) -> list[DeviceJob]:
        waiting = (guest for guest in self._guests.values() if guest.step == "waiting")
        return [self._job(guest) for guest in waiting if not self.mirror.why_barred(guest.pod, self._cluster.tenants)]

    def _job(self, guest: _PendingPod) -> DeviceJob:
        allowed = frozenset(self.mirror.nodes) if guest.nodes is None else guest.nodes
        return self.mirror.job(guest.pod, self._cluster.tenants)._replace(allowed=allowed)

    def _allot(self, waiting: Iterable[DeviceJob]) -> AllocationPlan:
        scene = self.scene()
        running = [job._replace(guarded=job.id in self._guarded, stuck=job.id in self._stuck) for job in scene.running]
        return allocate(scene.boxes, [*running, *waiting], self._cluster.quotas(scene.gpus()))

    def _evictions(self, victims: Iterable[DeviceJob], owner: PodFacts) -> Iterable[Evict]:
        for victim in victims:
            guest = self._guests.get(victim.id)
            if guest is None:
                yield Evict(self.mirror.pods[victim.id], owner, despite_budget=victim.guarded)
            elif guest.step == "cleared":
                self._send_back(guest)

    def _send_back(self, guest: _PendingPod) -> None:
        guest.step, guest.due_s, self._plan = "waiting", math.inf, None

    def _find_stuck(self, now_s: float) -> None:
        leaving = (uid for uid, pod in self.mirror.pods.items() if pod.leaving or pod.draining)
        self._leaving_s = {uid: self._leaving_s.get(uid, now_s) for uid in leaving}
        stuck = {uid for uid, since_s in self._leaving_s.items() if now_s - since_s >= STUCK_S}
        if stuck != self._stuck:
            self._stuck, self._plan = stuck, None

    def _expire(self, now_s: float) -> None:
        for uid, guest in list(self._guests.items()):
            if now_s >= guest.due_s and guest.step == "waiting":
                self.forget(uid)
            elif now_s >= guest.due_s:
                self._send_back(guest)
        if self._guarded and not self.plan().reclaims:
            self._guarded, self._plan = set(), None
