"""The default `max_queued`: each tenant's part of what the broker has, and each queue's part of that. Pure.

Live frames and passing subscribers' results wait in memory. All else waits on disk, with only an index in memory.
The broker also keeps the live frames that a worker has yet to answer, which no cap counts, so workers bound those.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.tenancy.entitlements import tenant_specs
from dualplane.schemas.limits import KIB, MAX_FRAME_BYTES, MIB
from dualplane.schemas.names import tenant_of
from dualplane.schemas.records.base import DesiredRecord
from dualplane.schemas.records.cluster import (
    Assignment,
    BrokerCapacityRecord,
    OutputRecord,
    StreamRecord,
    SubscriptionRecord,
)
from dualplane.schemas.site.spec import TenantSpec
from dualplane.schemas.wire.queues import QueueGroup, QueueLimit, frame_queue

ASSUMED_ROOM = BrokerCapacityRecord(memory_bytes=2 * 10**9)
"""Until a broker has reported its own: what compose gives it."""
PLACE_BYTES = 512 * KIB
"""Of a budget's memory, for each stream, subscription or output."""
READER_BYTES = 64 * KIB
WITH_QUEUE: tuple[type[DesiredRecord], ...] = (SubscriptionRecord, OutputRecord, StreamRecord)

_BROKERS_OWN_BYTES = 384 * MIB
"""Its code, and the write-ahead log of the lossless queues, which it holds twice while it starts a new one."""
_LIVE_PART, _WORKERS_PART, _PASSING_PART, _INDEX_PART = 1 / 2, 1 / 4, 1 / 8, 1 / 8
_LARGE_PART = 1 / 8
"""Beside the others. It is in use only while no worker takes those streams' frames."""
_MOST_LARGE = 128  # The broker's policy names each.
_MOVE_MESSAGES, _MOVE_S = 2, 0.5
"""What waits in a live queue during a move: the messages that were handed back, and the frames that came meanwhile."""
INDEX_BYTES = 64
"""For each message on disk."""
_MESSAGE_BYTES = KIB
"""What holding a message in memory takes, beside its body."""
_CAP_BYTES = (256 * KIB, 256 * MIB)
_CAP_MESSAGES = (1024, 2**21)
"""The least and the most of a standing queue's cap. Above the most, the queue's own bound holds."""
_NOTABLE_CHANGE = 0.2


class QueueBudget(NamedTuple):
    """What a tenant without a `max_queued` may have waiting on each broker."""

    memory_bytes: int
    disk_bytes: int | None
    """None if the broker does not report its disk."""
    queues: Counter[QueueGroup]
    most_queues: int
    """While the other tenants keep theirs."""

    @property
    def passing_bytes(self) -> int:
        return int(self.memory_bytes * _PASSING_PART)

    def passing_cap(self, readers: int) -> QueueLimit:
        each_bytes = max(self.passing_bytes / max(readers, 1), READER_BYTES)
        return QueueLimit(_rounded(each_bytes), _rounded(each_bytes / _MESSAGE_BYTES))

    def cap(self, group: QueueGroup) -> QueueLimit:
        """Each kind of queue has a part of its own, so that many cameras do not shrink one subscription."""
        count, present = max(self.queues[group], 1), {group, *self.queues}
        each_bytes = math.inf if self.disk_bytes is None else self.disk_bytes / len(present) / count
        if group == "live":  # A broker may page these out, and a cluster keeps them on disk.
            return QueueLimit(bounded(min(each_bytes, self.memory_bytes * _LIVE_PART / count), *_CAP_BYTES))
        messages = self.memory_bytes * _INDEX_PART / INDEX_BYTES / len(present - {"live"}) / count
        return QueueLimit(bounded(each_bytes, *_CAP_BYTES), bounded(messages, *_CAP_MESSAGES))

    def large_cap(
        self,
        needs: Mapping[str, float | None],
        members: Collection[str],
        granted: Collection[str] = (),
        waiting: Sequence[str] = (),
    ) -> QueueLimit | None:
        """For the live queues whose equal part would lose frames in a move, while there is room.

        `needs` has the bytes for each live queue, where they are known. A move that was `granted` room keeps it, and
        those that are `waiting` for it get in next, in turn. Then come the present `members`, until they need far less,
        so that the cap seldom changes and gateways agree on it. The neediest of the others get what is left.
        """
        usual = self.cap("live").max_bytes
        spare = max(self.memory_bytes * _LIVE_PART - usual * self.queues["live"], 0) + self.memory_bytes * _LARGE_PART
        chosen = list(granted)

        def each_bytes(count: int) -> int:
            return bounded(usual + spare / count, *_CAP_BYTES)

        known = {name: min(need, each_bytes(1)) for name, need in needs.items() if need}

        def can_add_one(served: Iterable[str]) -> bool:
            share = each_bytes(len(chosen) + 1)
            return len(chosen) < _MOST_LARGE and all(known.get(name, 0) <= share for name in served)

        for name in waiting:
            if not can_add_one([*chosen, name]):
                break  # Or smaller ones could keep it waiting for ever.
            chosen.append(name)
        moving, resting = [*chosen], needs.keys() - {*granted, *waiting}
        for name in sorted(resting.intersection(members)):
            if known.get(name, math.inf) > usual / 2 and can_add_one(moving):
                chosen.append(name)
        for name in sorted(resting - set(chosen), key=lambda name: (-known.get(name, 0), name)):
            if known.get(name, 0) > usual and can_add_one([*chosen, name]):
                chosen.append(name)
        return QueueLimit(each_bytes(len(chosen)), queues=frozenset(chosen)) if chosen else None


def queue_budgets(
    room: BrokerCapacityRecord, specs: Mapping[str, TenantSpec], owned: Iterable[DesiredRecord]
) -> dict[str, QueueBudget]:
    """Half of the memory is shared equally, so that no tenant can take another's places. The rest follows need."""
    queues = defaultdict[str, Counter[QueueGroup]](Counter)
    for record in owned:
        queues[tenant_of(record.name)][_group_of(record)] += 1
    sharing = [name for name, spec in specs.items() if spec.max_queued is None]
    if not sharing:
        return {}
    explicit_bytes = sum(spec.max_queued or 0 for spec in specs.values())
    # Halves: the rest is for the queues themselves, for garbage, and for files that outlast their messages.
    memory = _less(max((room.memory_bytes - _BROKERS_OWN_BYTES) / 2, room.memory_bytes / 16), explicit_bytes)
    disk_each = None if room.disk_bytes is None else int(_less(room.disk_bytes / 2, explicit_bytes) / len(sharing))
    assured = memory / 2 / len(sharing)
    claims = {name: max(queues[name].total() * PLACE_BYTES, assured) for name in sharing}
    spare = memory - sum(claims.values())
    return {
        name: QueueBudget(
            memory_bytes=int(claim + spare / len(sharing) if spare >= 0 else claim * memory / (memory - spare)),
            disk_bytes=disk_each,
            queues=queues[name],
            most_queues=int(max(claim + spare, assured) / PLACE_BYTES),
        )
        for name, claim in claims.items()
    }


def stored_room(records: Records) -> BrokerCapacityRecord | None:
    return records.of(BrokerCapacityRecord).get(ASSUMED_ROOM.name)


def budgets_in_force(records: Records) -> dict[str, QueueBudget]:
    owned = (each for kind in WITH_QUEUE for each in records.of(kind).values())
    return queue_budgets(stored_room(records) or ASSUMED_ROOM, tenant_specs(records), owned)


def max_waiting_bytes(records: Records) -> defaultdict[str, dict[str, int]]:
    """By worker and tenant: how much of its live frames may wait there. A frame of any size may."""
    budgets = budgets_in_force(records)
    live = (name for name, stream in records.of(StreamRecord).items() if stream.spec.delivery == "live")
    counts = Counter((records.assignment(name).worker, tenant_of(name)) for name in live)
    limits = defaultdict[str, dict[str, int]](dict)
    for (worker, tenant), count in counts.items():
        if worker and (budget := budgets.get(tenant)):
            part_bytes = budget.memory_bytes * _WORKERS_PART * count / budget.queues["live"]
            limits[worker][tenant] = max(int(part_bytes), MAX_FRAME_BYTES)
    return limits


def live_needs(records: Records, membership: Membership) -> defaultdict[str, dict[str, float | None]]:
    """By tenant and live queue: the bytes that wait in it during a move. None until a worker has seen its frames."""
    # Silent workers too, since a stream's frames are no smaller for that. The last to be heard counts.
    workers = sorted(membership.of_role("worker"), key=lambda worker: worker.heard_s)
    reports = {name: each for worker in workers for name, each in worker.streams.items() if each.frame_bytes}
    needs = defaultdict[str, dict[str, float | None]](dict)
    for name, stream in records.of(StreamRecord).items():
        if stream.spec.delivery == "live":
            queue, need = frame_queue(name, "live"), None
            if report := reports.get(name):
                fps = max(report.fps, stream.spec.declared_fps or 0)  # It may be quiet, or have only just started.
                message_bytes = max(report.frame_bytes, report.batch_bytes)  # The broker sheds a message whole.
                need = min(_MOVE_MESSAGES * message_bytes + report.frame_bytes * fps * _MOVE_S, queue.max_bytes)
            needs[queue.tenant][queue.name] = need
    return needs


def moves_needing_room(records: Records, membership: Membership) -> list[str]:
    """The live streams that could be handed over if their queues were large. The earliest move comes first."""
    ready = [
        name
        for name, assignment in records.of(Assignment).items()
        if assignment.move
        and (target := membership.find("worker", assignment.move.target))
        and name in target.streams
        and target.streams[name].state == "standby"
    ]
    if not ready:
        return []
    budgets, needs = budgets_in_force(records), live_needs(records, membership)

    def needs_room(stream: str) -> bool:
        queue = frame_queue(stream, "live")
        budget, need = budgets.get(queue.tenant), needs[queue.tenant].get(queue.name) or 0
        return budget is not None and need > budget.cap("live").max_bytes

    return sorted(filter(needs_room, ready), key=lambda name: records.revision(Assignment, name) or 0)


def has_room_changed(room: BrokerCapacityRecord, known: BrokerCapacityRecord | None) -> bool:
    """Free space changes all the time. With none, the broker takes no frames anyway, and cannot store new caps."""
    if known is None or room.memory_bytes != known.memory_bytes:
        return True
    if not room.disk_bytes or not known.disk_bytes:
        return bool(room.disk_bytes)
    return abs(room.disk_bytes / known.disk_bytes - 1) > _NOTABLE_CHANGE


def _group_of(record: DesiredRecord) -> QueueGroup:
    if isinstance(record, StreamRecord):
        return record.spec.delivery
    assert isinstance(record, SubscriptionRecord | OutputRecord)
    return "subscriptions" if isinstance(record, SubscriptionRecord) else "backlogs"


def _less(pool_bytes: float, explicit_bytes: int) -> float:
    """Limits that an admin has set take a quarter at most, so that a generous one shuts nobody out."""
    return max(pool_bytes - explicit_bytes, pool_bytes * 3 / 4)


def bounded(amount: float, least: int, most: int) -> int:
    return _rounded(min(max(amount, least), most))


def _rounded(amount: float) -> int:
    """Down to 2, 3, 4, 6, 8, 12 and so on. Each change of a cap makes the broker revisit all the tenant's queues."""
    shift = max(int(amount).bit_length() - 2, 0)
    return int(amount) >> shift << shift
