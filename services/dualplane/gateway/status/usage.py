"""Adds the stored days up to a report. Pure."""

from collections import defaultdict
from collections.abc import Callable
from datetime import date

from dualplane.gateway.state.site_plan import tenants
from dualplane.policy.cluster.records import Records
from dualplane.policy.tenancy.metering import days, total
from dualplane.schemas.api.usage import Period, ResourceUsage, UsageReport, UsageRow
from dualplane.schemas.errors import InvalidInput


def build_usage(records: Records, period: Period, today: date, sees: Callable[[str], bool]) -> UsageReport:
    until = period.until or today
    since = period.since or until.replace(day=1)
    if since > until:
        raise InvalidInput(f"the period starts on {since}, after its end on {until}; give an earlier day as since")
    parts: defaultdict[tuple[date | None, str], list[ResourceUsage]] = defaultdict(list)
    if not period.by_day:
        parts.update({(None, tenant): [] for tenant in tenants(records)})
    for written, used_by in days(records).items():
        if since <= (day := date.fromisoformat(written)) <= until:
            for tenant, used in used_by.items():
                parts[day if period.by_day else None, tenant].append(used)
    rows = [_row(day, tenant, total(parts[day, tenant])) for day, tenant in sorted(parts) if sees(tenant)]
    return UsageReport(since=since, until=until, rows=rows)


def _row(day: date | None, tenant: str, used: ResourceUsage) -> UsageRow:
    return UsageRow(
        day=day,
        tenant=tenant,
        device_s=round(sum(used.device_s.values()), 6),
        by_device={device: round(seconds, 6) for device, seconds in sorted(used.device_s.items())},
        frames=used.frames,
        bytes=used.bytes,
    )
