"""The dashboard's own routes. They are internal: outside /v1, and not in the OpenAPI document."""

import asyncio
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Request, Response, WebSocket
from pydantic import ValidationError

from dualplane.gateway.auth.access import Authenticator
from dualplane.gateway.dashboard.cameras import CameraService, CameraView
from dualplane.gateway.dashboard.page import page_files
from dualplane.gateway.dashboard.previews import PreviewService, Viewer
from dualplane.gateway.http.dependencies import Scoped, TheCaller, provide
from dualplane.gateway.http.errors import error_for, error_response
from dualplane.gateway.http.sockets import serve_socket
from dualplane.inference.sources import CATALOG
from dualplane.schemas.codec import Value
from dualplane.schemas.errors import DualplaneError, Forbidden, NotFound, Unavailable, first_mistake
from dualplane.schemas.names import PlainName, ScopedName, tenant_of
from dualplane.schemas.site.spec import StreamSpec, ZoneSpec
from dualplane.schemas.wire.previews import PreviewSize

Cameras = Annotated[CameraService, provide(CameraService)]
Previews = Annotated[PreviewService, provide(PreviewService)]
Auth = Annotated[Authenticator, provide(Authenticator)]

router = APIRouter(include_in_schema=False)

_CAMERA = "/dashboard/api/cameras/{tenant}/{name}"
_SILENCE_S = 15.0
"""A page sends a message every few seconds. One that does not is asleep or cut off, and nobody is watching it."""


class DashboardSession(Value):
    """What the page's token may do."""

    role: str
    tenant: str | None
    may_watch: bool
    may_edit: bool
    catalog: list[str]


class NewCamera(Value):
    """The body that adds a camera."""

    name: ScopedName
    camera: StreamSpec


class NewZone(ZoneSpec):
    """The body that draws a zone."""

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


@router.post("/dashboard/api/cameras", status_code=204)
async def add_camera(new: NewCamera, cameras: Cameras, caller: TheCaller) -> None:
    caller.require_admin()
    await cameras.add(new.name, new.camera)


@router.get(_CAMERA)
async def describe_camera(stream: Scoped, cameras: Cameras, caller: TheCaller) -> CameraView:
    caller.require("subscribe", tenant_of(stream))
    return cameras.describe(stream, caller)


@router.post(_CAMERA + "/zones", status_code=204)
async def draw_zone(stream: Scoped, new: NewZone, cameras: Cameras, caller: TheCaller) -> None:
    caller.require_admin()
    await cameras.draw_zone(stream, new.name, ZoneSpec(**new.model_dump(exclude={"name"})))


@router.delete(_CAMERA + "/zones/{zone}", status_code=204)
async def erase_zone(stream: Scoped, zone: PlainName, cameras: Cameras, caller: TheCaller) -> None:
    caller.require_admin()
    await cameras.erase_zone(stream, zone)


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
