"""A video job's files, counts and events, as `dualplane job` prints them."""

import json
from collections.abc import Iterable, Iterator, Sequence

from dualplane.cli.terminal import Report, span, table
from dualplane.cli.views.tables import summary
from dualplane.schemas.api.jobs import Count, Job, VideoReport
from dualplane.schemas.local_times import local_time, time_zone


def job_details(
    job: Job, videos: VideoReport | None, by: str | None = None, *, all_files: bool = False
) -> Iterator[Report]:
    yield summary(job) + (f" ({job.progress:.0%} done)" if job.progress and not job.has_ended else "")
    yield from job.notes
    if videos and all_files:
        yield from ("", _files_table(videos))
    elif videos and len(videos.files) > 1:
        yield from (f"{each.name}: {each.failure}" for each in videos.files if each.failure)
    counts = videos.counts if videos else job.counts
    if counts:
        yield from ("", _grouped_table(counts, job.counts, by) if by else _totals_table(counts))
    elif by:
        yield "nothing has been counted"


def event_lines(log: Iterable[bytes]) -> Iterator[bytes]:
    """Each event of a log that comes in pieces, with its frame's time and place."""
    rest = b""
    for piece in log:
        *lines, rest = (rest + piece).split(b"\n")
        for result in (json.loads(line) for line in lines if b'"events":[{' in line or b'"muted":[{' in line):
            frame = {"captured_at": result.get("captured_at"), **result["meta"], "seq": result["seq"]}
            for event in (*result["events"], *(each | {"muted": True} for each in result.get("muted", ()))):
                yield json.dumps(_without_nulls(frame) | _without_nulls(event)).encode() + b"\n"


def _without_nulls(fields: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in fields.items() if value is not None}


def _totals_table(counts: Sequence[Count]) -> Report:
    rows = [("line" if each.line else "zone", *_counted(each), each.count) for each in counts]
    return table(("KIND", "NAME", "WHAT", "COUNT"), rows)


def _grouped_table(counts: Sequence[Count], totals: Sequence[Count], by: str) -> Report:
    cells = {(each.group, _counted(each)): each.count for each in counts}
    columns = list(dict.fromkeys(map(_counted, (*totals, *counts))))
    groups = dict.fromkeys(each.group for each in counts)
    rows = [(group, *(cells.get((group, column), 0) for column in columns)) for group in groups]
    return table((by.upper(), *map(" ".join, columns)), rows)


def _counted(count: Count) -> tuple[str, str]:
    return count.line or count.zone or "", count.direction or "entered"


def _files_table(videos: VideoReport) -> Report:
    zone = time_zone(videos.timezone)
    rows = [
        (
            each.name,
            each.recording,
            each.starts_at and local_time(each.starts_at, zone).isoformat(" ", "seconds"),
            each.time_from,
            span(each.duration_s) if each.recording else None,
            each.frames,
            each.failure,
        )
        for each in videos.files
    ]
    return table(("FILE", "RECORDING", "STARTS", "TIME FROM", "LENGTH", "FRAMES", "PROBLEM"), rows)
