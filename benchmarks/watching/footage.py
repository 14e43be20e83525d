"""What the cameras send: H.264 with a sensor's noise, made once from the sample videos and kept in a cache."""

import contextlib
import hashlib
import itertools
import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av

from dualplane.cli.terminal import say
from tests.support.fakes.cameras import Publisher, RtspServer

CAMERA_FPS = 15
KEYFRAME_S = 2
LOOP_S = 10
"""The length of the scenes that are timed. A multiple of it holds the same frames wherever it starts."""

_ESTABLISHED = "01"

Clip = Sequence[tuple[bytes, int, bool]]
"""Packets as `Publisher` takes them."""


class Scene(NamedTuple):
    video: str
    start_s: int
    length_s: int
    plays: int = 1
    """Each time with new noise."""
    size: tuple[int, int] = (1920, 1080)
    kbit_s: int = 3000


PEOPLE = Scene("one-by-one-person-detection", 0, 138)
CARS = Scene("car-detection", 0, 30)
BUSY = PEOPLE._replace(start_s=17, length_s=LOOP_S)
BUSY_360P = BUSY._replace(size=(640, 360), kbit_s=500)
STILL = PEOPLE._replace(length_s=LOOP_S // 2, plays=2)


def load_clip(data: Path, scene: Scene) -> Clip:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dualplane-benchmarks"
    recipe = hashlib.sha256(repr((tuple(scene), _filters(scene), _x264_settings(scene))).encode()).hexdigest()
    if not (path := cache / f"{scene.video}-{recipe[:12]}.h264").exists():
        say(f"making {path}")
        cache.mkdir(parents=True, exist_ok=True)
        _encode(data / "video" / f"{scene.video}.mp4", scene, partial := path.with_suffix(f".{os.getpid()}"))
        partial.replace(path)
    with av.open(path, format="h264") as container:
        return [(bytes(packet), n, packet.is_keyframe) for n, packet in enumerate(container.demux()) if packet.size]


@contextlib.contextmanager
def cameras(server: RtspServer, name: str, clip: Clip, count: int) -> Iterator[list[str]]:
    """Their URLs. They start one by one, since real cameras do not send their frames or keyframes in step."""
    urls = [server.url(f"open-{name}-{number}") for number in range(count)]
    with contextlib.ExitStack() as stack:
        for url in urls:
            stack.enter_context(Publisher(url, clip, fps=CAMERA_FPS))
            time.sleep((KEYFRAME_S + 1 / CAMERA_FPS) / count)
        yield urls


def unread_s(server: RtspServer, scene: Scene) -> list[float]:
    """For each connection, how much video waits in its two sockets. A reader's own clock cannot tell that."""
    waiting_bytes = Counter[frozenset[str]]()
    for line in Path("/proc/net/tcp").read_text().splitlines()[1:]:
        _, here, there, state, queues, *_ = line.split()
        if state == _ESTABLISHED and f"{server.port:04X}" in (here[-4:], there[-4:]):
            waiting_bytes[frozenset((here, there))] += sum(int(each, 16) for each in queues.split(":"))
    return [8 * each / (1000 * scene.kbit_s) for each in waiting_bytes.values()]


def _filters(scene: Scene) -> list[tuple[str, str]]:
    return [("scale", "{}:{}".format(*scene.size)), ("fps", str(CAMERA_FPS)), ("noise", "alls=4:allf=t")]


def _x264_settings(scene: Scene) -> dict[str, str]:
    rate = f"bitrate={scene.kbit_s}:vbv-maxrate={scene.kbit_s}:vbv-bufsize={2 * scene.kbit_s}"
    frames = f"keyint={KEYFRAME_S * CAMERA_FPS}:bframes=0:scenecut=0:repeat-headers=1:sliced-threads=0"
    return {"preset": "veryfast", "x264-params": f"{rate}:{frames}"}


def _encode(video: Path, scene: Scene, path: Path) -> None:
    encoder = av.CodecContext.create("libx264", "w")
    encoder.width, encoder.height = scene.size
    encoder.pix_fmt, encoder.time_base, encoder.framerate = "yuv420p", Fraction(1, CAMERA_FPS), CAMERA_FPS
    encoder.options, encoder.thread_type = _x264_settings(scene), "FRAME"
    with path.open("wb") as file:
        for frame in itertools.islice(_noisy_frames(video, scene), scene.plays * scene.length_s * CAMERA_FPS):
            frame.pict_type = av.video.frame.PictureType.NONE  # Or the video's own keyframes would be kept.
            file.writelines(map(bytes, encoder.encode(frame)))
        file.writelines(map(bytes, encoder.encode()))


def _noisy_frames(video: Path, scene: Scene) -> Iterator[av.VideoFrame]:
    graph = av.filter.Graph()
    with av.open(video) as container:
        source = graph.add_buffer(template=container.streams.video[0])
    graph.link_nodes(source, *itertools.starmap(graph.add, _filters(scene)), graph.add("buffersink")).configure()
    for play in itertools.count():
        with av.open(video) as container:
            frames = itertools.dropwhile(lambda frame: frame.time < scene.start_s, container.decode(video=0))
            for frame in itertools.takewhile(lambda frame: frame.time < scene.start_s + scene.length_s, frames):
                frame.pts += round((play * scene.length_s - scene.start_s) / frame.time_base)
                graph.push(frame)
                with contextlib.suppress(av.BlockingIOError):
                    while True:
                        yield graph.pull()
