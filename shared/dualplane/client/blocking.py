"""The SDK for programs without asyncio. It has the same calls, and runs the async one in a thread of its own.

That thread also answers the broker's heartbeats, however long the program takes between calls.
"""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import partial, wraps
from pathlib import Path
from types import GenericAlias
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, get_args

from anyio import fail_after
from anyio.from_thread import BlockingPortal, start_blocking_portal

from dualplane.client.cluster import Cluster as AsyncCluster
from dualplane.client.cluster import connect as connect_async
from dualplane.client.jobs import Jobs as AsyncJobs
from dualplane.client.stream import Stream as AsyncStream
from dualplane.schemas.wire.results import Result

__all__ = ["Cluster", "Results", "Stream", "connect"]

P = ParamSpec("P")
T = TypeVar("T")


class _Wrapper:
    """An object of the async SDK, and the portal to the thread that it lives in."""

    def __init__(self, inner: Any, portal: BlockingPortal) -> None:
        self._inner = inner
        self._portal = portal

    def _call(self, function: Callable[..., Awaitable[T]], *args: object) -> T:
        future = self._portal.start_task_soon(function, *args)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C the call would otherwise go on, and take a result that nobody gets.


def _blocking(method: Callable[Concatenate[Any, P], Awaitable[T]]) -> Callable[Concatenate[_Wrapper, P], T]:
    """Makes a blocking method out of an async one, with the same arguments and docstring."""

    @wraps(method)
    def call(self: _Wrapper, /, *args: P.args, **options: P.kwargs) -> T:
        return self._call(partial(method, self._inner, *args, **options))

    return call


def _iterating(
    method: Callable[Concatenate[Any, P], AsyncIterator[T]],
) -> Callable[Concatenate[_Wrapper, P], Iterator[T]]:
    @wraps(method)
    def iterate(self: _Wrapper, /, *args: P.args, **options: P.kwargs) -> Iterator[T]:
        items = method(self._inner, *args, **options)
        while (item := self._call(_next_or_none, items, None)) is not None:
            yield item

    _show_return_type(iterate, GenericAlias(Iterator, get_args(method.__annotations__["return"])))
    return iterate


def _entering(
    method: Callable[Concatenate[Any, P], AbstractAsyncContextManager[Any]], wrap: Callable[[Any, BlockingPortal], T]
) -> Callable[Concatenate[_Wrapper, P], AbstractContextManager[T]]:
    @contextlib.contextmanager
    @wraps(method)
    def enter(self: _Wrapper, /, *args: P.args, **options: P.kwargs) -> Iterator[T]:
        with _entered(method(self._inner, *args, **options), self._portal) as inner:
            yield wrap(inner, self._portal)

    _show_return_type(enter, GenericAlias(AbstractContextManager, wrap))
    return enter


@contextlib.contextmanager
def _entered(manager: AbstractAsyncContextManager[T], portal: BlockingPortal) -> Iterator[T]:
    """Enters `manager` in the portal's thread. Ctrl-C cancels the entering, or `connect` would wait for it for ever."""
    opener: asyncio.Task[Any] | None = None

    @contextlib.asynccontextmanager
    async def noting_task() -> AsyncIterator[T]:
        nonlocal opener
        opener = asyncio.current_task()
        async with manager as inner:
            try:
                yield inner
            finally:
                opener = None  # Closing goes on, whatever interrupts the wait for it.

    try:
        with portal.wrap_async_context_manager(noting_task()) as inner:
            yield inner
    finally:
        # asyncio cancels once. A cancel scope would also cancel each step of the clean-up.
        portal.call(lambda: opener and opener.cancel())


def _show_return_type(function: Any, returns: object) -> None:
    """`help()` would otherwise show the async method's."""
    function.__signature__ = inspect.signature(function).replace(return_annotation=returns)


async def _next_or_none(items: AsyncIterator[T], timeout_s: float | None) -> T | None:
    with fail_after(timeout_s):
        return await anext(items, None)


class Stream(_Wrapper):
    """A stream that is open for sending, as `Cluster.publish` yields it."""

    def __init__(self, inner: AsyncStream, portal: BlockingPortal) -> None:
        super().__init__(inner, portal)
        self.name, self.run, self.delivery = inner.name, inner.run, inner.delivery

    send = _blocking(AsyncStream.send)

    def skip_to(self, seq: int) -> None:
        """Leaves frames out. The next one that is sent gets this `seq`, and those in between are `dropped`."""
        self._portal.call(self._inner.skip_to, seq)


class Results(_Wrapper):
    """An iterator over a subscription's results, as `Cluster.subscribe` yields it."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Result:
        return self.get()

    def get(self, timeout_s: float | None = None) -> Result:
        """The next result. Raises `TimeoutError` if none comes in time, and loses nothing by that."""
        result: Result | None = self._call(_next_or_none, self._inner, timeout_s)
        if result is None:
            raise StopIteration
        return result


class Jobs(_Wrapper):
    """Submits and follows batch jobs, as `cluster.jobs`. Each `job` argument is the `id` of a `Job`."""

    submit_video = _blocking(AsyncJobs.submit_video)
    submit_container = _blocking(AsyncJobs.submit_container)
    get = _blocking(AsyncJobs.get)
    report = _blocking(AsyncJobs.report)
    list = _blocking(AsyncJobs.list)
    cancel = _blocking(AsyncJobs.cancel)
    wait = _blocking(AsyncJobs.wait)
    watch = _iterating(AsyncJobs.watch)
    logs = _iterating(AsyncJobs.logs)


class Cluster(_Wrapper):
    """A cluster, as `connect` yields it. Each call blocks until it is done."""

    def __init__(self, inner: AsyncCluster, portal: BlockingPortal) -> None:
        super().__init__(inner, portal)
        self.jobs = Jobs(inner.jobs, portal)

    publish = _entering(AsyncCluster.publish, Stream)
    subscribe = _entering(AsyncCluster.subscribe, Results)
    infer = _blocking(AsyncCluster.infer)
    status = _blocking(AsyncCluster.status)
    subscriptions = _blocking(AsyncCluster.subscriptions)
    explain = _blocking(AsyncCluster.explain)
    usage = _blocking(AsyncCluster.usage)
    events = _iterating(AsyncCluster.events)
    event_page = _blocking(AsyncCluster.event_page)
    picture = _blocking(AsyncCluster.picture)
    counts = _blocking(AsyncCluster.counts)
    uptime = _blocking(AsyncCluster.uptime)
    outcomes = _blocking(AsyncCluster.outcomes)
    delete_stream = _blocking(AsyncCluster.delete_stream)
    delete_subscription = _blocking(AsyncCluster.delete_subscription)


@contextlib.contextmanager
def connect(
    url: str | None = None, token: str | None = None, *, tls_ca: Path | str | None = None, lanes: str | None = None
) -> Iterator[Cluster]:
    """Connects to a cluster, for a `with` block.

    The arguments default to `DUALPLANE_URL`, `DUALPLANE_TOKEN`, `DUALPLANE_TLS_CA` and `DUALPLANE_LANES`.
    """
    connecting = connect_async(url, token, tls_ca=tls_ca, lanes=lanes)
    with start_blocking_portal() as portal, _entered(connecting, portal) as inner:
        yield Cluster(inner, portal)
