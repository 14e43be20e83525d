"""Jobs through the gateway, on the in-memory planes."""

import contextlib
import json
import os
from types import SimpleNamespace

import pytest

from dualplane.client import Forbidden, InvalidInput, NotFound, Refused, Unavailable
from dualplane.gateway.controllers import video_jobs
from dualplane.gateway.jobs import files
from dualplane.gateway.jobs.files import JobFiles
from dualplane.media.files import video
from dualplane.media.frames.pictures import YuvPicture
from dualplane.runtime.control.store import Store
from dualplane.schemas.records.cluster import StreamRecord, SubscriptionRecord
from tests.support.samples.models import write_colour_video
from tests.support.samples.videos import cut, spoil, write_video
from tests.support.sites import apply
from tests.support.waiting import PATIENCE_S, eventually


async def results_of(cluster, job):
    return [json.loads(line) for line in b"".join([each async for each in cluster.jobs.logs(job.id)]).splitlines()]


async def test_a_video_gives_a_line_for_each_frame_and_leaves_no_stream_behind(local, cluster, tmp_path):
    colours = write_colour_video(tmp_path / "clip.mp4", 30)
    (tmp_path / "notes.mp4").write_text("#EXTM3U\n#EXTINF:1,\nclip.mp4\n")
    whole = await cluster.jobs.submit_video(tmp_path / "clip.mp4", model="colours", tenant="shop", name="[b]night")
    sampled = await cluster.jobs.submit_video(tmp_path / "clip.mp4", model="colours", fps=5)
    broken = await cluster.jobs.submit_video(tmp_path / "notes.mp4", model="colours")
    whole, sampled, broken = [
        await cluster.jobs.wait(each.id, timeout_s=PATIENCE_S) for each in (whole, sampled, broken)
    ]

    assert (whole.state, whole.progress, whole.name) == ("succeeded", 1, "[b]night")
    lines = await results_of(cluster, whole)
    assert [(each["seq"], each["classes"][0]["label"]) for each in lines] == list(enumerate(colours))
    assert [each["meta"]["offset_s"] for each in await results_of(cluster, sampled)] == [n / 5 for n in range(15)]
    assert (broken.state, broken.reason.partition(",")[0]) == ("failed", "the file is not a video")
    assert [job.id for job in await cluster.jobs.list()] == [whole.id, sampled.id, broken.id]
    assert (await cluster.status()).subscriptions == []

    store = Store(control := local.control())
    await control.connect()

    async def is_cleared_away():
        await store.refresh()
        return not store.records.of(StreamRecord) and not store.records.of(SubscriptionRecord)

    await eventually(is_cleared_away)


async def test_a_video_whose_last_results_are_lost_goes_on_from_there(cluster, tmp_path, monkeypatch):
    read_mark, first_run = video_jobs.VideoFrameMeta.of, []

    def lose_the_first_tail(result):
        first_run[:] = first_run or [result.run]
        return None if result.run in first_run and result.seq >= 7 else read_mark(result)

    monkeypatch.setattr(video_jobs.VideoFrameMeta, "of", lose_the_first_tail)
    monkeypatch.setattr(video_jobs, "STALL_S", 0.5)
    write_colour_video(tmp_path / "clip.mp4", 10)
    job = await cluster.jobs.submit_video(tmp_path / "clip.mp4", model="colours")
    assert (await cluster.jobs.wait(job.id, timeout_s=PATIENCE_S)).state == "succeeded"
    assert [each["seq"] for each in await results_of(cluster, job)] == list(range(10))


async def test_a_video_fails_if_none_of_its_frames_can_be_used(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(YuvPicture, "jpeg", lambda *_: b"no image")
    write_colour_video(tmp_path / "clip.mp4", 3)
    job = await cluster.jobs.submit_video(tmp_path / "clip.mp4", model="colours")
    job = await cluster.jobs.wait(job.id, timeout_s=PATIENCE_S)
    assert (job.state, job.reason.partition(";")[0]) == ("failed", "3 of its 3 frames failed")


async def test_a_damaged_video_fails_and_keeps_the_results_of_what_was_read(cluster, tmp_path):
    paths = cut(write_video(tmp_path / "cut.mp4"), 20), spoil(write_video(tmp_path / "spoilt.mkv", "mkv"), 23, 36)
    jobs = [await cluster.jobs.submit_video(path, model="colours", fps=1) for path in paths]
    short, spoilt = [await cluster.jobs.wait(job.id, timeout_s=PATIENCE_S) for job in jobs]
    assert (short.state, spoilt.state) == ("failed", "failed")
    assert short.reason.startswith("the file is cut off at 2.0 s of 6.0 s: 40 of its 60 frames are missing;")
    assert spoilt.reason.startswith("the file is damaged from 2.")
    assert [each["meta"]["offset_s"] for each in await results_of(cluster, short)] == [0, 1]
    assert [each["meta"]["offset_s"] for each in await results_of(cluster, spoilt)] == [0, 1, 2, 4, 5]


def test_a_video_with_too_many_pixels_is_refused_unread(tmp_path, monkeypatch):
    write_colour_video(tmp_path / "clip.mp4", 3)
    monkeypatch.setattr(video, "MAX_FRAME_PIXELS", 100)
    with pytest.raises(InvalidInput, match="pixels; save it smaller"):
        video.count_video(tmp_path / "clip.mp4", None)


async def test_a_container_needs_an_allowed_image_and_is_seen_only_in_its_tenant(local, folder, cluster, http):
    with pytest.raises(Forbidden, match="the image lab/train:1 is not allowed; have an admin add it under images"):
        await cluster.jobs.submit_container("lab/train:1")
    await apply(local, folder, "version: 1\nimages: [lab/*]")
    with pytest.raises(Forbidden, match=r"use one of lab/\*"):
        await cluster.jobs.submit_container("laboratory/train:1")
    with pytest.raises(InvalidInput, match="no GPU was asked for"):
        await cluster.jobs.submit_container("lab/train:1", gpu_types=["A100"])
    job = await cluster.jobs.submit_container("lab/train:1", env={"KEY": "hunter2"})

    token = (await http.post("/v1/tokens", json={"role": "producer", "tenant": "shop", "name": "till"})).json()["token"]
    async with contextlib.aclosing(local.client(token)) as shop:
        own = await shop.jobs.submit_container("lab/train:1")
        assert (own.tenant, own.user) == ("shop", "till")
        assert [each.id for each in (*await shop.jobs.list(), *(await shop.status()).jobs)] == [own.id, own.id]
        with pytest.raises(Forbidden):
            await shop.jobs.submit_container("lab/train:1", tenant="default")
        for call in (shop.jobs.get, shop.jobs.cancel):
            with pytest.raises(NotFound):
                await call(job.id)
    assert "hunter2" not in (await http.get("/v1/jobs")).text + (await http.get("/v1/status")).text
    assert (await http.put(f"/v1/jobs/{job.id}/log/1?offset=0", content=b"forged")).status_code == 403
    for part in ("start", f"videos/{32 * '0'}"):
        assert (await http.get(f"/v1/jobs/{job.id}/{part}")).status_code == 403

    await cluster.jobs.cancel(job.id)
    assert (await cluster.jobs.wait(job.id, timeout_s=PATIENCE_S)).state == "cancelled"


def test_a_log_takes_each_byte_once_and_only_grows_at_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_CONTAINER_LOG_BYTES", 10)
    kept = JobFiles(tmp_path)
    pieces = [(1, 0, b"abc"), (1, 0, b"abcd"), (1, 9, b"hole"), (2, 0, b"XY"), (1, 4, b"late"), (2, 2, b"Z123456")]
    assert [kept.append_log("job", *piece) for piece in pieces] == [3, 4, 4, 2, 4, 6]
    assert [kept.read_log("job", offset) for offset in (1, 4, 10)] == [b"bcd", b"XYZ123", b""]
    monkeypatch.setattr(files.shutil, "disk_usage", lambda _: SimpleNamespace(total=200 * 2**20, free=49 * 2**20))
    with pytest.raises(Unavailable, match="free some"):
        kept.append_log("other", 1, 0, b"abc")


def test_an_attempt_that_succeeded_adds_its_last_output_after_that_of_a_later_one(tmp_path):
    kept = JobFiles(tmp_path)
    pieces = [(1, 0, b"ab"), (2, 0, b"X"), (1, 1, b"bcd"), (1, 1, b"bcd"), (2, 1, b"Y"), (1, 4, b"e"), (3, 0, b"!")]
    assert [kept.append_log("job", *piece, succeeded=piece[0] == 1) for piece in pieces] == [2, 1, 4, 4, 2, 5, 1]
    assert b"".join(kept.read_log("job", offset)[:1] for offset in range(9)) == b"abXcdYe!"


async def test_the_gateway_tells_a_runner_whether_it_reaches_nats(local, http):
    as_runner = {"Authorization": f"Bearer {local._settings.required('files_token')}"}
    assert (await http.get("/v1/control-plane")).status_code == 403
    assert (await http.get("/v1/control-plane", headers=as_runner)).status_code == 204
    clients, local.nats.clients = local.nats.clients, []
    assert (await http.get("/v1/control-plane", headers=as_runner)).status_code == 503
    local.nats.clients = clients


def test_videos_are_bounded_for_each_tenant_and_swept_once_their_jobs_have_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_TENANT_VIDEO_BYTES", 10)
    monkeypatch.setattr(files, "_RESERVE_BYTES", 0)
    kept, paths = JobFiles(tmp_path), []
    for tenant in ("shop", "the.shop", "yard"):
        with kept.new_video(tenant, 6) as (file, _):
            paths.append(kept.video(tenant, file))
    with pytest.raises(Refused, match="let its jobs finish"), kept.new_video("shop", 6):
        pass
    now = paths[0].stat().st_mtime
    kept.sweep((), videos=paths[:1], used=paths[:2], now=now)
    assert [path.exists() for path in paths] == [True, False, True]
    kept.sweep((), videos=paths[:1], used=(), now=now + 4000)
    assert [path.exists() for path in paths] == [True, False, False]


def test_the_first_files_of_a_folder_are_kept_for_as_long_as_its_upload_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_RESERVE_BYTES", 0)
    kept, paths = JobFiles(tmp_path), []
    for tenant, at in (("shop", 0), ("shop", 7000), ("yard", 0)):
        with kept.new_video(tenant, 6) as (file, _):
            paths.append(kept.video(tenant, file))
        os.utime(paths[-1], (at, at))
    kept.sweep((), videos=(), used=(), now=7200)
    assert [path.exists() for path in paths] == [True, True, False]
