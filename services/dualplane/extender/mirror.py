"""A copy of the API server's pods, nodes and namespaces, as the boxes and jobs that the policy knows."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from dualplane.extender.facts import TENANT_LABEL, NamespaceFacts, NodeFacts, PodFacts
from dualplane.policy.tenancy.device_allocation import DEVICES, Box, DeviceJob


class KubernetesView(NamedTuple):
    boxes: list[Box]
    running: list[DeviceJob]

    def gpus(self) -> Counter[str]:
        """Those that are left to the tenants' pods, by product."""
        return sum((Counter({box.kind: box.room.get(DEVICES, 0)}) for box in self.boxes), Counter[str]())


class Mirror:
    def __init__(self) -> None:
        self.pods: dict[str, PodFacts] = {}
        """By UID, without those that have ended."""
        self.nodes: dict[str, NodeFacts] = {}
        self.namespaces: dict[str, NamespaceFacts] = {}

    def namespace(self, pod: PodFacts) -> NamespaceFacts:
        return self.namespaces.get(pod.namespace) or NamespaceFacts(pod.namespace)

    def why_barred(self, pod: PodFacts, tenants: Container[str]) -> str | None:
        namespace = self.namespace(pod)
        if namespace.exempt or not pod.needs.get(DEVICES) or (namespace.tenant or "") in tenants:
            return None
        if namespace.tenant is None:
            return f"the namespace {namespace.name} has no tenant; have an admin label it {TENANT_LABEL}=NAME"
        return f"there is no tenant {namespace.tenant!r}; add it under tenants in the site file"

    def job(self, pod: PodFacts, tenants: Container[str]) -> DeviceJob:
        namespace = self.namespace(pod)
        tenant = namespace.tenant if not namespace.exempt and (namespace.tenant or "") in tenants else None
        # So that a new worker waits for the GPU of the one that it replaces, and evicts nobody.
        leaving = pod.leaving or (pod.draining and namespace.exempt)
        return DeviceJob(pod.uid, tenant, pod.needs, pod.priority, pod.created_s, pod.node, leaving=leaving)

    def scene(
        self, promised: Iterable[PodFacts], tenants: Container[str], host_loads: Mapping[str, float]
    ) -> KubernetesView:
        """`promised` pods count as bound. What is no tenant's is outside the pool, so a lost store evicts nobody."""
        rooms = {name: Counter(node.room) for name, node in self.nodes.items() if node.ready}
        running = []
        for pod in (*self.pods.values(), *promised):
            if pod.node not in rooms:
                continue
            job = self.job(pod, tenants) if pod.needs.get(DEVICES) else None
            if job and (job.tenant or job.leaving):
                running.append(job)
            else:
                rooms[pod.node].subtract(pod.needs)
        loads = self._node_loads(host_loads)
        return KubernetesView(
            [Box(name, self.nodes[name].product, +room, loads[name]) for name, room in rooms.items()], running
        )

    def _node_loads(self, host_loads: Mapping[str, float]) -> dict[str, float]:
        """A worker's host is its pod or its node. A team can give a pod any name, so only exempt ones count."""
        workers = (pod for pod in self.pods.values() if pod.name in host_loads and self.namespace(pod).exempt)
        homes = {pod.name: pod.node for pod in workers}
        loads = dict.fromkeys(self.nodes, 0.0)
        for host, load in host_loads.items():
            if (node := homes.get(host) or host) in loads:
                loads[node] = max(loads[node], load)
        return loads
