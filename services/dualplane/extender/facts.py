"""The little that the extender keeps of a pod, a node and a namespace."""

import math
import sys
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from lightkube.models.core_v1 import Container, Namespace, Node, Pod, PodSpec
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.utils.quantity import parse_quantity

from dualplane.policy.tenancy.device_allocation import DEVICES, Room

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
    uid: str
    namespace: str
    name: str
    needs: Room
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
    name: str
    product: str
    room: Room
    ready: bool = True


class NamespaceFacts(NamedTuple):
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
    return Counter(
        {DEVICES if name == _GPU else name: _amount(name, text) for name, text in (quantities or {}).items()}
    )


def _amount(resource: str, quantity: str) -> int:
    """Processors in thousandths, and all else in whole units."""
    try:
        return math.ceil((parse_quantity(quantity) or 0) * (1000 if resource == "cpu" else 1))
    except ValueError:
        return sys.maxsize  # The API server takes numbers such as 1e100, which no node has.


def _requests(container: Container) -> Counter[str]:
    return _amounts(container.resources.requests if container.resources else None)


def _needs(spec: PodSpec) -> Room:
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
