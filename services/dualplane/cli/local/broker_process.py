"""What the two private brokers have in common."""

import time
from abc import ABC, abstractmethod

from dualplane.cli.local.disk_space import START_BYTES
from dualplane.cli.local.processes import ChildProcess
from dualplane.schemas.errors import Unavailable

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
