"""A video job's log has each frame once and in order, however its results arrive."""

import asyncio
import json
import random

import pytest

from dualplane.gateway.controllers.video_jobs import ResultCollector
from dualplane.gateway.jobs import files
from dualplane.runtime.memory.data import MemoryBroker, MemoryDataPlane
from dualplane.schemas.api.jobs import VideoWork
from dualplane.schemas.codec import encode
from dualplane.schemas.control.jobs import Segment, VideoFrameMeta, VideoPlan
from dualplane.schemas.names import job_stream, routing_key
from dualplane.schemas.records.jobs import JobProgress, JobRecord
from dualplane.schemas.wire.queues import durable_queue
from dualplane.schemas.wire.results import Result, ResultBatch
from tests.support.waiting import eventually

FRAMES = 12
JOB = JobRecord(name="a" * 12, tenant="shop", user="ann", work=VideoWork(file="0" * 32, model="m"), submitted_at=0)
PLAN = VideoPlan(segments=[Segment(file=JOB.work.file, name="door.mp4", recording=1)])
STREAM = job_stream(JOB.tenant, JOB.name)


class CollectorHarness:
    """A gateway's collector, with the test as ingest service and worker."""

    def __init__(self, folder):
        self.broker, self.files = MemoryBroker(), files.JobFiles(folder)
        self.task = None

    async def start(self):
        await self.stop()
        self.collector = ResultCollector(
            JOB, PLAN, JobProgress(name=JOB.name), self.files, {"one": MemoryDataPlane(self.broker)}
        )
        self.task = asyncio.create_task(self.collector.run())
        await eventually(lambda: self.collector.holds_lock)

    async def stop(self):
        if self.task:
            self.task.cancel()
            await asyncio.wait([self.task])

    async def send(self, run, *batches, failure=None, status="ok"):
        """`FRAMES` stands for the end."""
        for frames in batches:
            marks = [VideoFrameMeta(frame=n, offset_s=n / 10, is_end=n == FRAMES, failure=failure) for n in frames]
            results = [Result(stream=STREAM, run=run, seq=m.frame, status=status, meta=m.model_dump()) for m in marks]
            body = encode(ResultBatch(outcomes=results))
            await MemoryDataPlane(self.broker).publish(JOB.tenant, [routing_key(STREAM)], body, persistent=True)

    async def next_take(self, last):
        """None if the job ends instead."""
        await eventually(lambda: self.task.done() or self.collector.wanted_restart() not in (None, last))
        take = self.collector.wanted_restart()
        self.collector.note_stored(take)
        return None if self.task.done() else take

    def lines(self):
        lines = map(json.loads, self.files.read_log(JOB.name, 0).splitlines())
        return [(each["seq"], each["meta"]["offset_s"]) for each in lines]


@pytest.fixture
async def harness(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_RESERVE_BYTES", 0)
    harness = CollectorHarness(tmp_path)
    await harness.broker.add_tenant(JOB.tenant)
    await harness.broker.declare(durable_queue(STREAM, STREAM))
    await harness.start()
    yield harness
    await harness.stop()
    await harness.broker.close()


@pytest.mark.parametrize("seed", range(12))
async def test_shuffled_repeated_and_empty_batches_give_each_line_once(harness, seed):
    chance, take = random.Random(seed), "first"
    for turn in range(10):
        frames = range(len(harness.lines()), FRAMES + 1)
        batches = [frames[at : at + 3] for at in range(0, len(frames), 3)]
        batches += [[], [], *chance.choices(batches, k=3)]
        if turn < 3:
            chance.shuffle(batches)
        await harness.send(take, *batches)
        if chance.random() < 0.5:
            await harness.start()
        if not (take := await harness.next_take(take)):
            break
    assert harness.lines() == [(n, n / 10) for n in range(FRAMES)]
    assert harness.collector.progress == JobProgress(name=JOB.name, frames_done=FRAMES, ending="succeeded")


async def test_the_lines_of_a_recording_whose_time_is_not_known_have_no_time(harness):
    await harness.send("first", range(FRAMES + 1))
    await harness.task
    assert "captured_at" not in json.loads(harness.files.read_log(JOB.name, 0).splitlines()[0])


async def test_a_late_result_of_an_old_run_does_not_call_off_the_next_take(harness):
    await harness.send("first", [0], [2])
    second = await harness.next_take(None)
    await harness.send(second, [1], [3])
    third = await harness.next_take(second)
    await harness.send("first", [4])
    await harness.send(third, [2])
    await eventually(lambda: len(harness.lines()) == 3)
    assert harness.collector.wanted_restart() == third


async def test_a_damaged_videos_reason_also_counts_the_frames_that_failed(harness):
    await harness.send("first", [0, 1], status="failed")
    await harness.send("first", range(2, FRAMES + 1), failure="the file is cut off")
    assert await harness.next_take(None) is None
    assert harness.collector.progress.ending == "failed"
    assert harness.collector.progress.reason.startswith("the file is cut off. 2 of its 12 frames failed;")
