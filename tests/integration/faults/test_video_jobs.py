"""A video job on real brokers loses no frame, whatever is killed."""

import asyncio
import json

import av
import pytest

from tests.support.clusters.faults import mend
from tests.support.commands import run
from tests.support.samples.models import square_jpeg, write_colour_video
from tests.support.waiting import PATIENCE_S, eventually

pytestmark = [pytest.mark.brokers, pytest.mark.slow]

FRAMES = 150


async def test_a_video_job_goes_on_from_where_it_was_after_each_crash(local, cluster, tmp_path):
    async def job_command(*words):
        env = {"DUALPLANE_URL": local.url, "DUALPLANE_TOKEN": local.token}
        return (await asyncio.to_thread(run, "job", *words, env=env)).stdout

    colours = write_colour_video(tmp_path / "clip.mp4", FRAMES)
    job = (await job_command("submit", "--model", "slow", tmp_path / "clip.mp4")).strip()
    results = local.folder / "jobs" / "logs" / job / "000001.log"
    await eventually(lambda: results.exists() and results.read_bytes().count(b"\n") >= 10)
    for name in ("gateway", "ingest", "worker-1", "worker-2"):
        local.services[name].kill()
    lines = results.read_bytes().splitlines(keepends=True)
    assert len(lines) < FRAMES
    results.write_bytes(b"".join(lines[:5]) + lines[5][:20])  # As a power cut might leave it.
    await mend(local, cluster)

    assert (await job_command("wait", job)).startswith(f"{job} succeeded after")
    found = [json.loads(line) for line in (await job_command("logs", job)).splitlines()]
    assert [(each["seq"], each["classes"][0]["label"]) for each in found] == list(enumerate(colours))
    assert [json.loads(line) for line in lines[:5]] == found[:5]
    assert job in await job_command("list")


async def test_a_jobs_tracks_keep_their_ids_through_a_crash(local, cluster, tmp_path):
    places = [*range(0, 90, 2), *range(90, 0, -2)] * 8
    with av.open(tmp_path / "square.avi", "w") as container:
        stream = container.add_stream("mjpeg", rate=10, width=128, height=128, pix_fmt="yuvj420p")
        for number, x in enumerate(places):
            packet = av.Packet(square_jpeg(x, 40))
            packet.stream, packet.pts, packet.dts, packet.is_keyframe = stream, number, number, True
            container.mux(packet)
    job = await cluster.jobs.submit_video(tmp_path / "square.avi", model="squares", track=True)
    results = local.folder / "jobs" / "logs" / job.id / "000001.log"
    await eventually(lambda: results.exists() and results.read_bytes().count(b"\n") >= 10)
    for name in ("ingest", "worker-1", "worker-2"):
        local.services[name].kill()
    assert results.read_bytes().count(b"\n") < len(places)
    await mend(local, cluster)

    assert (await cluster.jobs.wait(job.id, timeout_s=PATIENCE_S)).state == "succeeded"
    found = [json.loads(line) for line in results.read_bytes().splitlines()]
    assert [each["seq"] for each in found] == list(range(len(places)))
    assert len({each["detections"][0]["track_id"] for each in found}) == 1
