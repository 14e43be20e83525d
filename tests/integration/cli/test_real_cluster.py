"""`dualplane up` with real brokers and a process for each service, used through the SDK and the commands."""

import asyncio
import json
import os
import re
import signal
import subprocess

import pytest

from dualplane.client import Unauthorized, blocking, connect
from dualplane.inference.devices import choose_device
from dualplane.inference.model import Model
from dualplane.schemas.site.models import ModelOptions
from tests.support import commands
from tests.support.commands import json_lines, one_error, run
from tests.support.fakes.cameras import PASSWORD, HttpCamera
from tests.support.samples.models import jpeg, square_jpeg
from tests.support.samples.videos import cut, write_video
from tests.support.secrets import leaks
from tests.support.waiting import take, until

pytestmark = pytest.mark.brokers


def login(env):
    return env["DUALPLANE_URL"], env["DUALPLANE_TOKEN"]


async def test_8_lossless_streams_of_250_frames_give_what_the_model_gives_directly(env, models):
    images = {
        f"default/exact-{number}": [square_jpeg((7 * number + seq) % 96, (3 * seq) % 96) for seq in range(250)]
        for number in range(8)
    }

    async def send(cluster, name):
        async with cluster.publish(name, model="squares", delivery="lossless") as stream:
            for image in images[name]:
                await stream.send(image)

    async with connect(*login(env)) as cluster, cluster.subscribe("exact-*", durable="exact") as results:
        await asyncio.gather(*(send(cluster, name) for name in images))
        outcomes = await take(results, 2000)
        for name, sent in images.items():  # Any repeat would come before the outcome of one more frame.
            async with cluster.publish(name) as stream:
                await stream.send(sent[0])
            assert [(each.run, each.seq) for each in await take(results, 1)] == [(stream.run, 0)]

    model = Model(models / "squares.onnx", ModelOptions(), choose_device("cpu"))
    for name, sent in images.items():
        direct = [(seq, "ok", model.predict([image]).items[0].detections) for seq, image in enumerate(sent)]
        assert [(each.seq, each.status, each.detections) for each in outcomes if each.stream == name] == direct
    assert all(outcome.detections for outcome in outcomes)
    assert {outcome.worker for outcome in outcomes} == {"worker-1", "worker-2"}


async def test_an_overloaded_live_stream_has_one_outcome_for_every_seq(env):
    async with connect(*login(env)) as cluster, cluster.subscribe("flood") as results:
        runs = []
        for _ in range(2):  # The second run pushes the first one's last frames out of the queue.
            async with cluster.publish("flood", model="slow", deadline="100ms") as stream:
                runs.append(stream.run)
                for _ in range(1000):
                    await stream.send(jpeg())
        outcomes = await take(results, 2000)
    assert [(each.run, each.seq) for each in outcomes] == [(run, seq) for run in runs for seq in range(1000)]
    assert {"ok"} < {each.status for each in outcomes} <= {"ok", "late", "dropped"}
    assert all(each.reason for each in outcomes if each.status != "ok")


def test_the_blocking_sdk_does_all_that_the_async_one_does(env):
    with blocking.connect(*login(env)) as cluster:
        with cluster.subscribe("plain", durable="plain") as results:
            with pytest.raises(TimeoutError):
                results.get(timeout_s=0.05)
            with cluster.publish("plain", model="colours", delivery="lossless") as stream:
                assert [stream.send(jpeg(), meta={"n": n}) for n in range(3)] == [0, 1, 2]
            assert [result.meta["n"] for _, result in zip(range(3), results, strict=False)] == [0, 1, 2]
        assert cluster.infer(jpeg((0, 0, 250)), model="colours").classes[0].label == "blue"
        cluster.delete_stream("plain", force=True)
        cluster.delete_subscription("default/plain")
        assert "default/plain" not in [stream.name for stream in cluster.status().streams]


def test_apply_publish_tail_and_status(env, tmp_path):
    site = tmp_path / "site.yaml"
    site.write_text("version: 1\nsubscriptions: {kept: {streams: '[red]*'}}")
    for name, colour in (("a.jpg", (250, 0, 0)), ("b.jpg", (0, 250, 0))):
        (tmp_path / name).write_bytes(jpeg(colour))

    assert run("apply", "-f", site, env=env).stdout == "add subscription default/kept\n"
    [sent] = json_lines(run("publish", "[red] cam", tmp_path, "--model", "colours", "--json", env=env))
    [first] = json_lines(run("tail", "[red]*", "--durable", "kept", "--count", 1, "--json", env=env))
    second = run("tail", "[red]*", "--durable", "kept", "--count", 1, env=env).stdout

    assert (sent["frames"], first["run"], first["meta"]) == (2, sent["run"], {"file": "a.jpg"})
    assert re.match(r"[\d-]{10} [\d:.]{12}  default/\[red\] cam  #1  ok  green", second)
    assert "default/[red] cam" in run("status", env=env).stdout


def test_a_camera_is_read_with_secrets_that_are_in_no_file(env, state, tmp_path):
    site = tmp_path / "site.yaml"
    with HttpCamera("Basic") as camera, blocking.connect(*login(env)) as cluster:
        source = camera.url("snapshot?key=marked-query")
        for password in ("marked-old", PASSWORD):
            spec = {"model": "colours", "source": source, "deadline": "30s", "username": "admin", "password": password}
            site.write_text(json.dumps({"version": 1, "streams": {"locked": spec}}))
            assert run("apply", "-f", site, env=env).returncode == 0
        with cluster.subscribe("locked") as results:
            until(lambda: results.get(timeout_s=60).status == "ok")
        assert run("stream", "delete", "locked", "--force", env=env).returncode == 0
    assert leaks(state, ["marked-query", "marked-old", PASSWORD]) == {}


def test_mistakes_give_one_line_and_a_failing_status(env, tmp_path):
    (tmp_path / "a.jpg").write_bytes(jpeg())
    assert "did you mean 'colours'" in one_error(run("publish", "x", tmp_path, "--model", "colors", env=env))
    assert "check DUALPLANE_TOKEN" in one_error(run("tail", "*", env=env | {"DUALPLANE_TOKEN": "wrong"}))
    port = env["DUALPLANE_URL"].rpartition(":")[2]
    assert "is taken" in one_error(run("up", "--dir", tmp_path, "--port", port))
    assert "DUALPLANE_ADMIN_TOKEN is empty" in one_error(
        run("up", "--dir", tmp_path, "--port", 0, env={"DUALPLANE_ADMIN_TOKEN": ""})
    )


def test_up_restarts_a_worker_that_dies(env):
    def worker():
        [status] = json_lines(run("status", "--json", env=env))
        return status["workers"][0]

    before = worker()["pid"]
    os.kill(before, signal.SIGKILL)
    until(lambda: worker()["pid"] != before)
    assert worker()["state"] == "up"


@pytest.mark.slow
def test_streams_and_queued_lossless_frames_survive_a_restart_and_replaced_admin_tokens_do_not(
    tmp_path, site, monkeypatch
):
    earlier, given = "of-the-first-release", "given-as-a-variable"
    (tmp_path / "tokens.json").write_text(json.dumps({"version": 1, "admin": earlier, "files": "for-files"}))
    monkeypatch.setenv("DUALPLANE_ADMIN_TOKEN", given)
    with commands.up(tmp_path, "-f", site, "--workers", 0) as first, blocking.connect(*login(first)) as cluster:
        with cluster.subscribe("*", durable="all"), cluster.publish("cam", model="colours", delivery="lossless") as cam:
            for _ in range(100):
                cam.send(jpeg())
        assert cluster.status().streams[0].reason == "no worker is running; start one"
        assert first["DUALPLANE_TOKEN"] == given
        with cluster.subscribe("cam") as results:
            rotated = run("token", "rotate-admin", env=first).stdout.strip()
            with pytest.raises(Unauthorized, match="replaced"):
                results.get(timeout_s=60)
        until(lambda: f"DUALPLANE_TOKEN={rotated}\n" in (tmp_path / "client.env").read_text())
    assert not (tmp_path / "client.env").exists()

    with commands.up(tmp_path, "--workers", 1) as second, blocking.connect(*login(second)) as cluster:
        with cluster.subscribe("*", durable="all") as results:
            outcomes = [results.get(timeout_s=60) for _ in range(100)]
        assert [stream.name for stream in cluster.status().streams] == ["default/cam"]
        for token in (earlier, given):
            with blocking.connect(second["DUALPLANE_URL"], token) as old, pytest.raises(Unauthorized, match="replaced"):
                old.status()
    assert [(each.run, each.seq, each.status) for each in outcomes] == [(cam.run, seq, "ok") for seq in range(100)]
    assert second["DUALPLANE_TOKEN"] == rotated
    files = {path.name: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    holders = [[name for name, held in files.items() if token.encode() in held] for token in (earlier, given, rotated)]
    assert holders == [[], [], ["admin.token"]]
    logs = "".join(path.read_text(errors="replace") for path in tmp_path.rglob("*.log"))
    assert "Traceback" not in logs


@pytest.mark.hub
def test_the_demo_sees_the_street_and_leaves_nothing_after_ctrl_c():
    demo = commands.start("demo", "--json", "--seconds", 120, stdout=subprocess.PIPE)
    try:
        assert any('"label":"person"' in line or '"label":"car"' in line for line in demo.stdout)
        commands.interrupt(demo)
    finally:
        demo.kill()
        demo.communicate()


def test_publish_sends_what_a_cut_off_video_has_and_says_what_is_missing(env, tmp_path):
    video = cut(write_video(tmp_path / "cut.mp4", stamps=range(30)), 10)
    (tmp_path / "next.jpg").write_bytes(jpeg())
    done = run("publish", "cut", video, tmp_path / "next.jpg", "--model", "colours", "--delivery", "lossless", env=env)
    assert (done.returncode, done.stdout.split()[:4]) == (1, ["default/cut", "accepted", "11", "frames"])
    assert f"error: {video} is cut off at 1.0 s of 3.0 s: 20 of its 30 frames are missing;" in done.stderr
