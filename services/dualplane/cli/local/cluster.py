"""A whole cluster on this machine: private brokers, and every service as a process that is restarted if it dies."""

import asyncio
import contextlib
import importlib.util
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from dualplane.cli.local.broker_process import BrokerProcess, lack_of_space
from dualplane.cli.local.brokers import Brokers
from dualplane.cli.local.forks import ForkedService, ForkServer
from dualplane.cli.local.nats_server import NatsWatch
from dualplane.cli.local.ports import LOOPBACK, free_port, port_is_free
from dualplane.cli.local.processes import ChildProcess, trim_log
from dualplane.cli.local.tokens import admin_token_file, given_admin_token, keep_tokens
from dualplane.cli.terminal import say
from dualplane.client.gateway import GatewayClient
from dualplane.inference.devices import usable_cores
from dualplane.runtime.control.keys import KEYS_BY_ROLE
from dualplane.runtime.files.disks import has_ample_room
from dualplane.runtime.net.addresses import without_credentials
from dualplane.runtime.service.settings import Settings
from dualplane.schemas.api.status import Status
from dualplane.schemas.errors import DualplaneError, Unauthorized, Unavailable
from dualplane.schemas.records.keys import key_setting

_SUPERVISE_POLL_S = 0.25
_AMPLE_POLL_S = 1.0
_AMPLE_POLLS = 10
_FIRST_PAUSE_S = 0.1
_MAX_PAUSE_S = 5.0
_STABLE_AFTER_S = 30.0

_START_TIMEOUT_S = 90.0
_STOP_GRACE_S = 20.0
_START_POLL_S = 0.1
_INHERITED_SETTINGS = (
    "DUALPLANE_HANG_LIMIT",
    "DUALPLANE_SPOOL_SIZE",
    "DUALPLANE_DEVICE",
    "DUALPLANE_THREADS",
    "DUALPLANE_LOG_LEVEL",
    "DUALPLANE_LOG_FORMAT",
)
_HISTORY_DATABASE = "DUALPLANE_HISTORY_DATABASE"


def threads_each(workers: int) -> int:
    return max(1, usable_cores() // max(workers, 1))


def stop_undisturbed() -> None:
    """Ignores any further Ctrl-C, which would leave the clean-up half done. That has deadlines of its own."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    say("stopping")


class LocalCluster:
    """The cluster of `dualplane up`: private brokers, and a child process for each service."""

    def __init__(self, folder: Path, *, port: int = 0, workers: int = 1, disposable: bool = False) -> None:
        """Port 0 takes any that is free. A `disposable` cluster keeps its history in its folder, whatever is set."""
        if importlib.util.find_spec("onnxruntime") is None:
            raise ModuleNotFoundError(name="onnxruntime")  # Now, and not after the brokers have started.
        if port and not port_is_free(port):
            raise Unavailable(f"port {port} is taken, perhaps by another `dualplane up`; choose one with --port")
        self.folder = folder.absolute()
        self.port = port or free_port()
        self.url = f"http://{LOOPBACK}:{self.port}"
        self._history_port = free_port()
        self.given_token = given_admin_token()
        self.brokers = Brokers(self.folder / "brokers", disposable=disposable)
        self.services: dict[str, ChildProcess] = {}
        self._workers = workers
        self._is_disposable = disposable
        self._environment: dict[str, str] = {}
        self._forks: ForkServer | None = None
        self._files_token = ""

    @property
    def token(self) -> str:
        """The current admin token."""
        return admin_token_file(self.folder).read_text().strip()

    def gateway(self) -> GatewayClient:
        return GatewayClient(self.url, self.token)

    @contextlib.contextmanager
    def running(self, *, restart: bool = True) -> Iterator["LocalCluster"]:
        """Enters once every service has sent a heartbeat."""
        with contextlib.ExitStack() as stack:
            self.brokers.reserve()
            stack.callback(self.brokers.stop)
            self._environment = self._shared_environment()
            if sys.platform == "linux":  # Before the brokers, so that it imports while they boot.
                self._forks = ForkServer(self._environment, self.folder / "logs" / "fork-server.log")
                stack.callback(self._forks.stop)
                self._forks.start()
            self.brokers.start()
            stack.callback(self._stop_services)
            self._start_services()
            try:
                asyncio.run(self._wait_for_heartbeats())
            except Unauthorized:  # As it started, the gateway has put the given token in the file.
                asyncio.run(self._wait_for_heartbeats())
            if restart:
                stack.enter_context(_supervising(self.services.values(), self.brokers))
            yield self

    def add_service(self, role: str, name: str, **variables: str) -> ChildProcess:
        words, own = ["serve", role, "--name", name], self._credentials(role) | variables
        log = self.folder / "logs" / f"{name}.log"
        if self._forks:
            self.services[name] = ForkedService(self._forks, name, words, own, log)
        else:  # -P keeps the working directory, and whatever modules lie there, off the path.
            argv = [sys.executable, "-P", "-m", "dualplane.cli", *words]
            self.services[name] = ChildProcess(name, argv, self._environment | own, log)
        self.services[name].start()
        return self.services[name]

    def _credentials(self, role: str) -> dict[str, str]:
        """Only those that the role needs."""
        variables = {"DUALPLANE_NATS_URL": self.brokers.nats_url_for(role)}
        if role in ("gateway", "ingest", "runner", "worker"):
            variables["DUALPLANE_FILES_TOKEN"] = self._files_token
        if role in ("gateway", "ingest", "worker"):
            variables["DUALPLANE_AMQP_URL"] = self.brokers.amqp_url
        if role in ("history", "outputs"):
            variables["DUALPLANE_AMQP_URL"] = without_credentials(self.brokers.amqp_url)
        if role == "history" and not self._is_disposable and _HISTORY_DATABASE in os.environ:
            variables[_HISTORY_DATABASE] = os.environ[_HISTORY_DATABASE]
        if role == "gateway":
            variables["DUALPLANE_AMQP_ADMIN_URL"] = self.brokers.amqp_admin_url
            variables["DUALPLANE_ADMIN_TOKEN_FILE"] = str(admin_token_file(self.folder))
        keys = map(key_setting, KEYS_BY_ROLE.get(role, ()))
        return variables | {key: os.environ[key] for key in keys if key in os.environ}

    def _shared_environment(self) -> dict[str, str]:
        ours = {f"DUALPLANE_{field.upper()}" for field in Settings.model_fields}.difference(_INHERITED_SETTINGS)
        ours.add("DUALPLANE_TOKEN")  # A client's, which this shell may have exported.
        environment = {name: value for name, value in os.environ.items() if name not in ours} | {
            "DUALPLANE_NATS_STORE_DIR": str(self.brokers.unsynced_nats_store or ""),
            "DUALPLANE_FILES_URL": self.url,
            "DUALPLANE_PORT": str(self.port),
            "DUALPLANE_HISTORY_URL": f"http://{LOOPBACK}:{self._history_port}",
            "DUALPLANE_HISTORY_PORT": str(self._history_port),
            "DUALPLANE_PUBLIC_URL": os.environ.get("DUALPLANE_PUBLIC_URL") or self.url,
            "DUALPLANE_METRICS_PORT": "0",
            "DUALPLANE_DIR": str(self.folder),
            "DUALPLANE_BROKERS_DIR": str(self.brokers.dir),
        }
        return {"DUALPLANE_THREADS": str(threads_each(self._workers))} | environment

    def _start_services(self) -> None:
        self._files_token = keep_tokens(self.folder, self.given_token).files
        roles = {
            role: role for role in ("gateway", "scheduler", "migrator", "predictor", "ingest", "outputs", "history")
        }
        roles |= {f"worker-{number}": "worker" for number in range(1, self._workers + 1)}
        for name, role in roles.items():
            given = {"DUALPLANE_ADMIN_TOKEN": self.given_token} if self.given_token and role == "gateway" else {}
            self.add_service(role, name, **given)

    async def _wait_for_heartbeats(self) -> None:
        give_up_s = time.monotonic() + _START_TIMEOUT_S
        async with contextlib.aclosing(self.gateway()) as gateway:
            while time.monotonic() < give_up_s:
                for child in self.services.values():
                    if child.poll() is not None:
                        cause = "".join(child.last_log_lines(1)).removeprefix("error: ")
                        raise Unavailable(f"{child.name} did not start: {cause} (see {child.log})")
                with contextlib.suppress(Unavailable):
                    status = await gateway.ask(Status, "GET", "status", timeout_s=2.0)
                    alive = {each.name for each in (*status.workers, *status.services) if each.state != "silent"}
                    if alive >= set(self.services):
                        return
                await asyncio.sleep(_START_POLL_S)
        raise Unavailable(f"the services did not start in {_START_TIMEOUT_S:g} s; see {self.folder / 'logs'}")

    def _stop_services(self) -> None:
        """Producers first, so that the workers can finish what they hold. The gateway last, to note who has left."""
        ingests = [child for name, child in self.services.items() if name.startswith("ingest")]
        others = [child for name, child in self.services.items() if not name.startswith("gateway")]
        for group in (ingests, others, list(self.services.values())):
            for child in group:
                child.terminate()
            for child in group:
                child.wait(_STOP_GRACE_S)
                child.kill()


@contextlib.contextmanager
def _supervising(services: Iterable[ChildProcess], brokers: Brokers) -> Iterator[None]:
    """Restarts the processes that die or break, and keeps their logs short."""
    stop = threading.Event()
    threads = [
        _in_thread(_look_after, [*services, brokers.rabbitmq], stop),
        _in_thread(_keep_alive, brokers.nats, NatsWatch(brokers.nats_url, brokers.dir / "nats"), stop),
    ]
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join(_STOP_GRACE_S)


def _in_thread(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def _look_after(processes: Sequence[ChildProcess | BrokerProcess], stop: threading.Event) -> None:
    """One that has ended gets a thread of its own, since a restart may have to wait."""
    keepers: dict[ChildProcess | BrokerProcess, threading.Thread] = {}
    for _ in _turns([process.log for process in processes], stop):
        for process in processes:
            if process not in keepers and process.poll() is not None:
                keepers[process] = _in_thread(_keep_alive, process, None, stop)
    for thread in keepers.values():
        thread.join(_STOP_GRACE_S)


def _keep_alive(process: ChildProcess | BrokerProcess, watch: NatsWatch | None, stop: threading.Event) -> None:
    pause_s, started_s = 0.0, time.monotonic()
    for _ in _turns([process.log], stop):
        if not (fault := _exit_reason(process) or (watch and watch.fault())):
            continue
        if time.monotonic() - started_s > _STABLE_AFTER_S:
            pause_s = 0.0
        if lack := _lack_of_space(process):
            _say_if_possible(f"{process.name} {fault}, and will be restarted once there is room: {lack}")
        else:
            _say_if_possible(f"{process.name} {fault}, and is being restarted; see {process.log}")
        stop.wait(pause_s)
        while _lack_of_space(process) and not stop.wait(_SUPERVISE_POLL_S):
            pass  # A NATS without its store still carries heartbeats, so it runs until then.
        if stop.is_set():
            return
        pause_s, started_s = min(2 * pause_s + _FIRST_PAUSE_S, _MAX_PAUSE_S), time.monotonic()
        try:
            if watch:
                process.kill()
                watch.reset()
            process.start()
        except (DualplaneError, OSError) as error:
            _say_if_possible(f"{process.name} did not start: {error}")


def _turns(logs: Sequence[Path], stop: threading.Event) -> Iterator[None]:
    """Yields whenever it is time to look at the processes, and keeps logs short. Both less often with ample room."""
    while True:
        for log in logs:
            trim_log(log)
        period_s, polls = (_AMPLE_POLL_S, _AMPLE_POLLS) if has_ample_room(logs[0]) else (_SUPERVISE_POLL_S, 1)
        for _ in range(polls):
            yield
            if stop.wait(period_s - time.monotonic() % period_s):  # Together with the services' timers.
                return


def _say_if_possible(line: str) -> None:
    with contextlib.suppress(SystemExit):  # Rich's answer to a closed pipe, which would end the supervision.
        say(line)


def _exit_reason(process: ChildProcess | BrokerProcess) -> str | None:
    if (status := process.poll()) is None:
        return None
    return f"ended with signal {-status}" if status < 0 else f"ended with status {status}"


def _lack_of_space(process: ChildProcess | BrokerProcess) -> str | None:
    """Only brokers wait. A service is of use on a full disk too."""
    return lack_of_space(process.log.parent, process.start_bytes()) if isinstance(process, BrokerProcess) else None
