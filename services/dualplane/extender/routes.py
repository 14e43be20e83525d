"""kube-scheduler's extender protocol, for an extender that keeps its own list of nodes."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

from lightkube.models.core_v1 import Pod
from pydantic import BaseModel, Field, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router

from dualplane.extender.cache import PodFacts, pod_facts
from dualplane.runtime.http.budget import Budget, receive_up_to, receive_within
from dualplane.runtime.http.server import body_length
from dualplane.schemas.errors import DualplaneError, InvalidInput, Refused, TooSlow, first_mistake
from dualplane.schemas.limits import MAX_BUFFERED_BYTES, MIB

_BEST_SCORE = 10
_MAX_BODY_BYTES = 8 * MIB


class PodScheduler(Protocol):
    """What answers kube-scheduler's three calls."""

    def filter_nodes(self, pod: PodFacts, nodes: list[str]) -> list[str]: ...

    def loads(self, uid: str) -> Mapping[str, float]: ...

    async def bind(self, uid: str, node: str) -> None: ...


class _ExtenderArgs(BaseModel):
    pod: dict[str, Any] = Field(alias="Pod")
    nodes: list[str] | None = Field(None, alias="NodeNames")


class _BindingArgs(BaseModel):
    uid: str = Field(alias="PodUID")
    node: str = Field(alias="Node")


def scores(loads: Mapping[str, float]) -> dict[str, int]:
    """Only the least loaded get full marks, so that the rounding makes no tie with them."""
    least, most = min(loads.values(), default=0.0), max(loads.values(), default=0.0)
    return {
        node: _BEST_SCORE if load == least else round((_BEST_SCORE - 1) * (most - load) / (most - least))
        for node, load in loads.items()
    }


def create_app(scheduler: PodScheduler) -> Router:
    async def filter_nodes(body: bytes) -> object:
        pod, nodes = _read_args(body)
        try:
            passed, reason = scheduler.filter_nodes(pod, nodes), "has no room for this pod's tenant"
        except Refused as refusal:
            passed, reason = [], str(refusal)
        return {"NodeNames": passed, "FailedAndUnresolvableNodes": dict.fromkeys({*nodes} - {*passed}, reason)}

    async def prioritize(body: bytes) -> object:
        pod, nodes = _read_args(body)
        marks = scores(scheduler.loads(pod.uid))
        return [{"Host": node, "Score": marks.get(node, 0)} for node in nodes]

    async def bind(body: bytes) -> object:
        choice = _BindingArgs.model_validate_json(body)
        await scheduler.bind(choice.uid, choice.node)
        return {}

    verbs = {"filter": filter_nodes, "prioritize": prioritize, "bind": bind}
    bodies = Budget(MAX_BUFFERED_BYTES, f"{MAX_BUFFERED_BYTES // MIB} MiB of request bodies")
    return Router([Route(f"/{verb}", _endpoint(answer, bodies), methods=["POST"]) for verb, answer in verbs.items()])


def _read_args(body: bytes) -> tuple[PodFacts, list[str]]:
    arguments = _ExtenderArgs.model_validate_json(body)
    if arguments.nodes is None:
        raise InvalidInput("there are no NodeNames; set nodeCacheCapable in kube-scheduler's configuration")
    try:
        pod = Pod.from_dict(arguments.pod)
    except ValueError as error:
        raise InvalidInput(f"the pod is unreadable: {error}") from None
    assert isinstance(pod, Pod)
    return pod_facts(pod), arguments.nodes


def _endpoint(answer: Callable[[bytes], Awaitable[object]], bodies: Budget) -> Callable[[Request], Awaitable[Response]]:
    """kube-scheduler shows the reason only if the status is 200, and then tries the pod again."""

    async def endpoint(request: Request) -> Response:
        try:
            with bodies.claim("the extender's callers") as claim:
                too_large = f"the request has more than {_MAX_BODY_BYTES // MIB} MiB"
                receive = receive_up_to(_MAX_BODY_BYTES, too_large, request.receive)
                receive = receive_within(bodies, claim, body_length(request.scope), _MAX_BODY_BYTES, receive)
                return JSONResponse(await answer(await Request(request.scope, receive).body()))
        except ClientDisconnect:
            return Response(status_code=400)
        except TooSlow as error:
            return JSONResponse({"Error": f"dualplane: {error}"}, 408, {"Connection": "close"})
        except ValidationError as error:
            return JSONResponse({"Error": f"dualplane: {first_mistake(error)}"})
        except DualplaneError as error:
            return JSONResponse({"Error": f"dualplane: {error}"})

    return endpoint
