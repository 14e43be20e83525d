"""Which device decodes. Software decoders stand in for the devices."""

import av
import pytest

from dualplane.media.cameras import decoder as module
from dualplane.media.cameras.camera import reason_after_working
from dualplane.media.cameras.capture import CameraFault
from dualplane.media.cameras.decoder import PacketDecoder, VideoTrack
from dualplane.media.cameras.messages import ReaderFailure
from dualplane.schemas.site.cameras import SourceOptions
from tests.support.fakes.cameras import encode_clip, packets_of, scene

CLIP = encode_clip((scene(number, (64, 48)) for number in range(15)), gop=5)


class Device:
    """Fails from the packet with this number on."""

    reorder_depth, sample_aspect_ratio = 0, None

    def __init__(self, fails_at):
        self._codec, self._fails_at = av.CodecContext.create("h264", "r"), fails_at
        self.flush_buffers = self._codec.flush_buffers

    def decode(self, packet):
        if packet and packet.pts >= self._fails_at:
            raise av.ExternalError(1, "the device failed")
        return self._codec.decode(packet)


def decoded_on(wanted, packets=None):
    decoder = PacketDecoder(VideoTrack(av.CodecContext.create("h264", "r"), "RTSP"), wanted)
    return [frame.decoded_on for packet in packets or packets_of(CLIP) for frame in decoder.decode(packet)]


@pytest.fixture
def devices(monkeypatch):
    present = {}
    monkeypatch.setattr(module, "open_hardware", lambda name, _: Device(present[name]) if name in present else None)
    return present


@pytest.mark.parametrize(
    ("wanted", "present", "used"),
    [
        ("auto", {"cuda": 99, "qsv": 99}, "cuda"),
        ("auto", {"cuda": 0, "qsv": 99}, "qsv"),
        ("auto", {"cuda": 0}, "cpu"),
        ("auto", {}, "cpu"),
        ("qsv", {"cuda": 99, "qsv": 99}, "qsv"),
        ("cpu", {"cuda": 99}, "cpu"),
    ],
)
def test_the_first_device_that_decodes_the_stream_is_used(devices, wanted, present, used):
    devices.update(present)
    assert decoded_on(wanted) == [used] * 15


def test_only_auto_goes_on_without_a_device_that_fails(devices):
    devices["cuda"] = 3
    assert decoded_on("auto") == ["cuda"] * 3 + ["cpu"] * 10
    with pytest.raises(CameraFault, match="cuda cannot decode"):
        decoded_on("cuda")


def test_a_damaged_first_keyframe_is_not_held_against_the_device(devices):
    devices["cuda"] = 99
    assert decoded_on("cuda", packets_of([(b"\0\0\1\x65 damaged", 0, True), *CLIP[5:]])) == ["cuda"] * 10


@pytest.mark.parametrize("device", ["cuda", "qsv"])
def test_a_real_device_that_is_asked_for_decodes_or_says_why_not(device):
    try:
        outcome = set(decoded_on(device))
    except CameraFault as fault:
        outcome = reason_after_working(ReaderFailure(state=fault.state, reason=str(fault))).rpartition(", ")[2]
    assert outcome in ({device}, "or set decode_on: cpu")


@pytest.mark.parametrize("source", ["http://camera/stream", "/clip.mp4", None])
def test_a_device_cannot_be_asked_for_where_it_would_not_be_used(source):
    with pytest.raises(ValueError, match="only a camera's video can be decoded on cuda"):
        SourceOptions(source=source, decode_on="cuda")
