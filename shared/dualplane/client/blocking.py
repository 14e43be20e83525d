"""The SDK for programs without asyncio. It has the same calls, and runs the async one in a thread of its own.

That thread also answers the broker's heartbeats, however long the program takes between calls.
"""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from datetime import date
from functools import partial, wraps
from pathlib import Path
from typing import Any, ParamSpec, Self, TypeVar

from anyio import fail_after
from anyio.from_thread import BlockingPortal, start_blocking_portal

from dualplane.client import cluster, jobs, stream
from dualplane.client.images import Channels, Image
from dualplane.schemas.api.status import Explanation, Status, SubscriptionStatus
from dualplane.schemas.api.usage import UsageReport
from dualplane.schemas.site.spec import Delivery
from dualplane.schemas.wire.results import Result

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")

__all__ = ["Cluster", "Results", "Stream", "connect"]


@contextlib.contextmanager
def connect(
    url: str | None = None, token: str | None = None, *, tls_ca: Path | str | None = None, lanes: str | None = None
) -> Iterator["Cluster"]:
    """Connects to a cluster, for a `with` block.

    The arguments default to `DUALPLANE_URL`, `DUALPLANE_TOKEN`, `DUALPLANE_TLS_CA` and `DUALPLANE_LANES`.
    """
    connecting = cluster.connect(url, token, tls_ca=tls_ca, lanes=lanes)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(connecting) as inner:
        yield Cluster(inner, portal)


def _documented_like(original: type) -> Callable[[type[Answer]], type[Answer]]:
    """Gives each method the docstring of the async one that it wraps, for `help`."""

    def decorate(wrapper: type[Answer]) -> type[Answer]:
        for name, method in vars(wrapper).items():
            if not name.startswith("_"):
                method.__doc__ = getattr(original, name).__doc__
        return wrapper

    return decorate


@_documented_like(stream.Stream)
class Stream:
    """A stream that is open for sending, as `Cluster.publish` yields it."""

    def __init__(self, inner: stream.Stream, portal: BlockingPortal) -> None:
        self.name, self.run, self.delivery = inner.name, inner.run, inner.delivery
        self._inner = inner
        self._portal = portal

    def send(
        self,
        image: Image,
        meta: Mapping[str, Any] | None = None,
        *,
        captured_at: float | None = None,
        channels: Channels = "bgr",
        timeout_s: float | None = None,
        last: bool = False,
    ) -> int:
        send = partial(self._inner.send, captured_at=captured_at, channels=channels, timeout_s=timeout_s, last=last)
        return self._portal.call(send, image, meta)

    def skip_to(self, seq: int) -> None:
        self._portal.call(self._inner.skip_to, seq)


class Results:
    """An iterator over a subscription's results, as `Cluster.subscribe` yields it."""

    def __init__(self, inner: AsyncIterator[Result], portal: BlockingPortal) -> None:
        self._inner = inner
        self._portal = portal

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Result:
        return self.get()

    def get(self, timeout_s: float | None = None) -> Result:
        """The next result. Raises `TimeoutError` if none comes in time, and loses nothing by that."""

        async def take() -> Result | None:
            with fail_after(timeout_s):
                return await anext(self._inner, None)

        result = self._portal.call(take)
        if result is None:
            raise StopIteration
        return result


class Jobs:
    """`cluster.jobs`, with the same calls and arguments as in the async SDK."""

    def __init__(self, inner: jobs.Jobs, portal: BlockingPortal) -> None:
        self.submit_video = _blocking(inner.submit_video, portal)
        self.submit_container = _blocking(inner.submit_container, portal)
        self.get = _blocking(inner.get, portal)
        self.list = _blocking(inner.list, portal)
        self.cancel = _blocking(inner.cancel, portal)
        self.wait = _blocking(inner.wait, portal)
        self.watch = _iterating(inner.watch, portal)
        self.logs = _iterating(inner.logs, portal)


@_documented_like(cluster.Cluster)
class Cluster:
    """A cluster, as `connect` yields it. Each call blocks until it is done."""

    def __init__(self, inner: cluster.Cluster, portal: BlockingPortal) -> None:
        self.jobs = Jobs(inner.jobs, portal)
        self._inner = inner
        self._portal = portal

    @contextlib.contextmanager
    def publish(
        self,
        stream: str,
        *,
        model: str | None = None,
        delivery: Delivery | None = None,
        fps: float | None = None,
        deadline: float | str | None = None,
        priority: int | None = None,
        min_fps: float | None = None,
        track: bool | None = None,
    ) -> Iterator[Stream]:
        opening = self._inner.publish(
            stream,
            model=model,
            delivery=delivery,
            fps=fps,
            deadline=deadline,
            priority=priority,
            min_fps=min_fps,
            track=track,
        )
        with self._portal.wrap_async_context_manager(opening) as inner:
            yield Stream(inner, self._portal)

    @contextlib.contextmanager
    def subscribe(self, pattern: str, *, durable: str | None = None) -> Iterator[Results]:
        with self._portal.wrap_async_context_manager(self._inner.subscribe(pattern, durable=durable)) as inner:
            yield Results(inner, self._portal)

    def infer(self, image: Image, *, model: str, tenant: str | None = None, channels: Channels = "bgr") -> Result:
        return self._portal.call(partial(self._inner.infer, image, model=model, tenant=tenant, channels=channels))

    def status(self) -> Status:
        return self._portal.call(self._inner.status)

    def subscriptions(self) -> list[SubscriptionStatus]:
        return self._portal.call(self._inner.subscriptions)

    def explain(self, stream: str) -> Explanation:
        return self._portal.call(self._inner.explain, stream)

    def usage(
        self, *, since: date | str | None = None, until: date | str | None = None, by_day: bool = False
    ) -> UsageReport:
        return self._portal.call(partial(self._inner.usage, since=since, until=until, by_day=by_day))

    def delete_stream(self, stream: str, *, force: bool = False) -> None:
        self._portal.call(partial(self._inner.delete_stream, stream, force=force))

    def delete_subscription(self, subscription: str, *, force: bool = False) -> None:
        self._portal.call(partial(self._inner.delete_subscription, subscription, force=force))


def _blocking(call: Callable[Arguments, Awaitable[Answer]], portal: BlockingPortal) -> Callable[Arguments, Answer]:
    @wraps(call)
    def blocking_call(*args: Arguments.args, **options: Arguments.kwargs) -> Answer:
        return portal.call(partial(call, *args, **options))

    return blocking_call


def _iterating(
    call: Callable[Arguments, AsyncIterator[Answer]], portal: BlockingPortal
) -> Callable[Arguments, Iterator[Answer]]:
    @wraps(call)
    def blocking_call(*args: Arguments.args, **options: Arguments.kwargs) -> Iterator[Answer]:
        items = call(*args, **options)

        async def take() -> Answer | None:
            return await anext(items, None)

        while (item := portal.call(take)) is not None:
            yield item

    return blocking_call
