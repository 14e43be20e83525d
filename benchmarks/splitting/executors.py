"""Real devices of unequal speed: threads on a core each, which the kernel holds to a CPU quota."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dualplane.vision.devices import Device

_CGROUPS = Path("/sys/fs/cgroup")
_PERIOD_US = 6000  # Short, so that a throttled core is slow rather than absent.


class Executor:
    def __init__(self, name: str, device: Device) -> None:
        self.name = name
        self.device = device
        self.share = 1.0
        self.thread = ThreadPoolExecutor(1, thread_name_prefix=name)
        self._group: Path | None = None

    def confine(self, core: int, group: Path) -> None:
        thread_id = self.thread.submit(threading.get_native_id).result()
        os.sched_setaffinity(thread_id, {core})
        (group / ("cgroup.threads" if _is_v2() else "tasks")).write_text(str(thread_id))
        self._group = group

    def throttle(self, share: float) -> None:
        """To this share of its core."""
        assert self._group
        self.share, quota_us = share, round(share * _PERIOD_US)
        if _is_v2():
            (self._group / "cpu.max").write_text(f"{quota_us if share < 1 else 'max'} {_PERIOD_US}")
        else:
            (self._group / "cpu.cfs_period_us").write_text(str(_PERIOD_US))
            (self._group / "cpu.cfs_quota_us").write_text(str(quota_us if share < 1 else -1))


@contextlib.contextmanager
def executors(devices: dict[str, Device]) -> Iterator[list[Executor]]:
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < len(devices):
        sys.exit(f"this benchmark needs {len(devices)} cores")
    with contextlib.ExitStack() as stack:
        made = [Executor(name, device) for name, device in devices.items()]
        for executor, core in zip(made, cores, strict=False):
            try:
                group = stack.enter_context(_thread_group(f"dualplane-{os.getpid()}-{executor.name}"))
                stack.callback(_leave, group, executor)
                executor.confine(core, group)
            except OSError as error:
                sys.exit(f"cannot set a CPU quota ({error}); run as root, or in a cgroup that is delegated to you")
        yield made


def _leave(group: Path, executor: Executor) -> None:
    thread_id = executor.thread.submit(threading.get_native_id).result()
    (group.parent / ("cgroup.threads" if _is_v2() else "tasks")).write_text(str(thread_id))
    executor.thread.shutdown()


def _is_v2() -> bool:
    return (_CGROUPS / "cgroup.controllers").exists()


@contextlib.contextmanager
def _thread_group(name: str) -> Iterator[Path]:
    """Below our own, so that it only ever tightens the limits that we run under."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = next(path for _, kinds, path in lines if (not kinds if _is_v2() else "cpu" in kinds.split(",")))
    group = (_CGROUPS if _is_v2() else _CGROUPS / "cpu") / own.lstrip("/") / name
    group.mkdir()
    try:
        if _is_v2():
            (group / "cgroup.type").write_text("threaded")
            (group.parent / "cgroup.subtree_control").write_text("+cpu")
        yield group
    finally:
        group.rmdir()
