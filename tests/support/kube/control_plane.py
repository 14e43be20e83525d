"""A real etcd, API server and kube-scheduler on loopback. There is no kubelet, so a pod is bound and never starts."""

import contextlib
import os
import secrets
import shutil
import ssl
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import httpx
import trustme
import yaml

from dualplane.cli.local.ports import LOOPBACK, free_port
from dualplane.cli.local.processes import ChildProcess
from dualplane.runtime.files.writing import write_private
from tests.support.paths import PROJECT

PATIENCE_S = 120

Manifest = dict[str, Any]
T = TypeVar("T")

_CORE = {"v1": "/api/v1"}


def program(name: str) -> str:
    folders = [
        os.environ.get("DUALPLANE_KUBERNETES_BIN") or str(PROJECT / ".venv/system/kubernetes/bin"),
        *os.get_exec_path(),
    ]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    raise SystemExit(f"cannot find {name}; run scripts/install-system-tools, or set DUALPLANE_KUBERNETES_BIN")


def build(folder: Path) -> list[Manifest]:
    built = subprocess.run([program("kustomize"), "build", folder], stdout=subprocess.PIPE, check=True, timeout=60)
    return list(yaml.load_all(built.stdout, yaml.CSafeLoader))


class ControlPlane:
    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self.folder = folder
        self._stack = stack
        self._children: list[ChildProcess] = []
        self._resources: dict[str, dict[str, Manifest]] = {}
        self._url = f"https://{LOOPBACK}:{free_port()}"
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        issued = authority.issue_cert(LOOPBACK)
        write_private(folder / "server.pem", issued.private_key_and_cert_chain_pem.bytes().decode())
        write_private(folder / "accounts.pem", authority.private_key_pem.bytes().decode())
        self.admin_token = secrets.token_hex(16)
        write_private(folder / "tokens.csv", f"{self.admin_token},admin,admin,system:masters\n")
        self.api = stack.enter_context(
            httpx.Client(
                base_url=self._url,
                verify=ssl.create_default_context(cafile=folder / "ca.pem"),
                headers={"Authorization": f"Bearer {self.admin_token}"},
                timeout=60,
                trust_env=False,
            )
        )

    def start(self) -> None:
        clients, peers, folder = f"http://{LOOPBACK}:{free_port()}", f"http://{LOOPBACK}:{free_port()}", self.folder
        etcd = {
            "data-dir": folder / "etcd",
            "listen-client-urls": clients,
            "advertise-client-urls": clients,
            "listen-peer-urls": peers,
            "initial-advertise-peer-urls": peers,
            "initial-cluster": f"default={peers}",
            "unsafe-no-fsync": "true",
        }
        api_server = {
            "etcd-servers": clients,
            "bind-address": LOOPBACK,
            "advertise-address": LOOPBACK,
            "endpoint-reconciler-type": "none",
            "secure-port": self._url.rpartition(":")[2],
            "tls-cert-file": folder / "server.pem",
            "tls-private-key-file": folder / "server.pem",
            "token-auth-file": folder / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": self._url,
            "service-account-key-file": folder / "accounts.pem",
            "service-account-signing-key-file": folder / "accounts.pem",
            "service-cluster-ip-range": "10.96.0.0/16",
            # Both wait for controllers that do not run here.
            "disable-admission-plugins": "ServiceAccount,TaintNodesByCondition",
        }
        for name, flags in (("etcd", etcd), ("kube-apiserver", api_server)):
            self.launch(name, [program(name), *(f"--{flag}={value}" for flag, value in flags.items())])
        self.until(lambda: self.api.get("/readyz").is_success)

    def launch(self, name: str, argv: list[str | Path], env: dict[str, str] | None = None) -> ChildProcess:
        child = ChildProcess(name, argv, env or {}, self.folder / f"{name}.log", cwd=self.folder)
        self._stack.callback(child.kill)
        self._children.append(child)
        child.start()
        return child

    def until(self, check: Callable[[], T]) -> T:
        """A server that does not listen yet counts as a no."""
        give_up_s = time.monotonic() + PATIENCE_S
        while time.monotonic() < give_up_s:
            with contextlib.suppress(httpx.TransportError):
                if value := check():
                    return value
            for child in self._children:
                if (child.poll() or 0) > 0:
                    raise RuntimeError(f"{child.name} has ended: {child.last_log_lines(5)}")
            time.sleep(0.05)
        raise TimeoutError(f"it never happened; the logs are in {self.folder}")

    def path(self, manifest: Manifest) -> str:
        """Of its collection."""
        version, kind = manifest["apiVersion"], manifest["kind"]
        root = _CORE.get(version, f"/apis/{version}")

        def discover() -> Manifest | None:
            listed = self.api.get(root)
            resources = listed.json()["resources"] if listed.is_success else []
            self._resources[version] = {each["kind"]: each for each in resources if "/" not in each["name"]}
            return self._resources[version].get(kind)

        resource = self._resources.get(version, {}).get(kind) or self.until(discover)
        scope = f"/namespaces/{manifest['metadata']['namespace']}" if resource["namespaced"] else ""
        return f"{root}{scope}/{resource['name']}"

    def create(self, manifest: Manifest) -> Manifest:
        return checked(self.api.post(self.path(manifest), json=manifest, params={"fieldValidation": "Strict"}))

    def apply(self, manifest: Manifest, **params: str) -> httpx.Response:
        return self.api.patch(
            f"{self.path(manifest)}/{manifest['metadata']['name']}",
            json=manifest,
            params={"fieldManager": "dualplane", "fieldValidation": "Strict", "force": "true", **params},
            headers={"Content-Type": "application/apply-patch+yaml"},
        )

    def token(self, namespace: str, account: str) -> str:
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return checked(self.api.post(path, json={"spec": {}}))["status"]["token"]

    def kubeconfig(self, name: str, token: str) -> Path:
        cluster = {"server": self._url, "certificate-authority": str(self.folder / "ca.pem")}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "current-context": name,
        }
        write_private(path := self.folder / f"{name}.kubeconfig", yaml.safe_dump(config))
        return path

    def start_scheduler(self, name: str, config: Manifest, token: str) -> ChildProcess:
        connection = config.get("clientConnection", {}) | {"kubeconfig": str(self.kubeconfig(name, token))}
        (path := self.folder / f"{name}.yaml").write_text(yaml.safe_dump(config | {"clientConnection": connection}))
        return self.launch(name, [program("kube-scheduler"), f"--config={path}", "--secure-port=0"])


def checked(response: httpx.Response) -> Manifest:
    if response.is_error:
        raise RuntimeError(f"{response.request.url.path}: {response.text}")
    return response.json()


@contextlib.contextmanager
def control_plane(folder: Path) -> Iterator[ControlPlane]:
    with contextlib.ExitStack() as stack:
        plane = ControlPlane(folder, stack)
        plane.start()
        yield plane
