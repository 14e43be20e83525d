"""The producer's routes: runs, frames and single images."""

import json
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request
from pydantic import FiniteFloat

from dualplane.gateway.http.dependencies import IMAGE_BODY, Scoped, TheCaller, provide, read_image
from dualplane.gateway.producers import InferService, ProducerService
from dualplane.schemas.api.bodies import Accepted, OpenedRun, RunEnd, StreamOptions
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.names import DEFAULT_TENANT, PlainName, tenant_of
from dualplane.schemas.wire.frames import check_meta
from dualplane.schemas.wire.results import Result

Producers = Annotated[ProducerService, provide(ProducerService)]
Infer = Annotated[InferService, provide(InferService)]

router = APIRouter(tags=["streams"])

_STREAM = "/streams/{tenant}/{name}"


class FrameQuery(StreamOptions):
    """The query string of a frame."""

    meta: str = "{}"
    """A JSON object that comes back in the result."""
    captured_at: FiniteFloat | None = None
    """Unix time. By default, now."""


@router.post(_STREAM + "/runs", status_code=201)
async def open_run(stream: Scoped, producers: Producers, caller: TheCaller) -> OpenedRun:
    """For a producer that talks to the broker itself, once it holds the stream's lease."""
    caller.require("produce", tenant_of(stream))
    return await producers.runs(stream).open_run()


@router.post(_STREAM + "/runs/{run}/end", status_code=204)
async def close_run(
    stream: Scoped, run: Annotated[str, Path(max_length=64)], end: RunEnd, producers: Producers, caller: TheCaller
) -> None:
    caller.require("produce", tenant_of(stream))
    await producers.runs(stream).close_run(run, end.count)


@router.post(_STREAM + "/blocked", status_code=204)
async def report_blockage(stream: Scoped, producers: Producers, caller: TheCaller) -> None:
    """For a producer that talks to the broker itself: every 2 s, for as long as the broker does not take its frame."""
    caller.require("produce", tenant_of(stream))
    producers.note_blocked(stream)


@router.post(_STREAM + "/frames", status_code=202, openapi_extra=IMAGE_BODY)
async def send_frame(
    stream: Scoped, query: Annotated[FrameQuery, Query()], request: Request, producers: Producers, caller: TheCaller
) -> Accepted:
    """The body is one encoded image. The reply comes once the broker has accepted it."""
    caller.require("produce", tenant_of(stream))
    options = StreamOptions.model_validate(query.model_dump())
    meta, image = _parse_meta(query.meta), await read_image(request)
    return await producers.send(stream, options, image, meta, query.captured_at, may_add_model=caller.is_cluster_admin)


@router.post("/infer", openapi_extra=IMAGE_BODY)
async def infer(
    model: PlainName, request: Request, service: Infer, caller: TheCaller, tenant: PlainName | None = None
) -> Result:
    """The body is one encoded image, and the reply is its result. `tenant` defaults to the token's."""
    tenant = tenant or caller.tenant or DEFAULT_TENANT
    caller.require("produce", tenant)
    return await service.infer(tenant, model, await read_image(request), may_add_model=caller.is_cluster_admin)


def _parse_meta(text: str) -> dict[str, Any]:
    try:
        meta = json.loads(text)
    except (ValueError, RecursionError):
        meta = None
    if not isinstance(meta, dict):
        raise InvalidInput('meta must be a JSON object, such as {"till": 3}')
    return check_meta(meta)
