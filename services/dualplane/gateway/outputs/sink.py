"""What a webhook and an MQTT broker have in common."""

import asyncio
import socket
import ssl
from typing import Protocol

from dualplane.gateway.outputs.parcels import OutputMessage

CALL_TIMEOUT_S = 10.0
TRIES_IF_BROKEN = 20
"""Or one message that crashes the receiver would block all the later ones."""
_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 30.0


class Undelivered(Exception):
    """Its message has no part of the URL or of the reply, since either may hold a token."""

    def __init__(self, message: str, *, tries: int | None = None, wait_s: float = 0.0) -> None:
        super().__init__(message)
        self.tries = tries
        """How often one parcel may fail like this. None where the parcel cannot be the cause."""
        self.wait_s = wait_s


class Sink(Protocol):
    trouble: str | None
    """What is known to be wrong without sending anything."""

    async def run(self) -> None:
        """Holds the connection until it is cancelled."""

    async def send(self, parcel: OutputMessage) -> None:
        """Returns once the endpoint has taken it, or raises `Undelivered`."""


class ClosedSink:
    """For an output whose address is not known. What it is to send waits, as for an endpoint that is down."""

    def __init__(self, reason: str) -> None:
        self.trouble: str | None = reason
        self._reason = reason

    async def run(self) -> None:
        await asyncio.Event().wait()

    async def send(self, parcel: OutputMessage) -> None:
        raise Undelivered(self._reason)


def pause_s(failures: int, chance: float) -> float:
    """After so many failures in a row. `chance`, from 0 to 1, keeps outputs from retrying in step."""
    return min(_FIRST_PAUSE_S * 2.0 ** min(failures - 1, 16), _LONGEST_PAUSE_S) * (1 + chance) / 2


def describe(error: BaseException) -> str:
    """A network failure in our own words, because a library's may quote the URL."""
    cause: BaseException | None = error
    while cause is not None:
        match cause:
            case ssl.SSLCertVerificationError():
                return "its certificate is not trusted; check the host's name, or set the gateway's DUALPLANE_TLS_CA"
            case ssl.SSLError() if not isinstance(cause, ssl.SSLWantReadError):
                return "TLS failed; check that the port speaks it"
            case socket.gaierror():
                return "its host's name is not known; check the URL"
            case TimeoutError():
                return f"it did not answer within {CALL_TIMEOUT_S:g} s; check that it runs"
            case ConnectionRefusedError():
                return "it refuses connections; check that it runs, and the port"
        cause = cause.__cause__ or cause.__context__
    return "the connection failed; check that it runs, and the URL"
