"""Finds out when a NATS that still runs has to be restarted, because a full disk has broken its store.

After a write that fails, NATS 2.9 waits for its own lock for ever, and later versions may turn JetStream off.
docker/nats/supervise does the same in a container.
"""

import json
import socket
import time
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from dualplane.cli.local.room import is_full
from dualplane.schemas.limits import KIB

_ASK_EVERY_S = 2.0
_PROMPT_S = 2.0
_ANSWER_TIMEOUT_S = 4.0
_MOST_FAILURES = 3
_MAX_LINE_BYTES = 64 * KIB

Verdict = Literal["works", "fails", "unknown"]


class NatsWatch:
    """Call `fault` often. A server that is slow or frozen as a whole, or whose disk is slow, has none."""

    def __init__(self, url: str, folder: Path) -> None:
        self._url = url
        self._folder = folder
        self._was_full = False
        self._failures = 0
        self._asked_s = time.monotonic()

    def fault(self) -> str | None:
        self._was_full = self._was_full or is_full(self._folder)
        if self._was_full:
            return "could not write to its disk"
        if self._failures < _MOST_FAILURES and time.monotonic() - self._asked_s > _ASK_EVERY_S:
            has_failed = _ask_store(self._url) == "fails" and self._disk_is_prompt()
            self._failures, self._asked_s = self._failures + 1 if has_failed else 0, time.monotonic()
        return "runs, but its store has stopped" if self._failures >= _MOST_FAILURES else None

    def reset(self) -> None:
        self._was_full, self._failures = False, 0

    def _disk_is_prompt(self) -> bool:
        started_s = time.monotonic()
        is_full(self._folder, sync=True)
        return time.monotonic() - started_s < _PROMPT_S


def _ask_store(url: str) -> Verdict:
    """Listing the streams takes the lock that each write takes."""
    address = urlsplit(url)
    login = json.dumps({"user": address.username, "pass": address.password, "verbose": False})
    verdict: Verdict = "unknown"
    try:
        with (
            socket.create_connection((address.hostname, address.port or 0), _PROMPT_S) as connection,
            connection.makefile("rb") as replies,
        ):
            replies.readline(_MAX_LINE_BYTES)
            connection.sendall(f"CONNECT {login}\r\nPING\r\n".encode())
            if replies.readline(_MAX_LINE_BYTES) != b"PONG\r\n":
                return "unknown"
            verdict = "fails"
            connection.settimeout(_ANSWER_TIMEOUT_S)
            connection.sendall(b"SUB _INBOX.watch 1\r\nPUB $JS.API.STREAM.LIST _INBOX.watch 0\r\n\r\n")
            while (line := replies.readline(_MAX_LINE_BYTES)).startswith((b"PING", b"INFO")):
                pass
            if not line.startswith(b"MSG"):
                return "unknown"
            return "fails" if b'"error":{' in replies.readline(_MAX_LINE_BYTES) else "works"
    except OSError:
        return verdict
