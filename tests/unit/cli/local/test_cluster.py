import os
import re
import threading
from unittest.mock import AsyncMock

from rich.console import Console

from dualplane.cli import terminal
from dualplane.cli.local import cluster
from dualplane.cli.local.brokers import Brokers
from dualplane.cli.local.processes import ChildProcess


class ClosedPipe(Console):
    def print(self, *_, **__):
        raise SystemExit(1)  # As Rich does, after it has closed the process's own output.


def test_a_service_is_restarted_though_nobody_reads_what_up_prints(tmp_path, monkeypatch):
    monkeypatch.setattr(terminal, "stderr", ClosedPipe())
    child, stop = ChildProcess("service", ["true"], os.environ, tmp_path / "log"), threading.Event()
    child.start()
    child.wait(30)
    monkeypatch.setattr(child, "start", stop.set)
    cluster._keep_alive(child, None, stop)
    assert stop.is_set()


def test_each_service_gets_only_the_credentials_that_it_needs_and_the_fork_server_none(tmp_path, monkeypatch):
    given = {}

    def note(child):
        given[child.name] = child._env

    monkeypatch.setenv("DUALPLANE_TOKEN", "exported")
    monkeypatch.setenv("DUALPLANE_CAMERAS_KEY", "exported")
    monkeypatch.setenv("DUALPLANE_HISTORY_DATABASE", "exported")
    monkeypatch.setattr(ChildProcess, "start", note)
    monkeypatch.setattr(Brokers, "start", lambda _: None)
    monkeypatch.setattr(cluster.LocalCluster, "_wait_for_heartbeats", AsyncMock())
    with cluster.LocalCluster(tmp_path).running(restart=False):
        pass
    held = {
        service: {
            name.removeprefix("DUALPLANE_") for name in own if re.match("DUALPLANE_.*(TOKEN|AMQP|KEY|DATABASE)", name)
        }
        for service, own in given.items()
    }
    assert held.pop("fork-server", set()) == held["scheduler"] == held["migrator"] == held["predictor"] == set()
    assert held["outputs"] == {"AMQP_URL"}
    assert held["history"] == {"AMQP_URL", "HISTORY_DATABASE"}
    assert "HISTORY_DATABASE" not in held["gateway"]
    assert "@" not in given["outputs"]["DUALPLANE_AMQP_URL"] + given["history"]["DUALPLANE_AMQP_URL"]
    shared = given.get("fork-server", given["outputs"])
    assert shared["DUALPLANE_PUBLIC_URL"] == shared["DUALPLANE_FILES_URL"]
    assert held["worker-1"] == held["ingest"] - {"CAMERAS_KEY"} == {"AMQP_URL", "FILES_TOKEN"}
    for service in held:
        assert given[service]["DUALPLANE_NATS_URL"].startswith(f"nats://dualplane-{service.partition('-')[0]}:")
    assert "DUALPLANE_NATS_URL" not in given.get("fork-server", {})
