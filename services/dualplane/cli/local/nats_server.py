"""A private NATS server with JetStream, and the check that finds out when it has to be restarted."""

import contextlib
import json
import re
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urlsplit

from dualplane.cli.local.broker_process import PROBE_TIMEOUT_S, BrokerProcess, is_full
from dualplane.cli.local.broker_state import BrokerState
from dualplane.cli.local.ports import LOOPBACK
from dualplane.cli.local.processes import ChildProcess
from dualplane.runtime.control.nats.sync import can_sync_itself
from dualplane.runtime.control.nats.users import ADMIN, STORE_ACCOUNT, accounts_block, password_variable, user_name
from dualplane.runtime.files.disks import has_ample_room
from dualplane.runtime.files.writing import move_into_place, write_private
from dualplane.schemas.limits import KIB

_MAX_LINE_BYTES = 64 * KIB
_VERSION_TIMEOUT_S = 30.0
_VARIABLES = {"GOMAXPROCS": "1"}
"""One core is plenty for one box, and Go would wake a second thread for each message."""

_ASK_EVERY_S = 2.0
_AMPLE_FACTOR = 5
"""On a disk with ample room it asks so much less often, until an answer fails."""
_PROMPT_S = 2.0
_ANSWER_TIMEOUT_S = 4.0
_MAX_FAILURES = 3


def _configuration(state: BrokerState, *, syncs: bool) -> str:
    lines = [
        f'listen: "{LOOPBACK}:{state.ports.nats}"',
        "max_payload: 8MB",
        "authorization { timeout: 10 }",
        # By default its limit is a part of what is free as it starts, which after a full disk is next to nothing.
        f"jetstream {{ max_file_store: 64GB{', sync_interval: always' if syncs else ''} }}",
        *(f'{password_variable(role)}: "{password}"' for role, password in state.nats_passwords.items()),
        accounts_block(),
    ]
    return "\n".join(lines)


def _version(program: Path) -> tuple[int, int]:
    """The oldest if it does not say, which is the safe guess."""
    try:
        printed = subprocess.run([program, "--version"], capture_output=True, timeout=_VERSION_TIMEOUT_S).stdout
    except (OSError, subprocess.TimeoutExpired):
        printed = b""
    found = re.search(rb"v(\d+)\.(\d+)", printed)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def _move_store_to_its_account(home: Path) -> None:
    """A NATS with one user kept it in the default account."""
    old, new = home / "jetstream" / "$G", home / "jetstream" / STORE_ACCOUNT
    if old.is_dir() and not new.exists():
        move_into_place(old, new)


class NatsServer(BrokerProcess):
    """The private NATS server, with a user for each role."""

    def __init__(self, program: Path, folder: Path, state: BrokerState, lock: int, *, more: str = "") -> None:
        """`more` is added to its configuration."""
        home = folder / "nats"
        configuration = home / "nats.conf"
        syncs = can_sync_itself(_version(program))
        write_private(configuration, _configuration(state, syncs=syncs) + more)
        _move_store_to_its_account(home)
        argv: list[str | Path] = [program, "--config", configuration, "--jetstream", "--store_dir", home]
        super().__init__(ChildProcess("nats-server", argv, _VARIABLES, folder / "nats.log", cwd=home, keep_fds=[lock]))
        self._state = state
        self.url = self.url_for(ADMIN)
        self.unsynced_store = None if syncs else home
        """Its folder, if those who write must sync it."""

    def url_for(self, role: str) -> str:
        return f"nats://{user_name(role)}:{self._state.nats_passwords[role]}@{LOOPBACK}:{self._state.ports.nats}"

    def _is_ready(self) -> bool:
        # The server listens only once JetStream has recovered its store.
        with contextlib.suppress(OSError), _logged_in(self.url, PROBE_TIMEOUT_S):
            return True
        return False


class NatsWatch:
    """Finds out when a NATS that still runs has to be restarted, because a full disk has broken its store.

    After a write that fails, NATS 2.9 waits for its own lock for ever, and later versions may turn JetStream off.
    docker/nats/supervise does the same in a container.
    """

    def __init__(self, url: str, folder: Path) -> None:
        self._url = url
        self._folder = folder
        self._was_full = False
        self._failures = 0
        self._asked_s = time.monotonic()

    def fault(self) -> str | None:
        """Why it needs a restart, if it does. Call it often. A frozen or slow server or disk is no fault."""
        is_at_ease = not (self._was_full or self._failures) and has_ample_room(self._folder)
        if is_at_ease and time.monotonic() - self._asked_s < _AMPLE_FACTOR * _ASK_EVERY_S:
            return None
        self._was_full = self._was_full or is_full(self._folder)
        if self._was_full:
            return "could not write to its disk"
        if self._failures < _MAX_FAILURES and time.monotonic() - self._asked_s > _ASK_EVERY_S:
            has_failed = _store_fails(self._url) and self._disk_is_prompt()
            self._failures, self._asked_s = self._failures + 1 if has_failed else 0, time.monotonic()
        return "runs, but its store has stopped" if self._failures >= _MAX_FAILURES else None

    def reset(self) -> None:
        self._was_full, self._failures = False, 0

    def _disk_is_prompt(self) -> bool:
        started_s = time.monotonic()
        is_full(self._folder, sync=True)
        return time.monotonic() - started_s < _PROMPT_S


def _store_fails(url: str) -> bool:
    """Whether the server answers, but its store does not. Listing the streams takes the lock that writes take."""
    with contextlib.suppress(OSError), _logged_in(url, _PROMPT_S) as (connection, replies):
        try:
            connection.settimeout(_ANSWER_TIMEOUT_S)
            connection.sendall(b"SUB _INBOX.watch 1\r\nPUB $JS.API.STREAM.LIST _INBOX.watch 0\r\n\r\n")
            while (line := replies.readline(_MAX_LINE_BYTES)).startswith((b"PING", b"INFO")):
                pass
            return line.startswith(b"MSG") and b'"error":{' in replies.readline(_MAX_LINE_BYTES)
        except OSError:
            return True
    return False


@contextlib.contextmanager
def _logged_in(url: str, timeout_s: float) -> Iterator[tuple[socket.socket, BinaryIO]]:
    """A connection and its replies, once NATS has accepted the URL's login. Raises `OSError` if it does not."""
    address = urlsplit(url)
    login = json.dumps({"user": address.username, "pass": address.password, "verbose": False})
    with (
        socket.create_connection((address.hostname, address.port or 0), timeout_s) as connection,
        connection.makefile("rb") as replies,
    ):
        if not replies.readline(_MAX_LINE_BYTES).startswith(b"INFO "):
            raise ConnectionError("this is no NATS server")
        connection.sendall(f"CONNECT {login}\r\nPING\r\n".encode())
        if replies.readline(_MAX_LINE_BYTES) != b"PONG\r\n":
            raise ConnectionError("NATS refused the login")
        yield connection, replies
