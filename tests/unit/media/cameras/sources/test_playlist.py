import pytest

from dualplane.media.cameras.capture import CameraFault
from dualplane.media.cameras.sources.playlist import HlsSegment, Resource, SegmentKey, parse_playlist

LIVE = """\ufeff#EXTM3U\r
#EXT-X-TARGETDURATION:2.0
#EXT-X-PROGRAM-DATE-TIME:not used, so it may be wrong
#EXT-X-MEDIA-SEQUENCE:7
#EXT-X-MAP:URI="head,er.mp4",BYTERANGE="10@0"
#EXT-X-GAP
#EXTINF:2,
gap.mp4
#EXT-X-KEY:METHOD=AES-128,URI="key",IV=0x01
#EXTINF:2.5,a title
#EXT-X-BYTERANGE:20@10
all.mp4

#EXT-X-KEY:METHOD=NONE
#EXT-X-PART:DURATION=0.2,URI="part.mp4"
#EXT-X-BYTERANGE:5
#EXTINF:1
all.mp4
"""


def test_a_media_playlist_gives_each_segment_what_it_needs():
    playlist, header = parse_playlist(LIVE.encode()), Resource("head,er.mp4", range(10))
    assert playlist.segments == [
        HlsSegment(7, 2, Resource("gap.mp4"), header, is_gap=True),
        HlsSegment(8, 2.5, Resource("all.mp4", range(10, 30)), header, SegmentKey("key", bytes(15) + b"\1")),
        HlsSegment(9, 1, Resource("all.mp4", range(30, 35)), header),
    ]
    assert (playlist.target_s, playlist.has_ended) == (2.5, False)


@pytest.mark.parametrize(
    ("end", "played", "first"),
    [("#EXTINF:1,", None, 9), ("", 7, 9), ("", 9, 10), ("#EXT-X-ENDLIST", None, 7), ("#EXT-X-ENDLIST", 7, 8)],
)
def test_a_connection_starts_at_the_present_and_repeats_nothing(end, played, first):
    playlist = parse_playlist((LIVE + end).encode())
    mark = next((each.mark for each in playlist.segments if each.number == played), None)
    assert playlist.first_number(mark) == first


def test_a_connection_starts_in_the_segment_that_was_cut_short():
    playlist = parse_playlist((LIVE + "#EXT-X-ENDLIST").encode())
    assert playlist.first_number(playlist.segments[1].mark.after(3)) == 8


def test_the_largest_variant_with_video_is_taken():
    master = b"""#EXTM3U
#EXT-X-STREAM-INF:BANDWIDTH=900000,CODECS="mp4a.40.2"
sound.m3u8
#EXT-X-STREAM-INF:CODECS="avc1.64001f,mp4a.40.2",BANDWIDTH=200000,RESOLUTION=1280x720
large.m3u8
#EXT-X-STREAM-INF:BANDWIDTH=300000,RESOLUTION=640x360
small.m3u8
#EXT-X-I-FRAME-STREAM-INF:BANDWIDTH=1,RESOLUTION=1920x1080,URI="keys.m3u8"
"""
    assert parse_playlist(master).best_variant == "large.m3u8"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("<html>", "not valid HLS"),
        ("#EXTM3U\n#EXTINF:soon\na.ts", "not valid HLS"),
        ("#EXTM3U\n#EXT-X-MAP:\n#EXTINF:1\na.ts\n#EXT-X-KEY:URI", "not valid HLS"),
        ('#EXTM3U\n#EXT-X-STREAM-INF:CODECS="ac-3"\na.m3u8', "only sound"),
        ('#EXTM3U\n#EXT-X-KEY:METHOD=SAMPLE-AES,URI="k"\n#EXTINF:1\na.ts', "encrypted"),
    ],
)
def test_what_cannot_be_played_says_why(text, said):
    with pytest.raises(CameraFault, match=said):
        parse_playlist(text.encode())
