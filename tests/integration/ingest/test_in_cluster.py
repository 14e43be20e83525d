import asyncio
import contextlib
import itertools
import json

import av
import pytest
from PIL import Image
from websockets.asyncio.client import connect

from dualplane.cli.commands.publish import _publish_camera
from dualplane.cli.commands.status import _tables
from dualplane.media.cameras.camera import Camera
from dualplane.media.cameras.decoder import open_hardware
from dualplane.media.images.codec import decode_image, encode_jpeg
from dualplane.runtime.control.store import Store
from dualplane.schemas.records.cluster import ModelInput, ModelRecord
from dualplane.schemas.site.cameras import SourceOptions
from tests.support.fakes.cameras import PASSWORD, HttpCamera, Publisher, RtspServer, encode_clip, scene
from tests.support.samples.models import write_classifier
from tests.support.sites import MODELS, apply, stream_status
from tests.support.waiting import PATIENCE_S, eventually, take


def site(source, options=""):
    return f"{MODELS}streams:\n  default/door: {{model: squares, source: '{source}', deadline: 30s, {options}}}\n"


class Watcher:
    def __init__(self, results):
        self.seen = []
        self._results = results

    async def until(self, wanted):
        async with asyncio.timeout(PATIENCE_S):
            while not wanted(result := await anext(self._results)):
                self.seen.append(result)
        self.seen.append(result)
        return result

    async def state(self, state):
        return await self.until(lambda result: any(event.state == state for event in result.events))

    @property
    def states(self):
        return [event.state for result in self.seen for event in result.events if event.type == "camera"]


@pytest.mark.rtsp
async def test_a_camera_that_restarts_stalls_and_changes_size_comes_back(local, cluster, folder, tmp_path, caplog):
    small, large = (encode_clip(scene(n, size, moving=False) for n in range(10)) for size in ((320, 240), (640, 480)))
    server = RtspServer(tmp_path)
    url = server.url("door")
    async with cluster.subscribe("default/door") as results:
        watcher = Watcher(results)
        with server, Publisher(url, small):
            await apply(local, folder, site(url.replace("//", f"//admin:{PASSWORD}@"), "max_side: 256"))
            before = await watcher.state("online")
        assert (await watcher.state("unreachable")).status == "offline"
        with server, Publisher(url, small) as camera:
            await watcher.state("online")
            camera.clip = large
            after = await watcher.until(lambda result: result.width == 640)
            camera.stalled = True
            silent = await watcher.state("silent")
            last_frame = watcher.seen[-2]

            async def status_says_silent():
                return (await stream_status(cluster, "default/door")).camera == "silent"

            await eventually(status_says_silent)
            camera.stalled = False
            await watcher.state("online")
            assert PASSWORD not in (await cluster.status()).model_dump_json() + caplog.text
    assert watcher.states == ["online", "unreachable", "online", "silent", "online"]
    assert silent.captured_at - last_frame.captured_at < 10
    assert [(each.run, each.seq) for each in watcher.seen] == [(before.run, n) for n in range(len(watcher.seen))]
    assert before.detections[0].box == pytest.approx((80, 60, 140, 120), abs=4)
    assert after.detections[0].box == pytest.approx((160, 120, 280, 240), abs=8)


async def test_a_gated_camera_sends_a_bad_frame_freezes_and_thaws(local, cluster, folder):
    with HttpCamera() as camera:
        working, stuck = camera.picture, encode_jpeg(scene(0))
        camera.picture = lambda number: stuck[:2000] if number == 3 else stuck
        async with cluster.subscribe("default/door") as results:
            watcher = Watcher(results)
            await apply(local, folder, site(camera.url("snapshot"), "motion: true"))
            await watcher.state("frozen")
            camera.picture = working
            await watcher.state("online")
    assert watcher.states == ["online", "frozen", "online"]
    assert [each.status for each in watcher.seen[:5]] == ["ok", "ok", "ok", "bad_frame", "ok"]
    assert "still" in {each.status for each in watcher.seen}
    assert [frozen for frozen, _ in itertools.groupby(each.frozen for each in watcher.seen)] == [False, True, False]


async def test_frames_follow_the_model_and_the_viewers_on_one_connection(local, cluster, folder, monkeypatch):
    sizes, connections, add_frame = [], [], Camera._add_frame
    monkeypatch.setattr(Camera, "_add_frame", lambda self, frame: (note(self, frame), add_frame(self, frame)))

    def note(camera, frame):
        sizes.append(decode_image(frame.image).shape[1::-1])
        connections.append(camera._reader)

    async def sent_at(size):
        await eventually(lambda: sizes[-1:] == [size])

    with HttpCamera() as camera:
        pictures = [encode_jpeg(scene(number, (1280, 640))) for number in range(2)]
        camera.picture = lambda number: pictures[number % 2]
        classified = site(camera.url("stream")).replace("model: squares", "model: colours")
        await apply(local, folder, classified)
        await sent_at((64, 32))
        url = f"{local.url.replace('http', 'ws')}/dashboard/api/previews"
        async with connect(url, proxy=None, subprotocols=["dualplane", local.token]) as page:
            await page.send(json.dumps({"stream": "default/door", "size": "large"}))
            await sent_at((960, 480))
        await sent_at((64, 32))
        write_classifier(folder / "larger.onnx", side=48)
        await apply(local, folder, classified.replace("colours.onnx", "larger.onnx"))
        await sent_at((96, 48))
        (_, _), (streams, _), *_ = _tables(await cluster.status())
        assert (streams.columns[-1].header, *map(str, streams.columns[-1].cells)) == ("DECODED ON", "cpu")
    assert len(set(connections)) == 1


@pytest.mark.rtsp
async def test_a_camera_of_keyframes_catches_up_with_what_began_between_two(local, cluster, folder, tmp_path):
    still = encode_clip((scene(n, moving=False) for n in range(10)), gop=10)
    async with cluster.subscribe("default/door") as results:
        watcher = Watcher(results)
        with RtspServer(tmp_path) as server, Publisher(server.url("open"), still, fps=20) as camera:
            options = "delivery: lossless, motion: {keyframes: true, recheck: 1h}"
            await apply(local, folder, site(server.url("open"), options))
            await watcher.until(lambda result: result.seq == 40)
            # It moves from the second frame of a group, and then stays where it is.
            pictures = (scene(min(n, 9)) for n in range(40))
            camera.clip = encode_clip(pictures, gop=10)
            first = await watcher.until(lambda result: result.status == "ok")
            await watcher.until(lambda result: result.status == "still")
            assert (await stream_status(cluster, "default/door")).decoded_on in ("cpu", "cuda", "qsv")
    assert [each.seq for each in watcher.seen] == list(range(len(watcher.seen)))
    assert {each.status for each in watcher.seen} == {"ok", "still"}
    assert first.detections[0].box[0] < 90  # At the next keyframe it is at 98.


@pytest.mark.rtsp
async def test_a_gpu_that_is_asked_for_and_missing_is_a_problem(local, cluster, folder, tmp_path):
    if open_hardware("cuda", av.CodecContext.create("h264", "r")):
        pytest.skip("this machine has one")

    async def problem():
        return any("set decode_on: cpu" in each.model_dump_json() for each in (await cluster.status()).problems)

    with RtspServer(tmp_path) as server, Publisher(server.url("open"), encode_clip(map(scene, range(5)))):
        await apply(local, folder, site(server.url("open"), "decode_on: cuda"))
        await eventually(problem)
        status = await stream_status(cluster, "default/door")
    assert (status.camera, status.decoded_on, status.outcomes.get("ok")) == ("unreadable", None, None)


async def test_the_gateway_notes_the_input_of_a_model_that_was_stored_without_it(local):
    async def is_noted():
        await store.refresh()
        return store.records.of(ModelRecord)["colours"].input

    store = Store(control := local.control())
    await control.connect()
    await store.refresh()
    record = store.records.of(ModelRecord)["colours"]
    await store.put(record.model_copy(update={"input": None}))
    await local.stop("gateway")
    await local.start("gateway", "gateway")
    await eventually(is_noted)
    await control.close()
    assert record.input == ModelInput(width=32, height=32)
    assert store.records.of(ModelRecord)["colours"] == record


async def test_a_folder_is_shrunk_and_its_boxes_are_not(local, cluster, folder):
    (folder / "stills").mkdir()
    Image.fromarray(scene(0, (640, 480))).save(folder / "stills" / "1.png")
    async with cluster.subscribe("default/door") as results:
        await apply(local, folder, site("stills", "max_side: 160"))
        (result,) = await take(results, 1)
    assert (result.width, result.height, result.meta) == (640, 480, {"file": "1.png"})
    assert result.detections[0].box == pytest.approx((160, 120, 280, 240), abs=8)


async def test_publish_sends_a_camera(local, cluster, monkeypatch):
    monkeypatch.setattr("dualplane.cli.commands.publish.connect", lambda: contextlib.aclosing(local.client()))
    with HttpCamera() as camera:
        async with cluster.subscribe("default/door") as results:
            source, options = SourceOptions(source=camera.url("stream")), {"model": "colours", "deadline": "30s"}
            summary = await _publish_camera("default/door", source, 5, 0.5, options)
            seen = await take(results, summary["frames"])
    assert {(each.status, each.width) for each in seen} == {("ok", 320)}
