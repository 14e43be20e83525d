"""The admin's routes that change the cluster: the site, workers and model files."""

from typing import Annotated

from fastapi import APIRouter, Request
from fastapi.responses import FileResponse

from dualplane.gateway.auth.access import FILES
from dualplane.gateway.http.dependencies import BINARY, TheCaller, provide
from dualplane.gateway.state.site import SiteService
from dualplane.gateway.state.workers import WorkerService
from dualplane.runtime.files.model_folder import ModelFolder
from dualplane.schemas.api.bodies import Applied, Drain
from dualplane.schemas.errors import NotFound
from dualplane.schemas.names import PlainName
from dualplane.schemas.site.error_messages import validate
from dualplane.schemas.site.spec import Site

Sites = Annotated[SiteService, provide(SiteService)]
Workers = Annotated[WorkerService, provide(WorkerService)]
Folder = Annotated[ModelFolder, provide(ModelFolder)]

router = APIRouter(tags=["cluster"])


@router.put("/site")
async def apply_site(
    site: Site,
    request: Request,
    sites: Sites,
    caller: TheCaller,
    dry_run: bool = False,
    prune: bool = False,
    erase_history: bool = False,
) -> Applied:
    """Changes what differs. A model's `source` is a catalog name, `hf:...`, or `sha256:HASH` of an uploaded file."""
    caller.require_admin()
    validate(Site, await request.json())  # Again, since the route's own check ignores unknown keys.
    return await sites.apply(site, dry_run=dry_run, prune=prune, erase_history=erase_history)


@router.delete("/workers/{worker}", status_code=204)
async def forget_worker(worker: PlainName, workers: Workers, caller: TheCaller) -> None:
    """Stops reporting a worker, or another service, that has gone silent for good."""
    caller.require_admin()
    await workers.forget(worker)


@router.put("/workers/{worker}/drain")
async def drain_worker(worker: PlainName, workers: Workers, caller: TheCaller) -> Drain:
    """Starts moving its streams away. It gets none until it is resumed, even if it restarts."""
    caller.require_admin()
    return await workers.drain(worker)


@router.get("/workers/{worker}/drain")
async def watch_drain(worker: PlainName, workers: Workers, caller: TheCaller) -> Drain:
    caller.require_admin()
    return workers.state(worker)


@router.delete("/workers/{worker}/drain")
async def resume_worker(worker: PlainName, workers: Workers, caller: TheCaller) -> Drain:
    caller.require_admin()
    return await workers.resume(worker)


@router.put("/model-files/{sha256}", status_code=204, openapi_extra={"requestBody": BINARY})
async def upload_model_file(sha256: str, request: Request, folder: Folder, caller: TheCaller) -> None:
    caller.require_admin()
    await folder.receive(sha256, request.stream())


@router.head("/model-files/{sha256}", operation_id="find_model_file")
@router.get("/model-files/{sha256}", response_class=FileResponse, responses={200: BINARY})
async def download_model_file(sha256: str, folder: Folder, caller: TheCaller) -> FileResponse:
    if caller.role != FILES:
        caller.require_admin()
    path = folder.path(sha256)
    if not path.exists():
        raise NotFound("no model file has that hash; upload it first")
    return FileResponse(path, media_type="application/octet-stream")
