import asyncio
import contextlib
import itertools
import os
import random
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from dualplane.cli.local.ports import LOOPBACK, free_port
from dualplane.media.cameras import messages
from dualplane.media.cameras.buffer import CameraBuffer
from dualplane.media.cameras.camera import Camera, ReaderLauncher, connect_once, pause_s
from dualplane.media.cameras.messages import ReaderConfig, ReaderFailure, ReaderFrame
from dualplane.media.images.codec import decode_image, encode_jpeg
from dualplane.runtime.service.timing import cancel_all
from dualplane.schemas.site.cameras import SourceOptions
from dualplane.schemas.site.spec import StreamSpec
from tests.support.commands import is_running
from tests.support.fakes.cameras import PASSWORD, HttpCamera, Publisher, RtspServer, encode_clip, scene
from tests.support.waiting import PATIENCE_S, eventually, until

LOGIN = {"username": "admin", "password": PASSWORD}


@pytest.fixture(scope="module")
def launcher():
    with contextlib.closing(ReaderLauncher()) as shared:
        yield shared


@pytest.fixture(scope="module")
def rtsp(tmp_path_factory):
    with RtspServer(tmp_path_factory.mktemp("rtsp")) as server:
        yield server


async def read(launcher, source, count=3, fps=None, into=None, **options):
    """So many pictures, or else the failure."""
    pictures = [] if into is None else into
    config = ReaderConfig(options=SourceOptions(source=source, **options), fps=fps)
    async with asyncio.timeout(PATIENCE_S), contextlib.aclosing(connect_once(launcher, config)) as reports:
        async for report in reports:
            if isinstance(report, ReaderFailure):
                return report
            pictures += [report] if isinstance(report, ReaderFrame) else []
            if len(pictures) == count:
                break
    return pictures


def frame_number(picture):
    """By where the square is."""
    return round((int((decode_image(picture.image)[90, :, 0] > 160).argmax()) - 80) / 2)


@pytest.mark.parametrize("auth", [None, "Basic", "Digest"])
@pytest.mark.parametrize(("path", "kind"), [("stream", "MJPEG"), ("snapshot", "snapshots")])
async def test_http_cameras_are_told_apart_by_their_reply(launcher, auth, path, kind):
    with HttpCamera(auth, fps=50) as camera:
        pictures = await read(launcher, camera.url(path), fps=1000, **LOGIN)
        assert pictures[0].image == camera.picture(0)
    assert {(each.format, each.size) for each in pictures} == {(f"{kind} over HTTP", (320, 240))}


@pytest.mark.parametrize("kind", ["image/jpeg", "text/html", "application/octet-stream"])
async def test_a_refused_snapshot_is_no_outage_and_a_wrong_type_no_problem(launcher, kind):
    with HttpCamera() as camera:
        usual, camera.snapshot_type = camera.picture, kind
        camera.picture = lambda number: None if number % 2 else usual(number)
        pictures = await read(launcher, camera.url("snapshot"), fps=100)
    assert [picture.image for picture in pictures] == [usual(number) for number in (0, 2, 4)]


async def test_a_stream_of_parts_without_pictures_is_silent(launcher):
    with HttpCamera() as camera:
        camera.picture = lambda _: b"nothing"
        assert (await read(launcher, camera.url("stream"))).state == "silent"


async def test_each_fault_has_its_state_and_its_advice(launcher):
    with HttpCamera("Digest") as camera:
        for source, options, state, advice in [
            (camera.url("stream"), {}, "unauthorized", "wants a login"),
            (camera.url("stream"), LOGIN | {"password": "wrong"}, "unauthorized", "refused the login"),
            (camera.url("absent"), LOGIN, "unreachable", "path"),
            (camera.url("page"), LOGIN, "unreadable", "web page"),
            (camera.url("x").replace("http", "rtsp"), LOGIN, "unreadable", "not an RTSP camera"),
            (f"rtsp://{LOOPBACK}:{free_port()}/1", LOGIN, "unreachable", "refused"),
            (f"http://{LOOPBACK}:{free_port()}/1", LOGIN, "unreachable", "refused"),
            ("/dev/video987", {}, "unreachable", "plug the camera in"),
        ]:
            failure = await read(launcher, source, **options)
            assert (failure.state, advice in failure.reason) == (state, True), failure


@pytest.mark.parametrize("scheme", ["rtsp", "http"])
async def test_a_camera_that_accepts_and_says_nothing_is_silent(launcher, scheme, monkeypatch):
    monkeypatch.setattr("dualplane.media.cameras.camera.SILENT_S", 0.5)
    with socket.create_server((LOOPBACK, 0)) as mute:
        assert (await read(launcher, f"{scheme}://{LOOPBACK}:{mute.getsockname()[1]}/1")).state == "silent"


@pytest.mark.rtsp
@pytest.mark.parametrize(
    ("encoder", "codec", "name", "transport"),
    [("libx264", "h264", "H.264", "tcp"), ("libx265", "hevc", "H.265", "udp")],
)
async def test_rtsp_starts_at_a_keyframe_and_loses_nothing_to_its_timestamps(
    launcher, rtsp, encoder, codec, name, transport
):
    clip = encode_clip(map(scene, range(10)), codec=encoder, gop=10, b_frames=2)
    with Publisher(url := rtsp.url(codec), clip, codec=codec, fps=20) as publisher:
        pictures = []
        reading = asyncio.create_task(read(launcher, url, 40, into=pictures, transport=transport, **LOGIN))
        for count, shift_s in ((10, 5000), (25, 0)):
            await eventually(lambda count=count: len(pictures) >= count or reading.done())
            publisher.shift_s = shift_s
        assert await reading is pictures
        assert (await read(launcher, url, username="admin", password="wrong")).state == "unauthorized"
    assert [frame_number(each) for each in pictures] == list(range(10)) * 4
    assert pictures[0].format == f"{name} over RTSP"


async def test_still_frames_travel_together_and_none_is_left_behind(launcher):
    with HttpCamera(fps=50) as server:
        usual = [encode_jpeg(scene(number, moving=False)) for number in range(30)]
        server.picture = lambda number: usual[number] if number < len(usual) else None
        options, batches = SourceOptions(source=server.url("stream"), motion={"recheck": 60}), []
        camera = Camera(launcher, options, None, CameraBuffer(live=False), lambda: None)
        running = asyncio.create_task(camera.run())
        async with asyncio.timeout(PATIENCE_S):
            while camera.buffer.sampled < len(usual) - 1:  # The last picture ends only where another begins.
                await camera.sampled(camera.buffer.sampled)
                batches.append(camera.buffer.sampled)
        running.cancel()
    frames = camera.buffer.waiting[:29]
    assert [(each.origin.status, each.origin.size) for each in frames[3:]] == [(None, (320, 240))] + [
        ("still", (320, 240))
    ] * 25
    assert [each.captured_at for each in frames] == sorted({each.captured_at for each in frames})
    assert len(batches) < 15


async def test_a_mask_that_is_added_reaches_the_gate(launcher):
    band = {"points": [[0.2, 0.2], [0.6, 0.2], [0.6, 0.55], [0.2, 0.55]]}
    with HttpCamera(fps=50) as server:
        fields = {"model": "m", "source": server.url("stream"), "motion": {"recheck": 60}}
        camera = Camera(launcher, StreamSpec(**fields), None, CameraBuffer(live=False), lambda: None)
        server.picture = [encode_jpeg(scene(number)) for number in range(10)].__getitem__
        server.numbers = itertools.cycle(range(0, 10, 3))
        running = asyncio.create_task(camera.run())
        await eventually(lambda: camera.buffer.sampled > 6)
        assert all(each.image for each in camera.buffer.waiting)
        camera.configure(StreamSpec(**fields, masks={"band": band}), None)
        await eventually(lambda: camera.buffer.waiting[-1].origin.status == "still")
        running.cancel()


async def test_a_camera_that_is_stopped_first_gives_the_frames_that_it_holds(launcher, monkeypatch):
    monkeypatch.setattr("dualplane.media.cameras.camera._LAST_REPORTS_S", PATIENCE_S)
    with HttpCamera(fps=50) as server:
        server.picture = lambda number: encode_jpeg(scene(number, moving=False))
        options = SourceOptions(source=server.url("stream"), motion={"recheck": 60})
        camera = Camera(launcher, options, None, CameraBuffer(live=False), lambda: None)
        running = asyncio.create_task(camera.run())
        async with asyncio.timeout(PATIENCE_S):
            await camera.sampled(4)
        told = camera.buffer.sampled
        for _ in range(10):  # In steps, so that one pause of the machine cannot take all the time.
            await asyncio.sleep(0.04)
        await cancel_all([running])
    assert camera.buffer.sampled > told
    assert {each.origin.status for each in camera.buffer.waiting[4:]} == {"still"}


@pytest.mark.parametrize(("ending", "state"), [(signal.SIGKILL, "unreadable"), (signal.SIGSTOP, "silent")])
async def test_a_reader_that_crashes_or_sticks_is_replaced(launcher, monkeypatch, ending, state):
    monkeypatch.setattr("dualplane.media.cameras.camera.SILENT_S", 1.5)
    with HttpCamera() as server:
        states, options = [], SourceOptions(source=server.url("stream"))
        camera = Camera(launcher, options, 5, CameraBuffer(live=True), lambda: states.append(camera.state))
        running = asyncio.create_task(camera.run())
        await eventually(lambda: states)
        (forkserver,) = (each for each in psutil.Process().children() if each.cmdline()[-1].endswith("forkserver"))
        (reader,) = filter(is_running, forkserver.children())
        reader.send_signal(ending)
        await eventually(lambda: len(states) >= 3)
        running.cancel()
    assert states[:3] == ["online", state, "online"]
    assert not is_running(reader)


SERVICE = """
import asyncio, os
from dualplane.media.cameras.buffer import CameraBuffer
from dualplane.media.cameras.camera import Camera, ReaderLauncher
from dualplane.schemas.site.cameras import SourceOptions
options = SourceOptions(source=os.environ["SOURCE"])
asyncio.run(Camera(ReaderLauncher(), options, 5, CameraBuffer(live=True), lambda: print(flush=True)).run())
"""


def test_no_reader_outlives_a_killed_service_and_none_shows_the_password():
    with HttpCamera("Basic") as camera:
        env = os.environ | {"SOURCE": camera.url("stream").replace("//", f"//admin:{PASSWORD}@")}
        with subprocess.Popen([sys.executable, "-c", SERVICE], env=env, stdout=subprocess.PIPE) as service:
            service.stdout.readline()
            family = psutil.Process(service.pid).children(recursive=True)
            command_lines = [" ".join(each.cmdline()) for each in family]
            family[-1].suspend()
            service.kill()
        until(lambda: not any(map(is_running, family)))
    assert [PASSWORD in line for line in command_lines] == [False, False]


async def test_only_a_few_cameras_take_a_gpu_unless_it_is_named(launcher, monkeypatch):
    asked, source = [], f"rtsp://{LOOPBACK}:{free_port()}/1"
    monkeypatch.setattr(messages, "length_prefixed", lambda config: asked.append(config.options.decode_on) or b"")
    for _ in range(2):
        async with contextlib.AsyncExitStack() as stack:
            for wanted in ["auto"] * 5 + ["cuda"]:
                config = ReaderConfig(options=SourceOptions(source=source, decode_on=wanted))
                await stack.enter_async_context(launcher.connect(config))
    assert asked == (["auto"] * 4 + ["cpu", "cuda"]) * 2


def test_pauses_are_jittered_and_bounded():
    chance = random.Random(0)
    pauses_s = {pause_s(10**6, "unreachable", chance) for _ in range(50)}
    assert len(pauses_s) == 50
    assert 2 <= min(pauses_s) < max(pauses_s) <= 4 < pause_s(10, "unauthorized", chance)
