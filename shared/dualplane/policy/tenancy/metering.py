"""Adds workers' counters up to each tenant's usage by day.

One record, the meter, holds the day's totals and the counters that they include. So one compare-and-set
moves both, and a write that is lost, repeated or raced by another scheduler counts nothing twice.
"""

from collections.abc import Iterable, Mapping
from datetime import UTC, date, datetime

from dualplane.policy.cluster.records import Records
from dualplane.schemas.api.usage import ResourceUsage
from dualplane.schemas.control.heartbeat import Heartbeat
from dualplane.schemas.records.cluster import MeterReading, MeterRecord, UsageRecord

METER = "usage"
RETENTION_DAYS = 400

_RENEWAL_S = 3600.0
_REMEMBERED_S = 7 * 86400.0
_READINGS_BYTES = 512 * 1024  # Half of what NATS takes in one message.

Readings = Mapping[str, MeterReading]
"""By the worker's process."""


def utc_day(unix_s: float) -> date:
    return datetime.fromtimestamp(unix_s, UTC).date()


def process_of(heartbeat: Heartbeat) -> str:
    return f"{heartbeat.name}/{heartbeat.host}/{heartbeat.pid}/{heartbeat.started_at!r}"


def progress(used: Mapping[str, ResourceUsage]) -> float:
    """Orders one process's heartbeats, since its counters only rise."""
    return sum(each.frames + each.bytes + sum(each.device_s.values()) for each in used.values())


def unrecorded(records: Records, heard: Readings) -> dict[str, MeterReading]:
    """The readings that have risen. Now and then an idle worker's too, so that the meter does not forget it."""
    meter = records.of(MeterRecord).get(METER)
    recorded = meter.readings if meter else {}
    return {
        process: reading
        for process, reading in heard.items()
        if process not in recorded
        or _increase(recorded[process].used, reading.used)
        or reading.heard_at - recorded[process].heard_at > _RENEWAL_S
    }


def next_entry(records: Records, heard: Readings, now: float) -> UsageRecord | None:
    """The one write that comes next. A day is filed before the meter moves on from it."""
    if not (fresh := unrecorded(records, heard)):
        return None
    today = utc_day(now).isoformat()
    meter = records.of(MeterRecord).get(METER) or MeterRecord(name=METER, day=today)
    if meter.day != today:
        filed = UsageRecord(name=_slot(meter.day), day=meter.day, tenants=meter.tenants)
        if records.of(UsageRecord).get(filed.name) != filed:
            return filed
        # Today has been filed already if the last leader's clock was ahead.
        meter = meter.model_copy(update={"day": today, "tenants": days(records).get(today, {})})
    return _without_old_readings(_with_readings(meter, fresh), now)


def days(records: Records) -> dict[str, Mapping[str, ResourceUsage]]:
    """By ISO day and tenant."""
    kept = (*records.of(UsageRecord).values(), *records.of(MeterRecord).values())
    return {record.day: record.tenants for record in kept}


def total(parts: Iterable[ResourceUsage]) -> ResourceUsage:
    device_s: dict[str, float] = {}
    frames = size_bytes = 0
    for part in parts:
        frames, size_bytes = frames + part.frames, size_bytes + part.bytes
        for device, seconds in part.device_s.items():
            device_s[device] = device_s.get(device, 0.0) + seconds
    return ResourceUsage(device_s=device_s, frames=frames, bytes=size_bytes)


def _slot(day: str) -> str:
    """Days take turns in a fixed number of keys, since even a deleted key stays in the store."""
    return str(date.fromisoformat(day).toordinal() % RETENTION_DAYS)


def _with_readings(meter: MeterRecord, fresh: Readings) -> MeterRecord:
    tenants, readings = dict(meter.tenants), dict(meter.readings)
    for process, reading in fresh.items():
        last = readings.get(process)
        if last is None and meter.forgotten_until is not None and reading.started_at <= meter.forgotten_until:
            last = reading  # It may have been recorded before, so only what it adds from now on counts.
        before = last.used if last else {}
        increase = _increase(before, reading.used)
        for tenant, more in increase.items():
            tenants[tenant] = total([tenants.get(tenant, ResourceUsage()), more])
        readings[process] = reading if increase else reading.model_copy(update={"used": before})
    return meter.model_copy(update={"tenants": tenants, "readings": readings})


def _increase(before: Mapping[str, ResourceUsage], after: Mapping[str, ResourceUsage]) -> dict[str, ResourceUsage]:
    """Empty for a heartbeat that was overtaken by a later one."""
    increase = {}
    for tenant, new in after.items():
        old = before.get(tenant, ResourceUsage())
        seconds = {device: each - old.device_s.get(device, 0.0) for device, each in new.device_s.items()}
        more = ResourceUsage(
            device_s={device: each for device, each in seconds.items() if each > 0},
            frames=max(new.frames - old.frames, 0),
            bytes=max(new.bytes - old.bytes, 0),
        )
        if more.device_s or more.frames or more.bytes:
            increase[tenant] = more
    return increase


def _without_old_readings(meter: MeterRecord, now: float) -> MeterRecord:
    kept, forgotten_until, size_bytes = {}, meter.forgotten_until, 0
    for process, reading in sorted(meter.readings.items(), key=lambda item: -item[1].heard_at):
        size_bytes += len(process) + len(reading.model_dump_json())
        if size_bytes <= _READINGS_BYTES and now - reading.heard_at <= _REMEMBERED_S:
            kept[process] = reading
        else:
            forgotten_until = max(forgotten_until or 0.0, reading.started_at)
    return meter.model_copy(update={"readings": kept, "forgotten_until": forgotten_until})
