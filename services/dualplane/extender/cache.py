"""The little that the extender keeps of the API server's pods, nodes and namespaces."""

import math
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from lightkube.models.core_v1 import Container, Namespace, Node, Pod, PodSpec
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.utils.quantity import parse_quantity

from dualplane.policy.tenancy.device_allocation import DEVICES, Box, DeviceJob, Resources

SCHEDULER = "dualplane"
TENANT_LABEL = "dualplane/tenant"
EXEMPT_LABEL = "dualplane/exempt"
LONGEST_GRACE_S = 30
"""An evicted pod gets no longer to end, or a borrower could choose how long its owner waits."""
_WORKER_GRACE_S = 60
"""As in k8s/overlays."""

_GPU = "nvidia.com/gpu"
_PRODUCT_LABEL = "nvidia.com/gpu.product"


class PodFacts(NamedTuple):
    """What a pod needs, where it runs, and whether it is ending."""

    uid: str
    namespace: str
    name: str
    needs: Resources
    node: str | None = None
    priority: int = 0
    created_s: float = 0.0
    grace_s: int = LONGEST_GRACE_S
    leaving: bool = False
    """It will be gone within `LONGEST_GRACE_S`."""
    draining: bool = False
    """It will be gone within the time that a worker gets."""
    queued: bool = False
    """It waits for our kube-scheduler."""

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class NodeFacts(NamedTuple):
    """A node's kind of GPU, and what it can allocate."""

    name: str
    product: str
    room: Resources
    ready: bool = True


class NamespaceFacts(NamedTuple):
    """A namespace's tenant, or that it is exempt from quotas."""

    name: str
    tenant: str | None = None
    exempt: bool = False


def pod_facts(pod: Pod) -> PodFacts:
    about, spec = pod.metadata or ObjectMeta(), pod.spec or PodSpec(containers=[])
    ending, grace_s = about.deletionTimestamp is not None, spec.terminationGracePeriodSeconds
    return PodFacts(
        uid=about.uid or "",
        namespace=about.namespace or "",
        name=about.name or "",
        needs=_needs(spec),
        node=spec.nodeName,
        priority=spec.priority or 0,
        created_s=about.creationTimestamp.timestamp() if about.creationTimestamp else 0.0,
        grace_s=LONGEST_GRACE_S if grace_s is None else min(grace_s, LONGEST_GRACE_S),
        leaving=ending and (about.deletionGracePeriodSeconds or 0) <= LONGEST_GRACE_S,
        draining=ending and (about.deletionGracePeriodSeconds or 0) <= _WORKER_GRACE_S,
        queued=spec.schedulerName == SCHEDULER and not (spec.nodeName or spec.schedulingGates or ending),
    )


def node_facts(node: Node) -> NodeFacts:
    about, status = node.metadata or ObjectMeta(), node.status
    conditions = (status.conditions if status else None) or []
    return NodeFacts(
        name=about.name or "",
        product=(about.labels or {}).get(_PRODUCT_LABEL) or "gpu",
        room=_amounts(status.allocatable if status else None),
        ready=all(each.status == "True" for each in conditions if each.type == "Ready"),
    )


def namespace_facts(namespace: Namespace) -> NamespaceFacts:
    about = namespace.metadata or ObjectMeta()
    labels = about.labels or {}
    return NamespaceFacts(about.name or "", labels.get(TENANT_LABEL) or None, labels.get(EXEMPT_LABEL) == "true")


def _amounts(quantities: Mapping[str, str] | None) -> Counter[str]:
    given = (quantities or {}).items()
    return Counter({DEVICES if name == _GPU else name: _amount(name, text) for name, text in given})


def _amount(resource: str, quantity: str) -> int:
    """Processors in thousandths, and all else in whole units."""
    try:
        return math.ceil((parse_quantity(quantity) or 0) * (1000 if resource == "cpu" else 1))
    except ValueError:
        return sys.maxsize  # The API server takes numbers such as 1e100, which no node has.


def _requests(container: Container) -> Counter[str]:
    return _amounts(container.resources.requests if container.resources else None)


def _needs(spec: PodSpec) -> Resources:
    """As the kubelet counts: init containers run one by one, each beside the sidecars that came before it."""
    sidecars, peak = Counter[str](), Counter[str]()
    for container in spec.initContainers or []:
        if container.restartPolicy == "Always":
            sidecars += _requests(container)
        else:
            peak |= sidecars + _requests(container)
    peak |= sum(map(_requests, spec.containers), sidecars)
    peak |= _amounts(spec.resources.requests if spec.resources else None)
    return dict(peak + _amounts(spec.overhead) + Counter(pods=1))


class KubernetesView(NamedTuple):
    """The nodes and pods, as the boxes and jobs that the policy knows."""

    boxes: list[Box]
    running: list[DeviceJob]

    def gpus(self) -> Counter[str]:
        """Those that are left to the tenants' pods, by product."""
        return sum((Counter({box.kind: box.room.get(DEVICES, 0)}) for box in self.boxes), Counter[str]())


class KubernetesCache:
    """The pods, nodes and namespaces, as the API server last showed them."""

    def __init__(self) -> None:
        self.pods: dict[str, PodFacts] = {}
        """By UID, without those that have ended."""
        self.nodes: dict[str, NodeFacts] = {}
        self.namespaces: dict[str, NamespaceFacts] = {}

    def namespace(self, pod: PodFacts) -> NamespaceFacts:
        return self.namespaces.get(pod.namespace) or NamespaceFacts(pod.namespace)

    def why_forbidden(self, pod: PodFacts, tenants: Collection[str]) -> str | None:
        namespace = self.namespace(pod)
        if namespace.exempt or not pod.needs.get(DEVICES) or (namespace.tenant or "") in tenants:
            return None
        if namespace.tenant is None:
            return f"the namespace {namespace.name} has no tenant; have an admin label it {TENANT_LABEL}=NAME"
        return f"there is no tenant {namespace.tenant!r}; add it under tenants in the site file"

    def job(self, pod: PodFacts, tenants: Collection[str]) -> DeviceJob:
        namespace = self.namespace(pod)
        tenant = namespace.tenant if not namespace.exempt and (namespace.tenant or "") in tenants else None
        # So that a new worker waits for the GPU of the one that it replaces, and evicts nobody.
        leaving = pod.leaving or (pod.draining and namespace.exempt)
        return DeviceJob(pod.uid, tenant, pod.needs, pod.priority, pod.created_s, pod.node, leaving=leaving)

    def view(
        self, promised: Iterable[PodFacts], tenants: Collection[str], host_loads: Mapping[str, float]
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
        boxes = [Box(name, self.nodes[name].product, +room, loads[name]) for name, room in rooms.items()]
        return KubernetesView(boxes, running)

    def _node_loads(self, host_loads: Mapping[str, float]) -> dict[str, float]:
        """A worker's host is its pod or its node. A team can give a pod any name, so only exempt ones count."""
        workers = (pod for pod in self.pods.values() if pod.name in host_loads and self.namespace(pod).exempt)
        homes = {pod.name: pod.node for pod in workers}
        loads = dict.fromkeys(self.nodes, 0.0)
        for host, load in host_loads.items():
            if (node := homes.get(host) or host) in loads:
                loads[node] = max(loads[node], load)
        return loads
