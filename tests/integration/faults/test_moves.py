"""Planned moves on real brokers are invisible."""

import asyncio
import itertools

import numpy as np
import pytest
import simplejpeg

from dualplane.client import InvalidInput
from dualplane.media.files.reader import demo_clip, read_frames
from tests.support.clusters.faults import LOSSLESS, assert_nothing_showed
from tests.support.commands import one_error, run
from tests.support.sites import apply
from tests.support.waiting import eventually, take

pytestmark = pytest.mark.brokers


@pytest.mark.slow
async def test_a_drained_worker_empties_without_a_gap_and_attracts_load_once_resumed(local, flowing):
    env = {"DUALPLANE_URL": local.url, "DUALPLANE_TOKEN": local.token}

    async def worker(*words):
        return await asyncio.to_thread(run, "worker", *words, env=env)

    async with flowing() as traffic:
        assert (await worker("drain", "worker-1")).stdout == "worker-1 is drained, and can be stopped\n"
        await traffic.progress()
        assert set(traffic.workers().values()) == {"worker-2"}
        assert "no other worker could take" in one_error(await worker("drain", "worker-2"))
        assert "did you mean 'worker-" in one_error(await worker("drain", "wroker-2"))
        assert (await worker("resume", "worker-1")).returncode == 0
        await eventually(lambda: "worker-1" in traffic.workers().values())
    assert_nothing_showed(traffic)


async def test_sigterm_drains(local, cluster, flowing):
    async with flowing() as traffic:
        leaver = local.services[traffic.workers()[LOSSLESS]]
        await asyncio.to_thread(leaver.stop, 60)
        await traffic.progress()
        status = await cluster.status()
    assert f"{leaver.name} is draining" in {move.reason for stream in status.streams for move in stream.moves}
    assert leaver.name not in [worker.name for worker in status.workers]
    assert_nothing_showed(traffic)


async def test_track_ids_with_20_moves_in_the_clip_equal_those_with_none(cluster, mover):
    clip = [encoded.image for encoded in itertools.islice(read_frames(demo_clip()), 210)]
    tracks, workers = {}, {}
    for name, moves in (("default/still", False), ("default/moved", True)):
        options = {"model": "squares", "delivery": "lossless", "track": True}
        async with cluster.subscribe(name) as results, cluster.publish(name, **options) as stream:
            seen = []
            for start in range(0, len(clip), 10):
                for seq in range(start, start + 10):
                    await stream.send(clip[seq], captured_at=seq / 10)
                seen += await take(results, 1)  # So that each worker in turn has answered some.
                while seen[-1].seq < start:
                    seen += await take(results, 1)
                if moves and start + 10 < len(clip):
                    await mover.move(name, "worker-1" if await mover.settled(name) == "worker-2" else "worker-2")
            seen += await take(results, len(clip) - len(seen))
        tracks[name] = [[(found.box, found.track_id) for found in result.detections] for result in seen]
        workers[name] = [worker for worker, _ in itertools.groupby(result.worker for result in seen)]
        await cluster.delete_stream(name, force=True)
    ids = [track_id for frame in tracks["default/still"] for _, track_id in frame]
    assert 1 < len(set(ids)) < len(ids) / 3
    assert (len(workers["default/still"]), len(workers["default/moved"])) == (1, 21)
    assert tracks["default/moved"] == tracks["default/still"]


async def test_moving_tiles_give_the_same_tracks_through_a_move_and_a_crash(local, cluster, mover, tmp_path):
    """The tiles on the right never change, so each worker finds their square only once."""
    frames = []
    for left in range(70, 130, 5):  # Across a seam.
        pixels = np.zeros((128, 640, 3), np.uint8)
        pixels[40:72, left : left + 32] = pixels[60:92, 570:602] = 255
        frames.append(simplejpeg.encode_jpeg(pixels, quality=95))
    spec = "{model: squares, delivery: lossless, track: true, tiles: {moving: true}}"
    await apply(local, tmp_path, f"version: 1\nstreams: {{calm: {spec}, shaken: {spec}}}")
    seen = {"default/calm": [], "default/shaken": []}
    for name, got in seen.items():
        async with cluster.subscribe(name) as results, cluster.publish(name) as stream:
            for number, image in enumerate(frames):
                await stream.send(image, captured_at=number / 5)
                if name == "default/shaken" and number == 8:
                    local.services[got[-1].worker].kill()
                got += await take(results, 1)
                if name == "default/shaken" and number == 3:
                    await mover.move(name, "worker-1" if await mover.settled(name) == "worker-2" else "worker-2")
        await cluster.delete_stream(name, force=True)
    calm, shaken = (
        [[(each.box, each.track_id) for each in result.detections] for result in got] for got in seen.values()
    )
    assert len(list(itertools.groupby(result.worker for result in seen["default/shaken"]))) == 3
    assert shaken == calm
    assert {70 + 5 * 11, 570} <= {round(box[0]) for box, _ in calm[-1]}


@pytest.mark.slow
async def test_a_change_of_model_leaves_no_gap_and_a_bad_one_changes_nothing(local, flowing, models):
    async with flowing() as traffic:
        site = "version: 1\nmodels: {squares: {source: %s}}"
        before = traffic.arrivals[LOSSLESS][0].result.model_hash
        with pytest.raises(InvalidInput, match="model squares"):
            await apply(local, models, site % "colours.onnx, decoder: yolox")
        await traffic.progress()
        assert traffic.arrivals[LOSSLESS][-1].result.model_hash == before
        await apply(local, models, site % "colours.onnx")
        await eventually(lambda: traffic.arrivals[LOSSLESS][-1].result.classes)
        await apply(local, models, site % "squares.onnx")
        await eventually(lambda: traffic.arrivals[LOSSLESS][-1].result.detections)
    assert "dropped" not in {each.status for each in traffic.history.seen}
