"""A private RabbitMQ node, with an Erlang port mapper (epmd) of its own."""

import base64
import contextlib
import hashlib
import json
import os
import secrets
import shlex
import shutil
import socket
import time
from pathlib import Path

import httpx

from dualplane.cli.local.broker_process import PROBE_TIMEOUT_S, START_BYTES, BrokerProcess
from dualplane.cli.local.broker_programs import RabbitmqPrograms
from dualplane.cli.local.broker_state import BrokerState
from dualplane.cli.local.ports import LOOPBACK
from dualplane.cli.local.processes import ChildProcess
from dualplane.runtime.files.writing import write_private
from dualplane.schemas.control.heartbeat import min_free_bytes
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.limits import MAX_FRAME_BYTES, MIB
from dualplane.schemas.wire.queues import ACK_TIMEOUT_MS

_EPMD_DEADLINE_S = 20.0
_EPMD_LIST_NAMES = b"\x00\x01n"  # A caller that says nothing gets a complaint in the log.
_POLL_S = 0.01
_OWN_CWD = Path("/proc/self/cwd")
_SHELL_CHARACTERS = frozenset("'\"`$;&|<>\n")
_INHERITED_VARIABLES = ("LD_LIBRARY_PATH", "TMPDIR", "TZ")
# No busy waiting and no pinning, since inference wants the same cores. Tables sized for one box.
# Quorum queues would signal to the other nodes, of which there are none, ten times a second.
_EMULATOR_FLAGS = (
    "+sbwt none +sbwtdcpu none +sbwtdio none +stbt u +P 262144 +t 1048576 +zdbbl 8192 -aten heartbeat_interval 5000"
)
# Also for the short-lived node that RabbitMQ runs to start an epmd, which would be a daemon out of our reach.
_EVERY_NODE_FLAGS = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
_GUARD = Path(__file__).with_name("disk_guard.erl")
_SMALL_DISK_BYTES = 16 * 1024 * MIB
# A lossless queue lets go of answered frames only a file at a time and after a snapshot, by default thousands later.
_SMALL_DISK_FLAGS = "-rabbit quorum_snapshot_interval 128 -ra segment_max_entries 128"


def _configuration(state: BrokerState, disk_bytes: int) -> str:
    """The reserve has space for the write-ahead log and for its copy in the queues' files, twice over."""
    reserve_bytes = min_free_bytes(disk_bytes)
    return f"""\
listeners.tcp.1 = {LOOPBACK}:{state.ports.amqp}
distribution.listener.interface = {LOOPBACK}
management.tcp.ip = {LOOPBACK}
management.tcp.port = {state.ports.management}
management.rates_mode = none
consumer_timeout = {ACK_TIMEOUT_MS}
load_definitions = definitions.json
max_message_size = {2 * MAX_FRAME_BYTES}
disk_free_limit.absolute = {reserve_bytes}
raft.wal_max_size_bytes = {reserve_bytes // 4}
log.console = true
log.console.use_colors = off
log.file = false
log.connection.level = warning
"""


def _definitions(state: BrokerState) -> str:
    """Loaded at every start, so a crash in the first cannot leave the node without its user.

    A node that has definitions creates no `guest`.
    """
    salt = secrets.token_bytes(4)
    digest = hashlib.sha256(salt + state.amqp_password.encode()).digest()
    user = {
        "name": state.user,
        "password_hash": base64.b64encode(salt + digest).decode(),
        "hashing_algorithm": "rabbit_password_hashing_sha256",
        "tags": "administrator",
    }
    permission = {"user": state.user, "vhost": "/", "configure": ".*", "write": ".*", "read": ".*"}
    return json.dumps({"users": [user], "vhosts": [{"name": "/"}], "permissions": [permission]})


def _shell_safe(home: Path) -> Path:
    """RabbitMQ pastes its data folder into a shell command to measure free space, and a quote hangs it."""
    if shlex.quote(str(home)) == str(home):
        return home
    if _OWN_CWD.is_dir():
        return _OWN_CWD  # `home` is the node's working directory.
    if _SHELL_CHARACTERS.intersection(str(home)):
        raise Unavailable(f"RabbitMQ cannot keep data in {home}; use a path without quotes or shell symbols")
    return home


def _environment(programs: RabbitmqPrograms, home: Path, state: BrokerState, disk_bytes: int) -> dict[str, str]:
    """Names every file that RabbitMQ would otherwise look for under /etc or /var."""
    return {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ} | {
        "PATH": os.pathsep.join([str(programs.erlang_bin), os.environ.get("PATH", ""), os.defpath]),
        "HOME": str(home),
        "LANG": "C.UTF-8",
        "DISK_GUARD_FOLDER": str(home / "data"),
        "DISK_GUARD_REST_MS": "200" if disk_bytes < _SMALL_DISK_BYTES else "10000",
        "ERL_AFLAGS": f"{_EVERY_NODE_FLAGS} -run file eval {_GUARD.name}",
        "ERL_CRASH_DUMP_SECONDS": "0",  # No dump: it would hold passwords.
        "ERL_EPMD_ADDRESS": LOOPBACK,
        "ERL_EPMD_PORT": str(state.ports.epmd),
        "RABBITMQ_ADVANCED_CONFIG_FILE": str(home / "advanced.config"),
        "RABBITMQ_CONF_ENV_FILE": str(home / "rabbitmq-env.conf"),
        "RABBITMQ_CONFIG_FILE": str(home / "rabbitmq.conf"),
        "RABBITMQ_CONFIG_FILES": str(home / "conf.d"),
        "RABBITMQ_DIST_PORT": str(state.ports.distribution),
        "RABBITMQ_ENABLED_PLUGINS_FILE": str(home / "enabled_plugins"),
        "RABBITMQ_LOG_BASE": str(home / "log"),
        "RABBITMQ_MNESIA_BASE": str(_shell_safe(home) / "data"),
        "RABBITMQ_NODENAME": state.node_name,
        "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": _SMALL_DISK_FLAGS if disk_bytes < _SMALL_DISK_BYTES else "",
        "RABBITMQ_SERVER_ERL_ARGS": _EMULATOR_FLAGS,
        # Makes the start script become the server instead of forking it, so our child is the real process.
        "RUNNING_UNDER_SYSTEMD": "true",
    }


def start_bytes(folder: Path) -> int:
    """The free space that a node with data in `folder` needs to start: it begins by copying its write-ahead log."""
    return START_BYTES + sum(log.stat().st_size for log in folder.glob("rabbitmq/data/*/*/*/*.wal"))


class RabbitmqServer(BrokerProcess):
    """The private RabbitMQ node, with its management API."""

    def __init__(
        self, programs: RabbitmqPrograms, folder: Path, state: BrokerState, lock: int, *, more: str = ""
    ) -> None:
        """`more` is added to its configuration."""
        home, log = folder / "rabbitmq", folder / "rabbitmq.log"
        disk_bytes = shutil.disk_usage(folder).total or _SMALL_DISK_BYTES  # Some file systems tell no size.
        write_private(home / "rabbitmq.conf", _configuration(state, disk_bytes) + more)
        write_private(home / _GUARD.name, _GUARD.read_text())
        write_private(home / "definitions.json", _definitions(state))
        write_private(home / "enabled_plugins", "[rabbitmq_management].\n")
        write_private(home / ".erlang.cookie", state.erlang_cookie)
        env = _environment(programs, home, state, disk_bytes)
        super().__init__(ChildProcess("rabbitmq-server", [programs.server], env, log, cwd=home, keep_fds=[lock]))
        self._epmd = ChildProcess("epmd", [programs.erlang_bin / "epmd"], env, log, cwd=home)
        self._state = state
        self._folder = folder
        self.url = f"amqp://{state.user}:{state.amqp_password}@{LOOPBACK}:{state.ports.amqp}"
        self.admin_url = f"http://{LOOPBACK}:{state.ports.management}"

    def start_bytes(self) -> int:
        return start_bytes(self._folder)

    def launch(self) -> None:
        self._epmd.start()
        deadline_s = time.monotonic() + _EPMD_DEADLINE_S
        while not _listens(self._state.ports.epmd, _EPMD_LIST_NAMES):
            if not self._epmd.running or time.monotonic() > deadline_s:
                raise Unavailable(f"epmd, which RabbitMQ needs, did not start; see {self.log}")
            time.sleep(_POLL_S)
        super().launch()

    def stop(self) -> None:
        """RabbitMQ 3.10 sits out a 5 s timeout of its own here. `kill` suits data that is thrown away."""
        try:
            super().stop()
        finally:
            self._epmd.kill()

    def kill(self) -> None:
        try:
            super().kill()
        finally:
            self._epmd.kill()

    def _is_ready(self) -> bool:
        # The AMQP port opens once the queues are back. Until the node counts as running, 4.x lists none.
        if not _listens(self._state.ports.amqp):
            return False
        login = self._state.user, self._state.amqp_password
        api = httpx.Client(base_url=f"{self.admin_url}/api", auth=login, timeout=PROBE_TIMEOUT_S, trust_env=False)
        with api, contextlib.suppress(httpx.HTTPError, ValueError):
            # Fails if it is another program that listens there.
            api.get(f"/health/checks/port-listener/{self._state.ports.amqp}").raise_for_status()
            return any(node.get("running") for node in api.get("/nodes?disable_stats=true").raise_for_status().json())
        return False


def _listens(port: int, request: bytes = b"") -> bool:
    try:
        with socket.create_connection((LOOPBACK, port), PROBE_TIMEOUT_S) as connection:
            if request:
                connection.sendall(request)
                connection.recv(1024)
    except OSError:
        return False
    return True
