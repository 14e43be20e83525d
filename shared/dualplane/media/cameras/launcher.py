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
    """The service's end of the socket to one reader process."""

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
    """Starts reader processes through a fork server, which itself starts only with the first camera."""

    def __init__(self) -> None:
        self._forkserver: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    @contextlib.asynccontextmanager
    async def connect(self, config: ReaderConfig) -> AsyncIterator[ReaderConnection]:
        """Leaving kills the reader. The config, with its password, goes through a socket."""
        with contextlib.ExitStack() as stack:
            with contextlib.ExitStack() as theirs:
                ours, their_socket = socket.socketpair()
                stack.enter_context(ours)
                theirs.enter_context(their_socket)
                their_keepalive, keepalive = os.pipe()
                stack.callback(os.close, keepalive)
                theirs.callback(os.close, their_keepalive)
                socket.send_fds(self._control(), [b"r"], [their_socket.fileno(), their_keepalive])
            incoming, outgoing = await asyncio.open_unix_connection(sock=ours.dup())
            stack.callback(outgoing.transport.abort)
            outgoing.write(length_prefixed(config))
            yield ReaderConnection(incoming)

    def close(self) -> None:
        if self._forkserver is None:
            return
        (process, control), self._forkserver = self._forkserver, None
        control.close()
        try:
            process.wait(_STOP_S)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()

    def _control(self) -> socket.socket:
        if self._forkserver is None or self._forkserver[0].poll() is not None:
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
            self._forkserver = (process, control)
        return self._forkserver[1]
