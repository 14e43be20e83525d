"""What happened: events and their pictures, counts, uptime and outcomes."""

import re
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response

from dualplane.gateway.history.questions import CountQuestion, EventQuestion, OutcomeQuestion, Question
from dualplane.gateway.history.service import PICTURE_WAIT_S, HistoryReader
from dualplane.gateway.http.dependencies import TheCaller, provide
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.api.history import Counts, EventPage, Outcomes, Uptime
from dualplane.schemas.api.picture_links import LINK_PATH
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.names import PlainName

History = Annotated[HistoryReader, provide(HistoryReader)]

router = APIRouter(tags=["history"])
links = APIRouter(tags=["history"])

_LINK = LINK_PATH + "/{tenant}/{expires}/{signature}/{picture}.jpg"
_JPEG: dict[int | str, dict[str, Any]] = {
    200: {"content": {"image/jpeg": {"schema": {"type": "string", "format": "binary"}}}}
}
_CACHED_S = 600


@router.get("/events")
async def events(question: Annotated[EventQuestion, Query()], history: History, caller: TheCaller) -> EventPage:
    """One page of stored events. It takes a token that may subscribe."""
    return await history.events(question, caller)


@router.get("/counts", response_model=Counts)
async def counts(question: Annotated[CountQuestion, Query()], history: History, caller: TheCaller) -> Response:
    """Visits and crossings by hour or day, in the site's time zone. It takes a token that may subscribe."""
    return _json(await history.counts(question, caller))


@router.get("/uptime", response_model=Uptime)
async def uptime(question: Annotated[Question, Query()], history: History, caller: TheCaller) -> Response:
    """When each stream was down, and why. For any token of its tenant."""
    return _json(await history.uptime(question, caller))


@router.get("/outcomes", response_model=Outcomes)
async def outcomes(question: Annotated[OutcomeQuestion, Query()], history: History, caller: TheCaller) -> Response:
    """What became of the frames of streams and jobs. For any token of their tenant."""
    return _json(await history.outcomes(question, caller))


@router.get("/pictures/{tenant}/{picture}", response_class=Response, responses=_JPEG)
async def event_picture(
    tenant: PlainName,
    picture: str,
    history: History,
    caller: TheCaller,
    wait_s: Annotated[float, Query(ge=0, le=PICTURE_WAIT_S)] = PICTURE_WAIT_S,
) -> Response:
    """An event's `picture`. One that is not stored yet is waited for. It takes a token that may subscribe."""
    return _jpeg(await history.picture(tenant, _picture_id(picture), caller, wait_s), _CACHED_S)


@links.get(_LINK, response_class=Response, responses=_JPEG)
@links.head(_LINK, include_in_schema=False)
async def linked_picture(tenant: PlainName, expires: int, signature: str, picture: str, history: History) -> Response:
    """The link in an alarm. It needs no token, and works until it expires."""
    image = await history.linked_picture(tenant, _picture_id(picture), expires, signature)
    return _jpeg(image, min(_CACHED_S, max(0, int(expires - wall_s()))))


def _picture_id(text: str) -> str:
    """It becomes a part of the path at the history service."""
    if not re.fullmatch("[0-9a-f]{32}", text):
        raise InvalidInput("this is not the id of a picture; give the `picture` of an event")
    return text


def _json(body: bytes) -> Response:
    return Response(body, media_type="application/json")


def _jpeg(image: bytes, cached_s: int) -> Response:
    headers = {
        "Cache-Control": f"private, max-age={cached_s}",
        "Vary": "Authorization",
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "X-Robots-Tag": "noindex",
    }
    return Response(image, media_type="image/jpeg", headers=headers)
