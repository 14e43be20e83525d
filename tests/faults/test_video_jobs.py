"""A video job on real brokers loses no frame, whatever is killed."""

import asyncio
import json

import pytest

from tests.faults.conftest import mend
from tests.support.commands import run
from tests.support.models import write_colour_video
from tests.support.waiting import eventually

pytestmark = pytest.mark.brokers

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
