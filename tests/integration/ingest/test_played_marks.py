import contextlib
import functools
import re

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
    """Without B-frames, each half has a keyframe."""
    clip = encode_clip(map(picture, range(FRAMES)), gop=FRAMES if b_frames else FRAMES // 2, b_frames=b_frames)
    whole = in_container(clip, "mpegts")
    return {
        "/a.m3u8": PLAYLIST,
        "/0.ts": in_container(clip[: FRAMES // 2], "mpegts"),
        "/1.ts": in_container(clip[FRAMES // 2 :], "mpegts"),
        "/a.ts": (200, {"Content-Length": len(whole), "ETag": "1"}, whole),
    }


class FailingOnce(dict):
    """The second segment is refused the first time."""

    has_failed = False

    def get(self, path):
        if path == "/1.ts" and not self.has_failed:
            self.has_failed = True
            return 410, {}
        return super().get(path)


@contextlib.asynccontextmanager
async def playing(folder, path, served):
    with HttpCamera() as server:
        server.files = dict(served)
        async with contextlib.aclosing(IngestHarness(folder)) as harness:
            await harness.set(source=server.url(f"{path}?token=secret"), delivery="lossless")
            await harness.start()
            await harness.more(1)
            yield harness, server


async def played_to_the_end(harness):
    await eventually(lambda: "has ended" in (harness.frames[-1].origin.reason or ""))
    return numbers_shown(harness)


def numbers_shown(harness):
    images = [decode_image(frame.image) for frame in harness.frames if frame.image]
    return [round(int((each[9, :, 0] > 128).argmax()) / 4) for each in images]


@pytest.mark.parametrize(("path", "b_frames"), [("a.m3u8", 0), ("a.ts", 2)])
async def test_a_recording_on_a_web_server_gives_each_frame_once_through_a_restart_and_an_edit(
    tmp_path, path, b_frames
):
    async with playing(tmp_path, path, files(b_frames)) as (harness, _):
        await harness.stop()
        await harness.start()
        await eventually(lambda: len(harness.frames) > 10)
        await harness.set(verify_tls=False)
        assert await played_to_the_end(harness) == list(range(FRAMES))
        await (store := Store(harness.control)).refresh()
    assert "secret" not in repr(store.records.of(BookmarkRecord)[STREAM])


async def test_a_file_that_was_cut_off_goes_on_with_the_frame_that_was_cut(tmp_path):
    status, headers, whole = files(2)["/a.ts"]
    cut = {"/a.ts": (status, headers, whole[: len(whole) * 9 // 10])}
    async with playing(tmp_path, "a.ts", cut) as (harness, server):
        server.files = files(2)
        assert await played_to_the_end(harness) == list(range(FRAMES))


@pytest.mark.parametrize(("cut_at", "b_frames"), [(15, 0), (30, 2)], ids=["between keyframes", "b-frames"])
async def test_a_playlist_that_broke_off_between_segments_loses_no_frame(tmp_path, monkeypatch, cut_at, b_frames):
    monkeypatch.setattr("dualplane.media.cameras.camera._FIRST_PAUSE_S", 0.05)
    video = in_container(encode_clip(map(picture, range(FRAMES)), gop=30, b_frames=b_frames), "mpegts")
    at = [start.start() for start in re.finditer(b"\x47\x41\x00", video) if start.start() % 188 == 0][cut_at]
    tables = video[: 3 * 188]
    with HttpCamera() as server:
        server.files = FailingOnce({"/a.m3u8": PLAYLIST, "/0.ts": video[:at], "/1.ts": tables + video[at:]})
        async with contextlib.aclosing(IngestHarness(tmp_path)) as harness:
            await harness.set(source=server.url("a.m3u8"), delivery="lossless")
            await harness.start()
            await harness.more(1)
            assert await played_to_the_end(harness) == list(range(FRAMES))
    assert server.asked.count("/1.ts") == 2


async def test_a_file_that_is_sent_in_chunks_is_played_once(tmp_path, monkeypatch):
    monkeypatch.setattr("dualplane.media.cameras.camera._FIRST_PAUSE_S", 0.05)
    *_, whole = files(2)["/a.ts"]
    chunked = 200, {"Transfer-Encoding": "chunked"}, b"%x\r\n%s\r\n0\r\n\r\n" % (len(whole), whole)
    async with playing(tmp_path, "a.ts", {"/a.ts": chunked}) as (harness, server):
        await eventually(lambda: len(server.asked) > 2)
        await harness.stop()
    assert numbers_shown(harness) == list(range(FRAMES))


async def test_a_segment_that_fails_is_tried_again_and_then_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr("dualplane.media.cameras.camera._FIRST_PAUSE_S", 0.05)
    async with playing(tmp_path, "a.m3u8", files(0) | {"/0.ts": (410, {})}) as (harness, server):
        assert await played_to_the_end(harness) == list(range(FRAMES // 2, FRAMES))
    assert server.asked.count("/0.ts") == 3


async def test_a_recording_whose_bookmark_went_with_its_stream_plays_from_the_start(tmp_path):
    async with playing(tmp_path, "a.ts", files(0)) as (harness, _):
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
