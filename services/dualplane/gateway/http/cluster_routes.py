"""The admin's routes: status, usage, profiles, checkups, the site, and model files."""

import contextlib
from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import FileResponse

from dualplane.gateway.auth.access import FILES
from dualplane.gateway.http.dependencies import BINARY, Host, TheCaller, TheDesk
from dualplane.runtime.data.brokers import BROKER_FAILURES
from dualplane.schemas.api.bodies import Applied, Drain
from dualplane.schemas.api.status import Profiles, Status
from dualplane.schemas.api.usage import Period, UsageReport
from dualplane.schemas.control.checkup import Checkup
from dualplane.schemas.errors import NotFound
from dualplane.schemas.names import DEFAULT_TENANT, PlainName
from dualplane.schemas.site.shapes import find_unknown_key
from dualplane.schemas.site.spec import Site

router = APIRouter(tags=["cluster"])


@router.get("/status")
async def status(desk: TheDesk, caller: TheCaller) -> Status:
    """Workers, streams, tenants and problems. A tenant's token sees only that tenant's part."""
    if caller.tenant is None:
        caller.require_admin()
    return desk.status(caller)


@router.get("/usage")
async def usage(period: Annotated[Period, Query()], desk: TheDesk, caller: TheCaller) -> UsageReport:
    """Each tenant's device-seconds, frames and bytes. A tenant's token sees only that tenant's."""
    if caller.tenant is None:
        caller.require_admin()
    return desk.usage(period, caller)


@router.get("/profiles")
async def profiles(desk: TheDesk, caller: TheCaller) -> Profiles:
    """How long each model takes on each kind of device, as measured or estimated."""
    caller.require_admin()
    return desk.profiles()


@router.post("/checkups")
async def check_up(desk: TheDesk, caller: TheCaller, host: Host, throughput: bool = False) -> Checkup:
    """Has every service examine its networks, clock and devices. `throughput` fills each lane for a moment."""
    caller.require_admin()
    checkup = await desk.checkups.run(throughput=throughput)
    with contextlib.suppress(*BROKER_FAILURES):  # Which the checkup has reported.
        return checkup.model_copy(update={"broker": await desk.passes.issue(caller, [DEFAULT_TENANT], host)})
    return checkup


@router.put("/site")
async def apply_site(
    site: Site, request: Request, desk: TheDesk, caller: TheCaller, dry_run: bool = False, prune: bool = False
) -> Applied:
    """Changes what differs. A model's `source` is a catalog name, `hf:...`, or `sha256:HASH` of an uploaded file."""
    caller.require_admin()
    if mistake := find_unknown_key(Site, await request.json()):
        raise mistake
    applied = await desk.editor.apply(site, dry_run=dry_run, prune=prune)
    if not dry_run and any(change.kind == "subscription" for change in applied.changes):
        with contextlib.suppress(*BROKER_FAILURES):  # The gateway's upkeep does it too.
            await desk.broker_users.set_permissions()
    return applied


@router.delete("/workers/{worker}", status_code=204)
async def forget_worker(worker: PlainName, desk: TheDesk, caller: TheCaller) -> None:
    """Stops reporting a worker, or another service, that has gone silent for good."""
    caller.require_admin()
    await desk.health.forget(worker)


@router.put("/workers/{worker}/drain")
async def drain_worker(worker: PlainName, desk: TheDesk, caller: TheCaller) -> Drain:
    """Starts moving its streams away. It gets none until it is resumed, even if it restarts."""
    caller.require_admin()
    return await desk.drains.drain(worker)


@router.get("/workers/{worker}/drain")
async def watch_drain(worker: PlainName, desk: TheDesk, caller: TheCaller) -> Drain:
    caller.require_admin()
    return desk.drains.state(worker)


@router.delete("/workers/{worker}/drain")
async def resume_worker(worker: PlainName, desk: TheDesk, caller: TheCaller) -> Drain:
    caller.require_admin()
    return await desk.drains.resume(worker)


@router.put("/model-files/{sha256}", status_code=204, openapi_extra={"requestBody": BINARY})
async def upload_model_file(sha256: str, request: Request, desk: TheDesk, caller: TheCaller) -> None:
    caller.require_admin()
    await desk.files.folder.receive(sha256, request.stream())


@router.head("/model-files/{sha256}", operation_id="find_model_file")
@router.get("/model-files/{sha256}", response_class=FileResponse, responses={200: BINARY})
async def download_model_file(sha256: str, desk: TheDesk, caller: TheCaller) -> FileResponse:
    if caller.role != FILES:
        caller.require_admin()
    path = desk.files.folder.path(sha256)
    if not path.exists():
        raise NotFound("no model file has that hash; upload it first")
    return FileResponse(path, media_type="application/octet-stream")
