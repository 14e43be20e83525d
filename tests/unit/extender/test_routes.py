import httpx
import pytest
from lightkube.models.core_v1 import Pod

from dualplane.extender.api import Kubernetes
from dualplane.extender.cache import pod_facts
from dualplane.extender.routes import create_app, scores
from dualplane.policy.tenancy.device_allocation import DEVICES
from dualplane.schemas.errors import InvalidInput


def container(requests, **more):
    return {"name": "any", "resources": {"requests": requests}, **more}


def facts(metadata=None, **spec):
    return pod_facts(Pod.from_dict({"metadata": metadata or {}, "spec": {"containers": [], **spec}}))


def test_a_pod_needs_its_containers_and_sidecars_or_its_largest_init_container():
    pod = facts(
        initContainers=[container({"cpu": "500m"}, restartPolicy="Always"), container({"cpu": "3", "memory": "1Ki"})],
        containers=[container({"cpu": "1", "nvidia.com/gpu": "1"}), container({"memory": "2k", "nvidia.com/gpu": "2"})],
        overhead={"cpu": "10m"},
    )
    assert pod.needs == {"cpu": 3510, "memory": 2000, DEVICES: 3, "pods": 1}


def test_an_absurd_request_fits_nowhere_and_breaks_nothing():
    assert facts(containers=[container({"memory": "1e100"})]).needs["memory"] > 2**60


@pytest.mark.parametrize(("grace_s", "leaving"), [(30, True), (86400, False)])
def test_a_pod_that_takes_a_day_to_end_can_still_be_evicted(grace_s, leaving):
    pod = facts({"deletionTimestamp": "2026-01-01T00:00:00Z", "deletionGracePeriodSeconds": grace_s})
    assert pod.leaving == leaving


def test_only_the_least_loaded_nodes_get_full_marks():
    assert scores({"a": 0.1, "b": 0.1, "c": 0.101, "d": 0.9}) == {"a": 10, "b": 10, "c": 9, "d": 0}


@pytest.mark.parametrize(
    ("verb", "body", "words"),
    [
        ("filter", b"{", "not valid JSON at line 1 column 1"),
        ("filter", b'{"Pod": {}, "Nodes": {"items": []}, "NodeNames": null}', "set nodeCacheCapable"),
        ("filter", b'{"Pod": {"spec": 3}, "NodeNames": []}', "the pod is unreadable"),
        ("bind", b'{"Node": "x"}', "PodUID: missing"),
        pytest.param("bind", b" " * 9_000_000, "more than 8 MiB", id="large"),
    ],
)
async def test_a_bad_request_gets_its_reason(verb, body, words):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(create_app(None)), base_url="http://extender") as client:
        assert words in (await client.post(f"/{verb}", content=body)).json()["Error"]


@pytest.mark.parametrize("text", [None, "", "token: [hunter2", "- hunter2", "users: hunter2", "kind: Config"])
def test_a_bad_kubeconfig_is_named_and_not_quoted(tmp_path, text):
    path = tmp_path / "kubeconfig"
    if text is not None:
        path.write_text(text)
    with pytest.raises(InvalidInput, match="set DUALPLANE_KUBECONFIG") as caught:
        Kubernetes(path)
    assert "hunter2" not in str(caught.value)
