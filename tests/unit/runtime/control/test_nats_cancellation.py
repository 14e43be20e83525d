"""On Python 3.11, the NATS client loses a cancellation that arrives together with what it was waiting for."""

import asyncio
import contextlib

import pytest
from nats.aio.transport import TcpTransport

from dualplane.runtime.control.nats import plane
from dualplane.runtime.control.nats.plane import NatsControlPlane
from dualplane.schemas.errors import Unavailable


async def test_connecting_gives_up_although_its_deadline_fell_on_a_failed_attempt(monkeypatch):
    attempts = 0

    async def fail_at_the_deadline(*_, **__):
        nonlocal attempts
        attempts += 1
        if attempts > 1:
            raise asyncio.CancelledError("it went on trying")
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        raise ConnectionRefusedError

    monkeypatch.setattr(TcpTransport, "connect", fail_at_the_deadline)
    monkeypatch.setattr(plane, "_CONNECT_TIMEOUT_S", 0.05)
    with pytest.raises(Unavailable, match="cannot reach NATS"):
        await NatsControlPlane("nats://127.0.0.1:1").connect()
    assert attempts == 1
