"""Reads what a question for counts needs, one zone or line at a time, so that a whole site's month fits in memory."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import tzinfo
from typing import Any

import numpy as np
from sqlalchemy import ColumnElement, Connection, Select, and_, bindparam, case, func, literal_column, or_, select, true

from dualplane.history.store.counts.edges import edges
from dualplane.history.store.counts.figures import Figures, LineRows, count_rows, line_figures, watch_of, zone_figures
from dualplane.history.store.counts.occupancy import ZoneRows
from dualplane.history.store.counts.regions import Span
from dualplane.history.store.periods import Numbers, Period
from dualplane.history.store.rows import LINE, ZONE, Region
from dualplane.history.store.sql import storable, stream_matches
from dualplane.history.store.tables import QUARTER_S, counts, region_spans, regions, tenants
from dualplane.history.store.uptime.spells import Coverage
from dualplane.schemas.api.history import MAX_ROWS, CountQuery, Counts, ZoneOccupancy
from dualplane.schemas.errors import TooLarge
from dualplane.schemas.local_times import local_time
from dualplane.schemas.names import tenant_of
from dualplane.schemas.units import DAY_S

_LONGEST_OUTAGE_S = 7 * DAY_S
"""An event from longer before its zone or line was first heard of has a wrong time."""


@dataclass
class _Found:
    """A zone or line that the question is about."""

    id: int
    objects: int
    first_quarter: int | None
    spans: list[Span] = field(default_factory=list)

    @property
    def exists(self) -> bool:
        return any(span.until is None for span in self.spans)

    def on_between(self, since: float, until: float) -> list[Period]:
        """One that was made while the history was down has been there at least since its first event."""
        spans = sorted(self.spans, key=lambda span: span.since)
        if spans and self.first_quarter is not None:
            first = float(self.first_quarter * QUARTER_S)
            if QUARTER_S <= spans[0].since - first <= _LONGEST_OUTAGE_S:
                spans[0] = spans[0]._replace(since=first)
        return [period for span in spans for period in span.on_between(since, until)]


def find_counts(
    connection: Connection,
    query: CountQuery,
    zone: tzinfo,
    now: float,
    periods_between: Callable[[float, float], Mapping[str, Coverage]],
) -> Counts:
    until = min(query.until, np.nextafter(now, np.inf))
    _check_size((until - max(query.since, 0)) / (DAY_S if query.by == "day" else 3600), query)
    times = np.array(edges(query.since, until, query.by, zone))
    found = _find_regions(connection, query)
    occupancy = [
        ZoneOccupancy(stream=region.stream, zone=region.name, objects=each.objects)
        for region, each in found.items()
        if region.kind == ZONE and each.exists
    ]
    answer = Counts(timezone=query.timezone, by=query.by, rows=[], occupancy=occupancy)
    if not len(times):
        return answer
    found = {region: each for region, each in found.items() if _has_rows(connection, each, times[0], times[-1])}
    keys = sorted({_key(region, query) for region in found})
    page = set(keys[query.offset :][: query.limit])
    found = {region: each for region, each in found.items() if _key(region, query) in page}
    _check_size(len(page) * (len(times) - 1), query)

    since, until = float(times[0]), min(float(times[-1]), now)
    periods = periods_between(since, until)
    kept_since = {row.name: row.counts_since for row in connection.execute(select(tenants))}
    statements = {ZONE: _zone_rows(query, times), LINE: _line_rows(query, times)}
    totals: dict[tuple[str | None, str, str], Figures] = {}
    for region, each in found.items():
        start = max(since, kept_since.get(tenant_of(region.stream), 0.0))
        columns = _columns(connection, statements[region.kind], each.id)
        watch = watch_of(each.on_between(start, until), periods.get(region.stream, Coverage([], [])))
        if region.kind == ZONE:
            figures = zone_figures(times, ZoneRows(*columns), watch, now)
        else:
            figures = line_figures(times, LineRows(*columns), watch, now)
        key = _key(region, query)
        totals[key] = totals[key] + figures if key in totals else figures

    starts = [local_time(time, zone) for time in times[:-1].tolist()]
    by_period = zip(*(count_rows(starts, *key, totals[key]) for key in sorted(totals)), strict=True)
    return answer.model_copy(update={"rows": list(itertools.chain.from_iterable(by_period)), "regions": len(keys)})


def _key(region: Region, query: CountQuery) -> tuple[str | None, str, str]:
    return None if query.total else region.stream, region.kind, region.name


def _check_size(rows: float, query: CountQuery) -> None:
    if rows > MAX_ROWS:
        fixes = ["a shorter period", *["days"] * (query.by == "hour"), *["the total"] * (not query.total)]
        raise TooLarge(
            f"these counts would have {rows:,.0f} rows, and {MAX_ROWS:,} is the most; "
            f"ask for {', for '.join(fixes)} or for fewer streams"
        )


def _find_regions(connection: Connection, query: CountQuery) -> dict[Region, _Found]:
    conditions = [stream_matches(regions.c.stream, query.streams)]
    if query.zones or query.lines:
        named = ((ZONE, query.zones), (LINE, query.lines))
        conditions.append(
            or_(*(and_(regions.c.kind == kind, regions.c.name.in_(map(storable, names))) for kind, names in named))
        )
    first = select(func.min(counts.c.quarter)).where(counts.c.region_id == regions.c.id).label("first")
    statement = select(regions, first, *(region_spans.c[name] for name in Span._fields)).where(*conditions)
    statement = statement.outerjoin_from(regions, region_spans, region_spans.c.region_id == regions.c.id)
    found: dict[Region, _Found] = {}
    for row in connection.execute(statement.order_by(regions.c.stream, regions.c.kind, regions.c.name)):
        each = found.setdefault(Region(row.stream, row.kind, row.name), _Found(row.id, row.objects, row.first))
        if row.since is not None:
            each.spans.append(Span(row.since, row.until, row.schedule, row.timezone))
    return found


def _has_rows(connection: Connection, region: _Found, since: float, until: float) -> bool:
    """Whether it existed in the period, or has events in it."""
    if any(span.since < until and (span.until is None or span.until > since) for span in region.spans):
        return True
    within = counts.c.quarter.between(int(since // QUARTER_S), int(until // QUARTER_S) - 1)
    return bool(connection.scalar(select(select(counts).where(counts.c.region_id == region.id, within).exists())))


def _is_chosen(query: CountQuery) -> ColumnElement[bool]:
    return counts.c.label.in_([storable(label) for label in query.labels]) if query.labels else true()


def _line_rows(query: CountQuery, times: Numbers) -> Select[*tuple[Any, ...]]:
    within = counts.c.quarter.between(int(times[0] // QUARTER_S), int(times[-1] // QUARTER_S) - 1)
    statement = select(*(counts.c[name] for name in LineRows._fields))
    return statement.where(counts.c.region_id == bindparam("region"), within, _is_chosen(query))


def _zone_rows(query: CountQuery, times: Numbers) -> Select[*tuple[Any, ...]]:
    """With the earlier ones that say who was inside at the start."""
    earlier, later = counts.alias(), counts.alias()
    tells = earlier.c.occupancy >= 0
    if query.labels:
        same = (later.c.region_id == earlier.c.region_id, later.c.quarter == earlier.c.quarter)
        tells = and_(
            earlier.c.occupancy == 0, ~select(later).where(*same, later.c.last_us > earlier.c.last_us).exists()
        )
    before = earlier.c.quarter < int(times[0] // QUARTER_S)
    first = select(earlier.c.quarter).where(earlier.c.region_id == bindparam("region"), before, tells)
    first_quarter = func.coalesce(first.order_by(earlier.c.quarter.desc()).limit(1).scalar_subquery(), 0)
    within = counts.c.quarter.between(first_quarter, int(times[-1] // QUARTER_S) - 1)
    chosen = case((_is_chosen(query), literal_column("1")), else_=literal_column("0"))
    statement = select(*(counts.c[name] for name in ZoneRows._fields if name != "chosen"), chosen)
    return statement.where(counts.c.region_id == bindparam("region"), within).order_by(counts.c.quarter)


def _columns(connection: Connection, statement: Select[*tuple[Any, ...]], region_id: int) -> Numbers:
    result = connection.execute(statement, {"region": region_id})
    width = len(result.keys())
    return np.fromiter(itertools.chain.from_iterable(result.all()), np.float64).reshape(-1, width).T
