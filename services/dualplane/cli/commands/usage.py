"""`dualplane usage`."""

import calendar
import csv
import io
import re
from typing import Annotated

import typer
from rich.filesize import decimal

from dualplane.cli.output import Json, print_table, report, report_json
from dualplane.client import InvalidInput, UsageReport
from dualplane.client.blocking import connect

_MONTHS = "|".join([*calendar.month_name[1:], *calendar.month_abbr[1:], "sept"])
# What a spreadsheet would take for a formula, a number, a truth value or a date.
_NOT_TAKEN_AS_TEXT = re.compile(rf"\W.*|\d[\d.e-]*|true|false|(?=.*\d)[\d.-]*({_MONTHS})[\d.-]*", re.IGNORECASE)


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
    if as_json:
        report_json(used.model_dump_json())
    elif as_csv:
        print(to_csv(used), end="")
    else:
        _print_table(used, by_day)


def to_csv(used: UsageReport) -> str:
    devices = sorted({device for row in used.rows for device in row.by_device})
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["since", "until", "tenant", "frames", "bytes", "device_s", *(f"device_s:{d}" for d in devices)])
    for row in used.rows:
        tenant = f"'{row.tenant}" if _NOT_TAKEN_AS_TEXT.fullmatch(row.tenant) else row.tenant
        seconds = [f"{each:.6f}" for each in (row.device_s, *(row.by_device.get(device, 0) for device in devices))]
        writer.writerow([row.day or used.since, row.day or used.until, tenant, row.frames, row.bytes, *seconds])
    return text.getvalue()


def _print_table(used: UsageReport, by_day: bool) -> None:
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
    report(f"from {used.since} to {used.until}, in UTC")
    print_table(headings[first:], [row[first:] for row in rows])
