"""Starts a peer's server in the peers' own environment, and asks it over HTTP."""

import contextlib
import itertools
import json
import os
import subprocess
from collections.abc import AsyncIterator
from importlib.metadata import version
from pathlib import Path

from benchmarks.serving.arm import ArmFailed, Ask, Served
from benchmarks.serving.figures import Answer
from benchmarks.serving.http_client import HttpClient
from benchmarks.serving.processes import environment, kill, listening_ports
from benchmarks.serving.work import READY_SUFFIX
from dualplane.cli.local.ports import free_port
from dualplane.cli.local.processes import ChildProcess

_VARIABLE = "DUALPLANE_BENCH_PEERS"
_FIX = f"set {_VARIABLE} to the environment that docs/results/throughput.md describes, or choose others with --arms"
_PRINT_VERSION = "import importlib.metadata, sys; print(importlib.metadata.version(sys.argv[1]))"
_SAME_AS_OURS = ("numpy", "opencv-python-headless", "simplejpeg")
_ray_ports = itertools.count(32_001)  # Above those that `free_port` gives.


class Peer(Served):
    package: str

    @classmethod
    def check_installed(cls) -> None:
        pins = Path(__file__).with_name("requirements.txt").read_text().splitlines()
        wanted = {cls.package: next(pin.partition("==")[2] for pin in pins if pin.startswith(cls.package))}
        for package, due in (wanted | {package: version(package) for package in _SAME_AS_OURS}).items():
            if _version_there(package) != due:
                raise ArmFailed(f"the arm {cls.package} needs {package} {due} in the peers' environment; {_FIX}")

    def choose_ports(self) -> list[int]:
        return [free_port()]

    async def start(self) -> None:
        self._ports = self.choose_ports()
        argv = [_python(), "-m", f"benchmarks.serving.{self.package}_server"]
        variables = environment() | self.setup.as_environment() | {"TMPDIR": str(self.folder)}
        variables["PORT"] = str(self._ports[0])
        self.children.append(ChildProcess(self.package, argv, variables, self.folder / "server.log", cwd=self.folder))
        self.children[0].start()
        await self.wait_for(lambda: len(list(self.folder.glob(f"*{READY_SUFFIX}"))) >= self.setup.executors)
        await self.wait_for(lambda: set(self._ports) <= listening_ports(self.pids))

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Ask]:
        async def ask(lane: int, image: bytes) -> Answer:
            return json.loads(await client.post(lane, image))

        with contextlib.closing(HttpClient(self._ports)) as client:
            yield ask

    def stop(self) -> None:
        """At once: it has nothing to save, and Ray would drain for half a minute."""
        kill(self.pids)
        super().stop()


class Mosec(Peer):
    package = "mosec"


class LitServe(Peer):
    package = "litserve"


class Ray(Peer):
    package = "ray"

    def choose_ports(self) -> list[int]:
        """Each replica listens by itself, on the next port."""
        _proxy, *replicas = itertools.islice(_ray_ports, 1 + self.setup.executors)
        return replicas


def _python() -> Path:
    if not (folder := os.environ.get(_VARIABLE)) or not (python := Path(folder).absolute() / "bin/python").exists():
        raise ArmFailed(f"the peers are not installed; {_FIX}")
    return python


def _version_there(package: str) -> str:
    return subprocess.run([_python(), "-c", _PRINT_VERSION, package], capture_output=True, text=True).stdout.strip()
