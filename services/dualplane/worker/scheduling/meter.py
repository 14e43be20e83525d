"""Counts the time that batches take, and charges each tenant its frames' part of it. Pure."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from dualplane.policy.batching.fair_queue import Credit, FairQueue
from dualplane.policy.tenancy.guarantees import CPU, kind_of
from dualplane.schemas.control.heartbeat import DeviceReport
from dualplane.schemas.names import tenant_of
from dualplane.worker.models.registry import LoadedModel
from dualplane.worker.streams.active_stream import PendingFrame
from dualplane.worker.telemetry.stream_stats import Spent


class Tab(NamedTuple):
    started_s: float
    purses: dict[str, Credit]
    """By payer."""


class Meter:
    def __init__(self, devices: Sequence[DeviceReport], turns: FairQueue) -> None:
        self.spent = defaultdict[str, Spent](Spent)
        self.busy_s = {device.id: 0.0 for device in devices}
        """Over all of a device's slots."""
        self._devices = {device.id: device for device in devices}
        self._turns = turns
        self._running_since_s: list[float] = []

    def worked_s(self, now_s: float) -> float:
        """In seconds of all slots together, with the batches that are running."""
        running_s = sum(now_s - started_s for started_s in self._running_since_s)
        return (sum(self.busy_s.values()) + running_s) / sum(device.slots for device in self._devices.values())

    def start(self, jobs: Sequence[PendingFrame], now_s: float) -> Tab:
        self._running_since_s.append(now_s)
        return Tab(now_s, {payer: self._turns.credit_of(payer) for payer in {job.flow.payer for job in jobs}})

    def finish(self, device_id: str, model: LoadedModel, jobs: Sequence[PendingFrame], tab: Tab, now_s: float) -> None:
        self._running_since_s.remove(tab.started_s)
        device, busy_s = self._devices[device_id], now_s - tab.started_s
        self.busy_s[device_id] += busy_s
        # A second on a slow device is worth less of the worker than one on a quick device.
        worth = model.service_s / model.replicas[device_id].service_s / model.slots
        timed_s = sum(job.taken_s for job in jobs)
        by_payer = defaultdict[str, float](float)
        for job in jobs:
            by_payer[job.flow.payer] += busy_s * (job.taken_s / timed_s if timed_s else 1 / len(jobs))
            self.spent[job.flow.tenant].frames += not job.is_put_off
        for payer, taken_s in by_payer.items():
            spent = self.spent[tenant_of(payer)]
            spent.device_s[kind_of(device)] += taken_s if device_id == CPU else taken_s / device.slots
            self._turns.charge(payer, tab.purses[payer], taken_s * worth)
