"""Rewrites large models in a child process.

Protobuf holds the GIL while it reads, copies or writes a whole model. That stops a worker's heartbeats: with DETR, for
longer than the silence after which the worker is taken for dead.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import IO

from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.limits import MIB
from dualplane.vision.errors import ModelError

LARGE_BYTES = 4 * MIB
"""A smaller model holds the GIL for a few hundredths of a second, and is done before a process would have started."""
_DEADLINE_S = 300


def rewritten(rewrite: Callable[[], bytes], model_bytes: int) -> bytes:
    """Returns or raises what `rewrite` does, which must be fit for pickle."""
    if model_bytes < LARGE_BYTES:
        return rewrite()
    try:
        # Not pipes, which would need the GIL again for each few kilobytes.
        with _scratch_file() as request, _scratch_file() as reply:
            pickle.dump(rewrite, request)
            request.seek(0)
            command = [sys.executable, "-P", "-m", __name__]
            subprocess.run(
                command, stdin=request, stdout=reply, stderr=subprocess.PIPE, timeout=_DEADLINE_S, check=True
            )
            reply.seek(0)
            answer: bytes | DualplaneError = pickle.load(reply)
    except subprocess.TimeoutExpired:
        raise ModelError(f"preparing the model for a GPU took over {_DEADLINE_S} s; use a smaller one") from None
    except subprocess.CalledProcessError as error:
        cause = error.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {error.returncode}"
        raise ModelError(
            f"preparing the model for a GPU crashed ({cause}); check that there is memory to spare"
        ) from None
    except OSError as error:
        raise Unavailable(f"cannot prepare the model for a GPU ({error.strerror}); check the memory") from None
    if isinstance(answer, DualplaneError):
        raise answer
    return answer


def _scratch_file() -> IO[bytes]:
    """In memory, since a container's temporary folder may be small."""
    return os.fdopen(os.memfd_create("model"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


def _main() -> None:
    # Whatever a library prints must not get into the answer.
    reply = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    answer: bytes | DualplaneError
    try:
        answer = pickle.load(sys.stdin.buffer)()
    except DualplaneError as error:
        answer = error
    with reply:
        pickle.dump(answer, reply)


if __name__ == "__main__":
    _main()
