"""What the stored records mean for the history. A store that is empty, or was lost, deletes nothing. Pure."""

from typing import NamedTuple

from dualplane.policy.cluster.records import Records
from dualplane.policy.tenancy.entitlements import tenant_specs
from dualplane.schemas.names import DEFAULT_TENANT, is_internal
from dualplane.schemas.records.cluster import HistoryRecord, ModelRecord, SiteRecord, StreamRecord, TenantRecord
from dualplane.schemas.site.spec import Retention, StreamSpec


class SiteStreams(NamedTuple):
    """The streams that exist, and those that are known to have been deleted."""

    specs: dict[str, StreamSpec]
    deleted: frozenset[str]
    timezone: str


def site_streams(records: Records) -> SiteStreams | None:
    if not _is_applied(records):
        return None
    streams, site = records.of(StreamRecord), next(iter(records.of(SiteRecord).values()), SiteRecord())
    return SiteStreams(
        specs={name: each.spec for name, each in streams.items() if not is_internal(name)},
        deleted=frozenset(name for _, name in records.deleted(StreamRecord) if not is_internal(name)),
        timezone=site.timezone,
    )


def retentions(records: Records) -> dict[str, Retention]:
    """The default tenant needs no record, so in an empty store it would get a retention that nobody chose."""
    return {name: spec.history for name, spec in tenant_specs(records).items()} if _is_applied(records) else {}


def tenant_deletions(records: Records) -> dict[str, int]:
    """The revision of each tenant's last deletion, also if a new tenant has taken its name since."""
    hidden = {name: at for each in records.of(HistoryRecord).values() for name, at in each.deletions.items()}
    return hidden | {name: at for (_, name), at in records.deleted(TenantRecord).items() if name != DEFAULT_TENANT}


def _is_applied(records: Records) -> bool:
    """Every stream needs a model, and a site's models are written after its tenants and its time zone."""
    return bool(records.written(ModelRecord))
