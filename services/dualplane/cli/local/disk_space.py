"""Whether the state folder's disk has enough free space for the brokers."""

import math
import os
import tempfile
import time
from pathlib import Path

from dualplane.cli.terminal import say
from dualplane.runtime.files.disks import measure
from dualplane.schemas.errors import DISK_FULL_ERRORS, Unavailable
from dualplane.schemas.limits import KIB, MIB

START_BYTES = 4 * MIB
"""What a broker writes as it starts, with a margin."""

_PROBE_BYTES = 16 * KIB
_WAIT_S = 60.0
_POLL_S = 0.25


def is_full(folder: Path, *, sync: bool = False) -> bool:
    """Finds out by writing a small file."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(b"\x01" * _PROBE_BYTES)
            file.flush()
            if sync:
                os.fsync(file.fileno())
    except OSError as error:
        return error.errno in DISK_FULL_ERRORS
    return False


def lack_of_space(folder: Path, needed_bytes: int) -> str | None:
    """Says what is lacking, or returns None if there is enough."""
    if (disk := measure(folder)).free_bytes >= needed_bytes or not disk.total_bytes:
        return None
    free_mib, needed_mib = disk.free_bytes // MIB, math.ceil(needed_bytes / MIB)
    return f"the disk of {folder} is full, with {free_mib} MiB free of the {needed_mib} MiB that a start needs"


def wait_for_space(folder: Path, needed_bytes: int) -> None:
    """A broker that starts on a full disk can damage its files."""
    if lack := lack_of_space(folder, needed_bytes):
        say(f"{lack}; waiting {_WAIT_S:g} s for room")
    deadline_s = time.monotonic() + _WAIT_S
    while lack := lack_of_space(folder, needed_bytes):
        if time.monotonic() > deadline_s:
            raise Unavailable(f"{lack}; make room on it, or choose another with --dir")
        time.sleep(_POLL_S)
