"""The producer's routes: streams, their runs and frames, and single images."""

import json
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request
from pydantic import FiniteFloat

from dualplane.gateway.auth.broker_users import BrokerCredentials
from dualplane.gateway.http.dependencies import IMAGE_BODY, Host, Scoped, TheCaller, provide, read_image
from dualplane.gateway.producers import InferService, ProducerService
from dualplane.gateway.state.streams import StreamService
from dualplane.gateway.status.service import StatusService
from dualplane.schemas.api.bodies import Accepted, OpenedRun, RunEnd, StreamLocation, StreamOptions
from dualplane.schemas.api.status import Explanation
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.names import DEFAULT_TENANT, PlainName, tenant_of
from dualplane.schemas.wire.frames import check_meta
from dualplane.schemas.wire.results import Result

Streams = Annotated[StreamService, provide(StreamService)]
Credentials = Annotated[BrokerCredentials, provide(BrokerCredentials)]
Reports = Annotated[StatusService, provide(StatusService)]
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


@router.put(_STREAM)
async def open_stream(
    stream: Scoped, options: StreamOptions, streams: Streams, credentials: Credentials, caller: TheCaller, host: Host
) -> StreamLocation:
    """Creates the stream if need be, waits until a worker is ready, and says where its frames go."""
    caller.require("produce", tenant_of(stream))
    queue = await streams.open(stream, options, may_add_model=caller.is_cluster_admin)
    return StreamLocation(broker=await credentials.issue(caller, [queue.tenant], host), queue=queue)


@router.get(_STREAM)
async def locate_stream(
    stream: Scoped, streams: Streams, credentials: Credentials, caller: TheCaller, host: Host
) -> StreamLocation:
    caller.require("produce", tenant_of(stream))
    queue = streams.queue(stream)
    return StreamLocation(broker=await credentials.issue(caller, [queue.tenant], host), queue=queue)


@router.get(_STREAM + "/explanation")
async def explain_stream(stream: Scoped, reports: Reports, caller: TheCaller) -> Explanation:
    """Why it runs where it does, where its time goes, and why frames were shed. For any token of its tenant."""
    caller.require_access(tenant_of(stream))
    return await reports.explain(stream, caller)


@router.delete(_STREAM, status_code=204)
async def delete_stream(stream: Scoped, streams: Streams, caller: TheCaller, force: bool = False) -> None:
    """Without `force`, refused while lossless frames are waiting."""
    caller.require("produce", tenant_of(stream))
    record = streams.find(stream)
    if record.from_site or record.spec.source is not None:
        caller.require_admin()
    await streams.delete(stream, force=force)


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
