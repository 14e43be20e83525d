"""Restarts the processes of `dualplane up` that die or break, and keeps their logs short."""

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator

from dualplane.cli.local.broker_process import BrokerProcess, lack_of_space
from dualplane.cli.local.brokers import Brokers
from dualplane.cli.local.nats_server import NatsWatch
from dualplane.cli.local.processes import ChildProcess, trim_log
from dualplane.cli.terminal import say
from dualplane.schemas.errors import DualplaneError

_POLL_S = 0.25
_FIRST_PAUSE_S = 0.1
_MAX_PAUSE_S = 5.0
_STABLE_AFTER_S = 30.0
_STOP_GRACE_S = 20.0


@contextlib.contextmanager
def supervising(services: Iterable[ChildProcess], brokers: Brokers) -> Iterator[None]:
    stop = threading.Event()
    watched: list[tuple[ChildProcess | BrokerProcess, NatsWatch | None]] = [
        *((service, None) for service in services),
        (brokers.rabbitmq, None),
        (brokers.nats, NatsWatch(brokers.nats_url, brokers.dir / "nats")),
    ]
    threads = [threading.Thread(target=_keep_alive, args=(*each, stop), daemon=True) for each in watched]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join(_STOP_GRACE_S)


def _keep_alive(process: ChildProcess | BrokerProcess, watch: NatsWatch | None, stop: threading.Event) -> None:
    pause_s, started_s = 0.0, time.monotonic()
    while not stop.wait(_POLL_S):
        trim_log(process.log)
        if not (fault := _exit_reason(process) or (watch and watch.fault())):
            continue
        if time.monotonic() - started_s > _STABLE_AFTER_S:
            pause_s = 0.0
        if lack := _lack_of_space(process):
            _say_if_possible(f"{process.name} {fault}, and will be restarted once there is room: {lack}")
        else:
            _say_if_possible(f"{process.name} {fault}, and is being restarted; see {process.log}")
        stop.wait(pause_s)
        while _lack_of_space(process) and not stop.wait(_POLL_S):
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
