"""What routes take from a request, checked: services, the caller, names and bodies."""

from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.security import HTTPBearer
from starlette.requests import HTTPConnection

from dualplane.gateway.auth.access import Caller
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.names import checked, plain_name, scoped_name

BEARER = HTTPBearer(auto_error=False)
"""Only describes the token in the OpenAPI document. `AuthMiddleware` checks it."""

BINARY = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}
IMAGE_BODY = {
    "requestBody": {"required": True, "content": {"image/*": {"schema": {"type": "string", "format": "binary"}}}}
}


def provide(kind: type) -> Any:
    """For `Annotated[Kind, provide(Kind)]`, which gives a route the gateway's one service of that type."""

    async def find(connection: HTTPConnection) -> object:
        return connection.app.state.services[kind]

    return Depends(find)


async def _caller(connection: HTTPConnection) -> Caller:
    caller: Caller = connection.state.caller
    return caller


async def _host(connection: HTTPConnection) -> str:
    return connection.url.hostname or ""


async def _scoped(tenant: str, name: str) -> str:
    return checked(scoped_name, f"{checked(plain_name, tenant)}/{name}")


async def read_image(request: Request) -> bytes:
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise InvalidInput("send the image as the whole body, not as a form; with curl, use --data-binary @FILE")
    return await request.body()


TheCaller = Annotated[Caller, Depends(_caller)]
Scoped = Annotated[str, Depends(_scoped)]
Host = Annotated[str, Depends(_host)]
"""The name by which the caller reached us."""
