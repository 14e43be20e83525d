"""A process that loads the decoders once and forks a reader for each connection, so that readers share memory.

Each reader has a keep-alive socket that only the service holds open. When that closes, for any reason, the reader
is killed, even if it is stuck. The fork server of `multiprocessing` leaves its children behind when the service dies.
"""

import gc
import os
import selectors
import signal
import socket

from dualplane.media.cameras.reader_process import serve

_REAP_S = 1.0


def main() -> None:
    service = socket.socket(fileno=0)
    readers: dict[int, int] = {}
    killed: set[int] = set()
    gc.freeze()  # Or each reader's collector would touch, and so copy, every shared page.
    with selectors.PollSelector() as selector:
        selector.register(service, selectors.EVENT_READ)
        while True:
            for key, _ in selector.select(_REAP_S if killed else None):
                if key.fd in readers:
                    selector.unregister(key.fd)
                    os.close(key.fd)
                    # A reader is reaped only after this, so its id cannot be another process's yet.
                    os.kill(readers[key.fd], signal.SIGKILL)
                    killed.add(readers.pop(key.fd))
                elif ends := socket.recv_fds(service, 1, 2)[1]:
                    connection, keepalive = ends
                    readers[keepalive] = _fork(connection, [service.fileno(), keepalive, *readers])
                    selector.register(keepalive, selectors.EVENT_READ)
                else:
                    return _end_all({*readers.values(), *killed})
            killed = {pid for pid in killed if not os.waitpid(pid, os.WNOHANG)[0]}


def _fork(connection: int, to_close: list[int]) -> int:
    if (pid := os.fork()) == 0:
        for descriptor in to_close:
            os.close(descriptor)
        serve(socket.socket(fileno=connection))
    os.close(connection)
    return pid


def _end_all(pids: set[int]) -> None:
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    for pid in pids:
        os.waitpid(pid, 0)
    os._exit(0)  # The service is waiting, and there is nothing to clean up.


if __name__ == "__main__":
    main()
