"""A folder of a recorder's files, run like a stream, on the in-memory planes."""

import asyncio
import contextlib
import json
from datetime import datetime

import av
import pytest

from dualplane.cli.views.videos import event_lines
from dualplane.client import Forbidden, InvalidInput, NotFound, Refused
from dualplane.gateway.controllers import video_jobs
from tests.support.fakes.webhooks import receiving
from tests.support.samples.models import square_jpeg
from tests.support.sites import BASE, apply
from tests.support.waiting import PATIENCE_S, eventually

SITE = """\
version: 1
tenants: {shop: {}}
models:
  squares: {source: squares.onnx}
streams:
  shop/door:
    model: squares
    fps: 5
    lines: {sill: {points: [[0.5, 0], [0.5, 1]]}}
    zones: {mat: {points: [[0.55, 0], [1, 0], [1, 1], [0.55, 1]]}}
"""
WALK = [8] * 6 + list(range(8, 88, 4)) + [88] * 14
"""Over the line at 1.6 s, and then it stays in the zone until 4 s."""
TEN = datetime.fromisoformat("2021-06-07T10:00:00+02:00").timestamp()


def write_walk(path, places):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("mjpeg", rate=10, width=128, height=128, pix_fmt="yuvj420p")
        for number, x in enumerate(places):
            packet = av.Packet(square_jpeg(x, 40))
            packet.stream, packet.pts, packet.dts, packet.is_keyframe = stream, number, number, True
            container.mux(packet)
    return path


async def finished(cluster, job):
    job = await cluster.jobs.wait(job.id, timeout_s=PATIENCE_S)
    return job, b"".join([each async for each in cluster.jobs.logs(job.id)])


def events_of(log):
    return [json.loads(line) for line in event_lines([log[:100], log[100:]])]


def happenings(log, until=None):
    keys = ("seq", "captured_at", "type", "track_id", "direction", "seconds")
    return [[each.get(key) for key in keys] for each in events_of(log) if each["captured_at"] < (until or 2 * TEN)]


async def test_segments_count_as_the_uncut_recording_does_and_set_off_no_alarm(
    local, cluster, folder, tmp_path, monkeypatch
):
    week = tmp_path / "week"
    for second in range(4):
        write_walk(week / f"2021-06-07/10-00-0{second}.avi", WALK[10 * second : 10 * second + 10])
    write_walk(week / "2021-06-08/10-00-00.avi", [8] * 10)  # With the day before, it would have crossed back.
    write_walk(week / "2021-06-08/11-00-00.avi", [88] * 10)
    (week / "2021-06-08/09-00-00.avi").write_text("not a video")
    (week / "2021-06-08/09-30-00.avi").touch()
    (week / "index.txt").write_text("of the recorder")
    uncut = write_walk(tmp_path / "uncut.avi", WALK)

    read_mark, runs = video_jobs.VideoFrameMeta.of, {}

    def lose_a_result_just_before_the_line(result):
        is_first_run = runs.setdefault(result.stream, result.run) == result.run
        return None if is_first_run and result.stream.endswith(cut.id) and result.seq == 7 else read_mark(result)

    async with receiving() as receiver:
        await apply(local, folder, SITE + f"outputs: {{shop/alarm: {{url: '{receiver.url}', streams: '*'}}}}")
        async with cluster.subscribe("*") as live:
            cut = await cluster.jobs.submit_video(week, like="shop/door", timezone="Europe/Berlin")
            monkeypatch.setattr(video_jobs.VideoFrameMeta, "of", lose_a_result_just_before_the_line)
            whole = await cluster.jobs.submit_video(uncut, like="door", tenant="shop", start="2021-06-07T08:00Z")
            (cut, cut_log), (whole, whole_log) = await asyncio.gather(finished(cluster, cut), finished(cluster, whole))
            async with cluster.publish("shop/door") as door:
                for number in range(8):
                    await door.send(square_jpeg(88, 40), captured_at=number / 5)
                assert (await anext(live)).stream == "shop/door"
                await eventually(lambda: receiver.requests)
        assert {each["stream"] for each in receiver.bodies} == {"shop/door"}

    assert (whole.state, whole.tenant, whole.runs) == ("succeeded", "shop", "squares")
    assert [each["type"] for each in events_of(whole_log)] == ["enter", "cross", "leave"]
    assert happenings(cut_log, until=TEN + 5) == happenings(whole_log)
    crossing = events_of(cut_log)[0]
    assert crossing["captured_at"] == pytest.approx(TEN + int(crossing["file"][-5]) + crossing["offset_s"], abs=1e-3)
    assert [json.loads(line)["seq"] for line in cut_log.splitlines()] == list(range(30))

    assert [(each.line or each.zone, each.count) for each in cut.counts] == [("sill", 0), ("sill", 1), ("mat", 2)]
    report = await cluster.jobs.report(cut.id, by="hour")
    assert [(each.group, each.count) for each in report.counts if each.zone] == [
        ("2021-06-07 10:00+02:00", 1),
        ("2021-06-08 11:00+02:00", 1),
    ]
    assert [(each.recording, each.frames) for each in report.files] == [(1, 5)] * 4 + [(2, 5), (3, 5)] + [(None, 0)] * 2
    assert [each.failure[:17] for each in report.files[-2:]] == ["the file is not a", "the file is empty"]
    assert cut.state == "failed"
    assert cut.reason.startswith("2 of its 8 files could not be read in full (2021-06-08/09-00-00.avi, ")
    assert "Europe/Berlin" in cut.notes[0]
    assert cut.notes[-1].endswith(": 1 .txt")


async def test_a_schedule_goes_by_the_footages_time_in_the_jobs_time_zone(local, cluster, folder, tmp_path):
    site = SITE.replace("[0.55, 1]]}}", "[0.55, 1]], schedule: 10:00-11:00, cooldown: 1min}}") + "timezone: Asia/Tokyo"
    await apply(local, folder, site)
    clip = write_walk(tmp_path / "clip.avi", [*WALK, *reversed(WALK), *WALK])
    with pytest.raises(InvalidInput, match=r"mat has a schedule, and the time of clip\.avi is not known; .* --start"):
        await cluster.jobs.submit_video(clip, like="shop/door")
    jobs = [
        await cluster.jobs.submit_video(clip, like="shop/door", start="2021-06-07T08:00Z", timezone=timezone)
        for timezone in ("Europe/Berlin", "UTC")
    ]
    (on, log), (off, _) = await asyncio.gather(*(finished(cluster, job) for job in jobs))
    assert [job.counts[-1].count for job in (on, off)] == [2, 0]
    visits = [(each["type"], each.get("muted", False)) for each in events_of(log) if each.get("zone")]
    assert visits == [("enter", False), ("leave", False), ("enter", True), ("leave", True)]
    assert "outside the schedule of mat, in UTC time" in off.notes[-1]


async def test_like_is_kept_within_a_tenant_and_holds_its_models(local, cluster, http, folder, tmp_path):
    await apply(local, folder, SITE.replace("shop/door", "default/door"))
    await local.stop("scheduler")  # So the jobs wait.
    clip = write_walk(tmp_path / "clip.avi", WALK[:2])
    token = (await http.post("/v1/tokens", json={"role": "producer", "tenant": "shop"})).json()["token"]
    async with contextlib.aclosing(local.client(token)) as shop:
        for like in ("default/door", "default/nothing"):
            with pytest.raises(Forbidden, match=r"may not produce in tenant default; ask an admin for one that may$"):
                await shop.jobs.submit_video(clip, like=like)
        with pytest.raises(NotFound, match="no stream 'shop/door'; write TENANT/NAME"):
            await shop.jobs.submit_video(clip, like="door")
    with pytest.raises(InvalidInput, match="only be like one of its own streams"):
        await cluster.jobs.submit_video(clip, like="default/door", tenant="shop")
    with pytest.raises(InvalidInput, match="do not suit this job: model colours finds no objects"):
        await cluster.jobs.submit_video(clip, like="door", model="colours")
    assert not list((tmp_path / "state/jobs/videos").iterdir())

    job = await cluster.jobs.submit_video(clip, like="door")
    assert job.notes[0].startswith("the time of 1 file is not known (clip.avi)")
    with pytest.raises(Refused, match=f"model squares cannot be pruned while job {job.id} uses it"):
        await apply(local, folder, BASE, prune=True)
