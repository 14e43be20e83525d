"""Child processes that never outlive their parent. Blocking, and safe to call from any thread."""

import atexit
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from dualplane.cli.local import orphan_killer
from dualplane.schemas.errors import DISK_FULL_ERRORS
from dualplane.schemas.limits import KIB, MIB

MAX_LOG_BYTES = 8 * MIB

_LOGS_PER_DISK = 200
"""On a small disk, a log is cut when so many of its size would fill the disk."""
_LOG_TAIL_BYTES = 64 * KIB
_KILL_DEADLINE_S = 10.0
_POLL_S = 0.01
# The child reports to the orphan killer itself, through the pipe that it has as input. If the parent did, it
# could die between starting the child and reporting it.
_REPORT_THEN_RUN = ("/bin/sh", "-c", 'echo "+$$" >&0 && exec "$@" </dev/null')


class _Started(Protocol):
    """One start of a child, such as a `Popen`."""

    pid: int
    returncode: int | None

    def poll(self) -> int | None: ...


class _OrphanKiller:
    """The parent's end of `orphan_killer.py`, which runs for as long as there is a child."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._groups: set[int] = set()
        self._process: subprocess.Popen[bytes] | None = None

    def pipe(self) -> int:
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", orphan_killer.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
            for group in self._groups:
                self._send(f"+{group}")
        assert self._process.stdin is not None
        return self._process.stdin.fileno()

    def remember(self, group: int) -> None:
        self._groups.add(group)

    def forget(self, group: int) -> None:
        self._groups.discard(group)
        self._send(f"-{group}")
        if not self._groups:
            self.close()

    def close(self) -> None:
        """Ends the orphan killer, and with it every child that is left."""
        process, self._process = self._process, None
        if process is not None and process.stdin is not None:
            process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(orphan_killer.GRACE_S + _KILL_DEADLINE_S)

    def _send(self, line: str) -> None:
        if self._process is not None and self._process.stdin is not None:
            with contextlib.suppress(BrokenPipeError):  # The next start replaces one that died.
                os.write(self._process.stdin.fileno(), f"{line}\n".encode())


_killer = _OrphanKiller()
atexit.register(_killer.close)


def orphan_killer_pipe() -> int:
    """A child writes `+PID` to it. It is valid until the last child has ended."""
    return _killer.pipe()


class ChildProcess:
    """A program in a session of its own, so that Ctrl-C reaches only the parent.

    `env` is its whole environment. Output goes to `log`. A program that cannot be run exits with 126 or 127
    and says why there.
    """

    def __init__(
        self,
        name: str,
        argv: Sequence[str | Path],
        env: Mapping[str, str],
        log: Path,
        *,
        cwd: Path | None = None,
        keep_fds: Sequence[int] = (),
    ) -> None:
        self.name = name
        self.log = log.absolute()
        self._argv = [str(argument) for argument in argv]
        self._env = dict(env)
        self._cwd = cwd
        self._keep_fds = tuple(keep_fds)
        self._process: _Started | None = None

    @property
    def pid(self) -> int:
        """The process id of the latest start."""
        if self._process is None:
            raise RuntimeError(f"{self.name} was never started")
        return self._process.pid

    @property
    def running(self) -> bool:
        return self._process is not None and self.poll() is None

    def start(self) -> None:
        """Does nothing while the program runs."""
        with _killer.lock:
            if self.running:
                return
            with os.fdopen(_open_log(self.log), "ab") as log:
                self._process = self._launch(log.fileno())
            _killer.remember(self._process.pid)

    def _launch(self, log: int) -> _Started:
        return subprocess.Popen(
            [*_REPORT_THEN_RUN, self.name, *self._argv],
            stdin=orphan_killer_pipe(),
            stdout=log,
            stderr=log,
            env=self._env,
            cwd=self._cwd,
            pass_fds=self._keep_fds,
            start_new_session=True,
        )

    def poll(self) -> int | None:
        """The exit status, negative for a signal. None while it runs, and before the first start."""
        return None if self._process is None else _poll(self._process)

    def terminate(self) -> None:
        """Asks it to end and does not wait, so that several children can end side by side."""
        with _killer.lock:
            if self.running:
                os.kill(self.pid, signal.SIGTERM)
                orphan_killer.signal_group(self.pid, signal.SIGCONT)  # A stopped process handles no signal.

    def stop(self, grace_s: float = 10.0) -> None:
        """SIGTERM, and SIGKILL for its whole group after `grace_s`."""
        try:
            self.terminate()
            self.wait(grace_s)
        finally:
            self.kill()

    def kill(self) -> None:
        with _killer.lock:
            if self.running:
                orphan_killer.signal_group(self.pid, signal.SIGKILL)
        self.wait(_KILL_DEADLINE_S)

    def last_log_lines(self, n: int) -> list[str]:
        try:
            text = _tail(self.log, _LOG_TAIL_BYTES).decode(errors="replace")
        except FileNotFoundError:
            return []
        lines = [line.rstrip() for line in text.splitlines() if line.strip()]
        return lines[max(0, len(lines) - n) :]

    def wait(self, limit_s: float) -> None:
        """Returns when it has exited, or else after `limit_s`."""
        process, deadline_s = self._process, time.monotonic() + limit_s
        while process is not None and _poll(process) is None and time.monotonic() < deadline_s:
            time.sleep(_POLL_S)


def _poll(process: _Started) -> int | None:
    with _killer.lock:
        if process.returncode is None and process.poll() is not None:
            # Now or never: later the group's number may belong to someone else.
            orphan_killer.signal_group(process.pid, signal.SIGKILL)
            _killer.forget(process.pid)
        return process.returncode


def trim_log(log: Path) -> None:
    """Cuts a long log down to its newer part. In place, since its program appends to the open file."""
    with contextlib.suppress(OSError):
        max_bytes = min(MAX_LOG_BYTES, shutil.disk_usage(log).total // _LOGS_PER_DISK or MAX_LOG_BYTES)
        if log.stat().st_size > max_bytes:
            newer = _tail(log, max_bytes // 2).partition(b"\n")[2]
            with log.open("ab") as file:
                file.truncate(0)
                file.write(newer)


def _open_log(log: Path) -> int:
    """For appending. Where a full disk has no room for the file, the program runs without one."""
    trim_log(log)
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        return os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    except OSError as error:
        if error.errno not in DISK_FULL_ERRORS:
            raise
        return os.open(os.devnull, os.O_WRONLY)


def _tail(path: Path, size_bytes: int) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - size_bytes))
        return file.read(size_bytes)
