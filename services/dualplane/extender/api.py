"""The extender's calls to the API server. Each has a deadline, and fails with one of dualplane's errors."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any

import httpx2
from lightkube import ALL_NS, AsyncClient, KubeConfig
from lightkube.exceptions import ApiError, ConfigError
from lightkube.models.core_v1 import ObjectReference
from lightkube.models.meta_v1 import DeleteOptions, ObjectMeta, Preconditions
from lightkube.operators import not_in
from lightkube.resources.core_v1 import Pod, PodBinding, PodEviction
from lightkube.types import PatchType
from yaml import YAMLError

from dualplane.extender.cache import PodFacts
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.errors import Forbidden, InvalidInput, NotFound, Refused, Unavailable

_CALL_S = 10.0
_LIST_S = 120.0
_WATCH_S = 600.0
"""A watch can fall silent without an error, so each ends in a new list."""
_PAGE = 500
_UNENDED: dict[str, Any] = {"status.phase": not_in(["Succeeded", "Failed"])}
_WOKEN = "dualplane/woken-at"


class EvictionBlocked(Refused):
    """A disruption budget forbids the eviction."""


class _Binding(PodBinding):
    """lightkube reads the answer as one too, though it is a Status, which has no target."""

    target: Any = None


@contextlib.asynccontextmanager
async def _calling(to: str, limit_s: float = _CALL_S) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(limit_s):
            yield
    except httpx2.HTTPStatusError as error:
        status = error.status if isinstance(error, ApiError) else None
        code, message = (status.code, status.message or "") if status else (error.response.status_code, "")
        if code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise Forbidden(f"may not {to}; bind the cluster role dualplane-extender to its account") from None
        if code in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT, HTTPStatus.GONE):
            raise NotFound(f"cannot {to}: {message}") from None
        if "disruptionbudget" in message.lower().replace(" ", ""):
            raise EvictionBlocked(message) from None
        raise Unavailable(f"cannot {to}: the API server answered {code} {message}".strip()) from None
    except (httpx2.HTTPError, TimeoutError, ConfigError, OSError) as error:
        raise Unavailable(f"cannot {to}: the API server is out of reach ({type(error).__name__})") from None
    except ValueError as error:
        raise Unavailable(f"cannot {to}: the answer is unreadable ({error})") from None


class Kubernetes:
    """A client of the Kubernetes API server."""

    def __init__(self, kubeconfig: Path | None) -> None:
        """Never a user's own kubeconfig by default: this service evicts pods."""
        try:
            config = KubeConfig.from_file(kubeconfig) if kubeconfig else KubeConfig.from_service_account()
            self._client = AsyncClient(config, timeout=httpx2.Timeout(_LIST_S), trust_env=False)
        except (ConfigError, OSError, YAMLError, AttributeError, LookupError, TypeError, ValueError):
            # Without the parser's words, which may quote a token.
            problem = f"cannot use {kubeconfig} as a kubeconfig" if kubeconfig else "this is no pod with an account"
            raise InvalidInput(f"{problem}; set DUALPLANE_KUBECONFIG to a file that kubectl accepts") from None

    async def close(self) -> None:
        await self._client.close()

    async def follow(
        self, kind: Any, listed: Callable[[list[Any]], None], changed: Callable[[Any, bool], None]
    ) -> None:
        """Lists, and then watches; `changed` is told whether the object is gone. Returns when a new list is due."""
        scope: dict[str, Any] = {"namespace": ALL_NS, "fields": _UNENDED} if kind is Pod else {}
        plural = f"{kind.__name__.lower()}s"
        async with _calling(f"list {plural}", _LIST_S):
            listing = self._client.list(kind, chunk_size=_PAGE, **scope)
            listed([each async for each in listing])
        with contextlib.suppress(NotFound):  # The server no longer has that version.
            async with _calling(f"watch {plural}", 2 * _WATCH_S):
                # lightkube cuts an event in two at U+0085, which anybody can put into a pod. A list is read whole.
                with contextlib.suppress(TimeoutError, ValueError):
                    async with asyncio.timeout(_WATCH_S):
                        changes = self._client.watch(kind, resource_version=listing.resourceVersion, **scope)
                        async for event, each in changes:
                            changed(each, event == "DELETED")

    async def bind(self, pod: PodFacts, node: str) -> None:
        about = ObjectMeta(name=pod.name, namespace=pod.namespace, uid=pod.uid)
        binding = _Binding(metadata=about, target=ObjectReference(kind="Node", name=node))
        async with _calling(f"bind {pod}"):
            await self._client.create(binding, pod.name, namespace=pod.namespace)

    async def evict(self, pod: PodFacts) -> None:
        options = DeleteOptions(gracePeriodSeconds=pod.grace_s, preconditions=Preconditions(uid=pod.uid))
        eviction = PodEviction(metadata=ObjectMeta(name=pod.name, namespace=pod.namespace), deleteOptions=options)
        async with _calling(f"evict {pod}"):
            await self._client.create(eviction, pod.name, namespace=pod.namespace)

    async def delete(self, pod: PodFacts) -> None:
        async with _calling(f"delete {pod}"):
            now = await self._client.get(Pod, pod.name, namespace=pod.namespace)
            if now.metadata and now.metadata.uid == pod.uid:
                await self._client.delete(Pod, pod.name, namespace=pod.namespace, grace_period=pod.grace_s)

    async def wake(self, pod: PodFacts) -> None:
        """Any change to a pod has it tried again. One through its status needs no right to change what it runs."""
        change = {"metadata": {"annotations": {_WOKEN: f"{wall_s():.3f}"}}}
        async with _calling(f"wake {pod}"):
            await self._client.patch(Pod.Status, pod.name, change, namespace=pod.namespace, patch_type=PatchType.MERGE)
