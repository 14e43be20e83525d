import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from dualplane.schemas.records.cluster import TenantRecord
from dualplane.schemas.site.spec import TenantSpec
from tests.support.kube.control_plane import checked
from tests.support.kube.objects import pod
from tests.support.kube.workers import worker_beat, worker_records

pytestmark = pytest.mark.kubernetes


def run(site, *pods):
    for manifest in pods:
        site.plane.create(manifest)
        wait_until_bound(site, manifest["metadata"]["namespace"], manifest["metadata"]["name"])


def wait_until_bound(site, namespace, name):
    return site.plane.until(lambda: site.bound(namespace).get(name))


def wait_for_reason(site, namespace, name, words):
    site.plane.until(lambda: words in str(site.pods(namespace)[name]["status"].get("conditions")))


def patch(site, path, change):
    checked(site.plane.api.patch(path, json=change, headers={"Content-Type": "application/merge-patch+json"}))


def guard(site, name):
    """Does what the kubelet and the budget's controller would."""
    ready = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    patch(site, f"/api/v1/namespaces/borrower/pods/{name}/status", {"status": ready})
    budget = {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": name, "namespace": "borrower"},
        "spec": {"minAvailable": 1, "selector": {"matchLabels": {"name": name}}},
    }
    site.plane.create(budget)
    status = {"observedGeneration": 1, "currentHealthy": 1, "desiredHealthy": 1, "expectedPods": 1}
    patch(site, f"{site.plane.path(budget)}/{name}/status", {"status": status})


def most_at_once(site, namespace, since, total):
    """From every change that the API server has recorded, so that no moment is missed."""
    held, ever, most = set(), set(), 0
    query = {"watch": "true", "resourceVersion": since, "timeoutSeconds": 170}
    with site.plane.api.stream("GET", f"/api/v1/namespaces/{namespace}/pods", params=query) as events:
        for event in map(json.loads, events.iter_lines()):
            name = event["object"]["metadata"]["name"]
            if event["type"] == "DELETED":
                held.discard(name)
            elif "nodeName" in event["object"]["spec"]:
                held.add(name)
            most, ever = max(most, len(held)), ever | held
            if len(ever) == total:
                return most
    raise AssertionError(f"only {len(ever)} pods were ever bound")


def test_a_burst_of_100_pods_fills_its_ceiling_and_never_passes_it(site):
    since = site.plane.create(pod("burst/pod-0", "T4"))["metadata"]["resourceVersion"]
    with ThreadPoolExecutor(1) as thread:  # Meanwhile, since the API server keeps changes for only 75 s.
        most = thread.submit(most_at_once, site, "burst", since, total=100)
        for number in range(1, 100):
            site.plane.create(pod(f"burst/pod-{number}", "T4"))
        for _ in range(2):
            site.plane.until(lambda: len(site.bound("burst")) >= 34)
            for name in site.bound("burst"):
                site.remove("burst", name)
        assert most.result() == 34


def test_an_owner_takes_back_gpus_and_cores_from_a_borrower_of_higher_priority(site):
    urgent = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "urgent"}}
    site.plane.create(urgent | {"value": 1000})
    slow = {"priorityClassName": "urgent", "terminationGracePeriodSeconds": 3600}
    site.plane.until(lambda: site.plane.apply(pod("borrower/try", "A100", **slow), dryRun="All").is_success)
    run(site, *(pod(f"borrower/full-{number}", "A100", cores=8, **slow) for number in range(4)))
    site.plane.create(pod("borrower/next", "A100", **slow))
    wait_for_reason(site, "borrower", "next", "borrower is beyond its guarantee")

    def leaving():
        return [each for each in site.pods("borrower").values() if "deletionTimestamp" in each["metadata"]]

    site.plane.create(pod("owner/claim", "A100", gpus=2, cores=16))
    site.plane.until(lambda: len(leaving()) >= 2)
    wait_for_reason(site, "owner", "claim", "are being taken back")
    victims = leaving()
    assert [each["metadata"]["deletionGracePeriodSeconds"] for each in victims] == [30, 30]
    for victim in victims:
        site.remove("borrower", victim["metadata"]["name"])

    assert {wait_until_bound(site, "owner", "claim")} == {each["spec"]["nodeName"] for each in victims}
    site.plane.create(pod("owner/more", "A100"))
    wait_for_reason(site, "owner", "more", "owner is beyond its guarantee")
    assert (len(site.bound("borrower")), leaving()) == (2, [])


def test_a_disruption_budget_is_broken_only_when_no_other_borrower_is_left(site):
    run(site, *(pod(f"borrower/{name}", "L4") for name in ("a-plain", "b-guarded", "c-guarded")))
    guard(site, "b-guarded")
    guard(site, "c-guarded")

    run(site, pod("owner/first", "L4"))
    assert set(site.bound("borrower")) == {"b-guarded", "c-guarded"}
    run(site, pod("owner/second", "L4"))
    assert len(site.bound("borrower")) == 1
    site.plane.until(lambda: 'pod_evictions_total{budget="broken"} 1.0' in site.monitor("metrics").text)


def test_a_restarted_extender_forgets_nothing(site):
    slow = {"terminationGracePeriodSeconds": 30}
    run(site, pod("capped/one", "V100", **slow), pod("capped/two", "V100", **slow), pod("borrower/one", "V100", **slow))
    site.plane.create(pod("borrower/eager", "V100"))
    site.plane.create(pod("owner/claim", "V100"))

    def leaving():
        pods = (each["metadata"] for tenant in ("capped", "borrower") for each in site.pods(tenant).values())
        return [(each["namespace"], each["name"]) for each in pods if "deletionTimestamp" in each]

    (victim,) = site.plane.until(leaving)
    site.extender.kill()
    site.plane.create(pod("capped/three", "V100"))
    site.extender.start()
    wait_for_reason(site, "capped", "three", "capped would pass its ceiling of 2")
    assert leaving() == [victim]

    site.remove(*victim)
    wait_until_bound(site, "owner", "claim")
    assert leaving() == []
    assert len(site.bound("capped")) + len(site.bound("borrower")) == 2


def test_a_pod_starts_when_the_site_file_gets_its_tenant(site):
    site.plane.create(pod("newcomer/early", "H100"))
    wait_for_reason(site, "newcomer", "early", "there is no tenant 'newcomer'")
    site.management.put([TenantRecord(name="newcomer", spec=TenantSpec())])
    assert wait_until_bound(site, "newcomer", "early") == "h100-0"


def test_a_pod_with_an_odd_line_break_in_it_does_not_end_the_extender(site):
    odd = pod("borrower/odd", "V100", gpus=3)
    odd["metadata"]["annotations"] = {"note": "one\x85two"}
    run(site, odd, pod("owner/claim", "V100"))
    assert site.extender.poll() is None


def test_pods_keep_away_from_a_node_whose_worker_is_busy(site):
    site.management.put(worker_records("busy"))
    site.management.workers = [worker_beat("busy", "a10-0", 0.9)]
    site.plane.until(lambda: 'node_worker_load{node="a10-0"} 0.9' in site.monitor("metrics").text)
    run(site, *(pod(f"borrower/pod-{number}", "A10") for number in range(3)))
    assert set(site.bound("borrower").values()) == {"a10-1"}


def test_the_heartbeat_lists_the_gpus_that_no_worker_holds(site):
    def listed():
        return [(each.id, each.name) for each in site.management.heard["extender"].devices].count(("gpu", "A10"))

    site.plane.until(lambda: listed() == 8)
    run(site, pod("house/worker", "A10", gpus=3))
    site.plane.until(lambda: listed() == 5)
    site.remove("house")
    assert site.plane.until(lambda: listed() == 8)


def test_tenants_are_still_held_while_nats_is_down(site):
    site.management.server.kill()
    try:
        site.plane.until(lambda: "NATS is out of reach" in site.monitor("readyz").text)
        run(site, pod("capped/one", "V100", gpus=2))
        site.plane.create(pod("capped/two", "V100"))
        wait_for_reason(site, "capped", "two", "ceiling of 2")
        assert list(site.bound("capped")) == ["one"]
    finally:
        site.management.server.start()
        site.wait_until_ready()
