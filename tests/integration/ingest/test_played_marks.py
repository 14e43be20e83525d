import contextlib

import pytest

from dualplane.runtime.control.store import Store
from dualplane.schemas.records.bookmarks import BookmarkRecord
from tests.support.fakes.cameras import HttpCamera, encode_clip, in_container, scene
from tests.support.services.ingest import STREAM, IngestHarness
from tests.support.waiting import eventually


@pytest.mark.parametrize("path", ["a.m3u8", "a.ts"])
async def test_a_recording_on_a_web_server_goes_on_after_a_restart(tmp_path, path):
    half = encode_clip(map(scene, range(25)), gop=25)
    whole = in_container(half + [(data, place + 25, is_key) for data, place, is_key in half], "mpegts")
    with HttpCamera() as server:
        server.files = {
            "/a.m3u8": b"#EXTM3U\n" + 2 * b"#EXTINF:0.5,\nhalf.ts\n" + b"#EXT-X-ENDLIST",
            "/half.ts": in_container(half, "mpegts"),
            "/a.ts": (200, {"Content-Length": len(whole), "ETag": "1"}, whole),
        }
        async with contextlib.aclosing(IngestHarness(tmp_path)) as harness:
            await harness.set(source=server.url(f"{path}?token=secret"), delivery="lossless", fps=1000)
            await harness.start()
            await harness.more(1)
            await harness.stop()
            await harness.start()
            await eventually(lambda: "has ended" in (harness.report.reason or ""))
            await (store := Store(harness.control)).refresh()
    assert 20 < sum(bool(frame.image) for frame in harness.frames) <= 50
    assert "secret" not in repr(store.records.of(BookmarkRecord)[STREAM])
