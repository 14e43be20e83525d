"""Stored events, counts and uptime, as tables and as the rows of a CSV file."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, datetime

from dualplane.cli.terminal import Report, span, table
from dualplane.cli.views.results import event_text
from dualplane.schemas.api.history import CountRow, Counts, DownSpell, StoredEvent, StreamUptime, Uptime

Row = Sequence[object]

_EVENT_FIELDS = ("time", "stream", "type", "zone", "line", "direction", "label", "track_id", "seconds", "seen")
_EVENT_DETAILS = (
    "occupancy",
    "state",
    "reason",
    "muted",
    "id",
    "picture",
    "run",
    "seq",
    "captured_at",
    "width",
    "height",
)
EVENT_COLUMNS = (*_EVENT_FIELDS, *_EVENT_DETAILS, "x1", "y1", "x2", "y2")
_UPTIME_FIELDS = ("stream", "start", "end", "up_s", "down_s", "share")
_SECONDS = "%Y-%m-%d %H:%M:%S"
_SPELLS_SHOWN = 20


def event_row(event: StoredEvent) -> Row:
    return (*(getattr(event, field) for field in (*_EVENT_FIELDS, *_EVENT_DETAILS)), *(event.box or [None] * 4))


def count_rows(counts: Counts) -> Iterator[Row]:
    """A figure that is not known is an empty cell."""
    yield list(CountRow.model_fields)
    yield from ([value for _, value in row] for row in counts.rows)


def uptime_rows(uptime: Uptime) -> Iterator[Row]:
    yield (*_UPTIME_FIELDS, "spells")
    for stream in uptime.streams:
        yield (*(getattr(stream, field) for field in _UPTIME_FIELDS), len(stream.spells))


def spell_rows(uptime: Uptime) -> Iterator[Row]:
    yield ("stream", *DownSpell.model_fields)
    for stream in uptime.streams:
        yield from ((stream.stream, *(value for _, value in spell)) for spell in stream.spells)


def events_table(events: Sequence[StoredEvent], timezone: str) -> Iterator[Report]:
    if not events:
        yield "no events"
        return
    shown = _clock([event.time for event in events], _SECONDS)
    yield f"times in {timezone}"
    rows = [
        (shown(event.time), event.stream, event_text(event, muted=event.muted), event.occupancy) for event in events
    ]
    yield _with_whole_columns(("TIME", "STREAM", "EVENT", "INSIDE"), rows, whole=1)


def counts_tables(counts: Counts) -> Iterator[Report]:
    """One for each zone and each line, from when it was first on."""
    groups = defaultdict[tuple[str, str, str], list[CountRow]](list)
    for row in counts.rows:
        groups[row.stream or "all streams", "line" if row.line else "zone", row.line or row.zone or ""].append(row)
    if not groups:
        yield "no counts, since there was no such zone or line then"
        return
    inside = {(each.stream, "zone", each.zone): each.objects for each in counts.occupancy}
    starts = [row.start for row in counts.rows]
    shown = _clock(starts, "%Y-%m-%d %H:%M") if counts.by == "hour" else lambda start: str(start.date())
    yield f"times in {counts.timezone}"
    for key, rows in sorted(groups.items()):
        yield from ("", "{}, {} {}".format(*key) + (f" ({inside[key]} inside now)" if key in inside else ""))
        headings, figures = (_LINE_HEADINGS, _line_figures) if key[1] == "line" else (_ZONE_HEADINGS, _zone_figures)
        del rows[: next((number for number, row in enumerate(rows) if not _was_off(row)), 0)]
        periods = [*((shown(row.start), [row]) for row in rows), *([("total", rows)] * (len(rows) > 1))]
        cells = [_count_cells(name, part, figures, len(headings)) for name, part in periods]
        yield _with_whole_columns((counts.by.upper(), *headings, ""), cells, whole=1 + len(headings))


_LINE_HEADINGS = ("LEFT TO RIGHT", "RIGHT TO LEFT")
_ZONE_HEADINGS = ("ENTERED", "LEFT", "INSIDE", "PEAK", "STAY", "LONGEST")


def _is_known(row: CountRow) -> bool:
    return row.entered is not None or row.left_to_right is not None


def _was_off(row: CountRow) -> bool:
    return not _is_known(row) and not row.down_s


def _count_cells(name: str, rows: list[CountRow], figures: Callable[[list[CountRow]], Row], width: int) -> Row:
    """What was not watched never reads as zero."""
    known = [row for row in rows if _is_known(row)]
    gaps = {"down": sum(row.down_s for row in rows), "off": sum(row.off_s for row in rows)}
    if not known:
        return (name, "down" if gaps["down"] else "off" if gaps["off"] else None, *[""] * width)
    if len(rows) > 1:
        del gaps["off"]  # The rows above a total show its schedule.
    note = ", ".join(f"{gap} {span(seconds)}" for gap, seconds in gaps.items() if seconds >= 1)
    return (name, *figures(known), note)


def _line_figures(rows: list[CountRow]) -> Row:
    return sum(row.left_to_right or 0 for row in rows), sum(row.right_to_left or 0 for row in rows)


def _zone_figures(rows: list[CountRow]) -> Row:
    occupancy = _mean((row.mean_occupancy, row.watched_s) for row in rows)
    stays = _mean((row.mean_dwell_s, row.left or 0) for row in rows)
    longest = max((row.longest_dwell_s for row in rows if row.longest_dwell_s is not None), default=None)
    return (
        sum(row.entered or 0 for row in rows),
        sum(row.left or 0 for row in rows),
        None if occupancy is None else f"{occupancy:.1f}",
        max((row.peak_occupancy for row in rows if row.peak_occupancy is not None), default=None),
        *(
            None if seconds is None else f"{seconds:.1f} s" if seconds < 10 else span(seconds)
            for seconds in (stays, longest)
        ),
    )


def _mean(weighted: Iterable[tuple[float | None, float]]) -> float | None:
    pairs = [(value, weight) for value, weight in weighted if value is not None and weight]
    return sum(value * weight for value, weight in pairs) / sum(weight for _, weight in pairs) if pairs else None


def uptime_tables(uptime: Uptime, *, all_spells: bool) -> Iterator[Report]:
    if not (streams := uptime.streams):
        yield "no stream existed then"
        return
    start, end = min(each.start for each in streams), max(each.end for each in streams)
    yield f"from {start:{_SECONDS}} to {end:{_SECONDS}}, in {uptime.timezone}"
    rows = [(each.stream, _share(each), span(each.up_s), span(each.down_s), len(each.spells)) for each in streams]
    yield table(("STREAM", "UPTIME", "UP", "DOWN", "SPELLS"), rows)
    spells = sorted(((spell, each.stream) for each in streams for spell in each.spells), key=lambda pair: pair[0].start)
    if latest := spells if all_spells else spells[-_SPELLS_SHOWN:]:
        shown = _clock([spell.start for spell, _ in latest], _SECONDS)
        lines = [
            (shown(spell.start), span(spell.seconds) + ", so far" * spell.ongoing, stream, spell.reason)
            for spell, stream in latest
        ]
        yield from ("", _with_whole_columns(("DOWN FROM", "FOR", "STREAM", "WHY"), lines, whole=2))
    if len(latest) < len(spells):
        yield f"these are the last {len(latest)} of {len(spells)} spells; --spells shows all"


def _share(stream: StreamUptime) -> str:
    """Rounded down, so that 100% means that it was never down."""
    return f"{math.floor(stream.share * 10_000) / 100:g}%"


def _clock(times: Iterable[datetime], form: str) -> Callable[[datetime], str]:
    """On a day when the clocks change, an hour may come twice. Its times then show their offsets."""
    offsets = defaultdict[date, set[object]](set)
    for time in times:
        offsets[time.date()].add(time.utcoffset())
    return lambda time: f"{time:{form}}" + (f"{time:%z}".removesuffix("00") if len(offsets[time.date()]) > 1 else "")


def _with_whole_columns(headings: Sequence[str], rows: Iterable[Row], whole: int) -> Report:
    """On a narrow terminal, so many of the first columns are not folded."""
    grid = table(headings, rows)
    for column in grid.columns[:whole]:
        column.no_wrap = True
    return grid
