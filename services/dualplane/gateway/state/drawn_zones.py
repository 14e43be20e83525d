"""Zones that were drawn in the dashboard. They outlast `apply`, until a site file names them. Pure."""

from collections.abc import Iterable, Iterator, Mapping

from dualplane.gateway.state.site_plan import Step
from dualplane.gateway.state.stream_checks import check_stream
from dualplane.schemas.errors import InvalidInput, NotFound, Refused, suggest
from dualplane.schemas.records.cluster import ModelRecord, StreamRecord
from dualplane.schemas.site.spec import MAX_ZONES, ZoneSpec

Models = Mapping[str, ModelRecord]


def with_zone(record: StreamRecord, name: str, zone: ZoneSpec, models: Models) -> StreamRecord:
    if name in record.spec.zones:
        raise Refused(f"{record.name} has a zone {name} already; choose another name")
    if len(record.spec.zones) >= MAX_ZONES:
        raise Refused(f"a stream may have {MAX_ZONES} zones; remove one")
    changed = _with_zones(record, record.spec.zones | {name: zone}, (*record.drawn_zones, name))
    check_stream(record.name, changed.spec, models)
    return changed


def without_zone(record: StreamRecord, name: str) -> StreamRecord:
    if name not in record.spec.zones:
        raise NotFound(f"{record.name} has no zone {name!r}; {suggest(name, record.spec.zones)}")
    if name not in record.drawn_zones:
        raise Refused(f"the zone {name} comes from the site file; remove it there, and apply the file")
    zones = {other: zone for other, zone in record.spec.zones.items() if other != name}
    return _with_zones(record, zones, tuple(other for other in record.drawn_zones if other != name))


def keep_drawn_zones(steps: Iterable[Step], models: Models) -> Iterator[Step]:
    """A site file's steps, changed so that they erase no drawn zone."""
    for step in steps:
        old, new = step.old, step.new
        if isinstance(old, StreamRecord) and isinstance(new, StreamRecord):
            new = _carried_over(old, new, models)
        if new != old:
            yield Step(old, new)


def _carried_over(old: StreamRecord, new: StreamRecord, models: Models) -> StreamRecord:
    for name in [name for name in old.drawn_zones if name not in new.spec.zones]:
        try:
            new = with_zone(new, name, old.spec.zones[name], models)
        except (InvalidInput, Refused) as error:
            cause = str(error).partition(";")[0]
            raise Refused(
                f"the zone {name}, drawn in the dashboard, no longer fits: {cause}; remove it there first",
                ("streams", new.name),
            ) from None
    return new


def _with_zones(record: StreamRecord, zones: dict[str, ZoneSpec], drawn: tuple[str, ...]) -> StreamRecord:
    return record.model_copy(update={"spec": record.spec.model_copy(update={"zones": zones}), "drawn_zones": drawn})
