"""A real cluster on the network: a server with the brokers and the control services, workers, and a client."""

import asyncio
import contextlib
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dualplane.cli.local.ports import LOOPBACK
from dualplane.cli.local.processes import ChildProcess
from dualplane.cli.local.tokens import TokensFile, new_token
from dualplane.client.gateway import GatewayClient
from dualplane.runtime.net.addresses import DEFAULT_PORT
from dualplane.schemas.api.status import Status
from dualplane.schemas.errors import Unavailable
from tests.support.testbed.brokers import brokers_on
from tests.support.testbed.network import Host, Network
from tests.support.testbed.ports import AMQP_PORT
from tests.support.testbed.quotas import Quota, cpu_quota

CONTROL_SERVICES = ("scheduler", "migrator", "predictor")

_QUOTA_PERIOD_US = 10_000
_START_TIMEOUT_S = 120.0
_POLL_S = 0.1


@dataclass(frozen=True)
class WorkerHost:
    data_mbps: Sequence[float | None] = (None,)
    """One rate for each data link. None is unshaped."""
    cpu: float | None = None
    """Its quota, in cores."""
    management_mbps: float | None = 10
    declare_mbps: bool = False
    """Whether its lanes are told their rates."""
    connections: int | None = None
    """For each lane."""
    variables: Mapping[str, str] = field(default_factory=dict)


class Testbed:
    """Has its hosts and addresses while it is `running`. Nothing restarts a service that ends."""

    __test__ = False  # For pytest, which goes by the name.

    network: Network
    server: Host
    client: Host
    url: str
    """The gateway, on the management network."""
    nats_url: str
    amqp_url: str

    def __init__(
        self, folder: Path, workers: Mapping[str, WorkerHost], control: Sequence[str] = CONTROL_SERVICES
    ) -> None:
        """`control` names the services that the server runs beside the gateway."""
        self.folder = folder.absolute()
        self.services: dict[str, ChildProcess] = {}
        self.quotas: dict[str, Quota] = {}
        """Of the workers that were given one."""
        self._workers = workers
        self._control = control
        self._tokens = TokensFile()
        self.token = new_token()
        self._environment: dict[str, str] = {}

    @property
    def hosts(self) -> dict[str, Host]:
        return self.network.hosts

    def gateway(self) -> GatewayClient:
        return GatewayClient(self.url, self.token)

    def lanes(self, host: Host, *, declare_mbps: bool = False, connections: int | None = None) -> str:
        """For `DUALPLANE_LANES` or `connect`: one lane for each of the host's data links."""
        return ",".join(
            f"amqp://{broker.address}:{AMQP_PORT}?via={port.interface}"
            + (f"&mbps={port.mbps:g}" if declare_mbps and port.mbps else "")
            + (f"&connections={connections}" if connections else "")
            for port, broker in zip(host.data, self.server.data, strict=False)
        )

    @contextlib.contextmanager
    def running(self) -> Iterator["Testbed"]:
        """Enters once every service has been heard. The calling thread stays where it is."""
        with Network() as self.network, contextlib.ExitStack() as stack:
            unshaped = [None] * max((len(worker.data_mbps) for worker in self._workers.values()), default=1)
            self.server = self.network.add_host("server", unshaped)
            self.client = self.network.add_host("client", unshaped)
            for name, worker in self._workers.items():
                self.network.add_host(name, worker.data_mbps, worker.management_mbps)
                if worker.cpu is not None:
                    self.quotas[name] = stack.enter_context(cpu_quota(name, _QUOTA_PERIOD_US))
                    self.quotas[name].limit(worker.cpu)
            brokers = stack.enter_context(brokers_on(self.server, self.folder / "brokers"))
            self.url = f"http://{self.server.management.address}:{DEFAULT_PORT}"
            self.nats_url = brokers.nats_url.replace(LOOPBACK, self.server.management.address)
            self.amqp_url = brokers.amqp_url.replace(LOOPBACK, self.server.data[0].address)
            stack.callback(self._kill_services)
            self._start_services(brokers.amqp_admin_url)
            with self.client.entered():
                asyncio.run(self.wait_until_heard())
            yield self

    def spawn(self, host: Host, name: str, argv: Sequence[str | Path], **variables: str) -> ChildProcess:
        """Starts any program with the cluster's variables, under the host's quota. It ends with the testbed."""
        if name in self.services:
            self.services[name].kill()
        command = host.command(*argv)
        if host.name in self.quotas:
            command = self.quotas[host.name].command(*command)
        environment = self._environment | {"DUALPLANE_NAME": name, "DUALPLANE_DIR": str(self.folder / host.name)}
        self.services[name] = ChildProcess(name, command, environment | variables, self.folder / "logs" / f"{name}.log")
        self.services[name].start()
        return self.services[name]

    def serve(self, host: Host, role: str, name: str, **variables: str) -> ChildProcess:
        return self.spawn(host, name, [sys.executable, "-P", "-m", "dualplane.cli", "serve", role], **variables)

    def start_worker(self, name: str) -> ChildProcess:
        """Kills the one that runs, if any."""
        worker, host = self._workers[name], self.hosts[name]
        lanes = self.lanes(host, declare_mbps=worker.declare_mbps, connections=worker.connections)
        return self.serve(host, "worker", name, **{"DUALPLANE_LANES": lanes, **worker.variables})

    async def wait_until_heard(self, *names: str) -> None:
        """By default, for the services that the testbed began with. Call it on the client."""
        children = [self.services[name] for name in names or ("gateway", *self._control, *self._workers)]
        give_up_s = time.monotonic() + _START_TIMEOUT_S
        async with contextlib.aclosing(self.gateway()) as gateway:
            while time.monotonic() < give_up_s:
                if ended := next((child for child in children if not child.running), None):
                    raise Unavailable(f"{ended.name} ended: {''.join(ended.last_log_lines(1))} (see {ended.log})")
                with contextlib.suppress(Unavailable):
                    status = await gateway.ask(Status, "GET", "status", timeout_s=2.0)
                    heard = {each.pid for each in (*status.workers, *status.services) if each.state != "silent"}
                    if heard >= {child.pid for child in children}:
                        return
                await asyncio.sleep(_POLL_S)
        raise Unavailable(f"the services were not heard in {_START_TIMEOUT_S:g} s; see {self.folder / 'logs'}")

    def _start_services(self, amqp_admin_url: str) -> None:
        inherited = {
            name: value
            for name, value in os.environ.items()
            if name.startswith("DUALPLANE_LOG_") or not name.startswith("DUALPLANE_")
        }
        self._environment = inherited | {
            "DUALPLANE_NATS_URL": self.nats_url,
            "DUALPLANE_AMQP_URL": self.amqp_url,
            "DUALPLANE_FILES_URL": f"http://{self.server.data[0].address}:{DEFAULT_PORT}",
            "DUALPLANE_FILES_TOKEN": self._tokens.files,
            "DUALPLANE_DEVICE": "cpu",
            "DUALPLANE_THREADS": "1",
        }
        gateway = {
            "HOST": "0.0.0.0",
            "ADMIN_TOKEN": self.token,
            "AMQP_ADMIN_URL": amqp_admin_url,
            "KEEP_HISTORY": "false",
        }
        self.serve(self.server, "gateway", "gateway", **{f"DUALPLANE_{key}": value for key, value in gateway.items()})
        for role in self._control:
            self.serve(self.server, role, role)
        for name in self._workers:
            self.start_worker(name)

    def _kill_services(self) -> None:
        """An orderly end would wait for links that may be cut."""
        for child in self.services.values():
            child.kill()
