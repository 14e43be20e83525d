"""`kill -9` and worse, on real brokers. `flowing` ends with the checker's verdict."""

import asyncio
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from dualplane.client import Refused, Unauthorized
from dualplane.policy.cluster.membership import GRACE_S, SILENCE_LIMIT_S
from dualplane.schemas.api.causes import BROKER_DOWN
from tests.support.clusters.faults import LOSSLESS, mend
from tests.support.fakes.cameras import HttpCamera
from tests.support.samples.models import jpeg, square_jpeg, write_colour_video, write_trap
from tests.support.sites import apply, stream_status
from tests.support.waiting import eventually, take

pytestmark = pytest.mark.brokers


async def placement(cluster):
    return {stream.name: (stream.worker, stream.moves) for stream in (await cluster.status()).streams}


async def test_a_killed_workers_streams_go_on_elsewhere_with_their_track_ids(local, cluster, flowing):
    async with flowing() as traffic:
        victim = traffic.workers()[LOSSLESS]
        local.services[victim].kill()
        await traffic.progress()
        assert victim not in traffic.workers().values()
        assert (await stream_status(cluster, LOSSLESS)).moves[-1].reason == f"{victim} was gone"
        first, last = (traffic.arrivals[LOSSLESS][n].result.detections[0].track_id for n in (0, -1))
        assert first == last


@pytest.mark.parametrize("delivery", ["live", "lossless"])
@pytest.mark.slow
async def test_a_visit_outlives_its_worker_and_rabbitmq(local, cluster, tmp_path, delivery):
    zones = "{dock: {points: [[0.5, 0], [1, 0], [1, 1], [0.5, 1]], dwell: 2s}}"
    stream = f"{{model: squares, delivery: {delivery}, deadline: 60s, zones: {zones}}}"
    await apply(local, tmp_path, f"version: 1\nstreams: {{yard: {stream}}}")
    seen = []
    async with cluster.subscribe("yard", durable="yard") as results, cluster.publish("yard") as camera:

        async def film(*places):
            for x in places:
                await camera.send(square_jpeg(x, 32), captured_at=len(seen) / 4)
                seen.extend(await take(results, 1))

        await film(60, 60, 60)
        local.services[seen[-1].worker].kill()
        await film(*[60] * 7)
        if delivery == "live":  # Its queue keeps no frames through this, and must keep the visit.
            await asyncio.to_thread(local.services[seen[-1].worker].kill)
            await asyncio.to_thread(local.brokers.rabbitmq.kill)
            await mend(local, cluster)
        await film(60, 60, 52, 44, 36, 28)
    events = [(event.type, event.track_id, event.seen) for result in seen for event in result.events]
    assert events == [("enter", 0, None), ("dwell", 0, None), ("leave", 0, True)]
    await cluster.delete_subscription("yard", force=True)
    await cluster.delete_stream("yard", force=True)


async def test_a_frozen_worker_loses_its_streams_and_does_no_harm_when_it_wakes(local, flowing):
    async with flowing() as traffic:
        victim = traffic.workers()[LOSSLESS]
        os.kill(local.services[victim].pid, signal.SIGSTOP)
        try:
            await eventually(lambda: psutil.Process(local.services[victim].pid).status() == psutil.STATUS_STOPPED)
            await traffic.progress()
            assert victim not in traffic.workers().values()
        finally:
            os.kill(local.services[victim].pid, signal.SIGCONT)
    assert local.services[victim].running


@pytest.mark.slow
async def test_a_standby_takes_over_from_a_killed_scheduler(local, cluster, flowing):
    async with flowing() as traffic:
        local.add_service("scheduler", "standby")
        await mend(local, cluster)
        assert {s.name: s.state for s in (await cluster.status()).services}["standby"] == "standby"
        local.services["scheduler"].kill()
        local.services[traffic.workers()[LOSSLESS]].kill()
        await traffic.progress()
    await asyncio.to_thread(local.services.pop("standby").stop)


async def test_a_migrator_killed_in_mid_handover_strands_nothing(local, cluster, flowing, mover):
    async with flowing() as traffic:
        [target] = {"worker-1", "worker-2"} - {traffic.workers()[LOSSLESS]}
        await mover.reserve(LOSSLESS, target)
        local.services["migrator"].kill()
        assert await mover.settled(LOSSLESS) is not None
        await traffic.progress()
        await mend(local, cluster)
        await mover.move(LOSSLESS, target)
    assert len({each.result.detections[0].track_id for each in traffic.arrivals[LOSSLESS]}) == 1


@pytest.mark.parametrize("victim", ["gateway", "nats"])
async def test_results_keep_flowing_without(local, flowing, victim):
    async with flowing() as traffic:
        (local.brokers.nats if victim == "nats" else local.services[victim]).kill()
        await traffic.progress()


@pytest.mark.slow
async def test_with_the_whole_control_plane_down_results_flow_and_nobody_is_declared_dead(
    local, cluster, flowing, mover
):
    async def migrator_is_missed():
        return any(each.subject.startswith("migrator") for each in (await cluster.status()).problems)

    async with flowing() as traffic:
        local.services["migrator"].kill()  # First, so that no planned move is taken for a death.
        await eventually(migrator_is_missed)
        for stream in traffic.arrivals:
            await mover.settled(stream)
        before = await placement(cluster)
        for process in (local.brokers.nats, *(local.services[name] for name in ("scheduler", "gateway", "ingest"))):
            process.kill()
        await traffic.run_for(SILENCE_LIMIT_S + GRACE_S + 1)
        await mend(local, cluster)
        await traffic.run_for(GRACE_S + 1)  # By then the new scheduler would have called someone dead.
        after = await placement(cluster)
    assert [
        move for name in after for move in after[name][1] if "gone" in move.reason and move not in before[name][1]
    ] == []


async def test_a_killed_rabbitmq_costs_no_lossless_frame_and_every_client_reconnects(local, flowing):
    async with flowing():
        local.brokers.rabbitmq.kill()


PRODUCER = """
import sys, time
from dualplane.client.blocking import connect

image = sys.stdin.buffer.read()
with connect(*sys.argv[1:3]) as cluster, cluster.publish("restarted", model="colours", delivery=sys.argv[3]) as stream:
    for _ in range(100_000):
        print(stream.run, stream.send(image), flush=True)
        time.sleep(0.02)
"""


@pytest.mark.parametrize("delivery", ["live", "lossless"])
async def test_a_second_producer_is_refused_until_the_first_dies_and_then_starts_a_new_run(local, cluster, delivery):
    async with cluster.subscribe("restarted", durable=delivery) as results:
        command = [sys.executable, "-c", PRODUCER]
        first = await asyncio.create_subprocess_exec(
            *command, local.url, local.token, delivery, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        try:
            first.stdin.write(jpeg())
            first.stdin.close()
            lines = [await first.stdout.readline()]
            with pytest.raises(Refused, match="another producer"):
                async with cluster.publish("restarted"):
                    pass
        finally:
            first.kill()
            lines += (await first.stdout.read()).splitlines()
            await first.wait()
        async with cluster.publish("restarted") as second:
            await second.send(jpeg())
        seen = await take(results, len(lines) + 1)
        if seen[-1].run != second.run:  # The broker had accepted one more than the producer lived to report.
            seen += await take(results, 1)
    old_run = lines[0].split()[0].decode()
    assert [(each.run, each.seq) for each in seen] == [*((old_run, n) for n in range(len(seen) - 1)), (second.run, 0)]
    await cluster.delete_subscription(delivery, force=True)
    await cluster.delete_stream("restarted", force=True)


async def test_another_ingest_service_takes_over_a_source(local, cluster, tmp_path):
    (tmp_path / "a.jpg").write_bytes(jpeg())
    async with cluster.subscribe("shelf") as results:
        await apply(local, tmp_path, "version: 1\nstreams: {shelf: {model: colours, source: ., fps: 10}}")
        seen = await take(results, 3)
        local.add_service("ingest", "spare")
        local.services["ingest"].kill()
        seen += await take(results, 20)
    assert [(each.run, each.seq) for each in seen] == [(seen[0].run, seq) for seq in range(23)]
    assert (await stream_status(cluster, "default/shelf")).ingest == "spare"
    await cluster.delete_stream("shelf")
    await asyncio.to_thread(local.services.pop("spare").stop)


@pytest.mark.slow
async def test_a_lossless_recording_goes_on_through_a_restart_an_edit_and_a_kill(local, cluster, tmp_path):
    colours = write_colour_video(tmp_path / "clip.mp4", 40)
    site = "version: 1\nstreams: {tape: {model: colours, source: clip.mp4, delivery: lossless, fps: 10}}"
    ingest = local.services["ingest"]
    async with cluster.subscribe("tape") as results:
        await apply(local, tmp_path, site)
        seen = await take(results, 5)
        await asyncio.to_thread(ingest.stop)
        await mend(local, cluster)
        seen += await take(results, 5)
        await apply(local, tmp_path, site.replace("fps: 10", "fps: 20, max_side: 32"))
        seen += await take(results, 10)
        ingest.kill()
        await mend(local, cluster)
        seen += await take(results, 20)
    assert [(each.run, each.seq) for each in seen] == [(seen[0].run, seq) for seq in range(40)]
    assert [(each.meta["offset_s"], each.classes[0].label) for each in seen] == [
        (seq / 10, colour) for seq, colour in enumerate(colours)
    ]
    await cluster.delete_stream("tape", force=True)


@pytest.mark.slow
async def test_a_lossless_camera_loses_nothing_to_a_dead_broker_and_a_killed_ingest(local, cluster, tmp_path):
    async def spooled():
        status = await cluster.status()
        (spool,) = (stream.spool for stream in status.streams if stream.name == "default/gate")
        is_named = any(each.cause == BROKER_DOWN and "default/gate" in each.streams for each in status.problems)
        return is_named and spool.frames >= 10 and spool.frames

    with HttpCamera(fps=20) as camera:
        stream = f"{{model: colours, source: '{camera.url('stream')}', delivery: lossless}}"
        async with cluster.subscribe("gate", durable="gate") as results:
            await apply(local, tmp_path, f"version: 1\nstreams: {{gate: {stream}}}")
            seen = await take(results, 40)
            local.brokers.rabbitmq.kill()
            killed_at, frames = time.time(), await eventually(spooled)
            local.services["ingest"].kill()
            await mend(local, cluster)
            while seen[-1].run == seen[0].run:
                seen += await take(results, 1)
        await cluster.delete_stream("gate", force=True)
        await cluster.delete_subscription("default/gate", force=True)
    assert [(each.seq, each.status) for each in seen] == [(seq, "ok") for seq in (*range(len(seen) - 1), 0)]
    assert sum(each.captured_at > killed_at for each in seen[:-1]) >= frames // 2


@pytest.mark.slow
async def test_a_frame_that_hangs_every_worker_fails_alone_in_the_end(local, cluster, tmp_path):
    write_trap(tmp_path / "trap.onnx")
    await apply(local, tmp_path, "version: 1\nmodels: {trap: {source: trap.onnx}}")
    for name in ("worker-1", "worker-2"):
        await asyncio.to_thread(local.services[name].stop)
        local.add_service("worker", name, DUALPLANE_HANG_LIMIT="2s")
    await mend(local, cluster)
    endings = []

    async def supervise():
        while True:
            await eventually(lambda: not all(child.running for child in local.services.values()))
            for child in local.services.values():
                if not child.running:
                    endings.append(child.last_log_lines(1)[0])
                    child.start()

    supervising = asyncio.create_task(supervise())
    async with cluster.subscribe("trap") as results, cluster.publish("trap", model="trap", delivery="lossless") as s:
        for image in (jpeg(), jpeg((255, 255, 255)), jpeg(), jpeg()):
            await s.send(image)
        outcomes = await take(results, 4)
    supervising.cancel()
    assert [each.status for each in outcomes] == ["ok", "failed", "ok", "ok"]
    assert "killed or hung 2 workers" in outcomes[1].reason
    assert ["model trap has not answered" in ending for ending in endings] == [True] * 4
    await cluster.delete_stream("trap", force=True)
    for name in ("worker-1", "worker-2"):
        await asyncio.to_thread(local.services[name].stop)
        local.add_service("worker", name)


@pytest.mark.slow
async def test_replacing_the_first_admin_token_ends_its_connections(local, cluster):
    async with cluster.subscribe("nothing") as results:
        await asyncio.to_thread(local.services["gateway"].stop)
        local.add_service("gateway", "gateway", DUALPLANE_ADMIN_TOKEN="a-long-replacement")
        with pytest.raises(Unauthorized):
            await take(results, 1)
    assert local.token == "a-long-replacement"
