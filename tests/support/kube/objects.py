"""Manifests of nodes, namespaces and pods."""

from tests.support.kube.control_plane import Manifest

GPU = "nvidia.com/gpu"
PRODUCT = "nvidia.com/gpu.product"


def node(name: str, product: str, gpus: int, cores: int = 64) -> Manifest:
    room = {"cpu": str(cores), "memory": f"{8 * cores}Gi", "pods": "110", GPU: str(gpus)}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {PRODUCT: product, "kubernetes.io/hostname": name}},
        "status": {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]},
    }


def namespace(name: str, **labels: str) -> Manifest:
    labels = {f"dualplane/{key}": value for key, value in labels.items()}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}


def pod(path: str, product: str, gpus: int = 1, cores: int = 1, **spec: object) -> Manifest:
    """`path` is NAMESPACE/NAME. With no kubelet to end it, it goes at once when it is deleted."""
    space, name = path.split("/")
    wants = {"cpu": str(cores), "memory": f"{4 * cores}Gi"} | ({GPU: str(gpus)} if gpus else {})
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": space, "labels": {"name": name}},
        "spec": {
            "schedulerName": "dualplane",
            "nodeSelector": {PRODUCT: product},
            "terminationGracePeriodSeconds": 0,
            "containers": [{"name": "main", "image": "job", "resources": {"limits": wants}}],
            **spec,
        },
    }
