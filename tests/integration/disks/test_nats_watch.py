import contextlib
import itertools
import os
import signal

import pytest

from dualplane.cli.local import nats_server
from dualplane.cli.local.brokers import Brokers
from dualplane.cli.local.nats_server import NatsWatch
from dualplane.runtime.control.nats import plane
from dualplane.runtime.control.nats.plane import NatsControlPlane
from dualplane.schemas.errors import Unavailable

pytestmark = pytest.mark.brokers


@pytest.fixture
def nats(disk):
    brokers = Brokers(disk.path / "brokers")
    brokers.reserve()
    brokers.nats.start()
    yield brokers.nats
    brokers.nats.kill()
    brokers.stop()


@pytest.fixture
def watch(disk, nats, monkeypatch):
    monkeypatch.setattr(nats_server, "_ASK_EVERY_S", 0)
    return NatsWatch(nats.url, disk.path / "brokers" / "nats")


@contextlib.asynccontextmanager
async def connected(nats):
    async with contextlib.AsyncExitStack() as stack:
        control = NatsControlPlane(nats.url)
        stack.push_async_callback(control.close)
        await control.connect()
        yield control


def test_a_server_that_works_or_is_frozen_has_no_fault(nats, watch, monkeypatch):
    assert [watch.fault() for _ in range(4)] == [None] * 4
    monkeypatch.setattr(nats_server, "_PROMPT_S", 0.05)
    os.kill(nats.pid, signal.SIGSTOP)
    assert [watch.fault() for _ in range(4)] == [None] * 4


async def test_a_store_that_broke_between_two_looks_is_found_and_keeps_what_it_acknowledged(
    disk, nats, watch, monkeypatch
):
    written = {}
    async with connected(nats) as control:
        await control.write("first", b"1", None)
        monkeypatch.setattr(plane, "_CALL_TIMEOUT_S", 0.5)
        with disk.full(), contextlib.suppress(Unavailable):
            for key in map(str, itertools.count()):  # The last one is torn.
                await control.write(key, value := os.urandom(1500), None)
                written[key] = value
        monkeypatch.setattr(nats_server, "_ANSWER_TIMEOUT_S", 0.2)
        if any(watch.fault() for _ in range(10)):  # Not every version of NATS breaks.
            nats.kill()
            nats.start()
    monkeypatch.undo()
    async with connected(nats) as control:
        await control.write("after", b"2", None)
        stored = {entry.key: entry.value for entry in (await control.changes(0)).entries}
    assert stored.items() >= {"first": b"1", **written, "after": b"2"}.items()
