"""A process that loads the decoders once and forks a reader for each connection, so that readers share memory.

Each reader comes with a lifeline, a pipe that only the service holds open. When that closes, for whatever
reason, the reader is killed. The standard library's fork server leaves its children behind instead.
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
    with selectors.PollSelector() as watched:
        watched.register(service, selectors.EVENT_READ)
        while True:
            for key, _ in watched.select(_REAP_S if killed else None):
                if key.fd in readers:
                    watched.unregister(key.fd)
                    os.close(key.fd)
                    # A reader is reaped only after this, so its id cannot be another process's yet.
                    os.kill(readers[key.fd], signal.SIGKILL)
                    killed.add(readers.pop(key.fd))
                elif ends := socket.recv_fds(service, 1, 2)[1]:
                    link, lifeline = ends
                    readers[lifeline] = _fork(link, [service.fileno(), lifeline, *readers])
                    watched.register(lifeline, selectors.EVENT_READ)
                else:
                    return _end_all({*readers.values(), *killed})
            killed = {pid for pid in killed if not os.waitpid(pid, os.WNOHANG)[0]}


def _fork(link: int, not_its_own: list[int]) -> int:
    if (pid := os.fork()) == 0:
        for descriptor in not_its_own:
            os.close(descriptor)
        serve(socket.socket(fileno=link))
    os.close(link)
    return pid


def _end_all(pids: set[int]) -> None:
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    for pid in pids:
        os.waitpid(pid, 0)
    os._exit(0)  # The service is waiting, and there is nothing to tidy.


if __name__ == "__main__":
    main()
