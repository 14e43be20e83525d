"""A worker's streams, models, devices and lanes, in metrics."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from prometheus_client import Metric

from dualplane.runtime.service.metrics import counter, gauge, stream_labels
from dualplane.schemas.control.heartbeat import DeviceReport, LaneReport
from dualplane.schemas.wire.results import BAD_FRAME, DROPPED, FAILED, LATE, OFFLINE, OK, STILL
from dualplane.worker.consumer import StreamConsumer
from dualplane.worker.pipeline import Pipeline
from dualplane.worker.telemetry.stream_stats import TenantTotals

# Zeros from the start, or `rate` would miss a stream's first failure.
_NO_OUTCOMES = dict.fromkeys((OK, STILL, OFFLINE, LATE, DROPPED, BAD_FRAME, FAILED), 0)
_HEALTH = {
    "memory_bytes": ("gpu_memory_bytes", "A GPU's memory."),
    "memory_used_bytes": ("gpu_memory_used_bytes", "How much of it is in use, by any process."),
    "temperature_c": ("gpu_temperature_celsius", "Its temperature."),
    "power_w": ("gpu_power_watts", "The power that it draws."),
    "throttled": ("gpu_throttled", "1 while heat or its power limit slows it."),
}
_LANE = {
    "up": ("lane_up", "1 while the broker answers over it."),
    "capacity_bytes_per_s": ("lane_capacity_bytes_per_second", "What it can carry, if that is known."),
    "received_bytes_per_s": ("lane_received_bytes_per_second", "The frames that it brings."),
    "delay_s": ("lane_delay_seconds", "How long a message queues behind them."),
}


def worker_metrics(
    consumers: Collection[StreamConsumer], pipeline: Pipeline, devices: list[DeviceReport], lanes: list[LaneReport]
) -> Iterator[Metric]:
    outcomes, received, held, stage_s = (Counter[tuple[str, ...]]() for _ in range(4))
    for consumer in consumers:
        labels, stats = stream_labels(consumer.assignment.stream), consumer.stats
        outcomes.update({(*labels, status): count for status, count in (_NO_OUTCOMES | stats.outcomes).items()})
        stage_s.update({(*labels, stage): total_s for stage, total_s in stats.stage_total_s.items()})
        received[labels] += stats.bytes
        held[labels] += consumer.held
    plans = [each.plan for each in consumers if each.plan.model.ready.is_set()]
    service = {(plan.spec.model,): plan.model.service_s for plan in plans}
    yield counter("stage_seconds", "Time spent on a stream's frames, by stage.", stage_s, "tenant", "stream", "stage")
    yield counter("frames", "Frames by outcome.", outcomes, "tenant", "stream", "status")
    yield counter("received_bytes", "Bytes of images taken from the broker.", received, "tenant", "stream")
    yield gauge("held_frames", "Frames taken and not yet acknowledged.", held, "tenant", "stream")
    yield gauge("model_service_seconds", "For how long one frame occupies a slot.", service, "model")
    yield from pipeline.executor.latency.collect()
    yield from _usage_metrics(pipeline.meter.totals)
    busy = {(device,): busy_s for device, busy_s in pipeline.meter.busy_s.items()}
    yield counter("busy_seconds", "Time spent on batches, over all slots.", busy, "device")
    yield gauge("slots", "How many batches can run at once.", {(each.id,): each.slots for each in devices}, "device")
    for field, (name, meaning) in _HEALTH.items():
        values = {(each.id,): value for each in devices if (value := getattr(each.health, field)) is not None}
        yield gauge(name, meaning, values, "device")
    for field, (name, meaning) in _LANE.items():
        by_lane = {(each.address, each.interface or ""): v for each in lanes if (v := getattr(each, field)) is not None}
        yield gauge(name, meaning, by_lane, "lane", "interface")


def _usage_metrics(totals: Mapping[str, TenantTotals]) -> Iterator[Metric]:
    """Unlike a stream's counters, these stay when it leaves the worker."""
    device_s = {(tenant, kind): seconds for tenant, each in totals.items() for kind, seconds in each.device_s.items()}
    frames = {(tenant,): each.frames for tenant, each in totals.items()}
    size_bytes = {(tenant,): each.bytes for tenant, each in totals.items()}
    yield counter("tenant_device_seconds", "Seconds of a whole GPU or of one core.", device_s, "tenant", "type")
    yield counter("tenant_frames", "Frames that a model ran on.", frames, "tenant")
    yield counter("tenant_bytes", "Bytes of images that reached the worker.", size_bytes, "tenant")
