import av
import pytest

from dualplane.media.cameras.nal import PacketClassifier
from dualplane.media.cameras.sources import mp4_parts
from dualplane.media.cameras.sources.demuxing import SIGNATURE_BYTES, ChunkReader, demux_stream, video_format
from dualplane.media.images.codec import encode_jpeg
from tests.support.fakes.cameras import scene
from tests.support.samples.videos import write_video


def demuxed(data):
    """From pieces so small that every header is cut somewhere."""
    pieces = ChunkReader(data[at : at + 61] for at in range(0, len(data), 61))
    return list(demux_stream(pieces, video_format(data[:SIGNATURE_BYTES]), "HTTP"))


@pytest.mark.parametrize("kind", ["live-flv", "ts", "fragmented", "live-mkv", "h264"])
def test_video_is_known_by_its_bytes_and_read_as_it_comes(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(mp4_parts, "_MOST_FRAGMENTS", 2)
    data = write_video(tmp_path / "video", kind, stamps=range(30), sound_s=0 if kind in ("h264", "live-flv") else 3)
    data = (b"the end of a packet" if kind == "ts" else b"") + data.read_bytes()
    track, *others = demuxed(data)
    packets = [each for each in others if isinstance(each, av.Packet)]
    assert sum(len(track.codec.decode(each)) for each in [*packets, None]) == 30
    assert len(others) - len(packets) == (kind == "fragmented")


def test_an_mp4_may_start_again_with_another_header(tmp_path):
    files = [write_video(tmp_path / name, "fragmented", codec=name, stamps=range(5)) for name in ("libx264", "mpeg4")]
    data = b"".join(file.read_bytes() for file in files)
    names = ["packet" if isinstance(each, av.Packet) else each.codec.name for each in demuxed(data)]
    assert names == ["h264", *["packet"] * 5, "mpeg4", *["packet"] * 5]


@pytest.mark.parametrize(
    "head", [encode_jpeg(scene(0, (32, 24))), b"--boundary", b"<html>", b"\0\0\0\x1cftypavif", b""]
)
def test_pictures_and_pages_are_no_video(head):
    assert video_format(head) is None


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_a_packet_has_the_same_role_with_lengths_as_with_start_codes(tmp_path, codec):
    def roles(kind):
        track, *packets = demuxed(write_video(tmp_path / kind, kind, codec=codec, stamps=range(12)).read_bytes())
        classifier = PacketClassifier(track.codec.name, track.codec.extradata)
        return [classifier.role(bytes(each), is_reordered=True) for each in packets]

    assert roles("fragmented") == (expected := roles("ts"))
    assert len(set(expected)) == 3
