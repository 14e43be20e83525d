"""`dualplane apply`: makes the cluster match a site file."""

import asyncio
import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated

import typer

from dualplane.cli.site import LocalSite
from dualplane.cli.terminal import Json, report_reply, say, stderr
from dualplane.client.gateway import GatewayClient
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.api.bodies import LoadFit
from dualplane.schemas.api.status import Status, StreamStatus
from dualplane.schemas.errors import cause_and_fix

_SETTLE_TIMEOUT_S = 30.0
_POLL_S = 0.1


def apply(
    file: Annotated[Path, typer.Option("--file", "-f", help="The site file.")],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say what would change, and whether the load would fit.")
    ] = False,
    prune: Annotated[bool, typer.Option("--prune", help="Remove what the file no longer has.")] = False,
    erase_history: Annotated[
        bool, typer.Option("--erase-history", help="Even if a tenant loses stored events, pictures or counts.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Make the cluster match a site file."""
    site = LocalSite.read(file)
    asyncio.run(
        apply_and_report(
            site, GatewayClient(), dry_run=dry_run, prune=prune, erase_history=erase_history, as_json=as_json
        )
    )


async def apply_and_report(
    site: LocalSite,
    gateway: GatewayClient,
    *,
    dry_run: bool = False,
    prune: bool = False,
    erase_history: bool = False,
    as_json: bool = False,
) -> None:
    async with contextlib.aclosing(gateway):
        applied = await site.apply(gateway, dry_run=dry_run, prune=prune, erase_history=erase_history)
        changes = [f"{'would ' if dry_run else ''}{each.action} {each.kind} {each.name}" for each in applied.changes]
        verdict = describe_fit(applied.fit) if applied.fit else ()
        report_reply(applied, [changes or "nothing to change", verdict], as_json=as_json)
        for note in applied.notes:
            say(note)
        if applied.not_pruned:
            say(f"not in the file, and kept without --prune: {', '.join(applied.not_pruned)}")
        if not dry_run:
            with stderr.status("waiting for the streams to start"):
                streams = await _streams_with_problems(gateway, site.site.streams)
            for stream in streams:
                state = "" if stream.state == "running" else f" is {stream.state}"
                say(f"warning: {stream.name}{state}: {stream.reason or 'see `dualplane status`'}")


async def _streams_with_problems(gateway: GatewayClient, names: Collection[str]) -> list[StreamStatus]:
    """Waits for the streams to start, and returns those that did not, or that report a problem."""
    give_up_s = now_s() + _SETTLE_TIMEOUT_S
    while True:
        status = await gateway.ask(Status, "GET", "status")
        streams = [stream for stream in status.streams if stream.name in names]
        pending = [stream for stream in streams if stream.state in ("waiting", "starting")]
        if not pending or not status.workers or now_s() > give_up_s:
            return [stream for stream in streams if stream.reason or stream in pending]
        await asyncio.sleep(_POLL_S)


def describe_fit(fit: LoadFit) -> Iterator[str]:
    """A dry run's verdict on the load, line by line."""
    cause, fix = cause_and_fix(fit.reason or "", "")
    yield {
        True: "the load fits",
        False: f"the load does not fit: {cause}",
        None: f"the load cannot be judged: {cause}",
    }[fit.fits]
    if fix:
        yield f"  fix: {fix}"
    for resource, share in sorted(fit.use.items(), key=lambda each: -each[1]):
        note = "  runs out first" if resource == fit.first_to_run_out else ""
        yield f"  {resource.replace('_', ' '):<11}{share:5.0%}{note}"
    if fit.survives_any_box:
        yield "it survives the loss of any one box, if the brokers do"
    for box, why in fit.vital_boxes.items():
        yield f"it does not survive the loss of {box}: {why}"
