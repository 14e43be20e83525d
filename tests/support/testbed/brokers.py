"""The private brokers, on their usual ports and on every address of one host."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from dualplane.cli.local.brokers import Brokers
from dualplane.cli.local.ports import LOOPBACK
from dualplane.runtime.files.writing import write_private
from tests.support.testbed.network import Host
from tests.support.testbed.ports import AMQP_PORT, NATS_PORT


@contextlib.contextmanager
def brokers_on(host: Host, folder: Path) -> Iterator[Brokers]:
    """Both answer on every network, so that the counters show which one a client chose.

    Restart them only inside `host.entered()`, or they would listen on the machine's own addresses.
    """
    write_private(folder / "brokers.json", json.dumps({"ports": {"nats": NATS_PORT, "amqp": AMQP_PORT}}))
    brokers = Brokers(folder, disposable=True)
    try:
        with host.entered():
            brokers.reserve()
            for file, port in (("nats/nats.conf", NATS_PORT), ("rabbitmq/rabbitmq.conf", AMQP_PORT)):
                text = (folder / file).read_text()
                write_private(folder / file, text.replace(f"{LOOPBACK}:{port}", f"0.0.0.0:{port}"))
            brokers.start()
        yield brokers
    finally:
        brokers.stop()
