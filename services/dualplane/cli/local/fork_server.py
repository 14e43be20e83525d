"""A process that imports every service once, and forks them for `up`. They then start at once, and share memory.

It is given no credentials, and never reads a service's: each fork reads its own after it has been made.
`ForkServer` in `forks.py` is the other end.
"""

import contextlib
import gc
import importlib
import json
import os
import socket
import struct
import sys
from pathlib import Path

NUMBER = struct.Struct("i")
FORK = 0
"""As a request. Any other number is the id of a fork, and asks for its exit status."""
RUNNING = 256

# None of these may start a thread, touch a GPU, or read a DUALPLANE_ variable.
PRELOADED = (
    "uvloop",
    "httpcore",
    "dualplane.cli.main",
    "dualplane.cli.commands.serve",
    "dualplane.cli.assembly",
    "dualplane.runtime.data.rabbit.plane",
    "dualplane.runtime.data.rabbit.topology",
    "uvicorn.protocols.websockets.websockets_sansio_impl",
    *(f"dualplane.{role}.service" for role in ("gateway", "scheduler", "migrator", "predictor", "ingest", "outputs")),
    "dualplane.worker.service",
    "dualplane.history.service",  # Which leaves SQLAlchemy to its own process.
)


def preload() -> None:
    # As `cli.main` and `serve` do before their imports.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    for name in PRELOADED:
        with contextlib.suppress(ImportError):  # The service that needs it says what to install.
            importlib.import_module(name)
    gc.collect()
    gc.freeze()  # Or each fork's collector would touch, and so copy, every shared page.


def answer_requests(parent: socket.socket) -> list[int]:
    """Returns only in a fork, with the descriptors that were sent for it."""
    while True:
        request, descriptors, _, _ = socket.recv_fds(parent, NUMBER.size, 3)
        if not request:
            os._exit(0)
        if (pid := NUMBER.unpack(request)[0]) != FORK:
            # Only when asked, so that the id is nobody else's for as long as the parent may signal it.
            ended, status = os.waitpid(pid, os.WNOHANG)
            parent.send(NUMBER.pack(os.waitstatus_to_exitcode(status) if ended else RUNNING))
        elif os.fork() == 0:
            return descriptors
        for descriptor in descriptors:
            os.close(descriptor)


def become_service(lifeline: int, log: int, orphan_killer: int) -> None:
    """The lifeline stays open until the process ends, which is how the parent learns of that."""
    os.setsid()
    os.write(orphan_killer, f"+{os.getpid()}\n".encode())
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    os.close(orphan_killer)
    os.set_inheritable(lifeline, False)
    with open(lifeline, "rb", closefd=False) as requests:
        name, words, variables = json.loads(requests.readline())
    os.write(lifeline, NUMBER.pack(os.getpid()))
    os.environ.update(variables)
    sys.argv[1:] = words
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text(name)  # What `ps` and `top` show.


def main() -> None:
    preload()
    with socket.socket(fileno=int(sys.argv[1])) as parent:
        descriptors = answer_requests(parent)
    become_service(*descriptors)
    importlib.import_module("dualplane.cli.__main__").run()


if __name__ == "__main__":
    main()
