"""CPU quotas, on cgroup v1 or v2."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from dualplane.cli.local.processes import ChildProcess

_CGROUPS = Path("/sys/fs/cgroup")
_JOIN_THEN_RUN = 'echo $$ >"$0" && exec "$@"'
# The reaper sends SIGTERM once the owner is gone. A group can be removed only when it is empty.
_SWEEP_WHEN_ORPHANED = """
trap : TERM; sleep infinity & wait
for attempt in 1 2 3 4 5; do
    for thread in $(cat "$0/$1"); do echo "$thread" >"$0/../$1"; done
    rmdir "$0" && exit
    sleep 0.2
done
"""


class Quota:
    """Its threads, and those that they start, share it."""

    def __init__(self, group: Path, period_us: int) -> None:
        self._group = group
        self._period_us = period_us

    def limit(self, cores: float | None) -> None:
        quota_us = None if cores is None else round(cores * self._period_us)
        if _is_v2():
            (self._group / "cpu.max").write_text(f"{quota_us or 'max'} {self._period_us}")
        else:
            (self._group / "cpu.cfs_period_us").write_text(str(self._period_us))
            (self._group / "cpu.cfs_quota_us").write_text(str(quota_us or -1))

    def add_thread(self, thread_id: int) -> None:
        (self._group / _members()).write_text(str(thread_id))

    def command(self, *argv: str | Path) -> list[str | Path]:
        """Runs `argv` under the quota. The pid stays the same."""
        return ["/bin/sh", "-c", _JOIN_THEN_RUN, self._group / _members(), *argv]


@contextlib.contextmanager
def cpu_quota(name: str, period_us: int) -> Iterator[Quota]:
    """Without a limit at first. A short period makes a throttled core slow rather than absent."""
    group = _own_group() / f"dualplane-{os.getpid()}-{name}"  # Below ours, so that it only ever tightens a limit.
    argv = ["/bin/sh", "-c", _SWEEP_WHEN_ORPHANED, str(group), _members()]
    sweeper = ChildProcess("sweeper", argv, {"PATH": os.defpath}, Path(os.devnull))
    with contextlib.ExitStack() as stack:
        sweeper.start()
        stack.callback(sweeper.kill)
        group.mkdir()
        stack.callback(_remove, group)
        if _is_v2():
            (group / "cgroup.type").write_text("threaded")
            (group.parent / "cgroup.subtree_control").write_text("+cpu")
        yield Quota(group, period_us)


def _remove(group: Path) -> None:
    for thread_id in (group / _members()).read_text().split():
        with contextlib.suppress(ProcessLookupError):
            (group.parent / _members()).write_text(thread_id)
    group.rmdir()


def _is_v2() -> bool:
    return (_CGROUPS / "cgroup.controllers").exists()


def _members() -> str:
    return "cgroup.threads" if _is_v2() else "tasks"


def _own_group() -> Path:
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = next(path for _, kinds, path in lines if (not kinds if _is_v2() else "cpu" in kinds.split(",")))
    return (_CGROUPS if _is_v2() else _CGROUPS / "cpu") / own.lstrip("/")
