import functools
import json
import re
import subprocess
import sys

import pytest
import yaml

from dualplane.runtime.service.settings import Settings
from dualplane.schemas.site.spec import Site
from tests.support.kube import objects
from tests.support.kube.control_plane import build, checked
from tests.support.kube.installation import find
from tests.support.kube.objects import pod
from tests.support.paths import PROJECT

pytestmark = pytest.mark.kubernetes

FOLDERS = sorted(str(path.parent.relative_to(PROJECT / "k8s")) for path in PROJECT.glob("k8s/*/*/kustomization.yaml"))
MULTUS = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "network-attachment-definitions.k8s.cni.cncf.io"},
    "spec": yaml.safe_load("""
        group: k8s.cni.cncf.io
        scope: Namespaced
        names: {kind: NetworkAttachmentDefinition, plural: network-attachment-definitions}
        versions:
          - name: v1
            served: true
            storage: true
            schema:
              openAPIV3Schema: {type: object, properties: {spec: {type: object, properties: {config: {type: string}}}}}
    """),
}


@functools.cache
def built(folder):
    return build(PROJECT / "k8s" / folder)


def pods_of(manifests):
    """As their controllers would make them."""
    for each in manifests:
        if each["kind"] in ("Deployment", "StatefulSet"):
            template, claims = each["spec"]["template"], each["spec"].get("volumeClaimTemplates", [])
            claimed = [{"name": c["metadata"]["name"], "persistentVolumeClaim": {"claimName": "any"}} for c in claims]
            spec = template["spec"] | {"volumes": template["spec"]["volumes"] + claimed}
            yield {"apiVersion": "v1", "kind": "Pod", "metadata": each["metadata"] | template["metadata"], "spec": spec}


def secrets_mounted(spec):
    for volume in spec["volumes"]:
        if "secret" in volume:
            yield volume["secret"]
        for source in volume.get("projected", {}).get("sources", []):
            yield source["secret"] | {"secretName": source["secret"]["name"]}


def new_secrets():
    tool = [sys.executable, "-BS", PROJECT / "docker/tools/kubernetes_secrets.py"]  # -S: it must need no library.
    return json.loads(subprocess.run(tool, stdout=subprocess.PIPE, check=True).stdout)["items"]


def refusal(plane, manifest, **headers):
    answer = plane.api.post(plane.path(manifest), json=manifest, params={"dryRun": "All"}, headers=headers)
    return answer.json()["message"] if answer.is_error else ""


@pytest.mark.parametrize("folder", FOLDERS)
def test_every_manifest_and_every_pod_of_it_is_accepted(cluster, folder):
    checked(cluster.plane.apply(MULTUS))
    for manifest in (*built(folder), *pods_of(built(folder))):
        answer = cluster.plane.apply(manifest, dryRun="All")
        assert answer.is_success, answer.text
        assert "warning" not in answer.headers
        if manifest["kind"] == "NetworkAttachmentDefinition":
            assert json.loads(manifest["spec"]["config"])["ipam"]


@pytest.mark.parametrize("folder", FOLDERS)
def test_every_container_has_limits_probes_and_settings_that_exist(folder):
    maps = {each["metadata"]["name"] for each in built(folder) if each["kind"] == "ConfigMap"}
    for each in pods_of(built(folder)):
        assert {volume["configMap"]["name"] for volume in each["spec"]["volumes"] if "configMap" in volume} <= maps
        for container in each["spec"]["containers"]:
            assert container["readinessProbe"]
            assert container["resources"]["requests"]["cpu"]
            assert container["resources"]["limits"]["memory"]
            if container.get("args", [""])[0] == "serve":
                assert {variable["name"].removeprefix("DUALPLANE_").lower() for variable in container["env"]} <= set(
                    Settings.model_fields
                )
    assert Site.model_validate(yaml.safe_load(find(built(folder), "ConfigMap", "site")["data"]["site.yaml"])).streams


def test_each_pod_mounts_only_the_secrets_that_it_needs(cluster):
    secrets = new_secrets()
    files = {cluster.plane.create(secret)["metadata"]["name"]: set(secret["stringData"]) for secret in secrets}
    readers = {}
    for each in pods_of(built("overlays/gpu")):
        for secret in secrets_mounted(each["spec"]):
            held = set() if secret.get("optional") else files[secret["secretName"]]
            for file in held & {item["key"] for item in secret["items"]} if "items" in secret else held:
                readers.setdefault(file, set()).add(each["metadata"]["name"])
        for variable in each["spec"]["containers"][0].get("env", []):
            if variable["name"] in ("DUALPLANE_NATS_URL", "DUALPLANE_OUTPUTS_PASSWORD", "DUALPLANE_HISTORY_PASSWORD"):
                source = variable["valueFrom"]["secretKeyRef"]
                assert source["key"] in files[source["name"]]
                readers.setdefault(source["key"], set()).add(each["metadata"]["name"])
    assert readers["dualplane_admin_token"] | readers["dualplane_token"] == {"gateway", "site"}
    assert readers["dualplane_amqp_url"] == {"gateway", "history", "ingest", "outputs", "worker-cpu", "worker-gpu"}
    for name in ("secrets-history", "secrets-outputs"):
        assert find(secrets, "Secret", name)["stringData"]["dualplane_amqp_url"] == "amqp://rabbitmq:5672"
    assert readers["dualplane_nats_url"] == readers["nats_password"] - {"nats"} == {"history", "outputs"}
    assert not {"history", "outputs"} & readers["dualplane_files_token"]
    assert readers["dualplane_history_key"] == {"gateway", "history", "outputs"}
    for role in ("extender", "gateway", "ingest", "migrator", "predictor", "scheduler"):
        assert readers[role] == {role}
    assert (readers["worker"], readers["passwords.conf"]) == ({"worker-cpu", "worker-gpu"}, {"nats"})
    assert (readers["cameras"], readers["jobs"]) == ({"gateway", "ingest"}, {"gateway"})
    assert readers["outputs"] == {"gateway", "outputs"}


def test_a_cluster_that_keeps_its_secrets_gets_all_that_the_history_needs_from_one_new_one():
    others = {each["metadata"]["name"]: each["stringData"] for each in new_secrets()}
    history = others.pop("secrets-history")
    password = json.loads(history["nats_password"])
    assert history["dualplane_nats_url"] == f"nats://dualplane-history:{password}@nats:4222"
    assert "history" not in json.dumps(others).lower()
    [nats] = (each for each in pods_of(built("overlays/cpu")) if each["metadata"]["name"] == "nats")
    given = " ".join([others["secrets-nats-users"]["passwords.conf"], json.dumps(nats["spec"]["containers"][0]["env"])])
    wanted = re.findall(r"\$(DUALPLANE_\w+)", (PROJECT / "docker/nats/users.conf").read_text())
    assert [name for name in wanted if name not in given] == []


@pytest.mark.parametrize("folder", FOLDERS)
def test_only_the_extender_has_a_token_for_the_api_server(folder):
    holders = [each for each in pods_of(built(folder)) if each["spec"]["automountServiceAccountToken"]]
    assert [each["metadata"]["name"] for each in holders] == ["extender"]


def selects(selector, labels):
    def holds(rule):
        return rule["key"] in labels and (rule["operator"] == "Exists" or labels[rule["key"]] in rule["values"])

    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        map(holds, selector.get("matchExpressions", []))
    )


def test_the_network_policies_keep_the_planes_apart():
    policies = [each["spec"] for each in built("overlays/gpu") if each["kind"] == "NetworkPolicy"]
    ours = {each["metadata"]["labels"]["app.kubernetes.io/name"] for each in pods_of(built("overlays/gpu"))}
    others = {"team": {"dualplane/tenant": "a"}, "prometheus": {"dualplane/monitoring": "true"}, "stranger": {}}

    def is_peer(peer, name):
        if "namespaceSelector" in peer:
            return selects(peer["namespaceSelector"], others.get(name, {}))
        return name in ours and selects(peer["podSelector"], {"app.kubernetes.io/name": name})

    def lets(name, direction, side, other, port):
        mine = [each for each in policies if selects(each["podSelector"], {"app.kubernetes.io/name": name})]
        return any(
            port in [each["port"] for each in rule.get("ports", [{"port": port}])]
            and (side not in rule or any(is_peer(peer, other) for peer in rule[side]))
            for policy in mine
            for rule in policy.get(direction, [])
        )

    def callers(target, port):
        let_in = (name for name in (*ours, *others) if name != target and lets(target, "ingress", "from", name, port))
        return {name for name in let_in if name in others or lets(name, "egress", "to", target, port)}

    assert ({}, ["Ingress", "Egress"]) in [(each["podSelector"], each["policyTypes"]) for each in policies]
    assert callers("nats", 4222) == ours - {"nats", "rabbitmq", "site"}
    assert callers("rabbitmq", 5672) == {"gateway", "history", "ingest", "outputs", "worker", "site", "team"}
    assert callers("rabbitmq", 15672) == {"gateway"}
    assert callers("gateway", 8470) == {"ingest", "worker", "site", "team"}
    assert callers("history", 8472) == {"gateway", "outputs"}
    assert callers("worker", 9470) == {"prometheus"}


def test_a_gpu_pod_cannot_go_round_the_extender(cluster):
    plane = cluster.plane
    elsewhere = {"schedulerName": "default-scheduler"}
    assert "set schedulerName: dualplane" in plane.until(lambda: refusal(plane, pod("owner/a", "T4", **elsewhere)))
    assert "may not set nodeName" in refusal(plane, pod("owner/a", "T4", nodeName="t4-0"))
    assert "label it dualplane/tenant" in refusal(plane, pod("default/a", "T4"))
    early = [pod("owner/a", "T4")["spec"]["containers"][0] | {"name": "early"}]
    assert "set schedulerName" in refusal(plane, pod("owner/a", "T4", gpus=0, initContainers=early, **elsewhere))
    assert refusal(plane, pod("default/a", "T4", gpus=0, **elsewhere)) == ""
    assert refusal(plane, pod("owner/a", "T4")) == ""


def test_a_team_that_may_make_namespaces_cannot_choose_its_tenant(cluster):
    plane, rbac, team = cluster.plane, "rbac.authorization.k8s.io", {"Impersonate-User": "team"}
    named = {"apiVersion": f"{rbac}/v1", "metadata": {"name": "self-service"}}
    rule = {"apiGroups": [""], "resources": ["namespaces"], "verbs": ["create", "patch"]}
    plane.create(named | {"kind": "ClusterRole", "rules": [rule]})
    grant = {"roleRef": {"kind": "ClusterRole", "name": "self-service"}, "subjects": [{"kind": "User", "name": "team"}]}
    plane.create(named | {"kind": "ClusterRoleBinding"} | grant)

    plane.until(lambda: refusal(plane, objects.namespace("mine"), **team) == "")
    assert "assign-tenant" in plane.until(lambda: refusal(plane, objects.namespace("mine", tenant="owner"), **team))
    for labels, allowed in (
        ({"dualplane/tenant": "owner"}, False),
        ({"dualplane/exempt": "true"}, False),
        ({"a": "b"}, True),
    ):
        headers = team | {"Content-Type": "application/merge-patch+json"}
        answer = plane.api.patch("/api/v1/namespaces/borrower", json={"metadata": {"labels": labels}}, headers=headers)
        assert answer.is_success == allowed
