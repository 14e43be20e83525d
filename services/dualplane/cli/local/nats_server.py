"""A private NATS server with JetStream."""

import json
import socket
from pathlib import Path

from dualplane.cli.local.broker_state import BrokerState
from dualplane.cli.local.ports import LOOPBACK
from dualplane.cli.local.private_files import write_private
from dualplane.cli.local.processes import Child
from dualplane.cli.local.server import PROBE_TIMEOUT_S, Server
from dualplane.schemas.limits import KIB

_MAX_LINE_BYTES = 64 * KIB


def _configuration(state: BrokerState) -> str:
    return f"""\
listen: "{LOOPBACK}:{state.ports.nats}"
max_payload: 8MB
authorization {{
  user: "{state.user}"
  password: "{state.nats_password}"
  timeout: 10
}}
"""


class NatsServer(Server):
    def __init__(self, program: Path, folder: Path, state: BrokerState, lock: int, *, more: str = "") -> None:
        """`more` is added to its configuration."""
        home = folder / "nats"
        configuration = home / "nats.conf"
        write_private(configuration, _configuration(state) + more)
        argv: list[str | Path] = [program, "--config", configuration, "--jetstream", "--store_dir", home]
        super().__init__(Child("nats-server", argv, {}, folder / "nats.log", cwd=home, keep_fds=[lock]))
        self._state = state
        self.url = f"nats://{state.user}:{state.nats_password}@{LOOPBACK}:{state.ports.nats}"

    def _is_ready(self) -> bool:
        # The server listens only once JetStream has recovered its store.
        login = json.dumps({"user": self._state.user, "pass": self._state.nats_password, "verbose": False})
        try:
            with (
                socket.create_connection((LOOPBACK, self._state.ports.nats), PROBE_TIMEOUT_S) as connection,
                connection.makefile("rb") as replies,
            ):
                if not replies.readline(_MAX_LINE_BYTES).startswith(b"INFO "):
                    return False
                connection.sendall(f"CONNECT {login}\r\nPING\r\n".encode())
                return replies.readline(_MAX_LINE_BYTES) == b"PONG\r\n"
        except OSError:
            return False
