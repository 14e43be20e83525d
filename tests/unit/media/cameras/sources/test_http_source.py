"""A camera with a low bit rate takes many seconds to send the bytes by which a file is known."""

import av
import httpx
import numpy as np
import pytest

from dualplane.media.cameras.sources import demuxing, http_source
from dualplane.media.cameras.sources.pacing import Pacer
from dualplane.schemas.records.bookmarks import PlayedMark
from tests.support.fakes.cameras import encode_clip, in_container


def items_before_a_stall(played):
    video = in_container(encode_clip([np.zeros((240, 320, 3), np.uint8)] * 10, gop=10, b_frames=0), "flv")
    assert len(video) < http_source._IDENTIFYING_BYTES

    def chunks():
        yield from (video[:100], video[100:])
        raise httpx.ReadTimeout("no more yet")

    items, headers = [], httpx.Headers({"transfer-encoding": "chunked"})
    with pytest.raises(httpx.ReadTimeout):
        items.extend(http_source._read_video(headers, chunks(), demuxing.video_format(video), Pacer(), played))
    return items


def test_video_in_chunks_is_played_without_waiting_for_those_bytes():
    assert any(isinstance(item, av.Packet) for item in items_before_a_stall(None))


def test_after_a_reply_that_ended_each_chunk_is_a_sign_of_life_while_they_are_compared():
    assert items_before_a_stall(PlayedMark.of("an earlier reply")) == [None, None]
