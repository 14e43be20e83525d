"""Cameras on loopback: a real RTSP server with publishers, and an HTTP camera that misbehaves to order."""

import base64
import contextlib
import hashlib
import io
import itertools
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import parse_http_list, parse_keqv_list

import av
import numpy as np

from dualplane.cli.local.ports import LOOPBACK, free_port
from dualplane.media.images.codec import encode_jpeg
from tests.support.waiting import until

PASSWORD = "p#a/s?s@w%rd"


def scene(number, size=(320, 240), *, moving=True):
    """A dark room with a sensor's noise, and a white square a quarter of its height across."""
    width, height = size
    pixels = np.random.default_rng(number).integers(50, 62, (height, width, 3), np.uint8)
    left = width // 4 + (number % 10 * 2 if moving else 0)
    pixels[height // 4 : height // 2, left : left + height // 4] = 255
    return pixels


def encode_clip(pictures, *, codec="libx264", fps=10, gop=5, b_frames=0, pixel_aspect=1):
    """Each packet's bytes, its place in display order and whether it is a keyframe, in the order of decoding."""
    pictures = list(pictures)
    encoder = av.CodecContext.create(codec, "w")
    encoder.height, encoder.width = pictures[0].shape[:2]
    encoder.pix_fmt, encoder.time_base, encoder.framerate = "yuv420p", Fraction(1, fps), fps
    if pixel_aspect != 1:
        encoder.sample_aspect_ratio = Fraction(pixel_aspect)
    settings = f"keyint={gop}:bframes={b_frames}:b-adapt=0:scenecut=0:repeat-headers=1:open-gop=0"
    quiet = {"x265-params": f"{settings}:log-level=none"} if codec == "libx265" else {"x264-params": settings}
    encoder.options = {"preset": "veryfast"} | quiet
    packets = []
    for number, pixels in enumerate(pictures):
        frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
        frame.pts = number
        packets += encoder.encode(frame)
    return [(bytes(packet), packet.pts, packet.is_keyframe) for packet in packets + encoder.encode()]


def in_container(clip, name, *, fps=50, **options):
    """An H.264 clip of 320x240, as a camera or a server would send it."""
    source, file = io.BytesIO(b"".join(data for data, *_ in clip)), io.BytesIO()
    with av.open(source, format="h264") as bare, av.open(file, "w", name, options=options) as container:
        stream = container.add_stream_from_template(bare.streams.video[0])
        for number, packet in enumerate(packets_of(clip), min(place for _, place, _ in clip)):
            packet.stream, packet.time_base = stream, Fraction(1, fps)
            packet.dts, packet.pts = number, packet.pts + 2
            container.mux(packet)
    return file.getvalue()


def packets_of(clip):
    packets = [av.Packet(data) for data, *_ in clip]
    for packet, (_, place, is_key) in zip(packets, clip, strict=True):
        packet.pts, packet.is_keyframe = place, is_key
    return packets


def find_mediamtx():
    if found := shutil.which(os.environ.get("DUALPLANE_MEDIAMTX", "mediamtx")):
        return str(Path(found).absolute())
    raise FileNotFoundError("mediamtx is not installed; put it on PATH, or name it in DUALPLANE_MEDIAMTX")


class RtspServer:
    """Anyone may publish, and read the paths under `open`. The others need `admin` and PASSWORD."""

    def __init__(self, folder, *, relays=False):
        """With `relays`, it also serves each stream over RTMP and HLS."""
        self.port = free_port()
        self._ports = {"rtsp": self.port} | ({"rtmp": free_port(), "http": free_port()} if relays else {})
        self._file = folder / "mediamtx.yml"
        self._process = None
        udp_port = free_port() // 4 * 2  # Even, as RTP wants, and below the UDP ports that `free_port` holds.
        hashed = "sha256:" + base64.b64encode(hashlib.sha256(PASSWORD.encode()).digest()).decode()
        settings = dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False) | {
            "logLevel": "error",
            "readTimeout": "60s",
            "rtspAddress": f"{LOOPBACK}:{self.port}",
            "rtspTransports": ["tcp", "udp"],
            "rtpAddress": f"{LOOPBACK}:{udp_port}",
            "rtcpAddress": f"{LOOPBACK}:{udp_port + 1}",
            "authInternalUsers": [
                {"user": "any", "permissions": [{"action": "publish"}, {"action": "read", "path": "~^open"}]},
                {"user": "admin", "pass": hashed, "permissions": [{"action": "read"}]},
            ],
            "paths": {"all_others": {}},
        }
        if relays:
            settings |= {"rtmp": True, "rtmpAddress": f"{LOOPBACK}:{self._ports['rtmp']}", "hls": True}
            settings |= {"hlsAddress": f"{LOOPBACK}:{self._ports['http']}", "hlsSegmentDuration": "200ms"}
        self._file.write_text(json.dumps(settings))

    def url(self, path, scheme="rtsp"):
        return f"{scheme}://{LOOPBACK}:{self._ports[scheme]}/{path}"

    def __enter__(self):
        self._process = subprocess.Popen([find_mediamtx(), self._file], cwd=self._file.parent, stdout=2)
        try:
            until(self._listens)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def _listens(self):
        assert self._process.poll() is None, "mediamtx did not start"
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, self.port)) == 0


class Publisher:
    """Sends a clip round and round. `clip`, `stalled` and `shift_s` may be changed while it does."""

    def __init__(self, url, clip, *, codec="h264", fps=10):
        self.clip, self.stalled, self.shift_s = clip, False, 0
        self._url, self._codec, self._fps = url, codec, fps
        self._stop, self._started = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._publish, daemon=True)

    def __enter__(self):
        self._thread.start()
        assert self._started.wait(30), "the RTSP server took no stream"
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join(30)

    def _publish(self):
        options = {"rtsp_transport": "tcp"}
        with contextlib.suppress(av.FFmpegError), av.open(self._url, "w", "rtsp", options=options) as container:
            stream = container.add_mux_stream(self._codec, rate=self._fps, width=320, height=240)
            sent, due_s = 0, time.monotonic()
            while True:
                first = sent
                for data, place, is_key in self.clip:
                    due_s += 1 / self._fps
                    if self._stop.wait(due_s - time.monotonic()):
                        return
                    if not self.stalled:
                        packet = av.Packet(data)
                        packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, self._fps), is_key
                        packet.dts, packet.pts = sent, first + place + 4 + self.shift_s * self._fps
                        container.mux(packet)
                        self._started.set()
                    sent += 1


class HttpCamera(ThreadingHTTPServer):
    """Serves /stream, /snapshot, /page and `files`. `picture(number)` gives the bytes, or None to say nothing yet."""

    def __init__(self, auth=None, fps=10):
        super().__init__((LOOPBACK, 0), _Handler)
        self.auth, self.fps = auth, fps
        self.snapshot_type = "image/jpeg"
        self.picture = lambda number: encode_jpeg(scene(number))
        self.files, self.asked = {}, []
        """By path: bytes, or a status with headers and bytes."""
        self.numbers = itertools.count()
        self.stopping = threading.Event()

    def url(self, path):
        return f"http://{LOOPBACK}:{self.server_port}/{path}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.asked.append(self.path)
        with contextlib.suppress(OSError):
            if not self._is_admitted():
                self._reply(401, {"WWW-Authenticate": f'{self.server.auth} realm="camera", nonce="n", qop="auth"'})
            elif file := self.server.files.get(path):
                self._reply(*((200, {"Content-Type": "text/html"}, file) if isinstance(file, bytes) else file))
            elif path == "/stream":
                self._reply(200, {"Content-Type": "multipart/x-mixed-replace; boundary=--declared"})
                while not self.server.stopping.wait(1 / self.server.fps):
                    if picture := self.server.picture(next(self.server.numbers)):
                        self.wfile.write(b"--another\nContent-Length: 7\n\n" + picture)
            elif path == "/snapshot":
                picture = self.server.picture(next(self.server.numbers))
                headers = {"Content-Type": self.server.snapshot_type, "Content-Length": len(picture or b"")}
                self._reply(200 if picture else 503, headers, picture or b"")
            else:
                self._reply(200 if path == "/page" else 404, {"Content-Type": "text/html"}, b"<html></html>")

    def _reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def _is_admitted(self):
        scheme, _, given = self.headers.get("Authorization", "").partition(" ")
        if self.server.auth is None or scheme != self.server.auth:
            return self.server.auth is None
        if scheme == "Basic":
            return base64.b64decode(given).decode() == f"admin:{PASSWORD}"
        fields = parse_keqv_list(parse_http_list(given))
        login, request = _md5(f"admin:camera:{PASSWORD}"), _md5(f"GET:{self.path}")
        return fields["response"] == _md5(f"{login}:n:{fields['nc']}:{fields['cnonce']}:auth:{request}")


def _md5(text):
    return hashlib.md5(text.encode()).hexdigest()
