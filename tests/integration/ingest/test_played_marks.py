import contextlib
import functools

import numpy as np
import pytest

from dualplane.media.images.codec import decode_image
from dualplane.runtime.control.store import Store
from dualplane.schemas.records.bookmarks import BookmarkRecord
from tests.support.fakes.cameras import HttpCamera, encode_clip, in_container
from tests.support.services.ingest import STREAM, IngestHarness
from tests.support.waiting import eventually

FRAMES = 60
PLAYLIST = b"#EXTM3U\n#EXTINF:0.6,\n0.ts\n#EXTINF:0.6,\n1.ts\n#EXT-X-ENDLIST"


def picture(number):
    pixels = np.zeros((240, 320, 3), np.uint8)
    pixels[:, 4 * number : 4 * number + 40] = 255
    return pixels


@functools.cache
def files(b_frames):
    """Each half has one keyframe."""
    clip = encode_clip(map(picture, range(FRAMES)), gop=FRAMES // 2, b_frames=b_frames)
    whole = in_container(clip, "mpegts")
    return {
        "/a.m3u8": PLAYLIST,
        "/0.ts": in_container(clip[: FRAMES // 2], "mpegts"),
        "/1.ts": in_container(clip[FRAMES // 2 :], "mpegts"),
        "/a.ts": (200, {"Content-Length": len(whole), "ETag": "1"}, whole),
    }


@contextlib.asynccontextmanager
async def playing(folder, path, served):
    with HttpCamera() as server:
        server.files = dict(served)
        async with contextlib.aclosing(IngestHarness(folder)) as harness:
            await harness.set(source=server.url(f"{path}?token=secret"), delivery="lossless")
            await harness.start()
            await harness.more(1)
            yield harness


async def played_to_the_end(harness):
    await eventually(lambda: "has ended" in (harness.frames[-1].origin.reason or ""))
    images = [decode_image(frame.image) for frame in harness.frames if frame.image]
    return sorted(round(int((each[9, :, 0] > 128).argmax()) / 4) for each in images)


@pytest.mark.parametrize(("path", "b_frames"), [("a.m3u8", 0), ("a.ts", 2)])
async def test_a_recording_on_a_web_server_gives_each_frame_once_through_a_restart_and_an_edit(
    tmp_path, path, b_frames
):
    async with playing(tmp_path, path, files(b_frames)) as harness:
        await harness.stop()
        await harness.start()
        await eventually(lambda: len(harness.frames) > 10)
        await harness.set(verify_tls=False)
        assert await played_to_the_end(harness) == list(range(FRAMES))
        await (store := Store(harness.control)).refresh()
    assert "secret" not in repr(store.records.of(BookmarkRecord)[STREAM])


async def test_a_recording_whose_bookmark_went_with_its_stream_plays_from_the_start(tmp_path):
    async with playing(tmp_path, "a.ts", files(0)) as harness:
        await played_to_the_end(harness)
        store = Store(harness.control)

        async def has_saved_the_end():
            await store.refresh()
            return store.records.of(BookmarkRecord)[STREAM].played.packets is None

        await eventually(has_saved_the_end)
        await store.delete(BookmarkRecord, STREAM)
        await harness.stop()
        await harness.start()
        await eventually(lambda: sum(bool(frame.image) for frame in harness.frames) > FRAMES)
