"""Prometheus, its rules and the dashboard, against what the services really export."""

import contextlib
import json
import re
from pathlib import Path

import httpx
import pytest
import yaml

from tests.support.compose.alarms import STREAM, walk_in
from tests.support.compose.images import import_prometheus
from tests.support.compose.stack import service_of
from tests.support.compose.tools import program, run
from tests.support.paths import PROJECT
from tests.support.waiting import until

pytestmark = pytest.mark.docker

PROMETHEUS = PROJECT / "docker" / "prometheus"
GRAFANA = PROJECT / "docker" / "grafana"


def ask(route, **query):
    reply = httpx.get(f"http://127.0.0.1:9090/api/v1/{route}", params=query, trust_env=False, timeout=30)
    assert reply.is_success, (query, reply.text)
    return reply.json()["data"]


def series(expression):
    return ask("query", query=expression)["result"]


def is_service(container):
    return container["Config"]["Entrypoint"] in (["serve"], ["serve-history"])


def rules():
    groups = yaml.safe_load((PROMETHEUS / "alerts.yaml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]


def dashboard():
    return json.loads((GRAFANA / "dashboards" / "dualplane.json").read_text())


def panel_queries():
    return [target["expr"] for panel in dashboard()["panels"] for target in panel["targets"]]


@pytest.fixture(scope="module")
def watched(stack):
    """Prometheus starts first, so that it has to find the second worker later."""
    import_prometheus(stack.engine)
    stack.up("prometheus")
    stack.up("--no-recreate", "--scale", "worker=2")
    with stack.connect() as cluster, cluster.subscribe("unused-*", durable="watched"):
        pass  # Without a subscription, its metrics have no samples.
    walk_in(stack)  # Nor have the counts without an event.
    yield stack
    with stack.connect() as cluster:
        cluster.delete_stream(STREAM, force=True)
    stack.cli("subscription", "delete", "watched", "--force")
    stack.compose("rm", "--stop", "--force", "prometheus")
    stack.up()


def test_promtool_accepts_the_configuration_and_the_rules():
    run(program("promtool"), "check", "config", "--lint-fatal", PROMETHEUS / "prometheus.yaml")
    run(program("promtool"), "test", "rules", Path(__file__).with_name("alert_cases.yaml"))


def test_prometheus_finds_every_service_and_promtool_accepts_their_metrics(watched):
    services = sorted(service_of(each) for each in watched.containers() if is_service(each))
    assert services.count("worker") == 2
    until(lambda: sorted(each["metric"]["service"] for each in series("dualplane_ready == 1")) == services)
    for target in ask("targets")["activeTargets"]:
        run(program("promtool"), "check", "metrics", input=httpx.get(target["scrapeUrl"], trust_env=False).text)
    assert len([rule for group in ask("rules")["groups"] for rule in group["rules"]]) == len(rules())


@pytest.mark.usefixtures("watched")
def test_every_metric_that_the_rules_the_dashboard_or_the_manual_names_exists():
    variables = [variable["query"] for variable in dashboard()["templating"]["list"]]
    queries = " ".join([*panel_queries(), *variables, *(rule["expr"] for rule in rules())])
    named = set(re.findall(r"\b(?:dualplane|process)_\w+", queries))
    named |= set(re.findall(r"(?m)^\| `(dualplane_\w+)", (PROJECT / "docs" / "reference" / "metrics.md").read_text()))
    absent = ("dualplane_gpu_", "dualplane_containers", "dualplane_pod_", "dualplane_node_")
    named = {name for name in named if not name.startswith(absent)}  # This stack has no GPU, runner or extender.
    assert len(named) > 15

    def missing():
        exported = ask("label/__name__/values")
        return {name for name in named if name not in exported and f"{name}_bucket" not in exported}

    with contextlib.suppress(AssertionError):
        until(lambda: not missing())
    assert missing() == set()


@pytest.mark.usefixtures("watched")
def test_every_panel_has_something_to_show():
    for query in panel_queries():
        filled = query.replace("$tenant", ".*").replace("$__rate_interval", "1m")
        until(lambda filled=filled: series(filled))


def test_the_dashboard_uses_the_provisioned_data_source():
    [source] = yaml.safe_load((GRAFANA / "datasources" / "prometheus.yaml").read_text())["datasources"]
    assert {panel["datasource"]["uid"] for panel in dashboard()["panels"]} == {source["uid"]}
