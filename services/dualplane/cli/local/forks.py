"""Services that start as forks of `fork_server.py`, and otherwise are like any child process. Linux only."""

import contextlib
import json
import select
import socket
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from dualplane.cli.local import fork_server
from dualplane.cli.local.fork_server import FORK, NUMBER, RUNNING
from dualplane.cli.local.processes import ChildProcess, orphan_killer_pipe
from dualplane.schemas.errors import Unavailable

_FORK_TIMEOUT_S = 90.0
"""The first fork waits for the imports."""
_ANSWER_TIMEOUT_S = 10.0
_UNKNOWN_STATUS = 1


class _Fork:
    """One start of a service. It runs on if its fork server dies, but its exit status is then lost."""

    def __init__(self, pid: int, lifeline: socket.socket, server: socket.socket) -> None:
        self.pid = pid
        self.returncode: int | None = None
        self._lifeline = lifeline
        self._server = server
        self._ending = select.poll()
        self._ending.register(lifeline, select.POLLIN)

    def poll(self) -> int | None:
        if self.returncode is None and self._ending.poll(0) and (status := self._ask_status()) != RUNNING:
            self.returncode = status
            self._lifeline.close()
        return self.returncode

    def _ask_status(self) -> int:
        with contextlib.suppress(OSError):
            self._server.send(NUMBER.pack(self.pid))
            if answer := self._server.recv(NUMBER.size):
                return int(NUMBER.unpack(answer)[0])
        self._server.close()  # A late answer would be taken for the next one.
        return _UNKNOWN_STATUS


class ForkServer:
    """Runs `fork_server.py`, and starts it again if a fork is wanted after it has died."""

    def __init__(self, environment: Mapping[str, str], log: Path) -> None:
        """Every fork gets `environment`, so it must hold no credentials."""
        self._environment = environment
        self._log = log
        self._process: ChildProcess | None = None
        self._socket = socket.socket(socket.AF_UNIX)

    def start(self) -> None:
        """Does not wait for the imports, and does nothing while it runs."""
        if self._process and self._process.running and self._socket.fileno() >= 0:
            return
        self.stop()
        self._socket, its_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.settimeout(_ANSWER_TIMEOUT_S)
        with its_end:
            # -P keeps the working directory, and whatever modules lie there, off the path.
            argv = [sys.executable, "-P", "-m", fork_server.__name__, str(its_end.fileno())]
            self._process = ChildProcess("fork-server", argv, self._environment, self._log, keep_fds=[its_end.fileno()])
            self._process.start()

    def stop(self) -> None:
        self._socket.close()
        if self._process:
            self._process.kill()

    def fork(self, name: str, words: Sequence[str], variables: Mapping[str, str], log: int) -> _Fork:
        self.start()
        lifeline, its_end = socket.socketpair()
        lifeline.settimeout(_FORK_TIMEOUT_S)
        with contextlib.ExitStack() as on_failure, contextlib.suppress(OSError):
            on_failure.callback(lifeline.close)
            with its_end:
                socket.send_fds(self._socket, [NUMBER.pack(FORK)], [its_end.fileno(), log, orphan_killer_pipe()])
            lifeline.sendall(json.dumps([name, words, variables]).encode() + b"\n")
            if answer := lifeline.recv(NUMBER.size):
                on_failure.pop_all()
                return _Fork(NUMBER.unpack(answer)[0], lifeline, self._socket)
        self.stop()
        raise Unavailable(f"cannot fork {name}; see {self._log}")


class ForkedService(ChildProcess):
    """Runs `dualplane WORDS`, with the fork server's environment and these variables."""

    def __init__(
        self, server: ForkServer, name: str, words: Sequence[str], variables: Mapping[str, str], log: Path
    ) -> None:
        super().__init__(name, words, variables, log)
        self._server = server

    def _launch(self, log: int) -> _Fork:
        return self._server.fork(self.name, self._argv, self._env, log)
