"""Gathers what the gateway, the other services and RabbitMQ know of their disks."""

import asyncio
import contextlib
import socket

from dualplane.gateway.health.disks import Disk, merge_reports
from dualplane.policy.cluster.membership import Membership
from dualplane.runtime.data.plane import Topology
from dualplane.runtime.files.disks import DiskMeter, folders_of
from dualplane.runtime.service.settings import Settings
from dualplane.runtime.service.timing import first_to_end, now_s, until_next_tick_s
from dualplane.schemas.control.hardware import DiskReport
from dualplane.schemas.errors import DualplaneError

_ASK_S = 3.0
_STALE_S = 15.0


class DiskMonitor:
    """The gateway's own readings need neither broker, which a full disk may have stopped."""

    def __init__(self, settings: Settings, membership: Membership, topology: Topology) -> None:
        self._host = settings.box or socket.gethostname()
        self._own = DiskMeter(folders_of("gateway", settings))
        self._membership = membership
        self._topology = topology
        self._from_rabbitmq: list[DiskReport] = []
        self._answered_s = now_s()

    def latest(self) -> list[Disk]:
        beats = [member.heartbeat for member in self._membership.members() if self._membership.is_heard(member)]
        reports = [(self._host, report) for report in self._own.reports]
        reports += [(beat.host, report) for beat in beats for report in beat.disks]
        return merge_reports(reports, self._from_rabbitmq if now_s() - self._answered_s < _STALE_S else ())

    async def any_stops_changes(self) -> bool:
        await self._own.refresh()
        return any(disk.stops_changes for disk in self.latest())

    async def run(self) -> None:
        await first_to_end(self._own.run(), self._keep_asking())

    async def _keep_asking(self) -> None:
        while True:
            with contextlib.suppress(DualplaneError):  # The broker's probe reports that.
                self._from_rabbitmq, self._answered_s = await self._topology.disks(), now_s()
            await asyncio.sleep(until_next_tick_s(_ASK_S))
