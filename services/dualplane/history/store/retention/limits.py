"""How many bytes each tenant may keep, and what goes if it has more. Pure."""

from collections.abc import Iterable, Mapping
from typing import Final, NamedTuple

from dualplane.history.store.sizes import TRIMMED_ID_BYTES
from dualplane.schemas.control.heartbeat import min_free_bytes
from dualplane.schemas.limits import MIB

UNSEEN_DISK_BYTES: Final = 4096 * MIB
"""What the tenants without a `max_size` share on PostgreSQL."""

_GIB = 1024 * MIB
_LEAST_IDS, _MOST_IDS = 2_000, 100_000


class DiskRoom(NamedTuple):
    """The disk that SQLite is on."""

    total_bytes: int
    free_bytes: int
    own_bytes: int
    """What the database takes of it."""

    @property
    def is_nearly_full(self) -> bool:
        """Writing stops here, before RabbitMQ's alarm would stop the streams."""
        return self.free_bytes < min_free_bytes(self.total_bytes) * 3 // 2


class Sizes(NamedTuple):
    """A tenant's bytes."""

    pictures: int = 0
    events: int = 0
    outcomes: int = 0
    counts: int = 0
    """With the uptime."""
    ids: int = 0
    """Of trimmed events. They go by their number."""


class SizeLimit(NamedTuple):
    """What a tenant may keep."""

    usual_bytes: int
    present_bytes: int
    """Less while other files take the disk's room. Counts do not go for that, since it may pass."""

    @property
    def ids(self) -> int:
        """How many trimmed events are remembered. A repeat follows its first delivery closely."""
        fit = self.usual_bytes // TRIMMED_ID_BYTES
        return min(max(fit // 10, _LEAST_IDS), fit // 2, _MOST_IDS)


def limits_of(
    used: Mapping[str, int], max_sizes: Mapping[str, int | None], disk: DiskRoom | None
) -> dict[str, SizeLimit]:
    """Tenants without a `max_size` share one budget. Each can have an equal part, and use what the others do not."""
    sharing = [size for name, size in used.items() if max_sizes[name] is None]
    share = _fair_share(sharing, disk.total_bytes // 4 if disk else UNSEEN_DISK_BYTES)
    usual = {name: max_sizes[name] or share for name in used}
    if disk is None:
        return {name: SizeLimit(limit, limit) for name, limit in usual.items()}

    # So much that the history alone never makes a disk count as filling up.
    reserve = max(disk.total_bytes // 25, min(disk.total_bytes // 3, 2 * _GIB))
    least, room = min(disk.total_bytes // 50, _GIB), disk.own_bytes + disk.free_bytes - reserve
    left = room - sum(min(used[name], usual[name]) for name in used if max_sizes[name])
    share = min(share, _fair_share(sharing, max(left // 2, least)))
    wanted = {name: max_sizes[name] or share for name in used}
    most = _fair_share((min(used[name], wanted[name]) for name in used), max(room, least))
    return {name: SizeLimit(usual[name], min(wanted[name], most)) for name in used}


def _fair_share(used: Iterable[int], budget: int) -> int:
    """The most that one may have, if those who need less than an equal part leave the rest to the others."""
    sizes = sorted(used, reverse=True)
    while len(sizes) > 1 and sizes[-1] * len(sizes) < budget:
        budget -= sizes.pop()
    return budget // max(len(sizes), 1)


def excess(sizes: Sizes, limit: SizeLimit) -> Sizes:
    """How much of each kind must go: pictures first, then events and outcomes alike, and counts last.

    The first three keep a little each, or years of counts would leave no room for today's alarm.
    """
    kept = limit.present_bytes // 10
    over = max(sum(sizes) - limit.present_bytes, 0)
    pictures = min(over, max(sizes.pictures - kept, 0))
    spare_events, spare_outcomes = max(sizes.events - kept, 0), max(sizes.outcomes - kept // 2, 0)
    details = min(over - pictures, spare_events + spare_outcomes)
    events = details * spare_events // max(spare_events + spare_outcomes, 1)
    counts = min(max(sum(sizes) - pictures - details - limit.usual_bytes, 0), sizes.counts)
    return Sizes(pictures, events, details - events, counts)
