"""The extender service. It stores nothing, and evicts only for pods that its own kube-scheduler has brought."""

import asyncio
import contextlib
import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lightkube.resources.core_v1 import Namespace, Node, Pod
from prometheus_client import Metric

from dualplane.extender.api import EvictionBlocked, Kubernetes
from dualplane.extender.cache import KubernetesCache, PodFacts, namespace_facts, node_facts, pod_facts
from dualplane.extender.pending_pods import Evict, PendingPods, PoolView, Wake
from dualplane.extender.routes import create_app
from dualplane.policy.tenancy.entitlements import tenant_specs
from dualplane.runtime.control.plane import ControlPlane
from dualplane.runtime.control.store import Store
from dualplane.runtime.http.server import HttpServer
from dualplane.runtime.service.base import Service, Tick
from dualplane.runtime.service.metrics import counter, gauge
from dualplane.runtime.service.settings import Settings
from dualplane.runtime.service.timing import now_s, until_next_tick_s, wait_until
from dualplane.schemas.control.heartbeat import DeviceReport, Heartbeat
from dualplane.schemas.errors import DualplaneError, Forbidden, NotFound, Unavailable

log = logging.getLogger(__name__)

_PAUSE_S = 1.0
_TICK_S = 0.25
_REFRESH_S = 0.5
_RETRY_S = 1.0
_FIRST_LIST_S = 180.0
_LOOPBACK = "127.0.0.1"
"""The protocol has no password, and who can call it can bind pods."""


class Extender(Service[Tick]):
    """Answers kube-scheduler's calls by the tenants' quotas, and evicts the pods that borrowed an owner's GPUs."""

    role = "extender"

    def __init__(self, settings: Settings, control: ControlPlane, kubernetes: Kubernetes) -> None:
        super().__init__(settings.name, control)
        self._server = HttpServer(_LOOPBACK, settings.extender_port)
        self._kubernetes = kubernetes
        self._store = Store(control)
        self._pending = PendingPods(KubernetesCache())
        self._outages: dict[type, str] = dict.fromkeys((Pod, Node, Namespace), "it is reading the cluster's state")
        """Why the cache of each kind cannot be trusted."""
        self._cluster = PoolView()
        self._knows_workers = False
        self._gpus: list[DeviceReport] = []
        self._bindings = 0
        self._evictions = Counter({("kept",): 0, ("broken",): 0})

    async def start(self) -> None:
        self._membership = await self.keep_membership()
        await self._store.refresh()
        self.spawn(self._follow(Pod, pod_facts, self._pending.cache.pods))
        self.spawn(self._follow(Node, node_facts, self._pending.cache.nodes))
        self.spawn(self._follow(Namespace, namespace_facts, self._pending.cache.namespaces))
        # A heartbeat before this would say that the pods have no GPUs.
        if not await wait_until(lambda: not self._outages, _FIRST_LIST_S):
            raise Unavailable(self._outage() or "")
        self._pending.expect_queued()
        self._refresh()
        await super().start()
        self.spawn(self._keep_refreshing())
        self.spawn(self._server.serve(create_app(self)))
        self.every(_TICK_S, Tick())

    async def handle(self, message: Tick) -> None:
        if self._outage() or self.leaving:
            return
        failure = None
        for action in sorted(self._pending.next_actions(now_s()), key=lambda action: isinstance(action, Evict)):
            try:
                await (self._kubernetes.wake(action.pod) if isinstance(action, Wake) else self._evict(action))
            except EvictionBlocked:
                self._pending.note_protected(action.pod)
                self.tell_once(Tick())  # The next plan looks for another victim first.
                return
            except NotFound:
                continue
            except DualplaneError as error:
                failure = error
                if isinstance(action, Evict):  # Or a webhook that refuses could keep its pod for ever.
                    self._pending.note_protected(action.pod)
        if failure:
            log.warning("%s", failure)
            await asyncio.sleep(_RETRY_S)

    def filter_nodes(self, pod: PodFacts, nodes: list[str]) -> list[str]:
        if outage := self._outage():
            raise Unavailable(outage)
        return self._pending.filter_nodes(pod, nodes, now_s())

    def loads(self, uid: str) -> Mapping[str, float]:
        return self._pending.loads(uid)

    async def bind(self, uid: str, node: str) -> None:
        pod = self._pending.begin_binding(uid, node)
        try:
            await self._kubernetes.bind(pod, node)
        except DualplaneError:
            self._pending.end_binding(uid, now_s(), bound=False)
            raise
        self._pending.end_binding(uid, now_s(), bound=True)
        self._bindings += 1

    async def wind_down(self) -> None:
        await self._server.stop()

    async def check_ready(self) -> None:
        await super().check_ready()
        if outage := self._outage():
            raise Unavailable(outage)

    def heartbeat(self) -> Heartbeat:
        problems = list(self._outages.values())[:1]
        return super().heartbeat().model_copy(update={"devices": self._gpus, "problems": problems})

    def metrics(self) -> Iterator[Metric]:
        yield from super().metrics()
        held = Counter({(tenant,): 0 for tenant in self._cluster.tenants})
        waiting = held.copy()
        view = self._pending.view()
        for job in (*view.running, *self._pending.waiting()):
            if job.tenant:
                (held if job.box else waiting)[job.tenant,] += job.devices
        yield gauge("pod_gpus", "GPUs that a tenant's pods hold.", held, "tenant")
        yield gauge("pod_gpus_wanted", "GPUs that a tenant's pods wait for.", waiting, "tenant")
        loads = {(box.name,): box.load for box in view.boxes}
        yield gauge("node_worker_load", "The load of a node's busiest worker.", loads, "node")
        yield counter("pod_bindings", "Pods that were given a node.", self._bindings)
        yield counter("pod_evictions", "Borrowers evicted, by their disruption budget.", self._evictions, "budget")

    def _outage(self) -> str | None:
        return next(iter(self._outages.values()), None if self._knows_workers else "it is listening for the workers")

    async def _follow(self, kind: type, read: Callable[[Any], Any], copies: dict[str, Any]) -> None:
        """Keeps one kind in step with the API server. The first of an object's facts is its key."""

        def listed(began_s: float, objects: list[Any]) -> None:
            copies.clear()
            copies.update((facts[0], facts) for facts in map(read, objects))
            self._outages.pop(kind, None)
            self._pending.note_change()
            if kind is Pod:
                self._pending.note_all_pods(began_s)

        def changed(each: Any, gone: bool) -> None:
            facts = read(each)
            if gone:
                copies.pop(facts[0], None)
            elif copies.get(facts[0]) == facts:
                return
            else:
                copies[facts[0]] = facts
            self._pending.note_change()
            if kind is Pod:
                self._pending.note_pod(facts.uid)

        while True:
            try:
                await self._kubernetes.follow(kind, functools.partial(listed, now_s()), changed)
            except DualplaneError as error:
                if self._outages.get(kind) != str(error):
                    log.warning("%s", error)
                self._outages[kind] = str(error)
            await asyncio.sleep(_PAUSE_S)

    async def _evict(self, action: Evict) -> None:
        if not self._pending.is_victim(action.pod):  # The actions before this one took time.
            return
        budget = "kept"
        try:
            await self._kubernetes.evict(action.pod)
        except (EvictionBlocked, Forbidden, Unavailable):
            if not action.despite_budget:
                raise
            budget = "broken"
            await self._kubernetes.delete(action.pod)
        self._pending.note_evicted(action.pod)
        self._evictions[budget,] += 1
        despite = ", despite its disruption budget" if budget == "broken" else ""
        log.info("evicted %s%s: %s needs the GPUs that it borrowed", action.pod, despite, action.owner)

    async def _keep_refreshing(self) -> None:
        """Apart from the mailbox, so that pods are placed by what was last known while NATS is down."""
        while True:
            await asyncio.sleep(until_next_tick_s(_REFRESH_S))
            with contextlib.suppress(Unavailable):
                await self._store.refresh()
            self._refresh()

    def _refresh(self) -> None:
        self._cluster = self._cluster._replace(tenants=tenant_specs(self._store.records))
        if self._membership.is_current(now_s()):
            self._cluster = self._cluster.with_workers(self._store.records, self._membership)
            self._knows_workers = True
        self._pending.note_cluster(self._cluster)
        products = sorted(self._pending.view().gpus().elements())
        self._gpus = [DeviceReport(id="gpu", name=product, slots=1) for product in products]
