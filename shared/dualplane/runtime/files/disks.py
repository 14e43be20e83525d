"""Measures the file systems that a service keeps its files on."""

import asyncio
import contextlib
import functools
import hashlib
import os
import socket
from collections.abc import Mapping
from pathlib import Path

from dualplane.runtime.service.settings import Settings
from dualplane.runtime.service.timing import until_next_tick_s
from dualplane.schemas.control.heartbeat import NATS, RABBITMQ, DiskReport
from dualplane.schemas.limits import MIB

_AMPLE_BYTES = 4096 * MIB
"""A disk with more free is looked at less often, since filling it takes a while."""

_PERIOD_S = 1.0
_AMPLE_PERIOD_S = 6.0
_ROLES_WITH_FILES = ("gateway", "history", "ingest", "outputs", "predictor", "worker")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class DiskMeter:
    """Keeps `reports` of free space current. It measures in a thread, so a disk that hangs delays no heartbeat."""

    def __init__(self, folders: Mapping[str, Path]) -> None:
        """`folders` has each folder by the service or broker that keeps files there."""
        self.folders = folders
        self.reports: list[DiskReport] = []

    async def refresh(self) -> None:
        self.reports = await asyncio.to_thread(self._measure_all)

    async def run(self) -> None:
        while True:
            await self.refresh()
            is_ample = all(each.free_bytes > _AMPLE_BYTES for each in self.reports)
            await asyncio.sleep(until_next_tick_s(_AMPLE_PERIOD_S if is_ample else _PERIOD_S))

    def _measure_all(self) -> list[DiskReport]:
        reports = []
        for user, folder in self.folders.items():
            with contextlib.suppress(OSError):
                reports.append(measure(folder, user))
        return [each for each in reports if each.total_bytes]  # Some file systems tell no size.


def folders_of(role: str, settings: Settings) -> dict[str, Path]:
    """The gateway also measures for the brokers, which cannot tell it while they are down."""
    folders = {role: settings.dir} if role in _ROLES_WITH_FILES else {}
    if role == "gateway" and settings.brokers_dir:
        folders |= {broker: settings.brokers_dir / broker.lower() for broker in (NATS, RABBITMQ)}
    return folders


def measure(folder: Path, user: str = "") -> DiskReport:
    """The folder need not exist yet. A disk that is out of inodes has nothing free."""
    folder = folder.absolute()
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    disk = os.statvfs(existing)
    return DiskReport(
        id=f"{_machine()}:{existing.stat().st_dev}",
        user=user,
        path=str(folder),
        free_bytes=disk.f_bavail * disk.f_frsize if disk.f_favail or not disk.f_files else 0,
        total_bytes=disk.f_blocks * disk.f_frsize,
    )


def has_ample_room(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return measure(folder).free_bytes > _AMPLE_BYTES
    return False


@functools.cache
def _machine() -> str:
    """Containers have names of their own, but share the kernel."""
    try:
        name = _BOOT_ID.read_text()
    except OSError:
        name = socket.gethostname()
    return hashlib.sha256(name.encode()).hexdigest()[:12]
