"""A NATS server of a test's own."""

import contextlib
import os

from dualplane.cli.local.broker_programs import find_nats
from dualplane.cli.local.broker_state import lock_folder, prepare_state
from dualplane.cli.local.nats_server import NatsServer


@contextlib.contextmanager
def private_nats(folder):
    """As `up` runs it, without RabbitMQ."""
    lock = lock_folder(folder)
    try:
        server = NatsServer(find_nats(), folder, prepare_state(folder), lock)
        server.start()
        try:
            yield server
        finally:
            server.stop()
    finally:
        os.close(lock)
