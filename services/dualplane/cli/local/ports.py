"""Free ports on loopback."""

import secrets
import socket

from dualplane.schemas.errors import Unavailable

LOOPBACK = "127.0.0.1"

# Below the range of outgoing connections, so none of those takes the port while its server restarts.
_PORTS = range(20_000, 32_000)
_PORT_ATTEMPTS = 1000
_reservations: list[socket.socket] = []


def port_is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # As servers do: TIME_WAIT is no bar.
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
    return True


def reserve_port(port: int) -> bool:
    """Keeps other dualplane processes from choosing it, until this one ends. False if it is reserved already.

    Seconds pass before a server binds the TCP port that was chosen for it. The same number in UDP is the lock.
    """
    lock = socket.socket(type=socket.SOCK_DGRAM)
    try:
        lock.bind((LOOPBACK, port))
    except OSError:
        lock.close()
        return False
    _reservations.append(lock)
    return True


def free_port() -> int:
    """Reserves a loopback port that no earlier call returned."""
    for _ in range(_PORT_ATTEMPTS):
        port = secrets.choice(_PORTS)
        if port_is_free(port) and reserve_port(port):
            return port
    raise Unavailable(f"found no free port from {_PORTS[0]} to {_PORTS[-1]}; check that {LOOPBACK} is up")
