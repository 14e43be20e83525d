"""Ends a parent's children once the parent is gone, however it went.

Runs as a script, on the standard library alone. Its input has `+GROUP` and `-GROUP` lines, and the
kernel closes that pipe even when the parent dies by SIGKILL.
"""

import os
import signal
import sys
import time

GRACE_S = 5.0
_POLL_S = 0.05


def signal_group(group: int, number: int) -> bool:
    """Whether anyone was left to signal."""
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):  # macOS refuses a group that has only zombies.
        return False
    return True


def main() -> None:
    groups: set[int] = set()
    for line in sys.stdin:
        if line.startswith("+"):
            groups.add(int(line[1:]))
        else:
            groups.discard(int(line[1:]))
    for group in groups:
        signal_group(group, signal.SIGTERM)
        signal_group(group, signal.SIGCONT)
    deadline_s = time.monotonic() + GRACE_S
    while groups and time.monotonic() < deadline_s:
        time.sleep(_POLL_S)
        groups = {group for group in groups if signal_group(group, 0)}
    for group in groups:
        signal_group(group, signal.SIGKILL)


if __name__ == "__main__":
    main()
