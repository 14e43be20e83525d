"""The history's HTTP interface. Only gateways and outputs services call it, and they have authorised the caller."""

import hmac
import math
from collections.abc import Awaitable, Callable
from typing import Protocol

from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from dualplane.runtime.http.budget import receive_up_to
from dualplane.schemas.api.bodies import ErrorBody, http_status
from dualplane.schemas.api.history import CountQuery, EventQuery, HistoryAnswer, HistoryQuery, OutcomeQuery
from dualplane.schemas.errors import DualplaneError, InvalidInput, NotFound, Unauthorized, first_mistake
from dualplane.schemas.limits import KIB

_MOST_WAIT_S = 10.0
_MAX_BODY_BYTES = 256 * KIB
_QUERIES: dict[str, type[HistoryQuery]] = {
    "events": EventQuery,
    "counts": CountQuery,
    "uptime": HistoryQuery,
    "outcomes": OutcomeQuery,
}


class HistorySource(Protocol):
    """What answers the routes."""

    async def answer(self, query: HistoryQuery) -> HistoryAnswer: ...

    async def picture(self, tenant: str, picture: str, wait_s: float) -> bytes: ...


def create_app(source: HistorySource, token: Callable[[], str | None]) -> ASGIApp:
    def asking(kind: type[HistoryQuery]) -> Callable[[Request], Awaitable[Response]]:
        async def ask(request: Request) -> Response:
            receive = receive_up_to(_MAX_BODY_BYTES, "the question is too long; use fewer filters", request.receive)
            answer = await source.answer(kind.model_validate_json(await Request(request.scope, receive).body()))
            return Response(answer.model_dump_json(), media_type="application/json")

        return ask

    async def picture(request: Request) -> Response:
        tenant, name = request.path_params["tenant"], request.path_params["picture"]
        return Response(await source.picture(tenant, name, _wait_s(request)), media_type="image/jpeg")

    async def unknown(_scope: Scope, _receive: Receive, _send: Send) -> None:
        raise NotFound("the history service has no such route; upgrade it to the gateway's release")

    routes = [Route(f"/{topic}", asking(kind), methods=["POST"]) for topic, kind in _QUERIES.items()]
    router = Router([*routes, Route("/pictures/{tenant}/{picture}", picture)], False, unknown)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        try:
            _check_token(Request(scope), token())
            await router(scope, receive, send)
        except ClientDisconnect:
            pass
        except ValidationError as error:
            await _error_response(first_mistake(error))(scope, receive, send)
        except DualplaneError as error:
            await _error_response(error)(scope, receive, send)

    return app


def _check_token(request: Request, token: str | None) -> None:
    given = request.headers.get("authorization", "").encode()
    if not token or not hmac.compare_digest(given, f"Bearer {token}".encode()):
        raise Unauthorized("the history service answers only gateways and outputs services; ask the gateway")


def _wait_s(request: Request) -> float:
    try:
        wait_s = float(request.query_params.get("wait_s", 0))
    except ValueError:
        wait_s = math.nan
    if not wait_s >= 0:
        raise InvalidInput("wait_s must be a number of seconds, such as 2")
    return min(wait_s, _MOST_WAIT_S)


def _error_response(error: DualplaneError) -> Response:
    return JSONResponse(ErrorBody(error=str(error), path=error.path).model_dump(), http_status(error))
