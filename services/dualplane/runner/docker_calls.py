"""Keeps the Docker SDK, which blocks, off the event loop."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, Callable
from typing import Any, TypeVar

import anyio.to_thread
from docker.errors import APIError, DockerException
from urllib3.exceptions import HTTPError

from dualplane.schemas.errors import Unavailable
from dualplane.schemas.limits import MIB

T = TypeVar("T")

CALL_TIMEOUT_S = 60

_FAILURES = (DockerException, HTTPError, OSError)
_GATHER_S = 0.25
_MOST_CHARACTERS = 300


class Rejection(Unavailable):
    """Docker answered with an error. Only the caller knows whether that is final."""

    def __init__(self, status: int | None, explanation: object) -> None:
        self.status = status
        self.explanation = "".join(filter(str.isprintable, " ".join(str(explanation).split())))[:_MOST_CHARACTERS]
        super().__init__(f"Docker answers {self.explanation!r}; see its log")


async def call(work: Callable[[], T], timeout_s: float = CALL_TIMEOUT_S) -> T:
    try:
        async with asyncio.timeout(timeout_s):
            # AnyIO's threads, unlike asyncio's, do not hold up the end of the process.
            return await anyio.to_thread.run_sync(work, abandon_on_cancel=True)
    except APIError as error:
        raise Rejection(error.status_code, error.explanation) from None
    except _FAILURES as error:
        raise _unreachable(error) from None


async def gathered(stream: Any) -> AsyncGenerator[bytes, None]:
    """Docker gives a line at a time, and a job may be silent for days, so each stream has a thread of its own."""
    buffer, changed, closed = bytearray(), threading.Condition(), threading.Event()
    failures: list[Exception] = []

    def read() -> None:
        try:
            for line in stream:
                with changed:
                    changed.wait_for(lambda: len(buffer) < MIB or closed.is_set())
                    if closed.is_set():
                        return
                    buffer.extend(line)
        except _FAILURES as error:
            failures.append(error)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    try:
        pause_s = _GATHER_S / 16
        while reader.is_alive() or buffer:
            if len(buffer) < MIB:
                await asyncio.sleep(pause_s := min(2 * pause_s, _GATHER_S))
            with changed:
                piece = bytes(buffer[:MIB])
                del buffer[:MIB]
                changed.notify()
            if len(piece) == MIB:
                pause_s = _GATHER_S / 16
            if piece:
                yield piece
        if failures:
            raise _unreachable(failures[0])
    finally:
        with changed:
            closed.set()
            changed.notify()
        with contextlib.suppress(*_FAILURES):
            stream.close()


def _unreachable(error: BaseException) -> Unavailable:
    while inner := error.__cause__ or error.__context__:
        error = inner
    cause = (error.strerror if isinstance(error, OSError) else None) or str(error) or "no answer"
    return Unavailable(f"cannot reach Docker ({cause}); check that it runs, its socket and DOCKER_HOST")
