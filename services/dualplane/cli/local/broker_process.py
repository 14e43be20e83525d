"""What the two private brokers have in common: how they start and stop, and the disk space that they need."""

import math
import os
import tempfile
import time
from abc import ABC, abstractmethod
from pathlib import Path

from dualplane.cli.local.processes import ChildProcess
from dualplane.cli.terminal import say
from dualplane.runtime.files.disks import measure
from dualplane.schemas.errors import DISK_FULL_ERRORS, Unavailable
from dualplane.schemas.limits import KIB, MIB

START_BYTES = 4 * MIB
"""What a broker writes as it starts, with a margin."""

_PROBE_BYTES = 16 * KIB
_SPACE_WAIT_S = 60.0
_SPACE_POLL_S = 0.25

PROBE_TIMEOUT_S = 2.0

_START_DEADLINE_S = 120.0  # RabbitMQ reads its queues back first, maybe from a slow disk.
_STOP_GRACE_S = 20.0
_POLL_S = 0.05


class BrokerProcess(ABC):
    """A broker that can be stopped or killed, and started again on the same ports and data."""

    def __init__(self, child: ChildProcess) -> None:
        self._child = child
        self.name = child.name
        self.log = child.log

    @property
    def pid(self) -> int:
        return self._child.pid

    def poll(self) -> int | None:
        return self._child.poll()

    def start_bytes(self) -> int:
        """The free space that its disk must have before it is started."""
        return START_BYTES

    def start(self) -> None:
        """Returns once the server takes clients."""
        try:
            self.launch()
            self.wait_until_ready()
        except BaseException:
            self.kill()
            raise

    def launch(self) -> None:
        """The half of `start` that does not wait for the server."""
        self._child.start()

    def wait_until_ready(self) -> None:
        deadline_s = time.monotonic() + _START_DEADLINE_S
        while (status := self.poll()) is None:
            if self._is_ready():
                return
            if time.monotonic() > deadline_s:
                raise Unavailable(f"{self.name} was not ready in {_START_DEADLINE_S:.0f} s; see {self.log}")
            time.sleep(_POLL_S)
        raise Unavailable(f"{self.name} exited with status {status} while starting; see {self.log}")

    def stop(self) -> None:
        self._child.stop(_STOP_GRACE_S)

    def kill(self) -> None:
        self._child.kill()

    @abstractmethod
    def _is_ready(self) -> bool:
        """Whether it accepts our password, which also tells it from another server on the same port."""


def is_full(folder: Path, *, sync: bool = False) -> bool:
    """Finds out by writing a small file."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(b"\x01" * _PROBE_BYTES)
            file.flush()
            if sync:
                os.fsync(file.fileno())
    except OSError as error:
        return error.errno in DISK_FULL_ERRORS
    return False


def lack_of_space(folder: Path, needed_bytes: int) -> str | None:
    """Says what is lacking, or returns None if there is enough."""
    if (disk := measure(folder)).free_bytes >= needed_bytes or not disk.total_bytes:
        return None
    free_mib, needed_mib = disk.free_bytes // MIB, math.ceil(needed_bytes / MIB)
    return f"the disk of {folder} is full, with {free_mib} MiB free of the {needed_mib} MiB that a start needs"


def wait_for_space(folder: Path, needed_bytes: int) -> None:
    """A broker that starts on a full disk can damage its files."""
    if lack := lack_of_space(folder, needed_bytes):
        say(f"{lack}; waiting {_SPACE_WAIT_S:g} s for room")
    deadline_s = time.monotonic() + _SPACE_WAIT_S
    while lack := lack_of_space(folder, needed_bytes):
        if time.monotonic() > deadline_s:
            raise Unavailable(f"{lack}; make room on it, or choose another with --dir")
        time.sleep(_SPACE_POLL_S)
