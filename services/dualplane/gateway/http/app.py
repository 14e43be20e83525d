"""The HTTP application: its routes, and one shape for every error."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from dualplane.gateway.auth.access import Authenticator
from dualplane.gateway.dashboard.page import page_files
from dualplane.gateway.health.probes import DiskProbe
from dualplane.gateway.http import (
    dashboard_routes,
    history_routes,
    job_routes,
    output_routes,
    result_routes,
    site_routes,
    status_routes,
    stream_routes,
    token_routes,
)
from dualplane.gateway.http.dependencies import BEARER
from dualplane.gateway.http.errors import error_for, error_response
from dualplane.gateway.http.middleware import AuthMiddleware
from dualplane.schemas.api.bodies import ErrorBody
from dualplane.schemas.errors import DualplaneError, InvalidInput, Unavailable, mistake_in

_ROUTES = (
    status_routes,
    site_routes,
    stream_routes,
    result_routes,
    history_routes,
    job_routes,
    output_routes,
    token_routes,
)
_ERRORS: dict[int | str, dict[str, Any]] = {"4XX": {"model": ErrorBody}, "503": {"model": ErrorBody}}
_DISK_FULL = (
    "a disk of the cluster is full, so nothing can be stored; "
    "make room on the one that `dualplane status --problems` shows an admin, and try again"
)


def describe_app() -> FastAPI:
    """The routes alone, which is enough for the OpenAPI document."""
    # No documentation pages: they would load their scripts from the internet.
    app = FastAPI(title="dualplane gateway", version="1", docs_url=None, redoc_url=None)
    for routes in _ROUTES:
        app.include_router(routes.router, prefix="/v1", dependencies=[Depends(BEARER)], responses=_ERRORS)
    app.include_router(history_routes.links, responses=_ERRORS)
    app.include_router(result_routes.sockets, prefix="/v1")
    app.include_router(job_routes.for_services, prefix="/v1")
    return app


def create_app(
    services: Iterable[object], authenticator: Authenticator, disks: DiskProbe, replies: Counter[int]
) -> FastAPI:
    """Routes ask for `services` by type. `replies` is counted up, by HTTP status."""
    app = describe_app()
    app.state.services = {type(service): service for service in services}
    app.include_router(dashboard_routes.router)
    app.add_middleware(AuthMiddleware, authenticator=authenticator, replies=replies, public=page_files())
    for expected in (DualplaneError, RequestValidationError, HTTPException, ClientDisconnect):
        app.add_exception_handler(expected, partial(_answer, disks))
    return app


async def _answer(disks: DiskProbe, request: Request, error: Exception) -> Response:
    match error:
        # Whatever failed, that is what to fix first.
        case Unavailable() if hasattr(request.state, "caller") and await disks.any_stops_changes():
            return error_response(Unavailable(_DISK_FULL))
        case DualplaneError():
            return error_response(error_for(getattr(request.state, "caller", None), error))
        case HTTPException(__cause__=DualplaneError() as cause):  # FastAPI wraps what reading a body raises.
            return error_response(cause)
        case HTTPException(__cause__=UnicodeDecodeError() as cause):
            return error_response(InvalidInput(f"body: byte {cause.start + 1} is not UTF-8; send it as UTF-8"))
        case HTTPException():
            return JSONResponse(ErrorBody(error=error.detail).model_dump(), error.status_code, error.headers)
        case RequestValidationError():
            # The first key says only which part of the request it was.
            return error_response(mistake_in(({**each, "loc": each["loc"][1:]} for each in error.errors()), "body"))
    return Response(status_code=400)
