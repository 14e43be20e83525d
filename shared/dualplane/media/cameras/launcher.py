"""Starts and kills the processes that read cameras."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator

from dualplane.media.cameras.messages import (
    LENGTH_BYTES,
    ReaderConfig,
    ReaderFailure,
    ReaderFrame,
    ReaderHeartbeat,
    length_prefixed,
)
from dualplane.schemas.codec import decode

_STOP_S = 2.0
# Threads would not survive the fork. The allocator's arenas would only waste memory.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}


class ReaderConnection:
    def __init__(self, incoming: asyncio.StreamReader) -> None:
        self._incoming = incoming
        self._length: int | None = None

    async def receive(self) -> ReaderHeartbeat | ReaderFailure:
        """Loses nothing when it is cancelled. Raises `EOFError` or `OSError` if the reader has died."""
        if self._length is None:
            self._length = int.from_bytes(await self._incoming.readexactly(LENGTH_BYTES))
        data, self._length = await self._incoming.readexactly(self._length), None
        message = decode(data, ReaderFrame, ReaderHeartbeat, ReaderFailure)
        assert isinstance(message, ReaderHeartbeat | ReaderFailure)
        return message


class ReaderLauncher:
    """Costs nothing until the first camera is read."""

    def __init__(self) -> None:
        self._nursery: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    @contextlib.asynccontextmanager
    async def reading(self, order: ReaderConfig) -> AsyncIterator[ReaderConnection]:
        """Leaving kills the reader. The order, with its password, goes through a socket."""
        with contextlib.ExitStack() as stack:
            with contextlib.ExitStack() as theirs:
                link, their_link = socket.socketpair()
                stack.enter_context(link)
                theirs.enter_context(their_link)
                their_lifeline, lifeline = os.pipe()
                stack.callback(os.close, lifeline)
                theirs.callback(os.close, their_lifeline)
                socket.send_fds(self._control(), [b"r"], [their_link.fileno(), their_lifeline])
            incoming, outgoing = await asyncio.open_unix_connection(sock=link.dup())
            stack.callback(outgoing.transport.abort)
            outgoing.write(length_prefixed(order))
            yield ReaderConnection(incoming)

    def close(self) -> None:
        if self._nursery is None:
            return
        (process, control), self._nursery = self._nursery, None
        control.close()
        try:
            process.wait(_STOP_S)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()

    def _control(self) -> socket.socket:
        if self._nursery is None or self._nursery[0].poll() is not None:
            self.close()
            control, theirs = socket.socketpair()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "dualplane.media.cameras.forkserver"],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    env=os.environ | _ENVIRONMENT,
                    start_new_session=True,  # Ctrl-C is for the service, which then ends its readers.
                )
            control.setblocking(False)
            self._nursery = (process, control)
        return self._nursery[1]
