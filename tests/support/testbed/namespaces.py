"""Network namespaces with no name and no mount. Only a descriptor holds each, so it ends with its owner."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from dualplane.schemas.errors import Unavailable

_CLONE_NEWNET = 0x40000000
_OWN = "/proc/thread-self/ns/net"
_COMMAND_TIMEOUT_S = 30.0
_libc = ctypes.CDLL(None, use_errno=True)


class Namespace:
    def __init__(self) -> None:
        with _coming_back():
            if _libc.unshare(_CLONE_NEWNET):
                cause = os.strerror(ctypes.get_errno())
                raise Unavailable(f"cannot make a network namespace ({cause}); run as root, or with --privileged")
            self._descriptor = os.open(_OWN, os.O_RDONLY)
            with contextlib.suppress(FileNotFoundError):  # Its neighbour discovery would show in the counters.
                Path("/proc/sys/net/ipv6/conf/default/disable_ipv6").write_text("1")

    @property
    def path(self) -> str:
        """By which other programs find it."""
        return f"/proc/{os.getpid()}/fd/{self._descriptor}"

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Moves the calling thread, and so every task of its event loop.

        Sockets, threads and processes stay where they were made, so put `asyncio.run` inside.
        """
        with _coming_back():
            _enter(self._descriptor)
            yield

    def run(self, program: str, *commands: str) -> str:
        """Gives `ip` or `tc` a batch of commands, and returns their output as JSON, with statistics."""
        argv = [find_program(program), "-json", "-statistics", "-batch", "-"]
        with self.entered():
            done = subprocess.run(
                argv, input="\n".join(commands), capture_output=True, text=True, timeout=_COMMAND_TIMEOUT_S
            )
        if done.returncode:
            cause = " ".join(done.stderr.split())
            raise Unavailable(f"{program} failed ({cause}); docs/developers/testbed.md says what the kernel needs")
        return done.stdout

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


def find_program(name: str) -> str:
    found = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
    if found is None:
        raise Unavailable(f"the testbed needs `{name}`; install iproute2 and util-linux")
    return found


@contextlib.contextmanager
def _coming_back() -> Iterator[None]:
    home = os.open(_OWN, os.O_RDONLY)
    try:
        yield
    finally:
        try:
            if not os.path.samestat(os.fstat(home), Path(_OWN).stat()):
                _enter(home)
        finally:
            os.close(home)


def _enter(descriptor: int) -> None:
    if _libc.setns(descriptor, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot enter the network namespace")
