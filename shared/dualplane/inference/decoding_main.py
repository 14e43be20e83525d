"""Where a decoding process starts. It makes itself safe to pause before it loads the libraries, which takes long."""

import ctypes
import os
import signal
import sys

_SET_PARENT_DEATH_SIGNAL = 1


def main() -> None:
    if sys.platform == "linux":  # Or, while paused, it would outlive a parent that is killed.
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    for number in (signal.SIGINT, signal.SIGTERM):  # A worker that is told to stop finishes its frames first.
        signal.signal(number, signal.SIG_IGN)
    # Whatever a library prints must not get into the replies.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    replies.write(b"\0")
    replies.flush()
    from dualplane.inference.decoding_process import serve

    serve(replies)


if __name__ == "__main__":
    main()
