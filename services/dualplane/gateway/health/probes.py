"""What the gateway learns by asking the brokers. Controllers poll, so that no request for the status has to wait."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Iterable, Mapping

from dualplane.gateway.health.disks import Disk, merge_reports
from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.runtime.data.brokers import DataPlanes, on_each
from dualplane.runtime.data.plane import BrokerNode, QueueContents, QueueDepth, Topology
from dualplane.runtime.files.disks import DiskMeter
from dualplane.runtime.service.timing import now_s, wait_until
from dualplane.schemas.control.heartbeat import Alarm
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.names import is_internal
from dualplane.schemas.records.cluster import StreamRecord, SubscriptionRecord
from dualplane.schemas.wire.queues import durable_queue, frame_queue

log = logging.getLogger(__name__)

_NODES_STALE_S = 15.0

_QUEUE_AGAIN_AFTER_S = 2.0
_IDLE_QUEUE_AGAIN_AFTER_S = 4.0
_IDLE_AFTER_LOOKS = 3
_QUEUES_AT_ONCE = 20
_QUEUE_TIMEOUT_S = 3.0
_HEALTHY = QueueDepth(waiting=0, has_consumer=True)

_PAUSE_PER_BACKLOG_S = 0.05
_BACKLOGS_STALE_S = 30.0
_REFRESH_TIMEOUT_S = 3.0


class RabbitProbe:
    """What is wrong with the brokers, and the memory and disks of their nodes."""

    def __init__(self, topology: Topology, names: Iterable[str]) -> None:
        self.names = list(names)
        self.alarms: list[Alarm] = []
        self._topology = topology
        self._nodes: list[BrokerNode] = []
        self._nodes_read_s = now_s()

    def nodes(self) -> list[BrokerNode]:
        return self._nodes if now_s() - self._nodes_read_s < _NODES_STALE_S else []

    async def poll_nodes(self) -> None:
        with contextlib.suppress(DualplaneError):  # An alarm reports that.
            self._nodes, self._nodes_read_s = await self._topology.nodes(), now_s()

    async def poll_alarms(self) -> None:
        known = {(alarm.kind, alarm.broker) for alarm in self.alarms}
        self.alarms = await self._topology.alarms()
        for alarm in self.alarms:
            if (alarm.kind, alarm.broker) not in known:
                log.warning("RabbitMQ: %s", alarm.line)


class DiskProbe:
    """The disks of the gateway, the other services and RabbitMQ.

    The gateway's own are read from its meter and not from its heartbeat, since a full disk may have stopped NATS.
    """

    def __init__(self, host: str, own: DiskMeter, membership: Membership, brokers: RabbitProbe) -> None:
        self._host = host
        self._own = own
        self._membership = membership
        self._brokers = brokers

    def latest(self) -> list[Disk]:
        beats = [member.heartbeat for member in self._membership.members() if self._membership.is_heard(member)]
        reports = [(self._host, report) for report in self._own.reports]
        reports += [(beat.host, report) for beat in beats for report in beat.disks]
        return merge_reports(reports, [node.disk for node in self._brokers.nodes() if node.disk])

    async def any_stops_changes(self) -> bool:
        await self._own.refresh()
        return any(disk.stops_changes for disk in self.latest())


class QueueProbe:
    """Whether frames wait for the streams that have gone quiet. There may be hundreds, so they take turns."""

    def __init__(self, records: Records, planes: DataPlanes) -> None:
        self.states: dict[str, QueueDepth] = {}
        self._records = records
        self._planes = planes
        self._is_running: Mapping[str, bool] = {}
        self._asked_s: dict[str, float] = {}
        self._healthy_looks: dict[str, int] = {}
        """How often in a row a queue was found empty and read."""

    def watch(self, streams: Mapping[str, bool]) -> None:
        """Says of each whether a worker runs it. What the broker said before that changed is void."""
        same = {name for name, is_running in streams.items() if self._is_running.get(name) == is_running}
        self._is_running = streams
        self._asked_s = {name: self._asked_s[name] if name in same else -math.inf for name in streams}
        self.states = {name: state for name, state in self.states.items() if name in same}
        self._healthy_looks = {name: looks for name, looks in self._healthy_looks.items() if name in same}

    async def poll(self) -> None:
        due = [name for name, asked_s in self._asked_s.items() if now_s() - asked_s >= self._pause_s(name)]
        await asyncio.gather(*map(self._ask, sorted(due, key=self._urgency)[:_QUEUES_AT_ONCE]))

    def _pause_s(self, name: str) -> float:
        is_idle = self._healthy_looks.get(name, 0) >= _IDLE_AFTER_LOOKS
        return _IDLE_QUEUE_AGAIN_AFTER_S if is_idle else _QUEUE_AGAIN_AFTER_S

    def _urgency(self, name: str) -> tuple[bool, float]:
        """One that looked stuck is asked about first, or a brief state would last long enough to count as a stall."""
        is_in_doubt = self._is_running[name] and self.states.get(name, _HEALTHY) != _HEALTHY
        return not is_in_doubt, self._asked_s[name]

    async def _ask(self, name: str) -> None:
        if (stream := self._records.of(StreamRecord).get(name)) is None or name not in self._asked_s:
            return
        self._asked_s[name], queue = now_s(), frame_queue(name, stream.spec.delivery)
        state = QueueDepth(waiting=0, has_consumer=False)  # Which is also what RabbitMQ says of a queue that hangs.
        with contextlib.suppress(DualplaneError, TimeoutError):
            async with asyncio.timeout(_QUEUE_TIMEOUT_S):
                backlogs = (await on_each(self._planes, lambda plane: plane.backlog(queue))).values()
            state = QueueDepth(sum(each.waiting for each in backlogs), all(each.has_consumer for each in backlogs))
        if self._asked_s.get(name, -math.inf) > -math.inf:  # Else it has changed meanwhile.
            self.states[name] = state
            self._healthy_looks[name] = self._healthy_looks.get(name, 0) + 1 if state == _HEALTHY else 0


class BacklogProbe:
    """What each durable subscription holds. The more there are, the less often it asks."""

    def __init__(self, records: Records, topology: Topology) -> None:
        self.requested = asyncio.Event()
        self._records = records
        self._topology = topology
        self._read: dict[str, tuple[float, list[QueueContents]]] = {}
        self._as_of_s = self._due_s = self._requested_s = 0.0

    def latest(self) -> dict[str, list[QueueContents]]:
        """By subscription, for each broker that answered."""
        oldest_s = now_s() - _PAUSE_PER_BACKLOG_S * len(self._read) - _BACKLOGS_STALE_S
        return {name: contents for name, (read_s, contents) in self._read.items() if read_s > oldest_s}

    async def refresh(self) -> None:
        """Has the next poll come at once, and waits a moment for it."""
        self._requested_s = asked_s = now_s()
        self.requested.set()
        await wait_until(lambda: self._as_of_s >= asked_s, _REFRESH_TIMEOUT_S)

    async def poll(self) -> None:
        started_s, read = now_s(), {}
        if started_s < self._due_s and self._requested_s < self._as_of_s:
            return
        for name, record in list(self._records.of(SubscriptionRecord).items()):
            if not is_internal(name):
                with contextlib.suppress(DualplaneError):  # An alarm reports a broker that is down.
                    read[name] = (now_s(), await self._topology.contents(durable_queue(name, record.pattern)))
        self._read, self._as_of_s, self._due_s = read, started_s, now_s() + _PAUSE_PER_BACKLOG_S * len(read)
