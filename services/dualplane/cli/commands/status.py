"""`dualplane status`."""

import time
from typing import Annotated

import typer

from dualplane.cli.output import Json, counted, moment, print_problem, print_table, report, report_json, span
from dualplane.cli.views.jobs import print_jobs
from dualplane.cli.views.subscriptions import print_subscriptions
from dualplane.client import Status
from dualplane.client.blocking import connect
from dualplane.schemas.api.status import TenantStatus
from dualplane.schemas.limits import MIB


def status(
    problems: Annotated[
        bool, typer.Option("--problems", help="Only what is broken, each with its fix. Exits with 1 if anything is.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show the workers, the streams, the subscriptions and any problems."""
    with connect() as cluster:
        now = cluster.status()
    if as_json:
        report_json(now.model_dump_json(include={"problems"} if problems else None))
    else:
        if not problems:
            _print_tables(now)
        for problem in now.problems:
            print_problem(problem)
        if not now.problems:
            report("no problems")
    raise typer.Exit(1 if problems and now.problems else 0)


def _print_tables(now: Status) -> None:
    if now.stale_since:
        report(f"These figures are from {moment(now.stale_since)}.")
        report("")
    workers = [
        (
            w.name,
            w.state,
            w.host,
            ", ".join(f"{d.id} x{d.slots}" for d in w.devices),
            f"{w.load:.0%}",
            f"{w.link_load:.0%}" if any(lane.capacity_bytes_per_s for lane in w.lanes) else None,
            w.streams,
        )
        for w in now.workers
    ]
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
        )
        for s in now.streams
    ]
    tenants = [
        (t.name, f"{t.used:.0%}", f"{t.guaranteed:.0%}", f"{t.ceiling:.0%}", f"{t.weight:g}", t.streams, _queued(t))
        for t in now.tenants
    ]
    for headings, rows in (
        (("WORKER", "STATE", "HOST", "DEVICES", "LOAD", "LANES", "STREAMS"), workers),
        (("STREAM", "STATE", "WORKER", "MODEL", "DELIVERY", "FPS", "P99", "OUTCOMES"), streams),
        (("TENANT", "USED", "GUARANTEED", "CEILING", "WEIGHT", "STREAMS", "MAX QUEUED"), tenants),
    ):
        if rows:
            print_table(headings, rows)
            report("")
    if now.subscriptions:
        print_subscriptions(now.subscriptions)
        report("")
    if now.jobs:
        print_jobs(now.jobs, time.time())
        report("")


def _queued(tenant: TenantStatus) -> str:
    disk = "" if tenant.max_queued_on_disk is None else f", {_size(tenant.max_queued_on_disk)} on disk"
    return _size(tenant.max_queued or 0) + (f"{disk} (default)" if tenant.max_queued_is_default else "")


def _size(size_bytes: int) -> str:
    mib = size_bytes / MIB
    return f"{mib:.0f}MiB" if mib < 1024 else f"{mib / 1024:.1f}GiB"
