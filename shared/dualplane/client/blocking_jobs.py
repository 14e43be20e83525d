"""`cluster.jobs` for programs without asyncio."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial, wraps
from typing import ParamSpec, TypeVar

from anyio.from_thread import BlockingPortal

from dualplane.client import jobs

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")


class Jobs:
    """Each call takes the arguments of its async twin."""

    def __init__(self, inner: jobs.Jobs, portal: BlockingPortal) -> None:
        self.submit_video = _blocking(inner.submit_video, portal)
        self.submit_container = _blocking(inner.submit_container, portal)
        self.get = _blocking(inner.get, portal)
        self.list = _blocking(inner.list, portal)
        self.cancel = _blocking(inner.cancel, portal)
        self.wait = _blocking(inner.wait, portal)
        self.watch = _iterating(inner.watch, portal)
        self.logs = _iterating(inner.logs, portal)


def _blocking(call: Callable[Arguments, Awaitable[Answer]], portal: BlockingPortal) -> Callable[Arguments, Answer]:
    @wraps(call)
    def twin(*args: Arguments.args, **options: Arguments.kwargs) -> Answer:
        return portal.call(partial(call, *args, **options))

    return twin


def _iterating(
    call: Callable[Arguments, AsyncIterator[Answer]], portal: BlockingPortal
) -> Callable[Arguments, Iterator[Answer]]:
    @wraps(call)
    def twin(*args: Arguments.args, **options: Arguments.kwargs) -> Iterator[Answer]:
        items = call(*args, **options)

        async def take() -> Answer | None:
            return await anext(items, None)

        while (item := portal.call(take)) is not None:
            yield item

    return twin
