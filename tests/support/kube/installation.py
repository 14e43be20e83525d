"""The extender and its kube-scheduler as k8s/ sets them up, with a NATS whose other users are played from here."""

import asyncio
import contextlib
import os
import sys
import threading
from collections.abc import Coroutine, Iterable, Iterator
from pathlib import Path
from typing import Any

import httpx
import yaml

from dualplane.cli.local.broker_programs import find_nats, install_hint
from dualplane.cli.local.broker_state import BrokerState, lock_folder
from dualplane.cli.local.nats_server import NatsServer
from dualplane.cli.local.ports import LOOPBACK, free_port
from dualplane.policy.cluster.membership import HEARTBEAT_PERIOD_S
from dualplane.runtime.control.nats.plane import NatsControlPlane
from dualplane.runtime.control.plane import HEARTBEATS
from dualplane.runtime.control.store import Store
from dualplane.schemas.codec import decode, encode
from dualplane.schemas.control.heartbeat import Heartbeat
from dualplane.schemas.records.base import Record
from tests.support.kube.control_plane import ControlPlane, Manifest, build, checked, control_plane
from tests.support.paths import PROJECT

_ROLE_ONLY = "extender-alone"
"""An account with the extender's role and none of kube-scheduler's, which in a pod could hide a missing right."""


class Management:
    """NATS, from a thread of its own."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        if (program := find_nats()) is None:
            raise SystemExit(f"cannot find nats-server; run: {install_hint()}")
        stack.callback(os.close, lock := lock_folder(folder))
        self.server = NatsServer(program, folder, BrokerState(), lock)
        stack.callback(self.server.kill)
        self.server.start()
        self.workers: list[Heartbeat] = []
        """These are sent again and again."""
        self.heard: dict[str, Heartbeat] = {}
        """The latest of each role."""
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        thread.start()
        stack.callback(self._loop.close)
        stack.callback(thread.join, 10)
        stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)
        self._run(self._connect())
        stack.callback(lambda: self._run(self._close()))

    def put(self, records: Iterable[Record]) -> None:
        for record in records:
            self._run(self._store.put(record))

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result(60)

    async def _connect(self) -> None:
        self._control = NatsControlPlane(self.server.url)
        self._store = Store(self._control)
        await self._control.connect()
        await self._store.refresh()
        await self._control.subscribe(HEARTBEATS, self._hear)
        self._beating = asyncio.create_task(self._beat())

    def _hear(self, data: bytes) -> None:
        heartbeat = decode(data, Heartbeat)
        self.heard[heartbeat.role] = heartbeat

    async def _beat(self) -> None:
        while True:
            for heartbeat in self.workers:
                await self._control.publish(HEARTBEATS, encode(heartbeat))
            await asyncio.sleep(HEARTBEAT_PERIOD_S)

    async def _close(self) -> None:
        self._beating.cancel()
        await self._control.close()


class Installation:
    def __init__(self, plane: ControlPlane, management: Management) -> None:
        self.plane = plane
        self.management = management
        self._port, self._metrics_port = free_port(), free_port()

    def install(self, manifests: list[Manifest]) -> None:
        plane = self.plane
        for manifest in manifests:
            checked(plane.apply(manifest))
        account = {"name": _ROLE_ONLY, "namespace": "dualplane"}
        plane.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": account})
        binding = find(manifests, "ClusterRoleBinding", "dualplane-extender")
        plane.create(binding | {"metadata": {"name": _ROLE_ONLY}, "subjects": [{"kind": "ServiceAccount", **account}]})
        settings = {
            "DUALPLANE_NATS_URL": self.management.server.url,
            "DUALPLANE_KUBECONFIG": str(plane.kubeconfig("extender", plane.token("dualplane", _ROLE_ONLY))),
            "DUALPLANE_EXTENDER_PORT": str(self._port),
            "DUALPLANE_METRICS_PORT": str(self._metrics_port),
        }
        pod = find(manifests, "Deployment", "extender")["spec"]["template"]["spec"]
        words = next(each["args"] for each in pod["containers"] if each["name"] == "main")
        self.extender = plane.launch("extender", [sys.executable, "-m", "dualplane.cli", *words], settings)
        config = yaml.safe_load(find(manifests, "ConfigMap", "kube-scheduler")["data"]["kube-scheduler.yaml"])
        config["extenders"][0]["urlPrefix"] = f"http://{LOOPBACK}:{self._port}"
        # On a busy machine a late renewal would end it, and nothing here starts it again.
        config["leaderElection"] |= {"leaseDuration": "10m", "renewDeadline": "5m"}
        plane.start_scheduler("kube-scheduler", config, plane.token("dualplane", pod["serviceAccountName"]))
        self.wait_until_ready()

    def wait_until_ready(self) -> None:
        self.plane.until(lambda: self.monitor("readyz").is_success)

    def monitor(self, page: str) -> httpx.Response:
        return httpx.get(f"http://{LOOPBACK}:{self._metrics_port}/{page}", timeout=30, trust_env=False)

    def pods(self, namespace: str) -> dict[str, Manifest]:
        listed = checked(self.plane.api.get(f"/api/v1/namespaces/{namespace}/pods"))
        return {each["metadata"]["name"]: each for each in listed["items"]}

    def bound(self, namespace: str) -> dict[str, str]:
        """Each pod's node."""
        specs = {name: each["spec"] for name, each in self.pods(namespace).items()}
        return {name: spec["nodeName"] for name, spec in specs.items() if "nodeName" in spec}

    def remove(self, namespace: str, name: str = "") -> None:
        """At once, as a kubelet does when the containers have ended. Without a name, all of them."""
        path = f"/api/v1/namespaces/{namespace}/pods/{name}".rstrip("/")
        checked(self.plane.api.delete(path, params={"gracePeriodSeconds": 0}))


def find(manifests: Iterable[Manifest], kind: str, name: str) -> Manifest:
    """By the start of its name, since kustomize adds a hash to some."""
    return next(each for each in manifests if each["kind"] == kind and each["metadata"]["name"].startswith(name))


def base_manifests() -> list[Manifest]:
    return build(PROJECT / "k8s/base")


@contextlib.contextmanager
def installation(folder: Path) -> Iterator[Installation]:
    """With only the servers running, so that the caller can prepare them before `install`."""
    with control_plane(folder) as plane, contextlib.ExitStack() as stack:
        yield Installation(plane, Management(folder, stack))
