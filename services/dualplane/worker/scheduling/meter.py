"""Counts the time that batches take, and charges each tenant its frames' part of it. Pure."""

from collections import defaultdict
from collections.abc import Sequence

from dualplane.policy.batching.fair_queue import Credit, FairQueue
from dualplane.policy.tenancy.guarantees import CPU, kind_of
from dualplane.schemas.control.heartbeat import DeviceReport
from dualplane.schemas.names import tenant_of
from dualplane.worker.models.registry import LoadedModel
from dualplane.worker.streams.active_stream import PendingFrame
from dualplane.worker.telemetry.stream_stats import TenantTotals


class Meter:
    """Divides each batch's time by what its frames took in all their stages."""

    def __init__(self, devices: Sequence[DeviceReport], fair_queue: FairQueue) -> None:
        self.totals = defaultdict[str, TenantTotals](TenantTotals)
        self.busy_s = {device.id: 0.0 for device in devices}
        """Over all of a device's slots."""
        self._worked_s = 0.0
        self._devices = {device.id: device for device in devices}
        self._fair_queue = fair_queue
        self._running: dict[PendingFrame, tuple[float, dict[str, Credit]]] = {}
        """By a batch's first frame: when it started, and the credit that each of its payers is charged to."""

    def worked_s(self, now_s: float) -> float:
        """In seconds of all slots together, with the batches that are running."""
        running_s = sum(now_s - started_s for started_s, _ in self._running.values())
        return (self._worked_s + running_s) / sum(device.slots for device in self._devices.values())

    def start(self, frames: Sequence[PendingFrame], now_s: float) -> None:
        payers = {frame.stream.payer for frame in frames}
        self._running[frames[0]] = now_s, {payer: self._fair_queue.credit_of(payer) for payer in payers}

    def finish(self, device_id: str, model: LoadedModel, frames: Sequence[PendingFrame], now_s: float) -> None:
        started_s, credit_of = self._running.pop(frames[0])
        device, busy_s = self._devices[device_id], now_s - started_s
        self.busy_s[device_id] += busy_s
        # A second on a slow device is worth less of the worker than one on a quick device.
        worth = model.replicas[device_id].frames_per_s() / model.frames_per_s() / device.slots
        timed_s = sum(frame.taken_s for frame in frames)
        slot_s, gpu_s = defaultdict[str, float](float), defaultdict[str, float](float)
        for frame in frames:
            slot_s[frame.stream.payer] += busy_s * (frame.taken_s / timed_s if timed_s else 1 / len(frames))
            gpu_s[frame.stream.payer] += frame.gpu_s
            frame.gpu_s = 0.0
            self.totals[frame.stream.tenant].frames += not frame.is_deferred
        for payer, taken_s in slot_s.items():
            # While a GPU computes, it does so for none of its other slots.
            worked_s = max(taken_s, device.slots * gpu_s[payer])
            self._worked_s += worked_s
            used_s = taken_s if device_id == CPU else gpu_s[payer] or taken_s / device.slots
            self.totals[tenant_of(payer)].device_s[kind_of(device)] += used_s
            self._fair_queue.charge(payer, credit_of[payer], worked_s * worth)
