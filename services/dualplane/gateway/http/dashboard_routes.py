"""The dashboard's own routes. They are internal: outside /v1, and not in the OpenAPI document."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response, WebSocket
from pydantic import ConfigDict, ValidationError

from dualplane.gateway.auth.access import Authenticator
from dualplane.gateway.dashboard import changes
from dualplane.gateway.dashboard.camera_view import CameraView
from dualplane.gateway.dashboard.cameras import CameraService, Edit
from dualplane.gateway.dashboard.models import ModelUploadService, ModelView, NewModel
from dualplane.gateway.dashboard.page import page_files
from dualplane.gateway.dashboard.previews import PreviewService, Viewer
from dualplane.gateway.http.dependencies import Scoped, TheCaller, provide
from dualplane.gateway.http.errors import error_for, error_response
from dualplane.gateway.http.sockets import serve_socket
from dualplane.gateway.state.stream_edits import RegionKind
from dualplane.inference.sources import CATALOG
from dualplane.runtime.files.model_folder import ModelFolder
from dualplane.schemas.codec import Value
from dualplane.schemas.errors import DualplaneError, Forbidden, NotFound, Unavailable, first_mistake
from dualplane.schemas.limits import MAX_MODEL_BYTES
from dualplane.schemas.names import PlainName, ScopedName, tenant_of
from dualplane.schemas.site.error_messages import validate
from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.previews import PreviewSize

Cameras = Annotated[CameraService, provide(CameraService)]
Uploads = Annotated[ModelUploadService, provide(ModelUploadService)]
Folder = Annotated[ModelFolder, provide(ModelFolder)]
Previews = Annotated[PreviewService, provide(PreviewService)]
Auth = Annotated[Authenticator, provide(Authenticator)]
_Editor = Callable[[Edit], Awaitable[None]]

router = APIRouter(include_in_schema=False)

_CAMERA = "/dashboard/api/cameras/{tenant}/{name}"
_REGION = _CAMERA + "/{kind}/{region}"
_SILENCE_S = 15.0
"""A page sends a message every few seconds. One that does not is asleep or cut off, and nobody is watching it."""


class DashboardSession(Value):
    """What the page's token may do."""

    role: str
    tenant: str | None
    may_watch: bool
    may_edit: bool
    catalog: list[str]
    max_model_bytes: int = MAX_MODEL_BYTES


class NewCamera(Value):
    """The body that adds a camera."""

    name: ScopedName
    camera: StreamSpec


class NewRegion(Value):
    """The body that draws a zone, a line or a mask. Its other keys are those of the site file."""

    model_config = ConfigDict(extra="allow")
    name: PlainName


class WatchRequest(Value):
    """From the page. Without a size it stops watching the stream, and without a stream it is only a keep-alive."""

    stream: ScopedName | None = None
    size: PreviewSize | None = None


@router.api_route("/", methods=["GET", "HEAD"])
@router.api_route("/dashboard/static/{file:path}", methods=["GET", "HEAD"])
async def page_file(request: Request) -> Response:
    if (file := page_files().get(request.scope["path"])) is None:
        raise NotFound("the dashboard has no such file; load its page again")
    if request.headers.get("if-none-match") == file.headers["ETag"]:
        return Response(status_code=304, headers=file.headers)
    return Response(file.body, media_type=file.media_type, headers=file.headers)


@router.get("/dashboard/api/session")
async def session(caller: TheCaller) -> DashboardSession:
    if not caller.rights:
        raise Forbidden("this token is for services; log in with one from `dualplane token create`")
    return DashboardSession(
        role=caller.role,
        tenant=caller.tenant,
        may_watch="subscribe" in caller.rights,
        may_edit=caller.is_cluster_admin,
        catalog=sorted(CATALOG),
    )


@router.post("/dashboard/api/cameras/prepare", status_code=204)
async def prepare_camera(new: NewCamera, cameras: Cameras, caller: TheCaller) -> None:
    caller.require_admin()
    await cameras.prepare(new.name, new.camera)


@router.post("/dashboard/api/cameras", status_code=204)
async def add_camera(new: NewCamera, cameras: Cameras, caller: TheCaller) -> None:
    caller.require_admin()
    await cameras.add(new.name, new.camera)


@router.get(_CAMERA)
async def describe_camera(stream: Scoped, cameras: Cameras, caller: TheCaller) -> CameraView:
    caller.require("subscribe", tenant_of(stream))
    return cameras.describe(stream, caller)


async def _editor(stream: Scoped, request: Request, cameras: Cameras, caller: TheCaller) -> _Editor:
    """A page that is cancelled drops its request, and an edit that is still waiting then has no effect."""
    caller.require_admin()
    return lambda edit: cameras.edit(stream, edit, request.is_disconnected)


Editor = Annotated[_Editor, Depends(_editor)]


@router.patch(_CAMERA, status_code=204)
async def change_settings(fields: dict[str, Any], edit: Editor) -> None:
    change = validate(changes.SettingsChange, fields)
    await edit(lambda record: changes.with_settings(record, change))


@router.delete(_CAMERA + "/edits", status_code=204)
async def revert_settings(edit: Editor) -> None:
    await edit(lambda record: changes.reverted(record, ()))


@router.post(_CAMERA + "/{kind}", status_code=204)
async def draw_region(kind: RegionKind, new: NewRegion, edit: Editor) -> None:
    await edit(lambda record: changes.with_new_region(record, kind, new.name, new.model_extra or {}))


@router.patch(_REGION, status_code=204)
async def change_region(kind: RegionKind, region: PlainName, fields: dict[str, Any], edit: Editor) -> None:
    await edit(lambda record: changes.with_changed_region(record, kind, region, fields))


@router.delete(_REGION, status_code=204)
async def erase_region(kind: RegionKind, region: PlainName, edit: Editor) -> None:
    await edit(lambda record: changes.without_region(record, kind, region))


@router.delete(_REGION + "/edits", status_code=204)
async def revert_region(kind: RegionKind, region: PlainName, edit: Editor) -> None:
    await edit(lambda record: changes.reverted(record, (kind, region)))


@router.post("/dashboard/api/model-files")
async def upload_model_file(request: Request, folder: Folder, caller: TheCaller) -> dict[str, str]:
    """Unlike the route of /v1 it asks for no hash, which a page without TLS cannot compute."""
    caller.require_admin()
    return {"sha256": await folder.receive(None, request.stream())}


@router.delete("/dashboard/api/model-files/{sha256}", status_code=204)
async def discard_model_file(sha256: str, uploads: Uploads, caller: TheCaller) -> None:
    caller.require_admin()
    await uploads.discard(sha256)


@router.get("/dashboard/api/models")
async def list_models(uploads: Uploads, caller: TheCaller) -> list[ModelView]:
    caller.require_admin()
    return uploads.views()


@router.post("/dashboard/api/models")
async def add_model(new: NewModel, uploads: Uploads, caller: TheCaller) -> ModelView:
    caller.require_admin()
    return await uploads.add(new)


@router.delete("/dashboard/api/models/{model}", status_code=204)
async def remove_model(model: PlainName, uploads: Uploads, caller: TheCaller) -> None:
    caller.require_admin()
    await uploads.remove(model)


@router.websocket("/dashboard/api/previews")
async def watch_previews(socket: WebSocket, previews: Previews, authenticator: Auth, caller: TheCaller) -> None:
    try:
        with previews.viewer(caller) as viewer:
            parts = partial(_receive_requests, socket, viewer), partial(_send_previews, socket, viewer, previews)
            await serve_socket(socket, caller, authenticator, *parts)
    except DualplaneError as error:
        await socket.send_denial_response(error_response(error_for(caller, error)))


async def _receive_requests(socket: WebSocket, viewer: Viewer) -> None:
    while True:
        try:
            async with asyncio.timeout(_SILENCE_S):
                message = await socket.receive()
            if message["type"] == "websocket.disconnect":
                return
            request = WatchRequest.model_validate_json(message.get("text") or "")
        except TimeoutError:
            raise Unavailable(f"the page was silent for {_SILENCE_S:g} s; connect again") from None
        except ValidationError as error:
            raise first_mistake(error) from None
        if request.stream:
            viewer.watch(request.stream, request.size)


async def _send_previews(socket: WebSocket, viewer: Viewer, previews: PreviewService) -> None:
    while True:
        if message := previews.message(await viewer.next_preview()):
            await socket.send_bytes(message)
