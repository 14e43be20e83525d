"""Makes the pictures of events, and publishes them for the history."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable

from dualplane.media.errors import BadFrame
from dualplane.media.images.codec import thumbnail
from dualplane.media.images.headers import is_plain_jpeg, is_slow
from dualplane.runtime.data.plane import DataPlane, Full
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.codec import encode
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.limits import KIB
from dualplane.schemas.wire.history import PICTURES_KEY, EventPicture
from dualplane.worker.scheduling.decoding_pool import DecodingPool
from dualplane.worker.streams.pictures import WaitingPicture
from dualplane.worker.streams.result_queue import ResultQueue

log = logging.getLogger(__name__)

MOST_SIDE_PX = 1280
MOST_BYTES = 256 * KIB
_SLOW_IMAGE_S = 8.0
"""An event waits no longer for its picture to be decoded. A move waits a little longer for the event."""
_MOST_REFUSED_S = 15.0
"""A queue may refuse while its broker starts. If that lasts, events go on without pictures."""

MakeJpeg = Callable[[str, WaitingPicture], Awaitable[bytes]]
"""For a tenant. Raises a `DualplaneError` if it cannot."""


class JpegMaker:
    """Makes an image a small upright JPEG without metadata, off the event loop, and one at a time for each tenant."""

    def __init__(self, decoding: DecodingPool) -> None:
        self._decoding = decoding
        self._locks = defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def make(self, tenant: str, picture: WaitingPicture) -> bytes:
        image = picture.image
        if len(image) <= MOST_BYTES and is_plain_jpeg(image, MOST_SIDE_PX):
            return image
        if is_slow(image) or not picture.has_run:
            image = await self._in_child_process(tenant, image)
            if len(image) <= MOST_BYTES:
                return image
        async with self._locks[tenant]:
            return await asyncio.to_thread(_small_jpeg, image)

    async def _in_child_process(self, tenant: str, image: bytes) -> bytes:
        try:
            async with asyncio.timeout(_SLOW_IMAGE_S), self._locks[tenant]:
                return await self._decoding.thumbnail(tenant, image, MOST_SIDE_PX)
        except TimeoutError:
            raise BadFrame(f"it was not decoded within {_SLOW_IMAGE_S:g} s; send smaller JPEGs") from None


def _small_jpeg(image: bytes) -> bytes:
    side_px = MOST_SIDE_PX
    while len(image := thumbnail(image, side_px)) > MOST_BYTES:
        side_px = side_px * 2 // 3
    return image


class PictureSender:
    """Publishes a stream's waiting pictures. One that cannot be had is taken off its events, which go on without."""

    def __init__(self, make_jpeg: MakeJpeg) -> None:
        self.counts = Counter[tuple[str, str]]()
        """By tenant, and `sent` or `failed`."""
        self._make_jpeg = make_jpeg
        self._refused_since_s: dict[tuple[DataPlane, str], float] = {}

    async def send(self, plane: DataPlane, results: ResultQueue) -> None:
        """Returns once none waits. Raises if the broker fails, and the rest then wait for the next call."""
        while waiting := list(results.pictures.waiting):
            sending = (self._send(plane, results, picture) for picture in waiting)
            for error in await asyncio.gather(*sending, return_exceptions=True):
                if error:
                    raise error

    async def _send(self, plane: DataPlane, results: ResultQueue, picture: WaitingPicture) -> None:
        stream = results.stream
        key = (plane, stream.tenant)
        try:
            if stream.takes_pictures and picture.message is None:
                image = await self._make_jpeg(stream.tenant, picture)
                picture.message = encode(EventPicture(id=picture.id, stream=stream.name, image=image))
        except Exception as error:  # noqa: BLE001 - Whatever is wrong with an image, it must not cost the event.
            self._give_up(results, picture, error)
            return
        if not (stream.takes_pictures and picture.message):
            results.drop_picture(picture)
            return
        try:
            await plane.publish(stream.tenant, [PICTURES_KEY], picture.message, persistent=True)
        except Full:
            refused = Unavailable("the history's queue of pictures refuses them; check RabbitMQ's nodes")
            if now_s() - self._refused_since_s.setdefault(key, now_s()) < _MOST_REFUSED_S:
                raise refused from None
            self._give_up(results, picture, refused)
            return
        self._refused_since_s.pop(key, None)
        self.counts[stream.tenant, "sent"] += 1
        results.pictures.note_sent(picture)

    def _give_up(self, results: ResultQueue, picture: WaitingPicture, error: Exception) -> None:
        name, trace = results.stream.name, None if isinstance(error, DualplaneError) else error
        log.warning("an event of %s has no picture: %s", name, error, exc_info=trace, extra={"stream": name})
        self.counts[results.stream.tenant, "failed"] += 1
        results.drop_picture(picture)
