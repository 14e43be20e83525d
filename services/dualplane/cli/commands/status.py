"""`dualplane status`, `explain` and `usage`: reports on the cluster, on one stream, and on what tenants used."""

import csv
import io
import time
from collections.abc import Iterator
from typing import Annotated

import typer
from rich.filesize import decimal

from dualplane.cli.terminal import Json, Report, counted, moment, report_reply, span, table
from dualplane.cli.views.spreadsheets import as_text
from dualplane.cli.views.tables import describe_problem, jobs_table, subscriptions_table
from dualplane.client import Explanation, InvalidInput, Status, UsageReport
from dualplane.client.blocking import connect
from dualplane.schemas.api.status import TenantStatus
from dualplane.schemas.control.heartbeat import RECENT_S
from dualplane.schemas.limits import format_size

_BAR_CELLS = 20


def status(
    problems: Annotated[
        bool, typer.Option("--problems", help="Show only problems, with their fixes. Exits with 1 if there are any.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show the workers, the streams, the subscriptions and any problems."""
    with connect() as cluster:
        current = cluster.status()
    listed = [describe_problem(problem) for problem in current.problems] or "no problems"
    if problems:
        report_reply(current, listed, as_json=as_json, include={"problems"})
        raise typer.Exit(1 if current.problems else 0)
    report_reply(current, [_tables(current), listed], as_json=as_json)


def _tables(current: Status) -> Iterator[Report]:
    if current.stale_since:
        yield f"These figures are from {moment(current.stale_since)}.", ""
    workers = [
        (
            w.name,
            "silent, drained" if w.drained and w.state == "silent" else w.state,
            w.host,
            ", ".join(f"{d.id} x{d.slots}" for d in w.devices),
            f"{w.load:.0%}",
            f"{w.link_load:.0%}" if any(lane.capacity_bytes_per_s for lane in w.lanes) else None,
            w.streams,
        )
        for w in current.workers
    ]
    decoding = ("DECODED ON",) if any(s.decoded_on for s in current.streams) else ()
    streams = [
        (
            s.name,
            f"{s.state} for {span(time.time() - s.since)}" if s.since else s.state,
            f"{s.worker} > {s.moving_to}" if s.moving_to else s.worker,
            s.model,
            s.delivery,
            f"{s.fps:.1f}",
            f"{s.latency_ms.p99:.0f} ms" if s.latency_ms else None,
            counted(s.outcomes) or None,
            *[s.decoded_on] * len(decoding),
        )
        for s in current.streams
    ]
    tenants = [
        (t.name, f"{t.used:.0%}", f"{t.guaranteed:.0%}", f"{t.ceiling:.0%}", f"{t.weight:g}", t.streams, _queued(t))
        for t in current.tenants
    ]
    for headings, rows in (
        (("WORKER", "STATE", "HOST", "DEVICES", "LOAD", "LANES", "STREAMS"), workers),
        (("STREAM", "STATE", "WORKER", "MODEL", "DELIVERY", "FPS", "P99", "OUTCOMES", *decoding), streams),
        (("TENANT", "USED", "GUARANTEED", "CEILING", "WEIGHT", "STREAMS", "MAX QUEUED"), tenants),
    ):
        if rows:
            yield table(headings, rows), ""
    if current.subscriptions:
        yield subscriptions_table(current.subscriptions), ""
    if current.jobs:
        yield jobs_table(current.jobs, time.time()), ""


def _queued(tenant: TenantStatus) -> str:
    disk = "" if tenant.max_queued_on_disk is None else f", {format_size(tenant.max_queued_on_disk, '')} on disk"
    return format_size(tenant.max_queued or 0, "") + (f"{disk} (default)" if tenant.max_queued_is_default else "")


def explain(
    stream: Annotated[str, typer.Argument(help="TENANT/NAME, as `dualplane status` shows it.")], as_json: Json = False
) -> None:
    """Say why a stream runs where it does, where its time goes, why frames were shed, and how it has moved."""
    with connect() as cluster:
        found = cluster.explain(stream)
    report_reply(found, _explanation(found), as_json=as_json)


def _explanation(found: Explanation) -> Iterator[Report]:
    yield _headline(found)
    if found.problems:
        yield "", "Problems", [f"  {line}" for problem in found.problems for line in describe_problem(problem)]
    for title, lines in (
        ("Placement", _placement(found)),
        (f"Time, over the last {RECENT_S:g} s", _time(found)),
        ("Frames, since its worker took it", _frames(found)),
        ("Last moves", _moves(found, time.time())),
    ):
        yield "", title, [f"  {line}" for line in lines]


def _headline(found: Explanation) -> str:
    stream = found.stream
    where = f" on {stream.worker}" if stream.worker else ""
    camera = f", camera {stream.camera}" if stream.camera else ""
    camera += f", decoded on {stream.decoded_on}" if stream.decoded_on else ""
    facts = f"model {stream.model}, {stream.delivery}, {stream.fps:.1f} frames/s{camera}"
    return f"{stream.name} is {stream.state}{where}: {facts}"


def _placement(found: Explanation) -> Iterator[str]:
    yield from found.placement.split("; ") if found.stream.worker else [found.placement]
    yield from (f"not {other.name}: {other.why_not}" for other in found.elsewhere)


def _time(found: Explanation) -> Iterator[str]:
    latency, deadline_ms, stages = found.stream.latency_ms, found.stream.deadline_ms, found.stages
    if latency is None:
        yield "no frame was run"
        return
    against = f", against a deadline of {deadline_ms:g} ms" if deadline_ms else ""
    yield f"median {latency.p50:g} ms, 99th percentile {latency.p99:g} ms{against}"
    if stages is None:
        yield "its worker did not say where the time goes; try again"
        return
    parts_ms = {
        "broker and network": stages.link_ms,
        "waiting for a device": stages.queue_ms,
        "decoding": stages.decode_ms,
        "model": stages.infer_ms,
        "the rest": stages.rest_ms,
    }
    for name, taken_ms in parts_ms.items():
        bar = "#" * round(_BAR_CELLS * taken_ms / (sum(parts_ms.values()) or 1))
        yield f"{name:<21}{taken_ms:8.1f} ms  {bar}".rstrip()
    if stages.by_stage_ms:
        yield "by stage: " + ", ".join(f"{name} {taken_ms:g} ms" for name, taken_ms in stages.by_stage_ms.items())


def _frames(found: Explanation) -> Iterator[str]:
    yield counted(found.stream.outcomes) or "none"
    yield from (f"{each.frames} {each.reason}: {each.meaning}" for each in found.not_ok)


def _moves(found: Explanation, now: float) -> Iterator[str]:
    for move in reversed(found.stream.moves):
        yield f"{span(now - move.at)} ago, {move.source} > {move.target}: {move.reason}"
    if not found.stream.moves:
        yield "none"


def usage(
    since: Annotated[
        str | None, typer.Option(metavar="YYYY-MM-DD", help="The first day, in UTC. By default, the month's first.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="The last day. By default, today.")] = None,
    by_day: Annotated[bool, typer.Option("--by-day", help="A row for each day and tenant.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: Json = False,
) -> None:
    """Show each tenant's device-seconds, frames and bytes."""
    if as_csv and as_json:
        raise InvalidInput("--csv and --json exclude each other; give one")
    with connect() as cluster:
        used = cluster.usage(since=since, until=until, by_day=by_day)
    if as_csv:
        print(to_csv(used), end="")
    else:
        report_reply(used, _usage_table(used, by_day), as_json=as_json)


def to_csv(used: UsageReport) -> str:
    devices = sorted({device for row in used.rows for device in row.by_device})
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["since", "until", "tenant", "frames", "bytes", "device_s", *(f"device_s:{d}" for d in devices)])
    for row in used.rows:
        tenant = as_text(row.tenant)
        seconds = [f"{each:.6f}" for each in (row.device_s, *(row.by_device.get(device, 0) for device in devices))]
        writer.writerow([row.day or used.since, row.day or used.until, tenant, row.frames, row.bytes, *seconds])
    return text.getvalue()


def _usage_table(used: UsageReport, by_day: bool) -> Iterator[Report]:
    headings = ("DAY", "TENANT", "DEVICE-SECONDS", "FRAMES", "BYTES", "BY DEVICE")
    rows = [
        (
            row.day,
            row.tenant,
            f"{row.device_s:.2f}",
            row.frames,
            decimal(row.bytes),
            ", ".join(f"{device}: {seconds:.2f}" for device, seconds in row.by_device.items()) or None,
        )
        for row in used.rows
    ]
    first = 0 if by_day else 1
    yield f"from {used.since} to {used.until}, in UTC"
    yield table(headings[first:], [row[first:] for row in rows])
