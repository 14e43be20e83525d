"""The small container that pauses or kills a job when its lease runs out, even if the runner or Docker is dead.

It is the first process of the job's PID namespace. So it can signal the job and nothing else, the kernel kills the job
when it exits, and without it the job cannot start. It needs nothing of the job's image.
"""

import hashlib
import io
import os
import re
import shutil
import subprocess
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dualplane.runner.engine import Deadlines, GuardState
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.limits import MIB

REPOSITORY = "dualplane-guard"
ENDINGS: Mapping[int, GuardState] = {3: "expired", 4: "terminated"}

_LDD_TIMEOUT_S = 30

# Its clock is the box's uptime, which nobody sets and which counts a suspend. It prints that for the runner, whose
# deadlines are therefore fixed times: one that arrives late adds nothing.
_SCRIPT = """
[ $$ = 1 ] || exit 1
trap 'exit 4' TERM
exec 2>/dev/null
while read -r uptime rest </proc/uptime; do
    now=${uptime%.*}
    if read -r new_pause_at new_kill_at may_resume </deadlines; then
        : "${pause_at:=$new_pause_at}"
        [ "$may_resume" = 1 ] || [ "$now" -lt "$pause_at" ] || exit 3
        [ "$new_pause_at" -le "$pause_at" ] || pause_at=$new_pause_at
        kill_at=$new_kill_at
    fi
    [ "$now" -lt "${kill_at:=$((now + 60))}" ] || exit 3
    if [ "$pause_at" ] && [ "$now" -ge "$pause_at" ]; then
        kill -STOP -1
        is_paused=1
    elif [ "$is_paused" ]; then
        kill -CONT -1
        is_paused=
    fi
    echo "$now"
    sleep 1 &
    wait $!
done
"""


class GuardImage(NamedTuple):
    """The guard's image, as an archive to import."""

    tag: str
    archive: bytes

    @property
    def name(self) -> str:
        return f"{REPOSITORY}:{self.tag}"


def make_guard_image() -> GuardImage:
    """From the runner's own `sh` and `sleep`, so that nothing has to be pulled. It blocks."""
    ldd, files = _program("ldd"), {f"bin/{name}": _program(name) for name in ("sh", "sleep")}
    listing = subprocess.run([ldd, *files.values()], capture_output=True, text=True, timeout=_LDD_TIMEOUT_S).stdout
    files |= {library: f"/{library}" for library in re.findall(r"/(\S+) \(0x", listing)}
    archive = _archive({name: Path(source).read_bytes() for name, source in files.items()})
    return GuardImage(hashlib.sha256(archive).hexdigest()[:12], archive)


def guard_config(image: GuardImage, labels: Mapping[str, str]) -> dict[str, Any]:
    return {
        "Image": image.name,
        "Cmd": ["/bin/sh", "-c", _SCRIPT],
        "User": "0:0",  # Not the job's, which could otherwise signal or trace it.
        "Labels": labels,
        "StopSignal": "SIGKILL",
        # Not read-only, or Docker would not write the deadlines.
        "HostConfig": {
            "Init": False,
            "CapDrop": ["ALL"],
            "CapAdd": ["KILL"],
            "SecurityOpt": ["no-new-privileges:true"],
            "NetworkMode": "none",
            "Memory": 32 * MIB,
            "LogConfig": {"Type": "json-file", "Config": {"max-size": "256k", "max-file": "2"}},
        },
    }


def deadlines_archive(uptime_s: int, deadlines: Deadlines) -> bytes:
    """To unpack at the top of the guard's files."""
    pause_at, kill_at = uptime_s + deadlines.pause_in_s, uptime_s + deadlines.kill_in_s
    return _archive({"deadlines": b"%d %d %d\n" % (pause_at, kill_at, deadlines.may_resume)})


def _program(name: str) -> str:
    if path := shutil.which(name, path=os.defpath):
        return path
    raise InvalidInput(f"the runner needs Linux's {name} in /bin or /usr/bin; install it, or run the runner in compose")


def _archive(files: Mapping[str, bytes]) -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, content in sorted(files.items()):
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            tar.addfile(entry, io.BytesIO(content))
    return archive.getvalue()
