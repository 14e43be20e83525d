import asyncio
import contextlib
import functools
import itertools
import os
import random
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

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
from tests.support.fakes.cameras import PASSWORD, HttpCamera, Publisher, RtspServer, encode_clip, in_container, scene
from tests.support.waiting import PATIENCE_S, eventually, until

LOGIN = {"username": "admin", "password": PASSWORD}


@pytest.fixture(scope="module")
def launcher():
    with contextlib.closing(ReaderLauncher()) as shared:
        yield shared


@pytest.fixture(scope="module")
def rtsp(tmp_path_factory):
    with RtspServer(tmp_path_factory.mktemp("rtsp"), relays=True) as server:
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
            (f"rtmp://{LOOPBACK}:{free_port()}/live/1", {}, "unreachable", "refused"),
            (camera.url("stream?user=me&password=wrong"), {}, "unauthorized", "in the URL's query"),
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


@functools.cache
def clip():
    return encode_clip(map(scene, range(10)), gop=5)


def playlist(*uris, first=0, tags=""):
    segments = "".join(f"#EXTINF:0.1,\n{uri}\n" for uri in uris)
    return f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:{first}\n{tags}\n{segments}".encode()


async def test_flv_over_http_is_read_with_its_login_in_the_query_and_with_square_pixels(launcher):
    wide = encode_clip(map(scene, range(5)), pixel_aspect="4/3")
    with HttpCamera() as camera:
        camera.files["/flv"] = in_container(wide, "flv")
        pictures = await read(launcher, camera.url("flv?user={username}&password={password}"), 5, **LOGIN)
        camera.files["/flv"] = b'[{"cmd": "Unknown", "error": {"detail": "login failed", "rspCode": -7}}]'
        assert (await read(launcher, camera.url("flv?password=a#b"))).state == "unauthorized"
    assert camera.asked == ["/flv?user=admin&password=p%23a/s?s@w%25rd", "/flv?password=a%23b"]
    assert {(each.format, each.size, decode_image(each.image).shape) for each in pictures} == {
        ("H.264 over HTTP (FLV)", (427, 240), (240, 427, 3))
    }


async def test_hls_gives_each_frame_once_though_the_connection_is_made_again(launcher, monkeypatch):
    monkeypatch.setattr("dualplane.media.cameras.camera._FIRST_PAUSE_S", 0.05)
    first, second = (in_container(part, "mpegts") for part in (clip()[:5], clip()[5:]))
    padding = 16 - len(second) % 16
    cipher = Cipher(algorithms.AES128(b"sixteen bytes ok"), modes.CBC((8).to_bytes(16))).encryptor()
    with HttpCamera("Digest") as server:
        server.files = {
            "/all.m3u8": b"#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1\nhd/live.m3u8\n",
            "/hd/live.m3u8": playlist("old.ts", "7.ts", first=6),
            "/hd/7.ts": first,
            "/8.ts": cipher.update(second + bytes([padding]) * padding),
            "/hd/key": b"sixteen bytes ok",
        }
        options = SourceOptions(source=server.url("all.m3u8"), **LOGIN)
        camera = Camera(launcher, options, None, CameraBuffer(live=False), lambda: None)
        running = asyncio.create_task(camera.run())
        await eventually(lambda: camera.state == "online")
        ending = b'#EXT-X-KEY:METHOD=AES-128,URI="key"\n#EXTINF:0.1,\n../8.ts\n#EXT-X-ENDLIST'
        server.files["/hd/live.m3u8"] += ending
        await eventually(lambda: server.asked.count("/all.m3u8") > 4)  # Each connection asks twice, for the login.
        await cancel_all([running])
    *frames, end = camera.buffer.waiting
    assert [frame_number(each) for each in frames] == list(range(10))
    assert (end.origin.camera_state, "has ended" in end.origin.reason) == ("unreachable", True)


@pytest.mark.parametrize("version", [{"ETag": "1"}, {}], ids=["etag", "no version"])
async def test_a_file_on_a_web_server_is_played_once_and_to_its_last_b_frame(launcher, monkeypatch, version):
    monkeypatch.setattr("dualplane.media.cameras.camera._FIRST_PAUSE_S", 0.05)
    video = in_container(encode_clip(map(scene, range(10)), gop=10, b_frames=2), "mpegts")
    with HttpCamera() as server:
        server.files["/a"] = 200, {"Content-Type": "image/jpeg", "Content-Length": len(video), **version}, video
        camera = Camera(launcher, SourceOptions(source=server.url("a")), None, CameraBuffer(live=False), lambda: None)
        running = asyncio.create_task(camera.run())
        await eventually(lambda: len(server.asked) > 2)
        await cancel_all([running])
    *frames, end = camera.buffer.waiting
    assert ([frame_number(each) for each in frames], "has ended" in end.origin.reason) == (list(range(10)), True)


async def test_hls_in_mp4_is_sampled_by_its_own_time_and_not_by_when_a_segment_comes(launcher):
    video = in_container(clip(), "mp4", fps=20, movflags="frag_keyframe+empty_moov+default_base_moof")
    at = video.index(b"moof") - 4
    with HttpCamera() as server:
        tags = f'#EXT-X-ENDLIST\n#EXT-X-MAP:URI="all.mp4",BYTERANGE="{at}@0"\n#EXT-X-BYTERANGE:{len(video) - at}@{at}'
        server.files = {"/a.m3u8": playlist("all.mp4", tags=tags), "/all.mp4": video}
        pictures = []
        await read(launcher, server.url("a.m3u8"), 10, fps=10, into=pictures)
    assert pictures[0].format == "H.264 over HLS"
    assert len(pictures) > 1  # Read at once, its ten frames would have given one sample.


async def test_a_playlist_or_a_redirect_leads_to_no_other_server_and_no_file(launcher, tmp_path):
    (tmp_path / "a.ts").write_bytes(video := in_container(clip(), "mpegts"))
    with HttpCamera() as server, HttpCamera() as other:
        other.files["/a.ts"] = server.files["/a.ts"] = video
        elsewhere = other.url("a.ts")
        server.files["/moved.ts"] = 302, {"Location": elsewhere.replace(LOOPBACK, "localhost")}
        for text in [
            playlist(elsewhere),
            playlist(f"file://{tmp_path}/a.ts"),
            playlist("moved.ts"),
            playlist("a.ts", tags=f'#EXT-X-MAP:URI="{elsewhere}"'),
            playlist("a.ts", tags=f'#EXT-X-KEY:METHOD=AES-128,URI="{elsewhere}"'),
            f"#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1\n{elsewhere}".encode(),
        ]:
            server.files["/a.m3u8"] = text
            assert "to another host" in (await read(launcher, server.url("a.m3u8"))).reason
    assert other.asked == []


@pytest.mark.rtsp
async def test_rtmp_and_hls_are_read_from_a_real_server(launcher, rtsp):
    rtmp = rtsp.url("live/key?user={username}&pass={password}", "rtmp")
    with Publisher(rtsp.url("live/key"), clip(), fps=20):
        over_rtmp, over_hls, refused = await asyncio.gather(
            read(launcher, rtmp, 20, **LOGIN),
            read(launcher, rtsp.url("live/key/index.m3u8", "http"), 20, **LOGIN),
            read(launcher, rtsp.url("open/none", "rtmp")),
        )
    for pictures, medium in ((over_rtmp, "RTMP"), (over_hls, "HLS")):
        numbers = [frame_number(each) for each in pictures]
        assert (pictures[0].format, numbers) == (f"H.264 over {medium}", [(numbers[0] + at) % 10 for at in range(20)])
    assert "refused to play" in refused.reason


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
