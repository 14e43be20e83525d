"""Small videos in many formats, whole or spoilt."""

import io
from fractions import Fraction

import av
import numpy as np

FRAMES, FPS, GROUP = 60, 10, 10
FORMATS = {
    "mp4": ("mp4", {"movflags": "faststart"}),
    "fragmented": ("mp4", {"movflags": "frag_keyframe+empty_moov"}),
    "indexed-fragments": ("mp4", {"movflags": "dash+frag_keyframe+global_sidx"}),
    "mkv": ("matroska", {"cluster_time_limit": "900"}),
    "live-mkv": ("matroska", {"live": "1", "cluster_time_limit": "900"}),
    "webm": ("webm", {"cluster_time_limit": "900"}),
    "avi": ("avi", {}),
    "flv": ("flv", {}),
    "live-flv": ("flv", {"flvflags": "no_duration_filesize"}),
    "mov": ("mov", {"movflags": "faststart"}),
    "ts": ("mpegts", {}),
    "m2ts": ("mpegts", {"mpegts_m2ts_mode": "1"}),
}
_OPTIONS = {
    # With its assembly code, x264 gives other bytes each time for a picture this small.
    "libx264": {"x264-params": f"keyint={GROUP}:scenecut=0:bframes=2:b-adapt=0:open-gop=1:asm=0", "preset": "veryfast"},
    "libx265": {"x265-params": f"keyint={GROUP}:scenecut=0:log-level=none:pools=none", "preset": "ultrafast"},
    "mpeg4": {"g": str(GROUP), "bf": "2", "sc_threshold": "1000000000"},
}


def write_video(path, kind="mp4", *, codec=None, stamps=range(FRAMES), sound_s=0, from_packet=0, fps=FPS):
    """With B-frames and open groups. `stamps` count in frames, and the first packets can be left out."""
    name, options = FORMATS.get(kind, (kind, {}))
    codec = codec or ("libvpx" if kind == "webm" else "libx264")
    noise = np.random.default_rng(0)
    with av.open(str(path), "w", format=name, options=options) as container:
        video = container.add_stream(
            codec, rate=fps, width=64, height=48, options=_OPTIONS.get(codec, {"g": str(GROUP)})
        )
        video.codec_context.thread_count = 1
        video.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        sound = sound_s and container.add_stream("libopus" if kind == "webm" else "aac", rate=8000, layout="mono")
        packets = []
        for stamp in stamps:
            frame = av.VideoFrame.from_ndarray(noise.integers(64, 192, (48, 64, 3), np.uint8), "rgb24")
            frame.pts, frame.time_base = stamp, Fraction(1, fps)
            packets += video.encode(frame)
        packets = (packets + video.encode())[from_packet:]
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound_s), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            packets += sound.encode(silence) + sound.encode()
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def write_anamorphic(path, kind="mp4", *, in_codec=None, in_container=None, codec="libx264", turned=0):
    """Three frames of 64x48 with a white box in the top left quarter. A pixel's shape may be stated in two places."""
    pixels, options = np.zeros((48, 64, 3), np.uint8), {"g": "1"} if codec != "libx265" else _OPTIONS[codec]
    pixels[:24, :32] = 255
    name, container_options = FORMATS.get(kind, (kind, {}))
    with av.open(str(path), "w", format=name, options=container_options) as container:
        video = container.add_stream(codec, rate=FPS, width=64, height=48, options=options)
        video.codec_context.thread_count = 1
        video.pix_fmt = {"mjpeg": "yuvj420p", "png": "rgb24"}.get(codec, "yuv420p")
        if in_codec:
            video.codec_context.sample_aspect_ratio = Fraction(in_codec)
        video.codec_context.open()
        if in_container:
            video.codec_context.sample_aspect_ratio = Fraction(in_container)
        if turned:
            video.set_display_rotation(turned)
        for _ in range(3):
            container.mux(video.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(video.encode())
    return path


def middle_of(data, packet):
    """The position of a byte in the middle of a video packet."""
    with av.open(io.BytesIO(data)) as container:
        return [each.pos + each.size // 2 for each in container.demux(video=0) if each.size][packet]


def cut(path, packet, *, zeros=False):
    data = path.read_bytes()
    path.write_bytes(data[: middle_of(data, packet)].ljust(len(data) if zeros else 0, b"\0"))
    return path


def spoil(path, first, last, fill=bytes):
    """Overwrites from the middle of one packet to the middle of another."""
    data = path.read_bytes()
    start, end = middle_of(data, first), middle_of(data, last)
    path.write_bytes(data[:start] + fill(end - start) + data[end:])
    return path
