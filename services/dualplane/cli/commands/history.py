"""`dualplane events`, `counts` and `uptime`: what the history has stored."""

import contextlib
import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from dualplane.cli.terminal import Json, json_of, report, report_reply, say
from dualplane.cli.views import history as views
from dualplane.cli.views.spreadsheets import print_csv
from dualplane.client import EventPage, InvalidInput, NotFound, StoredEvent
from dualplane.client.blocking import Cluster, connect
from dualplane.client.history import BEHIND
from dualplane.schemas.api.history import MAX_EVENTS_A_PAGE, HistoryAnswer
from dualplane.schemas.errors import suggest

_EVENTS_SHOWN = 50
_DOWNLOADS_AT_ONCE = 8
_TIMES = "03:10, yesterday, 2026-05-04, '2026-05-04 03:10' or an age such as 2h, in the site's time zone."

Streams = Annotated[str | None, typer.Option(metavar="PATTERN", help="A name, or a pattern such as 'retail/*'.")]
Since = Annotated[str | None, typer.Option(metavar="TIME", help=f"{_TIMES} By default, midnight.")]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="The same. A day is included. By default, now.")]
Zones = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this zone. May be repeated.")]
Lines = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this line. May be repeated.")]
Labels = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only such objects. May be repeated.")]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]


def events(
    stream: Streams = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help=_TIMES)] = None,
    until: Until = None,
    types: Annotated[
        list[str] | None,
        typer.Option("--type", metavar="TYPE", help="enter, leave, dwell, cross or camera. May be repeated."),
    ] = None,
    zone: Zones = None,
    line: Lines = None,
    label: Labels = None,
    muted: Annotated[bool, typer.Option("--muted", help="Also those that a zone's cool-down held back.")] = False,
    order: Annotated[Literal["newest", "oldest"], typer.Option(help="Which come first.")] = "newest",
    limit: Annotated[
        int | None,
        typer.Option(
            min=1, help=f"At most so many. By default {_EVENTS_SHOWN}, but all with --csv, --json or --pictures."
        ),
    ] = None,
    cursor: Annotated[str | None, typer.Option(help="Go on where the same command stopped.")] = None,
    pictures: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Save their pictures there.")] = None,
    as_csv: Csv = False,
    as_json: Json = False,
) -> None:
    """Show stored events: what happened in zones, at lines and to cameras."""
    _check_format(as_csv, as_json)
    if limit is None and not (as_csv or as_json or pictures):
        limit = _EVENTS_SHOWN
    with connect() as cluster:
        ask = partial(cluster.event_page, stream, since=since, until=until, muted=muted, order=order)
        pages = _pages(partial(ask, type=types, zone=zone, line=line, label=label), limit, cursor)
        if pictures:
            pages = _saving_pictures(pages, cluster, pictures)
        last = (_print_events_csv if as_csv else _print_events_json if as_json else _print_events_table)(pages)
        if not last.events and not cursor:
            _warn_of_unknown_names(cluster, stream, since, until, zone=zone, line=line)
    _warn_if_behind(last)
    if last.next:
        say(f"there are more than these {limit}; raise --limit, or add --cursor {last.next}")


def counts(
    stream: Streams = None,
    since: Since = None,
    until: Until = None,
    by: Annotated[Literal["hour", "day"], typer.Option(help="A row for each.")] = "hour",
    zone: Zones = None,
    line: Lines = None,
    label: Labels = None,
    total: Annotated[
        bool, typer.Option("--total", help="Add up zones and lines of one name over the streams.")
    ] = False,
    as_csv: Csv = False,
    as_json: Json = False,
) -> None:
    """Count visits to zones and crossings of lines, by hour or day.

    INSIDE is how many were in the zone on average, and STAY the mean length of the visits that ended.
    """
    _check_format(as_csv, as_json)
    with connect() as cluster:
        found = cluster.counts(stream, since=since, until=until, by=by, zone=zone, line=line, label=label, total=total)
        if {*(zone or ()), *(line or ())} - {row.zone or row.line for row in found.rows}:
            _warn_of_unknown_names(cluster, stream, since, until, zone=zone, line=line)
    if as_csv:
        print_csv(views.count_rows(found))
    else:
        report_reply(found, views.counts_tables(found), as_json=as_json)
    _warn_if_behind(found)


def uptime(
    stream: Streams = None,
    since: Since = None,
    until: Until = None,
    spells: Annotated[
        bool, typer.Option("--spells", help="List every spell of being down. With --csv, instead of the streams.")
    ] = False,
    as_csv: Csv = False,
    as_json: Json = False,
) -> None:
    """Show for how long each stream was up, and when and why it was down."""
    _check_format(as_csv, as_json)
    with connect() as cluster:
        found = cluster.uptime(stream, since=since, until=until)
    if as_csv:
        print_csv(views.spell_rows(found) if spells else views.uptime_rows(found))
    else:
        report_reply(found, views.uptime_tables(found, all_spells=spells), as_json=as_json)
    _warn_if_behind(found)


def _check_format(as_csv: bool, as_json: bool) -> None:
    if as_csv and as_json:
        raise InvalidInput("--csv and --json exclude each other; give one")


def _warn_if_behind(answer: HistoryAnswer) -> None:
    if answer.behind:
        say(BEHIND)


def _warn_of_unknown_names(
    cluster: Cluster, stream: str | None, since: str | None, until: str | None, **wanted: list[str] | None
) -> None:
    """Or a misspelt zone would pass for one in which nothing happened."""
    if not any(wanted.values()):
        return
    with contextlib.suppress(InvalidInput):  # The period may be too long for counts.
        rows = cluster.counts(stream, since=since, until=until, by="day", total=True).rows
        for kind, names in wanted.items():
            known = {getattr(row, kind) for row in rows} - {None}
            for name in sorted(set(",".join(names or ()).replace(",", " ").split()) - known):
                say(f"there was no {kind} {name!r} then" + (f"; {suggest(name, known)}" if known else ""))


def _pages(ask: Callable[..., EventPage], limit: int | None, cursor: str | None) -> Iterator[EventPage]:
    """At least one. A page is `behind` if any before it was."""
    wanted, behind = limit or sys.maxsize, False
    while True:
        page = ask(limit=min(wanted, MAX_EVENTS_A_PAGE), cursor=cursor)
        wanted, cursor, behind = wanted - len(page.events), page.next, behind or page.behind
        yield page.model_copy(update={"behind": behind})
        if cursor is None or wanted <= 0:
            return


def _print_events_table(pages: Iterable[EventPage]) -> EventPage:
    *_, last = every = list(pages)
    report(views.events_table([event for page in every for event in page.events], last.timezone))
    return last


def _print_events_csv(pages: Iterable[EventPage]) -> EventPage:
    for number, page in enumerate(pages):
        print_csv([*[views.EVENT_COLUMNS] * (number == 0), *map(views.event_row, page.events)])
    return page


def _print_events_json(pages: Iterable[EventPage]) -> EventPage:
    """As one page, written in pieces so that an export of any size fits. One that failed is no valid JSON."""
    before = '{"events":['
    for page in pages:
        if page.events:
            print(before + ",".join(map(json_of, page.events)), end="")
            before = ","
    rest = json.dumps(page.model_dump(exclude={"events"}), separators=(",", ":"))
    print(f"{before.strip(',')}],{rest.removeprefix('{')}", flush=True)
    return page


def _saving_pictures(pages: Iterable[EventPage], cluster: Cluster, folder: Path) -> Iterator[EventPage]:
    found, seen = Counter[bool](), set[Path]()
    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        for page in pages:
            files = {folder / _picture_name(event): event for event in page.events if event.picture}
            new = [(file, event) for file, event in files.items() if file not in seen]
            found.update(pool.map(lambda each: _save_picture(cluster, *each), new))
            seen = set(files)  # The events of one frame share a picture, and may lie on two pages.
            yield page
    gone = f"; {found[False]} more are no longer kept, or not stored yet" if found[False] else ""
    say(f"saved {found[True]} picture{'s' * (found[True] != 1)} in {folder}{gone}")


def _picture_name(event: StoredEvent) -> str:
    """They sort by time, and end with the event's `picture`."""
    stream, picture = (re.sub(r"[^\w.-]+", "-", text)[:40] for text in (event.stream, event.picture or ""))
    return f"{event.time:%Y-%m-%d_%H-%M-%S}_{stream}_{picture}.jpg"


def _save_picture(cluster: Cluster, file: Path, event: StoredEvent) -> bool:
    """One that an earlier run saved is not fetched again, so none may be left half written."""
    try:
        if not file.exists():
            image, draft = cluster.picture(event), file.with_suffix(".part")
            file.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(image)
            draft.replace(file)
    except NotFound:
        return False
    except OSError as error:
        raise InvalidInput(f"cannot save pictures in {file.parent} ({error.strerror}); name another folder") from None
    return True
