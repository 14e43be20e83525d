"""A private NATS and RabbitMQ on loopback, with everything that they keep in one folder."""

import contextlib
import os
from pathlib import Path
from typing import Self

from dualplane.cli.local.broker_process import wait_for_space
from dualplane.cli.local.broker_programs import find_nats, find_rabbitmq, install_hint, missing_brokers
from dualplane.cli.local.broker_state import lock_folder, prepare_state
from dualplane.cli.local.nats_server import NatsServer
from dualplane.cli.local.rabbitmq_server import RabbitmqServer, start_bytes
from dualplane.schemas.errors import Unavailable


class Brokers:
    """Both private brokers. `with` starts and stops them. The servers and addresses are known after `reserve`."""

    nats: NatsServer
    rabbitmq: RabbitmqServer

    def __init__(self, dir: Path, *, disposable: bool = False) -> None:
        """A `disposable` RabbitMQ is killed at the end, which saves the seconds that it takes to stop."""
        self._disposable = disposable
        self.dir = dir.absolute()
        self._held: contextlib.ExitStack | None = None

    @property
    def nats_url(self) -> str:
        """The admin's URL. It has every right, so no service gets it."""
        return self.nats.url

    def nats_url_for(self, role: str) -> str:
        return self.nats.url_for(role)

    @property
    def unsynced_nats_store(self) -> Path | None:
        return self.nats.unsynced_store

    @property
    def amqp_url(self) -> str:
        return self.rabbitmq.url

    @property
    def amqp_admin_url(self) -> str:
        """The management API, where the user of `amqp_url` is an administrator."""
        return self.rabbitmq.admin_url

    def reserve(self) -> None:
        """Locks the folder until `stop`, and writes the configuration."""
        if self._held is None:
            try:
                wait_for_space(self.dir, start_bytes(self.dir))
                with contextlib.ExitStack() as held:
                    self._prepare(held)
                    self._held = held.pop_all()
            except OSError as error:
                raise self._cannot_run(error) from error

    def start(self) -> None:
        """Returns once both take clients. On any failure, Ctrl-C included, neither is left running."""
        self.reserve()
        try:
            self.rabbitmq.launch()
            self.nats.start()
            self.rabbitmq.wait_until_ready()
        except BaseException as error:
            self.rabbitmq.kill()  # A node that is still booting would finish that before it stopped.
            self.stop()
            if isinstance(error, OSError):
                raise self._cannot_run(error) from error
            raise

    def stop(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            held.close()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _prepare(self, held: contextlib.ExitStack) -> None:
        nats, rabbitmq = find_nats(), find_rabbitmq()
        if nats is None or rabbitmq is None:
            raise Unavailable(f"cannot find {' or '.join(missing_brokers())}; run: {install_hint()}")
        lock = lock_folder(self.dir)
        held.callback(os.close, lock)
        state = prepare_state(self.dir)
        self.nats = NatsServer(nats, self.dir, state, lock)
        held.callback(self.nats.stop)
        self.rabbitmq = RabbitmqServer(rabbitmq, self.dir, state, lock)
        held.callback(self.rabbitmq.stop)
        if self._disposable:
            held.callback(self.rabbitmq.kill)

    def _cannot_run(self, error: OSError) -> Unavailable:
        return Unavailable(f"cannot run the brokers in {self.dir}: {error.strerror}")
