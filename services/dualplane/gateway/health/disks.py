"""Makes one disk of all reports about a file system, and a problem of each that is short of room. Pure."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from dualplane.schemas.api import causes
from dualplane.schemas.api.status import Problem
from dualplane.schemas.control.heartbeat import NATS, RABBITMQ, DiskReport, min_free_bytes
from dualplane.schemas.limits import MIB, format_size

_GIB = 1024 * MIB
_ALIKE = 0.05
"""Two readings of one disk, some seconds apart, differ by this part at most."""


@dataclass(frozen=True)
class Disk:
    """A file system on which services or brokers keep files."""

    host: str
    path: str
    """One folder on it, or a broker's node if only that is known."""
    users: frozenset[str]
    free_bytes: int
    total_bytes: int | None
    reserve_bytes: int = 0

    @property
    def full_below_bytes(self) -> int:
        return max(self.reserve_bytes, min_free_bytes(self.total_bytes or 0))

    @property
    def filling_below_bytes(self) -> int:
        """A quarter of a small disk, 1 GiB of a middling one, and a fiftieth of a large one."""
        total = self.total_bytes or 0
        return max(2 * self.full_below_bytes, min(total // 4, _GIB), total // 50)

    @property
    def is_full(self) -> bool:
        return self.free_bytes < self.full_below_bytes

    @property
    def stops_changes(self) -> bool:
        """Whether the gateway or a broker is out of room."""
        return self.is_full and bool(self.users & {"gateway", NATS, RABBITMQ})


def merge_reports(reports: Iterable[tuple[str, DiskReport]], from_rabbitmq: Sequence[DiskReport] = ()) -> list[Disk]:
    """Each report comes with its host. The first about a disk gives its name and its figures."""
    by_id: dict[str, Disk] = {}
    for host, report in reports:
        disk = by_id.get(report.id) or _disk(host, report)
        by_id[report.id] = replace(disk, users=disk.users | {report.user})
    for report in from_rabbitmq:
        # RabbitMQ does not say which disk it has.
        same = [key for key, disk in by_id.items() if RABBITMQ in disk.users and len(from_rabbitmq) == 1]
        same += [key for key, disk in by_id.items() if _has_as_much_free(disk, report)]
        key = same[0] if same else report.id
        disk = by_id.get(key) or _disk(RABBITMQ, report)
        reserve_bytes = max(disk.reserve_bytes, report.reserve_bytes)
        by_id[key] = replace(disk, users=disk.users | {RABBITMQ}, reserve_bytes=reserve_bytes)
    return list(by_id.values())


def disk_problems(disks: Iterable[Disk]) -> list[Problem]:
    return [_problem(disk) for disk in disks if disk.free_bytes < disk.filling_below_bytes]


def _problem(disk: Disk) -> Problem:
    room = f"{format_size(disk.free_bytes)} free" + (f" of {format_size(disk.total_bytes)}" if disk.total_bytes else "")
    *others, last = sorted(disk.users, key=str.lower)
    users = f"{', '.join(others)} and {last}" if others else last
    fix = f"make room on it until {format_size(disk.filling_below_bytes)} are free"
    if disk.is_full and disk.free_bytes >= min_free_bytes(disk.total_bytes or 0):
        reserve = f"RabbitMQ's reserve of {format_size(disk.reserve_bytes)}"
        message = f"the disk has {room}, which is under {reserve}, so RabbitMQ has a disk alarm and takes no frames"
        fix = f"lower its disk_free_limit or {fix}"
    elif disk.is_full:
        message = f"the disk is full, with {room}, which stops the writes of {users}"
    else:
        message = (
            f"the disk is filling up, with {room}, and below {format_size(disk.full_below_bytes)} it stops {users}"
        )
    full = causes.DISK_FULL if disk.stops_changes else causes.SERVICE_DISK_FULL
    return Problem(
        subject=f"disk of {disk.path} on {disk.host}",
        message=message,
        fix=f"{fix}, and the cluster goes on by itself" if disk.is_full else fix,
        cause=full if disk.is_full else causes.DISK_FILLING,
    )


def _disk(host: str, report: DiskReport) -> Disk:
    return Disk(host, report.path, frozenset(), report.free_bytes, report.total_bytes)


def _has_as_much_free(disk: Disk, report: DiskReport) -> bool:
    return math.isclose(disk.free_bytes, report.free_bytes, rel_tol=_ALIKE, abs_tol=MIB)
